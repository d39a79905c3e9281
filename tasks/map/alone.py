"""Prices a job on a single worker, where there is no mapping to make."""

from halograph.tasks.map.stage import Problem
from halograph.trainer.cost.costs import Estimate


def estimate_alone(problem: Problem) -> Estimate:
    return problem.estimator().alone().estimate

"""The baselines step."""

from halograph.flows.run.context import Run
from halograph.flows.run.result import SplitMetrics
from halograph.storage.graph import StoredGraph
from halograph.storage.model import Target
from halograph.tasks.baselines import stage as task
from halograph.tasks.cluster.scheduler import RanksLost
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import LabelObjective


def baselines(run: Run, graph: StoredGraph, target: Target) -> dict[str, SplitMetrics]:
    """The trees' metrics by name, for a model card's `target`. Empty if they are turned off, or fail.

    Links have no labels for trees to learn. Their baselines, like the other simple rules, come from the ranks.
    """
    if not run.job.baselines.trees or not isinstance(objective_of(target), LabelObjective):
        return {}
    try:
        stage = run.monitor.stage(
            "baselines", lambda: task.baselines(run.job, graph, target, run.store, run.cluster.pool)
        )
    except RanksLost:  # the cluster's fault, which a restart may mend
        raise
    except Exception as error:  # a model must not be lost for want of something to compare it with
        run.monitor.warn(
            f"The baselines' trees failed, so the model is compared with the simple rules alone: "
            f"{str(error) or type(error).__name__}\nSet baselines.trees to false to leave them out."
        )
        return {}
    return {name: SplitMetrics(**by_split) for name, by_split in stage.manifest["metrics"].items()}

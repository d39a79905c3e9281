"""A plan and what the cost model expects of it, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from halograph.storage.routes import Routes
from halograph.tasks.map.estimator import Candidate
from halograph.trainer.cost.costs import CostModel


@dataclass(frozen=True)
class Rival:
    """A plainer plan, without migration."""

    epoch_seconds: float
    fits: bool


@dataclass(frozen=True)
class Forecast:
    """Of one epoch. Lists go by the ranks that take part, and tables by [sender][receiver]."""

    routes: Routes
    epoch_seconds: float
    busy_seconds: list[float]
    memory_bytes: list[int]
    spilled_bytes: list[int]  # what a GPU leaves in host memory for want of room
    row_bytes: list[list[int]]
    gradient_bytes: list[list[int]]
    bottleneck: str
    fits: bool
    rivals: dict[str, Rival]
    mapped_bytes: list[int]  # what a CPU leaves in files for want of room

    @classmethod
    def of(cls, chosen: Candidate, rivals: Mapping[str, Candidate], model: CostModel) -> Self:
        estimate = chosen.estimate
        return cls(
            chosen.routes,
            estimate.seconds,
            estimate.busy_seconds.tolist(),
            np.ceil(estimate.memory_bytes).astype(np.int64).tolist(),
            np.ceil(estimate.spilled_bytes).astype(np.int64).tolist(),
            np.rint(estimate.row_bytes).astype(np.int64).tolist(),
            np.rint(estimate.gradient_bytes).astype(np.int64).tolist(),
            _bottleneck(chosen, model),
            not estimate.overflow,
            {name: Rival(rival.estimate.seconds, not rival.estimate.overflow) for name, rival in rivals.items()},
            np.ceil(estimate.mapped_bytes).astype(np.int64).tolist(),
        )

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "routes": self.routes.to_json(), "rivals": {k: vars(v) for k, v in self.rivals.items()}}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        rivals = {name: Rival(**rival) for name, rival in stored["rivals"].items()}
        return cls(**{**stored, "routes": Routes.from_json(stored["routes"]), "rivals": rivals})


def _bottleneck(chosen: Candidate, model: CostModel) -> str:
    estimate, cluster = chosen.estimate, model.cluster.subset(chosen.ranks)
    busiest = float(estimate.busy_seconds.max())
    if busiest >= estimate.seconds / 2:
        name = cluster.names[int(estimate.busy_seconds.argmax())]
        return f"computing on {name} ({busiest / estimate.seconds:.0%} of an epoch)"
    rows = estimate.row_seconds >= estimate.gradient_seconds
    traffic = estimate.row_bytes if rows else estimate.gradient_bytes
    seconds = traffic * cluster.byte_seconds + (traffic > 0) * cluster.latency
    first, second = (cluster.names[rank] for rank in sorted(divmod(int(seconds.argmax()), len(seconds))))
    share = 1 - busiest / estimate.seconds
    return f"{'rows' if rows else 'gradients'} between {first} and {second} (waiting is {share:.0%} of an epoch)"

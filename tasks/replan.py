"""Checks a plan against the first epochs, and corrects the profile where it misread a worker.

Only differences between the ranks count. If all are slower than predicted by the same factor, the plan is still right.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from halograph.storage.profile import ClusterProfile, WorkerProfile

Epoch = Mapping[str, Any]  # a record of the training's history

# After the first epoch, which warms up, the check looks at this many, or at fewer if they take this long.
CHECKED_EPOCHS, CHECKED_SECONDS = 5, 30.0
FAR_OFF = 1.3  # between the ranks' ratios of measured to predicted work
LEAST_GAIN = 0.1  # of an epoch


@dataclass(frozen=True)
class Misreading:
    slowness: dict[str, float]  # by worker: its measured seconds of work over the predicted
    epoch_seconds: float
    gain_seconds: float  # in each epoch, if the busiest rank worked as long as the plan meant it to

    @classmethod
    def found_in(cls, epochs: Sequence[Epoch], predicted_busy_seconds: Mapping[str, float]) -> Self | None:
        """None if the plan is about right. The prediction goes by the workers' names, in rank order."""
        busy = [np.add(each["ranks"]["compute_seconds"], each["ranks"]["sample_seconds"]) for each in epochs]
        measured, predicted = np.median(busy, axis=0), np.array(list(predicted_busy_seconds.values()))
        slowness = np.maximum(measured, 1e-9) / np.maximum(predicted, 1e-9)
        as_planned = predicted * measured.sum() / max(predicted.sum(), 1e-9)
        gain, seconds = float(measured.max() - as_planned.max()), statistics.median(x["seconds"] for x in epochs)
        if slowness.max() < FAR_OFF * slowness.min() or gain < LEAST_GAIN * seconds:
            return None
        return cls(dict(zip(predicted_busy_seconds, slowness.tolist(), strict=True)), seconds, gain)

    def __str__(self) -> str:
        least, most = (extreme(self.slowness, key=self.slowness.__getitem__) for extreme in (min, max))
        factor = self.slowness[most] / self.slowness[least]
        return f"Beside {least}, worker {most} takes {factor:.1f} times as long as the plan expected"


def are_enough(epochs: Sequence[Epoch]) -> bool:
    return len(epochs) >= CHECKED_EPOCHS or sum(epoch["seconds"] for epoch in epochs) >= CHECKED_SECONDS


def with_slowness(cluster: ClusterProfile, slowness: Mapping[str, float]) -> ClusterProfile:
    """Each worker taking so many times as long. One that the plan left out is taken to be like the typical one."""
    typical = statistics.median(slowness.values())
    return replace(cluster, workers=tuple(_slowed(each, slowness.get(each.name, typical)) for each in cluster.workers))


def _slowed(worker: WorkerProfile, factor: float) -> WorkerProfile:
    return replace(
        worker,
        dense_speed=worker.dense_speed / factor,
        sparse_speed=worker.sparse_speed / factor,
        sample_speed=worker.sample_speed / factor,
        fixed_seconds=worker.fixed_seconds * factor,
        plain_seconds=worker.plain_seconds * factor,
    )

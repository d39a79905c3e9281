"""Metrics over all ranks' examples together. An average of each rank's own would depend on the partition."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Metrics
from halograph.trainer.cost.scoring import TALLY_BYTES
from halograph.trainer.distributed.part import Part
from halograph.trainer.objectives.base import Floats, LabelObjective

Places = NDArray[np.integer]


class Tally:
    """How the examples of one split have fared so far. It keeps none of their outputs.

    `mine` are those that this rank scores, as places in `part.labels`. By default they are the nodes that it owns.
    """

    def __init__(self, objective: LabelObjective, part: Part, split: int, mine: Places | None = None) -> None:
        self._objective, self._part = objective, part
        self._scored = len(part.seeds[split]) > 0 and part.stored.label_kind == objective.target.label_kind
        self._to_come = part.owned_in(split) if mine is None else mine
        self._rows: list[Floats] = []

    def add(self, outputs: Tensor) -> None:
        """The outputs of this rank's next examples. Called at least once, if only with none."""
        part, outputs = self._part, outputs.detach().cpu()
        step = max(1, part.chunk_bytes // (TALLY_BYTES * outputs.shape[1]))
        for piece in outputs.split(step) if self._scored else ():
            examples, self._to_come = self._to_come[: len(piece)], self._to_come[len(piece) :]
            self._rows.append(self._objective.tally(piece.double().numpy(), part.labels[examples], part.stored))

    def gathered(self) -> Floats:
        """All ranks' rows. A collective."""
        if not self._scored:
            return np.zeros((0, 0))
        return self._part.transport.gather(torch.from_numpy(np.concatenate(self._rows))).numpy()


def metrics_of(objective: LabelObjective, tallies: Floats, part: Part) -> Metrics:
    return objective.metrics(tallies, part.stored) if len(tallies) else {}


def evaluate(
    objective: LabelObjective, part: Part, split: int, outputs: Iterable[Tensor], mine: Places | None = None
) -> Metrics:
    """`outputs` are those of this rank's examples, in chunks. Empty if no rank has an example. A collective."""
    tally = Tally(objective, part, split, mine)
    for chunk in outputs:
        tally.add(chunk)
    return metrics_of(objective, tally.gathered(), part)

"""Metrics over all ranks' examples together. An average of each rank's own would depend on the partition."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Metrics
from halograph.storage.graph import TEST, TRAIN, VAL
from halograph.trainer.distributed.part import Part
from halograph.trainer.objectives.base import Objective

HELD_OUT = {"val": VAL, "test": TEST}


def evaluate(objective: Objective, part: Part, split: int, outputs: Tensor) -> Metrics:
    """`outputs` are those of `part.owned_in(split)`. Empty if no rank has an example. A collective."""
    if not len(part.seeds[split]) or part.stored.label_kind != objective.target.label_kind:
        return {}
    labels = part.labels[part.owned_in(split)]
    mine = objective.tally(outputs.detach().to("cpu", torch.float64), labels, part.stored)
    return objective.metrics(part.transport.gather(torch.from_numpy(mine)).numpy(), part.stored)


def evaluate_baselines(objective: Objective, part: Part) -> dict[str, dict[str, Metrics]]:
    """By name and then by split, on the model's own examples. A collective."""

    def repeated(row: NDArray[np.float64], split: int) -> Tensor:
        return torch.from_numpy(row).expand(len(part.owned_in(split)), -1)

    return {
        name: {title: evaluate(objective, part, split, repeated(row, split)) for title, split in HELD_OUT.items()}
        for name, row in objective.baselines(part.labels[part.seeds[TRAIN]]).items()
    }

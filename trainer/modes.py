"""What the loop asks of a mode. There are two: `full/` takes the whole graph at once, and `sampled/` mini-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.base import Batch, Embeddings
from halograph.trainer.model.model import Model


@dataclass(frozen=True)
class Step:
    """This rank's share of one optimiser step, which may be empty."""

    batch: Batch
    embeddings: Tensor  # of the batch's seeds
    reduction: tuple[int, ...] | None  # each rank's group, if gradients are summed inside groups first


class Mode(Embeddings, Protocol):
    steps_per_epoch: int

    def steps(self, epoch: int) -> Iterator[Step]:
        """The forward passes of an epoch, each made when it is asked for. Every rank yields equally many."""

    def finish(self) -> None:
        """No more steps will be asked for. A collective."""


def load_features(model: Model, part: Part, spare_rows: int = 0, device: torch.device | None = None) -> Tensor:
    """This rank's rows as the model takes them: by default on its device, if the plan has room for them there."""
    transform, device = model.card.transform, device or part.table_device
    if not model.card.inputs.features:
        return torch.empty((len(part.owned) + spare_rows, 0), dtype=model.dtype, device=device)
    return part.load_features(transform.bind(part.stored), transform.width, model.dtype, spare_rows, device)

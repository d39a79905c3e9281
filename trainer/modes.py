"""What the loop asks of a mode. There are two: `full/` takes the whole graph at once, and `sampled/` mini-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.model import Model


@dataclass(frozen=True)
class Step:
    """This rank's share of one optimiser step, which may be empty."""

    batch: NDArray[np.int32]  # the seeds of all ranks
    seeds: NDArray[np.int32]  # those that this rank owns
    embeddings: Tensor  # of `seeds`
    reduction: tuple[int, ...] | None  # each rank's group, if gradients are summed inside groups first


class Mode(Protocol):
    features: RowTable
    steps_per_epoch: int

    def steps(self, epoch: int) -> Iterator[Step]:
        """The forward passes of an epoch, each made when it is asked for. Every rank yields equally many."""

    def finish(self) -> None:
        """No more steps will be asked for. A collective."""

    def embed(self, targets: NDArray[np.int32]) -> Tensor:
        """Embeddings of owned nodes, from all neighbours and without dropout. A collective."""

    def embed_all(self) -> tuple[Tensor, RowTable]:
        """The exact embeddings of all owned nodes, and their inputs to the last layer. A collective."""


def load_features(model: Model, part: Part, spare_rows: int = 0) -> Tensor:
    """This rank's rows as the model takes them."""
    transform = model.card.transform
    return part.load_features(transform.bind(part.stored), transform.width, model.dtype, spare_rows)

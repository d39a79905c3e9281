"""What the loop asks of a mode. There are two: `full/` takes the whole graph at once, and `sampled/` mini-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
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

    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        """Embeddings of owned nodes, from all neighbours and without dropout, in chunks. A collective to the last."""

    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        """The same for all owned nodes, and their inputs to the last layer."""


def load_features(model: Model, part: Part, spare_rows: int = 0, device: torch.device | None = None) -> Tensor:
    """This rank's rows as the model takes them: by default on its device, if the plan has room for them there."""
    transform = model.card.transform
    encode = transform.bind(part.stored)
    return part.load_features(encode, transform.width, model.dtype, spare_rows, device or part.table_device)

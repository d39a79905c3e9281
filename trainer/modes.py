"""What the loop asks of a mode. There are two: `full/` takes the whole graph at once, and `sampled/` mini-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from halograph.trainer.examples.base import Batch, Embeddings


@dataclass(frozen=True)
class Step:
    """This rank's share of one optimiser step, which may be empty."""

    batch: Batch
    embeddings: Tensor  # of the batch's seeds
    reduction: tuple[int, ...] | None  # each rank's group, if gradients are summed inside groups first
    # For the optimiser to call when it has nothing left to compute, just before it waits for the gradients' sum.
    before_waiting: Callable[[], None] = lambda: None


class Mode(Embeddings, Protocol):
    steps_per_epoch: int

    def steps(self, epoch: int) -> Iterator[Step]:
        """The forward passes of an epoch, each made when it is asked for. Every rank yields equally many."""

    def finish(self) -> None:
        """No more steps will be asked for. A collective."""

"""The embedding cache, which is approximate: a recent first-layer output stands in for a remote node's whole subtree.

Whether a node is reused goes by age alone, so the sampler can decide it steps ahead of the values.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.distributed.part import Part


@dataclass(frozen=True, eq=False)
class Reuse:
    """How a step comes by the first layer's outputs."""

    slots: NDArray[np.int32]  # for each output; -1 for a node that the cache does not take
    computed: NDArray[np.intp]  # the outputs that are computed; the others are read from their slots


class Ages:
    """The sampler's half."""

    def __init__(self, nodes: NDArray[np.int32], num_nodes: int, max_age: int) -> None:
        self._slot_of = np.full(num_nodes, -1, np.int32)
        self._slot_of[nodes] = np.arange(len(nodes))
        self._good_until = np.full(len(nodes) + 1, -1, np.int64)  # the last serves slot -1, and is never good
        self._max_age = max_age

    def divide(self, nodes: NDArray[np.int32], step: int) -> Reuse:
        slots = self._slot_of[nodes]
        computed = np.flatnonzero(self._good_until[slots] < step)
        self._good_until[slots[computed]] = step + self._max_age
        self._good_until[-1] = -1
        return Reuse(slots, computed)


class EmbeddingStore:
    """The trainer's half."""

    def __init__(self, part: Part, size: int) -> None:
        self._part, self._size = part, size
        self._rows: Tensor | None = None  # only the first output tells the width of a user's layer

    def complete(self, computed: Tensor, reuse: Reuse) -> Tensor:
        """All of a step's first-layer outputs. No gradient flows into those that were kept."""
        if self._rows is None:
            self._rows = computed.new_zeros((self._size, computed.shape[1]))
        tensor, slots = self._part.tensor, reuse.slots[reuse.computed].astype(np.int64)
        outputs = self._rows.index_select(0, tensor(np.maximum(reuse.slots, 0)))
        taken = np.flatnonzero(slots >= 0)
        self._rows.index_copy_(0, tensor(slots[taken]), computed.detach().index_select(0, tensor(taken)))
        return outputs.index_copy(0, tensor(reuse.computed), computed)

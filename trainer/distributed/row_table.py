"""Moves rows from their owners to the ranks that need them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.distributed.part import Part


@dataclass(frozen=True)
class RowRequest:
    """Which owned rows go to which rank, agreed once and usable for rows of any width."""

    part: Part
    send_rows: Tensor  # offsets within the part, grouped by receiving rank
    send: list[int]
    receive: list[int]

    @classmethod
    def send_for(cls, part: Part, wanted: NDArray[np.int32]) -> Self:
        """Ask the owners for `wanted`, which is ascending. A collective."""
        receive = part.count_by_owner(wanted)
        with part.meter.phase("fetch"):
            send = part.transport.exchange_counts(receive)
            asked = part.transport.exchange(torch.from_numpy(wanted), receive, send)
        return cls(part, (asked - part.start).to(part.device, torch.int64), send, receive)

    def pull(self, owned: Tensor) -> Tensor:
        """The wanted rows, given each rank's owned ones."""
        with self.part.meter.phase("fetch"):
            return self.part.transport.exchange(owned.index_select(0, self.send_rows), self.send, self.receive)


class RowTable:
    """A table with a row for every node, of which each rank holds its own and a cache of others'."""

    def __init__(self, part: Part, held: Tensor, cached: NDArray[np.int32] | None = None) -> None:
        """`held` is the owned rows, then room for those of `cached`. A collective."""
        self.width = held.shape[1]
        self.row_bytes = self.width * held.element_size()
        self._part = part
        self._held = held
        self._slot_of = np.full(part.topology.num_nodes, -1, np.int32)
        self._slot_of[part.start : part.stop] = np.arange(len(part.owned))
        if cached is not None:
            order = np.argsort(cached)
            held[part.tensor(len(part.owned) + order)] = RowRequest.send_for(part, cached[order]).pull(held)
            self._slot_of[cached] = np.arange(len(part.owned), len(held))

    def fetch(self, nodes: NDArray[np.int32]) -> Tensor:
        """The rows of `nodes`. A collective."""
        with self._part.meter.phase("fetch"):
            slots = self._exact_slots(nodes)
            absent = np.flatnonzero(slots < 0)
            absent = absent[np.argsort(nodes[absent])]
            return self._assemble(slots, absent, RowRequest.send_for(self._part, nodes[absent]).pull(self._held))

    def tally(self) -> dict[str, NDArray[np.int64]]:
        """What a cache has done in training since the last call. A plain table is none."""
        return {}

    def _exact_slots(self, nodes: NDArray[np.int32]) -> NDArray[np.int32]:
        return self._slot_of[nodes]

    def _assemble(self, slots: NDArray[np.int32], absent: NDArray[np.intp], received: Tensor) -> Tensor:
        if len(self._held):
            # Absent rows first read row 0, which stays in the CPU's cache: cheaper than a gather and a scatter.
            rows = self._held.index_select(0, self._part.tensor(np.maximum(slots, 0)))
        else:
            rows = self._held.new_empty((len(slots), self.width))
        return rows.index_copy_(0, self._part.tensor(absent), received.to(rows.device))

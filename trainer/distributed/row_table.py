"""Moves rows from their owners to the ranks that need them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.device import gathered, staging, upload
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.type_index import Ownership
from halograph.trainer.features.formats import RowFormat


@dataclass(frozen=True)
class RowRequest:
    """Which owned rows go to which rank, agreed once and usable for rows of any width."""

    part: Part
    send_rows: Tensor  # offsets within the part, grouped by receiving rank; on the host
    send: list[int]
    receive: list[int]

    @classmethod
    def send_for(cls, part: Part, wanted: NDArray[np.int32]) -> Self:
        """Ask the owners for `wanted`, which is ascending. A collective."""
        receive = part.count_by_owner(wanted)
        with part.meter.phase("fetch"):
            send = part.transport.exchange_counts(receive)
            asked = part.transport.exchange(torch.from_numpy(wanted), receive, send)
        return cls(part, (asked - part.start).long(), send, receive)

    def pull(self, owned: Tensor) -> Tensor:
        """The wanted rows on the device, given each rank's owned ones, which may be in host memory."""
        part = self.part
        with part.meter.phase("fetch"):
            sent = owned.index_select(0, upload(self.send_rows, owned.device))
            # Rows on the host would take another channel than those of a rank that has them on its device.
            return part.transport.exchange(sent.to(part.transport.wire), self.send, self.receive).to(part.device)

    def carry(self, rows: Tensor) -> Tensor:
        """The wanted rows, given one on the device for each of `send_rows`. Their gradients travel back."""
        return _Carry.apply(rows, self)


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, request: RowRequest) -> Tensor:
        ctx.request = request
        with request.part.meter.phase("fetch"):
            return request.part.transport.exchange(rows, request.send, request.receive)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        request = ctx.request
        with request.part.meter.phase("fetch"):
            return request.part.transport.exchange(gradient, request.receive, request.send), None


class RowTable:
    """A table with a row for every node, of which each rank holds its own and a cache of others'.

    Rows lie in slots. Those on the device come first, and those in host memory follow. A table of features holds and
    moves them in its format, which `owned`, `width` and `row_bytes` describe. Its methods give them unpacked.
    """

    def __init__(
        self,
        part: Part,
        held: Tensor,
        cached: NDArray[np.int32] | None = None,
        ownership: Ownership | None = None,
        row_format: RowFormat | None = None,
    ) -> None:
        """`held` is the owned rows, on the device or the host, then room for those of `cached`. A collective.

        With `ownership` it has one node type, under that type's numbers, and a `TypedTable` fetches for it.
        """
        self._ownership = ownership = ownership or Ownership(part.bounds, part.transport.rank)
        self.width = held.shape[1]
        self.value_width = row_format.width if row_format else self.width
        self._unpack: Callable[[Tensor], Any] = row_format.unpack if row_format else lambda rows: rows
        self.row_bytes = self.width * held.element_size()
        self.owned = held[: ownership.count]
        self._part, self._held = part, held
        on_device = held.device.type == part.device.type
        self._on_device = held if on_device else held.new_empty((0, self.width), device=part.device)
        self._on_host = torch.empty((0, self.width), dtype=held.dtype) if on_device else held
        self._slot_of = np.full(ownership.bounds[-1], -1, np.int32)
        self._slot_of[ownership.mine] = np.arange(ownership.count)
        if cached is not None:
            order = np.argsort(cached)
            self.hold(cached, order, RowRequest.send_for(part, cached[order]).pull(held))

    def hold(self, cached: NDArray[np.int32], order: NDArray[np.intp], rows: Tensor) -> None:
        """Fill the room after the owned rows. `rows` are those of `cached[order]`."""
        self._held[self._part.tensor(len(self.owned) + order)] = rows
        self._slot_of[cached] = np.arange(len(self.owned), len(self._held))

    def fetch(self, nodes: NDArray[np.int32]) -> Tensor:
        """The rows of `nodes`, on the device. A collective."""
        with self._part.meter.phase("fetch"):
            slots = self.exact_slots(nodes)
            absent = np.flatnonzero(slots < 0)
            absent = absent[np.argsort(nodes[absent])]
            return self.assemble(slots, absent, RowRequest.send_for(self._part, nodes[absent]).pull(self.owned))

    def owned_rows(self, span: slice) -> Tensor:
        return self._unpack(self.owned[span].to(self._part.device))

    def in_place(self) -> Tensor | None:
        """The owned rows, unless they would have to be unpacked."""
        return self.owned if self.owned.is_floating_point() else None

    def held(self) -> Tensor:
        """The owned rows, and then the cached ones."""
        return self._unpack(self._held.to(self._part.device))

    def tally(self) -> dict[str, NDArray[np.int64]]:
        """What a cache has done in training since the last call. A plain table is none."""
        return {}

    def exact_slots(self, nodes: NDArray[np.int32]) -> NDArray[np.int32]:
        """-1 for a row that must be fetched."""
        return self._slot_of[nodes]

    def assemble(self, slots: NDArray[np.int32], absent: NDArray[np.intp], received: Tensor) -> Tensor:
        """The rows in `slots`, with those `received`, which are on the device, at the places `absent`."""
        part, first_on_host = self._part, len(self._on_device)
        far = np.flatnonzero(slots >= first_on_host) if len(self._on_host) else absent[:0]
        if first_on_host:
            # Other rows first read row 0, which stays in the processor's cache: cheaper than a gather and a scatter.
            near = np.maximum(slots, 0)
            near[far] = 0
            rows = gathered(self._on_device, part.tensor(near))
        else:
            rows = self._on_device.new_empty((len(slots), self.width))
        if len(far):
            staged = staging(part.device, (len(far), self.width), rows.dtype)
            torch.index_select(self._on_host, 0, torch.from_numpy(slots[far] - first_on_host), out=staged)
            rows.index_copy_(0, part.tensor(far), part.copies.upload(staged))
        return self._unpack(rows.index_copy_(0, part.tensor(absent), received) if len(absent) else rows)

"""Carries one layer's rows between ranks along the planned routes, and their gradients back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.distributed.part import Part
from halograph.trainer.full.routing import Crossing, Transfers


@dataclass(frozen=True)
class Hop:
    """This rank's side of some transfers. Rows go in the order of (peer, item)."""

    sent: NDArray[np.int64]  # items
    received: NDArray[np.int64]
    send: list[int]  # rows by peer
    receive: list[int]

    @classmethod
    def of(cls, transfers: Transfers, rank: int, size: int) -> Self:
        def side(mine: NDArray[np.bool_], peers: NDArray[np.int32]) -> tuple[NDArray[np.int64], list[int]]:
            items = transfers.items[mine]
            return items[np.lexsort((items, peers[mine]))], np.bincount(peers[mine], minlength=size).tolist()

        sent, send = side(transfers.senders == rank, transfers.receivers)
        received, receive = side(transfers.receivers == rank, transfers.senders)
        return cls(sent, received, send, receive)


class Halo:
    """Takes a row for each item of `outgoing`, and gives a row for each of `incoming`."""

    def __init__(self, part: Part, crossing: Crossing) -> None:
        self._part = part
        transport = part.transport
        self._collect, self._cross, self._spread = (Hop.of(h, transport.rank, transport.size) for h in crossing.hops)
        self.outgoing = np.concatenate([self._cross.sent, self._collect.sent])
        self.incoming = np.concatenate([self._cross.received, self._spread.received])
        self._collected_into = part.tensor(positions_in(self._cross.sent, self._collect.received))
        self._spread_from = part.tensor(positions_in(self._cross.received, self._spread.sent))

    def start(self, outgoing: Tensor) -> Callable[[], Tensor]:
        """Set the rows off, and return what waits for the incoming ones. Differentiable.

        Autograd undoes operations in reverse order, so whatever is done in between also overlaps in the backward pass.
        """
        trip = _Trip(self)
        token = _Start.apply(outgoing, trip)
        return lambda: _Finish.apply(token, trip)

    def depart(self, outgoing: Tensor) -> Callable[[], Tensor]:
        rows, partial = outgoing.split([len(self._cross.sent), len(self._collect.sent)])
        collected = self._move(partial, self._collect)()
        if len(collected):
            rows = rows.index_add(0, self._collected_into, collected)
        crossing = self._move(rows, self._cross)

        def arrive() -> Tensor:
            crossed = crossing()
            spread = self._move(crossed.index_select(0, self._spread_from), self._spread)()
            return torch.cat([crossed, spread]) if len(spread) else crossed

        return arrive

    def depart_back(self, gradient: Tensor) -> Callable[[], Tensor]:
        """The adjoint of `depart`."""
        rows, spread = gradient.split([len(self._cross.received), len(self._spread.received)])
        returned = self._move(spread, self._spread, back=True)()
        if len(returned):
            rows = rows.index_add(0, self._spread_from, returned)
        crossing = self._move(rows, self._cross, back=True)

        def arrive() -> Tensor:
            crossed = crossing()
            partial = self._move(crossed.index_select(0, self._collected_into), self._collect, back=True)()
            return torch.cat([crossed, partial]) if len(partial) else crossed

        return arrive

    def _move(self, rows: Tensor, hop: Hop, back: bool = False) -> Callable[[], Tensor]:
        if not len(hop.sent) and not len(hop.received):
            return lambda: rows
        send, receive = (hop.receive, hop.send) if back else (hop.send, hop.receive)
        wait = self._part.transport.start_exchange(rows, send, receive)

        def timed() -> Tensor:
            with self._part.meter.phase("fetch"):
                return wait()

        return timed


def positions_in(items: NDArray[np.integer], wanted: NDArray[np.integer]) -> NDArray[np.intp]:
    """Where each of `wanted` stands in `items`, which holds it once."""
    order = np.argsort(items)
    return order[np.searchsorted(items, wanted, sorter=order)]


class _Trip:
    """What the two halves of one exchange share."""

    def __init__(self, halo: Halo) -> None:
        self.halo = halo
        self.pending: list[Callable[[], Tensor]] = []


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outgoing: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        trip.pending.append(trip.halo.depart(outgoing))
        return outgoing.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.pending.pop()(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.pending.pop()().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.trip.pending.append(ctx.trip.halo.depart_back(gradient))
        return gradient.new_empty(0), None

"""Fetches the rows that steps lack, on a channel of its own, while earlier steps compute.

A message costs a processor far more than a few thousand bytes do, so one may serve several steps.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.device import staging
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.type_index import TypeIndex
from halograph.trainer.distributed.typed_table import select_owned

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Request:
    """What one step needs, as both sides know it. The lists go by the other rank."""

    wanted: list[Ids]
    asked: list[Ids]
    bytes_sent: NDArray[np.int64]  # to agree on it


@dataclass(frozen=True, eq=False)
class Delivery:
    """The answer to the requests of some steps."""

    rows: list[Tensor]  # by step, in host memory, ready to be uploaded. In a typed graph flat, type after type
    bytes_sent: NDArray[np.int64]  # [steps, receiving ranks], the requests included
    counts: list[float]  # by owner; in a typed graph, how many of the widest rows take as many bytes
    seconds: dict[int, float]  # until each owner's rows had arrived


class FeatureFetcher:
    """Its methods are collectives, made by one thread. The rows of all types go to a rank in one message."""

    def __init__(
        self, part: Part, owned: Sequence[Tensor], index: TypeIndex | None, rounded: Sequence[bool], waiters: Executor
    ) -> None:
        """`owned` has a table for each node type, in host memory unless this rank is alone. A collective.

        Real numbers to and from the ranks marked `rounded` travel as bfloat16.
        """
        self._part, self._owned, self._index, self._waiters = part, owned, index, waiters
        self._channel = part.transport.side_channel()
        self._widths, self._dtype = np.array([table.shape[1] for table in owned]), owned[0].dtype
        self._wire_types = [torch.bfloat16 if x and self._dtype.is_floating_point else self._dtype for x in rounded]

    def ask(self, wanted: Sequence[Ids]) -> list[Request]:
        """Tell the owners which of their nodes each of some steps needs. Each step's are ascending."""
        channel, steps, ranks = self._channel, len(wanted), self._channel.size
        cuts = np.array([np.searchsorted(nodes, self._part.bounds) for nodes in wanted])
        by_step = [_pieces(nodes, ends[1:]) for nodes, ends in zip(wanted, cuts, strict=True)]
        counts, each = np.diff(cuts), [steps] * ranks
        asked_counts = channel.exchange(torch.from_numpy(counts.T.flatten()), each, each).numpy()
        send, receive = counts.sum(axis=0).tolist(), asked_counts.reshape(ranks, steps).sum(axis=1).tolist()
        ids = _by_rank(by_step)
        asked = _pieces(channel.start_exchange(torch.from_numpy(ids), send, receive)().numpy(), asked_counts.cumsum())
        bytes_sent = counts * ids.itemsize + counts.itemsize * (np.arange(ranks) != channel.rank)
        return [Request(by_step[step], asked[step::steps], bytes_sent[step]) for step in range(steps)]

    def deliver(self, requests: Sequence[Request]) -> Delivery:
        """A message holds its rows type after type, and each type's step after step."""
        wire_types = self._wire_types
        asked, outgoing = self._laid_out([request.asked for request in requests])
        _, incoming = self._laid_out([request.wanted for request in requests])
        elements = incoming.sum(axis=(1, 2))
        rows = staging(self._part.device, int(elements.sum()), self._dtype)
        is_in_order = incoming[0].size == 1 and set(wire_types) == {self._dtype}
        if is_in_order:
            arriving = list(rows.split(elements.tolist()))
        else:
            arriving = [torch.empty(n, dtype=dtype) for n, dtype in zip(elements.tolist(), wire_types, strict=True)]

        seconds: dict[int, float] = {}
        if len(asked) or len(rows):
            seconds = self._channel.timed_swap(self._messages(asked, outgoing), arriving, self._waiters)
        if len(rows) and not is_in_order:
            messages = zip(arriving, incoming, strict=True)
            cells = [message.to(self._dtype).split(sizes.ravel().tolist()) for message, sizes in messages]
            torch.cat(
                [cells[rank][kind * len(requests) + step] for step, kind, rank in np.argwhere(incoming.T)], out=rows
            )

        by_step = list(rows.split(incoming.sum(axis=(0, 1)).tolist()))
        if self._index is None:
            shapes = [(sum(map(len, request.wanted)), int(self._widths[0])) for request in requests]
            by_step = [flat.view(shape) for flat, shape in zip(by_step, shapes, strict=True)]
        row_bytes = outgoing.sum(axis=1).T * [dtype.itemsize for dtype in wire_types]
        bytes_sent = row_bytes + [request.bytes_sent for request in requests]
        return Delivery(by_step, bytes_sent, (elements / self._widths.max(initial=1)).tolist(), seconds)

    def _laid_out(self, by_step: list[list[Ids]]) -> tuple[Ids, NDArray[np.int64]]:
        """The nodes rank after rank, and how many elements their rows have for each of [ranks, types, steps]."""
        nodes, counts = _by_rank(by_step), np.array([[len(piece) for piece in step] for step in by_step]).T
        if self._index is None:
            return nodes, counts[:, None] * self._widths[0]
        kinds = len(self._widths)
        cells = np.repeat(np.arange(counts.size) * kinds, counts.ravel()) + self._index.types[nodes]
        by_type = np.bincount(cells, minlength=counts.size * kinds).reshape(*counts.shape, kinds)
        return nodes, (by_type * self._widths).transpose(0, 2, 1)

    def _messages(self, asked: Ids, sizes: NDArray[np.int64]) -> list[Tensor]:
        if self._index is None:
            by_type = [self._owned[0].index_select(0, torch.from_numpy(asked - self._part.start))]
        else:
            by_type = select_owned(self._owned, self._index, self._channel.rank, asked)
        split = (rows.view(-1).split(each) for rows, each in zip(by_type, sizes.sum(axis=2).T.tolist(), strict=True))
        return [
            (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(dtype)
            for pieces, dtype in zip(zip(*split, strict=True), self._wire_types, strict=True)
        ]


def _pieces(nodes: Ids, ends: NDArray[np.integer]) -> list[Ids]:
    stops = ends.tolist()
    return [nodes[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _by_rank(by_step: list[list[Ids]]) -> Ids:
    return np.concatenate([piece for pieces in zip(*by_step, strict=True) for piece in pieces])

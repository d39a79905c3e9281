"""Fetches the rows that steps lack, on a channel of its own, while earlier steps compute.

A fetch is three exchanges: counts, ids and rows. Each waits for a link's latency, so one fetch may serve several steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.device import HOST, gathered, staging
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.type_index import TypeIndex
from halograph.trainer.distributed.typed_table import select_owned

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Delivery:
    """What one fetch brought."""

    rows: list[Tensor]  # by step, in host memory, ready to be uploaded. In a typed graph flat, type after type
    bytes_sent: NDArray[np.int64]  # [steps, receiving ranks]
    counts: list[float]  # by owner; in a typed graph, how many of the widest rows take as many bytes
    seconds: dict[int, float]  # until each owner's rows had arrived


class FeatureFetcher:
    """The rows of all types go to a rank in one message: type after type, and each type's step after step."""

    def __init__(self, part: Part, owned: Sequence[Tensor], index: TypeIndex | None, rounded: Sequence[bool]) -> None:
        """`owned` has a table for each node type, in host memory unless this rank is alone.

        Real numbers to and from the ranks marked `rounded` travel as bfloat16.
        """
        self._part, self._owned, self._index = part, owned, index
        self._channel = part.transport.side_channel()
        self._widths, self._dtype = np.array([table.shape[1] for table in owned]), owned[0].dtype
        self._wire_types = [torch.bfloat16 if x and self._dtype.is_floating_point else self._dtype for x in rounded]

    def fetch(self, by_step: Sequence[Ids]) -> Delivery:
        """The rows that each of some steps wants, in ascending order. A collective, made by one thread."""
        channel, ranks = self._channel, self._channel.size
        pieces = [np.split(nodes, np.searchsorted(nodes, self._part.bounds[1:-1])) for nodes in by_step]
        wanted = np.concatenate([piece for of_owner in zip(*pieces, strict=True) for piece in of_owner])
        counts = np.array([[len(piece) for piece in of_step] for of_step in pieces]).T.copy()  # [ranks, steps]
        asked_counts = channel.exchange(torch.from_numpy(counts), [1] * ranks, [1] * ranks).numpy()
        send, receive = counts.sum(axis=1).tolist(), asked_counts.sum(axis=1).tolist()
        asked = channel.exchange(torch.from_numpy(wanted), send, receive).numpy()

        outgoing, incoming = self._elements(asked, asked_counts), self._elements(wanted, counts)
        rows, seconds = staging(self._part.device, int(incoming.sum()), self._dtype), {}
        if len(asked) or len(wanted):
            seconds = self._swap(self._messages(asked, outgoing), incoming, rows)
        steps_rows = list(rows.split(incoming.sum(axis=(0, 1)).tolist()))
        if self._index is None:
            width = int(self._widths[0])
            steps_rows = [flat.view(len(nodes), width) for flat, nodes in zip(steps_rows, by_step, strict=True)]

        request_bytes = counts.T * wanted.itemsize + counts.itemsize * (np.arange(ranks) != channel.rank)
        row_bytes = outgoing.sum(axis=1).T * [dtype.itemsize for dtype in self._wire_types]
        widest_rows = incoming.sum(axis=(1, 2)) / self._widths.max(initial=1)
        return Delivery(steps_rows, request_bytes + row_bytes, widest_rows.tolist(), seconds)

    def _elements(self, nodes: Ids, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """[ranks, types, steps]: those in the rows of `nodes`, of which each [rank, step] in turn has `counts`."""
        if self._index is None:
            return counts[:, None] * self._widths[0]
        kinds = len(self._widths)
        cells = np.repeat(np.arange(counts.size) * kinds, counts.ravel()) + self._index.types[nodes]
        by_type = np.bincount(cells, minlength=counts.size * kinds).reshape(*counts.shape, kinds)
        return (by_type * self._widths).transpose(0, 2, 1)

    def _messages(self, asked: Ids, elements: NDArray[np.int64]) -> list[Tensor]:
        if self._index is None:
            by_type = [gathered(self._owned[0], torch.from_numpy(asked - self._part.start))]
        else:
            by_type = select_owned(self._owned, self._index, self._channel.rank, asked)
        sizes = elements.sum(axis=2).T.tolist()
        by_rank = zip(*(rows.view(-1).split(each) for rows, each in zip(by_type, sizes, strict=True)), strict=True)
        return [
            (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(dtype)
            for pieces, dtype in zip(by_rank, self._wire_types, strict=True)
        ]

    def _swap(self, messages: list[Tensor], elements: NDArray[np.int64], rows: Tensor) -> dict[int, float]:
        """Fills `rows` step after step, and within a step type after type."""
        sizes = elements.sum(axis=(1, 2)).tolist()
        if elements[0].size == 1 and set(self._wire_types) == {self._dtype}:
            return self._channel.timed_swap(messages, rows.split(sizes))
        arriving = [staging(HOST, size, dtype) for size, dtype in zip(sizes, self._wire_types, strict=True)]
        seconds = self._channel.timed_swap(messages, arriving)
        cells = [x.to(self._dtype).split(each.ravel().tolist()) for x, each in zip(arriving, elements, strict=True)]
        if len(rows):
            steps = elements.shape[2]
            torch.cat([cells[rank][kind * steps + step] for step, kind, rank in np.argwhere(elements.T)], out=rows)
        return seconds

"""Fetches the rows that a step lacks, on a channel of its own, while earlier steps compute."""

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
from halograph.trainer.distributed.typed_table import Packing, rows_in, select_owned


@dataclass(frozen=True, eq=False)
class FetchedRows:
    rows: Tensor  # in host memory, ready to be uploaded. In a typed graph they are flat, type after type
    counts: Sequence[float]  # by owner; in a typed graph, how many of the widest rows take as many bytes
    seconds: dict[int, float]  # until each owner's rows had arrived
    bytes_sent: NDArray[np.int64]  # by receiving rank


class FeatureFetcher:
    def __init__(self, part: Part, owned: Tensor, rounded: tuple[bool, ...], waiters: Executor) -> None:
        """Rows to and from the ranks marked `rounded` travel as bfloat16. A collective.

        `owned` is in host memory, unless this rank is alone.
        """
        self._part, self._owned, self._waiters = part, owned, waiters
        self._channel = part.transport.side_channel()
        self._types = [torch.bfloat16 if lossy else owned.dtype for lossy in rounded]

    def fetch(self, wanted: NDArray[np.int32]) -> FetchedRows:
        """The rows of `wanted`, which is ascending. A collective, made by one thread."""
        part, channel = self._part, self._channel
        channel.bytes_to[:] = 0
        counts = part.count_by_owner(wanted)
        rows = staging(part.device, (len(wanted), self._owned.shape[1]), self._owned.dtype)
        if channel.size == 1:
            return FetchedRows(rows, counts, {}, channel.bytes_to.copy())
        asked_counts = channel.exchange_counts(counts)
        asked = channel.exchange(torch.from_numpy(wanted), counts, asked_counts)
        sent = self._owned.index_select(0, asked - part.start).split(asked_counts)
        places = rows.split(counts)
        arriving = [
            place if dtype == rows.dtype else torch.empty_like(place, dtype=dtype)
            for place, dtype in zip(places, self._types, strict=True)
        ]
        leaving = [piece.to(dtype) for piece, dtype in zip(sent, self._types, strict=True)]
        seconds = channel.timed_swap(leaving, arriving, self._waiters)
        for place, piece in zip(places, arriving, strict=True):
            if piece is not place:
                place.copy_(piece)
        return FetchedRows(rows, counts, seconds, channel.bytes_to.copy())


class TypedFetcher:
    """A `FeatureFetcher` for a typed graph. The rows of all types go to a rank in one message."""

    def __init__(
        self, part: Part, index: TypeIndex, owned: Sequence[Tensor], rounded: tuple[bool, ...], waiters: Executor
    ) -> None:
        self._part, self._index, self._owned, self._waiters = part, index, owned, waiters
        self._channel = part.transport.side_channel()
        self._widths, self._dtype = [table.shape[1] for table in owned], owned[0].dtype
        self._wire_types = [torch.bfloat16 if lossy else self._dtype for lossy in rounded]

    def fetch(self, wanted: NDArray[np.int32]) -> FetchedRows:
        part, index, channel = self._part, self._index, self._channel
        channel.bytes_to[:] = 0
        counts = part.count_by_owner(wanted)
        if channel.size == 1:
            return FetchedRows(torch.empty(0, dtype=self._dtype), counts, {}, channel.bytes_to.copy())
        asked_counts = channel.exchange_counts(counts)
        asked = channel.exchange(torch.from_numpy(wanted), counts, asked_counts).numpy()
        outgoing = Packing(index.types[asked], asked_counts, self._widths)
        incoming = Packing(index.types[wanted], counts, self._widths)
        sent = outgoing.by_rank(select_owned(self._owned, index, channel.rank, asked))
        leaving = [torch.cat(pieces).to(dtype) for pieces, dtype in zip(sent, self._wire_types, strict=True)]
        arriving = [torch.empty(n, dtype=dtype) for n, dtype in zip(incoming.elements, self._wire_types, strict=True)]
        seconds = channel.timed_swap(leaving, arriving, self._waiters)

        rows = staging(part.device, sum(incoming.elements), self._dtype)
        by_owner = incoming.by_rank(rows_in(rows, index.split(wanted), self._widths))
        for places, message in zip(by_owner, arriving, strict=True):
            for place, piece in zip(places, message.split([len(place) for place in places]), strict=True):
                place.copy_(piece)
        widest = max(*self._widths, 1)
        return FetchedRows(rows, [size / widest for size in incoming.elements], seconds, channel.bytes_to.copy())

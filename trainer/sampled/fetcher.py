"""Fetches the rows that a step lacks, on a channel of its own, while earlier steps compute."""

from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.device import staging
from halograph.trainer.distributed.part import Part


@dataclass(frozen=True, eq=False)
class FetchedRows:
    rows: Tensor  # in host memory, ready to be uploaded
    counts: list[int]  # by owner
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

"""Rows of features in an exact compact form, for the CPU: the set entries of each row, or a bit for each column.

They stand for a constant matrix [rows, width] of `dtype`, which `dense()` writes out. The layers take them in place of x.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import checks, hashing, indexing
from halograph.kernels.backend import accumulation_dtype


class _Rows:
    """As much of a tensor's interface as the layers and the trainer use."""

    width: int
    dtype: torch.dtype
    scale: Tensor | None

    device = torch.device("cpu")
    requires_grad = False

    def __len__(self) -> int:
        raise NotImplementedError

    def dense(self) -> Tensor:
        raise NotImplementedError

    def _without(self, mask: hashing.Mask) -> Self:
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.width))

    def dim(self) -> int:
        return 2

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """self.dense() @ weight.T + bias, with gradients for the weight and the bias."""
        return torch.nn.functional.linear(self.dense(), weight, bias)

    def dropped(self, keys: Tensor, rate: float, stream: int) -> Self:
        """The rows of `halograph.kernels.noise.dropout(self.dense(), keys, rate, stream)`."""
        keys = checks.keys(keys, len(self), "row", self.device)
        rate, stream = checks.probability("rate", rate), checks.stream(stream)
        return self if rate == 0 else self._without(hashing.feature_mask(keys, rate, stream))

    def _scale_at(self, rows: slice | Tensor) -> Tensor | None:
        return None if self.scale is None else self.scale[rows]

    def _times(self, values: Tensor | None, factor: float) -> Tensor:
        """Rounded as dropout rounds. None stands for a one in each row."""
        values = torch.ones(len(self), dtype=self.dtype) if values is None else values.to(self.dtype)
        return (values.to(accumulation_dtype(self.dtype)) * factor).to(self.dtype)


@dataclass(frozen=True, eq=False)
class SparseRows(_Rows):
    """Row i has `values[s] * scale[i]` in column `columns[s]`, for s from `offsets[i]` up to `offsets[i + 1]`.

    A row's columns may come in any order. One that is listed twice gets the sum.
    """

    offsets: Tensor  # int64[rows + 1], from 0
    columns: Tensor  # int32[entries]
    values: Tensor | None  # [entries]; None for ones
    width: int
    dtype: torch.dtype
    scale: Tensor | None = None  # [rows]

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __getitem__(self, rows: slice) -> SparseRows:
        start, stop = _bounds(rows, len(self))
        if stop - start == len(self):
            return self
        first, last = int(self.offsets[start]), int(self.offsets[stop])
        return self._part(self.offsets[start : stop + 1] - first, slice(first, last), slice(start, stop))

    def index_select(self, dim: int, index: Tensor) -> SparseRows:
        _check_dim(dim)
        starts, counts = self.offsets[:-1].index_select(0, index), self.offsets.diff().index_select(0, index)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        slots = (starts - offsets[:-1]).repeat_interleave(counts)
        return self._part(offsets, slots + torch.arange(len(slots)), index)

    def _part(self, offsets: Tensor, slots: slice | Tensor, rows: slice | Tensor) -> SparseRows:
        values = None if self.values is None else self.values[slots]
        return SparseRows(offsets, self.columns[slots], values, self.width, self.dtype, self._scale_at(rows))

    def _entries(self, rows: Tensor) -> Tensor:
        values = torch.ones(len(rows), dtype=self.dtype) if self.values is None else self.values.to(self.dtype)
        return values if self.scale is None else values * self.scale.to(self.dtype)[rows]

    def dense(self) -> Tensor:
        rows = indexing.slot_rows(self.offsets, len(self.columns))
        out = torch.zeros(self.shape, dtype=self.dtype)
        return out.index_put_((rows, self.columns.long()), self._entries(rows), accumulate=True)

    def _without(self, mask: hashing.Mask) -> SparseRows:
        rows = indexing.slot_rows(self.offsets, len(self.columns))
        kept = hashing.draw(mask.first[rows], mask.second[rows], self.columns) >= mask.threshold
        offsets = torch.nn.functional.pad(kept.cumsum(0), (1, 0))[self.offsets]
        values = self._times(self._entries(rows)[kept], mask.scale)
        return SparseRows(offsets, self.columns[kept], values, self.width, self.dtype)


@dataclass(frozen=True, eq=False)
class BitRows(_Rows):
    """Row i has `scale[i]` in column c if bit c % 8 of `bits[i, c // 8]` is set. Bits past the width mean nothing."""

    bits: Tensor  # uint8[rows, ceil(width / 8)]
    width: int
    dtype: torch.dtype
    scale: Tensor | None = None  # [rows]; None for ones

    def __len__(self) -> int:
        return self.bits.shape[0]

    def __getitem__(self, rows: slice) -> BitRows:
        start, stop = _bounds(rows, len(self))
        if stop - start == len(self):
            return self
        return replace(self, bits=self.bits[start:stop], scale=self._scale_at(slice(start, stop)))

    def index_select(self, dim: int, index: Tensor) -> BitRows:
        _check_dim(dim)
        return replace(self, bits=self.bits.index_select(0, index), scale=self._scale_at(index))

    def _is_set(self) -> Tensor:
        return torch.from_numpy(np.unpackbits(self.bits.numpy(), axis=1, count=self.width, bitorder="little"))

    def dense(self) -> Tensor:
        out = self._is_set().to(self.dtype)
        return out if self.scale is None else out.mul_(self.scale.to(self.dtype)[:, None])

    def _without(self, mask: hashing.Mask) -> BitRows:
        draws = hashing.draw(mask.first[:, None], mask.second[:, None], torch.arange(self.width, dtype=torch.int32))
        bits = np.packbits((self._is_set().bool() & (draws >= mask.threshold)).numpy(), axis=1, bitorder="little")
        return replace(self, bits=torch.from_numpy(bits), scale=self._times(self.scale, mask.scale))


CompactRows = SparseRows | BitRows


def _bounds(rows: slice, count: int) -> tuple[int, int]:
    if not isinstance(rows, slice) or rows.step not in (None, 1):
        raise TypeError(f"compact rows take a slice without a step, not {rows!r}: use index_select(0, index)")
    start, stop, _ = rows.indices(count)
    return start, max(start, stop)


def _check_dim(dim: int) -> None:
    if dim != 0:
        raise ValueError(f"compact rows are selected by row (dim=0), not along dim={dim}: use dense() first")

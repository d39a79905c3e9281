"""Rows of features in an exact compact form, for the CPU: the set entries of each row, or a bit for each column.

They stand for a constant matrix [rows, width] of `dtype`. `dense()` writes it out in plain torch, and is the
specification of everything else here. The layers take such rows in place of x.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import checks, dense, hashing, indexing
from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.tensors import is_plain, packed

# Shares of a matrix's entries that are set. With more, the product of a list loses to the other way.
LIST_BEATS_BITS = 0.05
LIST_BEATS_DENSE = 0.3


class _Rows(ABC):
    """As much of a tensor's interface as the layers and the trainer use."""

    width: int
    dtype: torch.dtype
    scale: Tensor | None

    device = torch.device("cpu")
    requires_grad = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def dense(self) -> Tensor: ...

    @abstractmethod
    def _for_products(self) -> _Rows | None:
        """The form that multiplies fastest, or None if that is the dense one."""

    @abstractmethod
    def _arguments(self, real: torch.dtype) -> tuple[tuple[int, ...], Any]:
        """The kernels' `Compact`, and the tensors to keep alive while they run."""

    @abstractmethod
    def _without(self, mask: hashing.Mask, spared: Tensor | None) -> CompactRows: ...

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.width))

    def dim(self) -> int:
        return 2

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """self.dense() @ weight.T + bias, with gradients for the weight and the bias."""
        if weight.dim() != 2 or weight.shape[1] != self.width:
            raise ValueError(f"the weight must have shape [outputs, {self.width}], not {list(weight.shape)}")
        parameters = [weight] if bias is None else [weight, bias]
        is_cast = torch.is_autocast_enabled("cpu") and self.dtype != torch.float64
        dtypes = {torch.get_autocast_dtype("cpu")} if is_cast else {each.dtype for each in parameters}
        is_native = dtypes == {self.dtype} and all(each.is_cpu and is_plain(each) for each in parameters)
        rows = self._for_products() if is_native and len(self) and weight.numel() else None
        if rows is None:
            return dense.linear(self.dense(), weight, bias)
        # As in torch, 16-bit rows meet weights that are rounded to 16 bits, and sums have 32.
        real = accumulation_dtype(self.dtype)
        return _Product.apply(rows, *(each.to(self.dtype).to(real).contiguous() for each in parameters)).to(self.dtype)

    def dropped(self, keys: Tensor, rate: float, stream: int, spared: Tensor | None = None) -> CompactRows:
        """The rows of `kernels.noise.dropout(self.dense(), keys, rate, stream)`, but for the columns `spared`."""
        keys = checks.keys(keys, len(self), "row", self.device)
        rate, stream = checks.probability("rate", rate), checks.stream(stream)
        if rate == 0:
            assert is_compact(self)
            return self
        return self._without(hashing.feature_mask(keys, rate, stream), spared)

    def _scale_at(self, rows: slice | Tensor) -> Tensor | None:
        return None if self.scale is None else self.scale[rows]

    def _as(self, real: torch.dtype, values: Tensor | None) -> Tensor | None:
        return None if values is None else values.to(self.dtype).to(real).contiguous()

    def _kept(self, values: Tensor | None, mask: hashing.Mask) -> Tensor:
        """Scaled up, and rounded as dropout rounds. None stands for a one in each row."""
        values = torch.ones(len(self), dtype=self.dtype) if values is None else values.to(self.dtype)
        return (values.to(accumulation_dtype(self.dtype)) * mask.scale).to(self.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: _Rows, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        real, outputs, ctx.rows = weight.dtype, len(weight), rows
        (x, _alive), out = rows._arguments(real), native.empty(real, len(rows), outputs)
        inputs = address(weight, real, outputs, rows.width), address(bias, real, outputs)
        native.load().project_compact(native.run(real), x, outputs, *inputs, out.data_ptr())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, (_, needs_weight, *needs_bias), grad = ctx.rows, ctx.needs_input_grad, packed(grad)
        real, outputs, d_weight = grad.dtype, grad.shape[1], None
        if needs_weight and torch.is_grad_enabled():  # a second derivative may follow
            d_weight = grad.T @ rows.dense().to(real)
        elif needs_weight:
            (x, _alive), d_weight = rows._arguments(real), native.empty(real, outputs, rows.width)
            start = address(grad, real, len(rows), outputs)
            native.load().sum_outer_compact(native.run(real), x, outputs, start, d_weight.data_ptr())
        return None, d_weight, *(dense.sum_rows(grad, real) if is_needed else None for is_needed in needs_bias)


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

    def _pattern(self) -> tuple[Tensor, Tensor]:
        """The offsets and columns, checked: the kernels index memory by them."""
        offsets, columns = self.offsets.contiguous(), self.columns.contiguous()
        if not native.load().is_pattern(native.rows(offsets, columns), len(columns), self.width):
            checks.compressed_rows(offsets, columns)
            wrong = int(columns[(columns < 0) | (columns >= self.width)][0])
            raise IndexError(f"sparse rows of width {self.width} have an entry in column {wrong}")
        return offsets, columns

    def _entries(self) -> Tensor:
        count = len(self.columns)
        values = torch.ones(count, dtype=self.dtype) if self.values is None else self.values.to(self.dtype)
        if self.scale is None:
            return values
        return values * self.scale.to(self.dtype).repeat_interleave(self.offsets.diff(), output_size=count)

    def dense(self) -> Tensor:
        offsets, columns = self._pattern()
        places = indexing.slot_rows(offsets, len(columns)).mul_(self.width).add_(columns)
        out = torch.zeros(self.shape, dtype=self.dtype)
        out.view(-1).index_add_(0, places, self._entries())
        return out

    def _for_products(self) -> SparseRows | None:
        return self if len(self.columns) <= LIST_BEATS_DENSE * len(self) * self.width else None

    def _arguments(self, real: torch.dtype) -> tuple[tuple[int, ...], Any]:
        (offsets, columns), values, scale = self._pattern(), self._as(real, self.values), self._as(real, self.scale)
        factors = address(values, real, len(columns)), address(scale, real, len(self))
        arguments = (len(self), self.width, 0, 0, offsets.data_ptr(), columns.data_ptr(), *factors)
        return arguments, (offsets, columns, values, scale)

    def _without(self, mask: hashing.Mask, spared: Tensor | None) -> SparseRows:
        rows, count, is_uniform = len(self), len(self.columns), self.values is None and spared is None
        offsets, columns = native.empty(torch.int64, rows + 1), native.empty(torch.int32, count)
        slots = native.empty(torch.int64, 0 if is_uniform else count)
        (x, _alive), words = self._arguments(accumulation_dtype(self.dtype)), native.MaskWords(mask)
        kept = offsets.data_ptr(), columns.data_ptr(), 0 if is_uniform else slots.data_ptr()
        native.load().drop_entries(native.run(torch.float32), x, words.arguments(rows, rows), kept)
        left = int(offsets[-1])
        if is_uniform:
            return SparseRows(offsets, columns[:left], None, self.width, self.dtype, self._kept(self.scale, mask))
        entries, slots = self._entries(), slots[:left]
        if spared is None:
            values = self._kept(entries.index_select(0, slots), mask)
            return SparseRows(offsets, columns[:left], values, self.width, self.dtype)
        stays = torch.zeros(self.width, dtype=torch.bool).index_fill_(0, spared, True).index_select(0, self.columns)
        values = torch.where(stays, entries, self._kept(entries, mask))
        slots = stays.index_fill_(0, slots, True).nonzero().flatten()
        columns, values = self.columns.index_select(0, slots), values.index_select(0, slots)
        return SparseRows(torch.searchsorted(slots, self.offsets.contiguous()), columns, values, self.width, self.dtype)


@dataclass(frozen=True, eq=False)
class BitRows(_Rows):
    """Row i has `scale[i]` in column c if bit c % 8 of `bits[i, c // 8]` is set. Bits past the width mean nothing."""

    bits: Tensor  # uint8[rows, ceil(width / 8)]; it may be some columns of a wider table
    width: int
    dtype: torch.dtype
    scale: Tensor | None = None  # [rows]; None for ones

    def __post_init__(self) -> None:
        row_bytes = -(-self.width // 8)
        if self.bits.dtype != torch.uint8 or self.bits.shape[1:] != (row_bytes,) or not self.bits.is_cpu:
            raise ValueError(
                f"rows of {self.width} bits must be uint8 [rows, {row_bytes}] on the CPU, "
                f"not {self.bits.dtype} {list(self.bits.shape)} on {self.bits.device}"
            )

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

    def dense(self) -> Tensor:
        is_set = np.unpackbits(self.bits.numpy(), axis=1, count=self.width, bitorder="little")
        out = torch.from_numpy(is_set).to(self.dtype)
        return out if self.scale is None else out.mul_(self.scale.to(self.dtype)[:, None])

    def _arguments(self, real: torch.dtype) -> tuple[tuple[int, ...], Any]:
        bits, scale = self.bits, self._as(real, self.scale)
        bits = bits if bits.stride(1) == 1 and is_plain(bits) else packed(bits)
        arguments = (len(self), self.width, bits.data_ptr(), bits.stride(0), 0, 0, 0, address(scale, real, len(self)))
        return arguments, (bits, scale)

    def _as_list(self, most: float) -> SparseRows | None:
        """None if more than this share of the bits is set."""
        run, (x, _alive) = native.run(torch.float32), self._arguments(accumulation_dtype(self.dtype))
        offsets = native.empty(torch.int64, len(self) + 1)
        native.load().count_bits(run, x, offsets.data_ptr())
        if (count := int(offsets[-1])) > most * len(self) * self.width:
            return None
        columns = native.empty(torch.int32, count)
        native.load().list_bits(run, x, columns.data_ptr())
        return SparseRows(offsets, columns, None, self.width, self.dtype, self.scale)

    @cached_property
    def _short_list(self) -> SparseRows | None:
        with torch.inference_mode(False):
            return self._as_list(LIST_BEATS_BITS)

    def _for_products(self) -> CompactRows:
        return self if self._short_list is None else self._short_list

    def _without(self, mask: hashing.Mask, spared: Tensor | None) -> CompactRows:
        listed = self._short_list if spared is None else self._as_list(1)  # bits cannot hold two values in a row
        if listed is not None:
            return listed._without(mask, spared)
        (x, _alive), words = self._arguments(accumulation_dtype(self.dtype)), native.MaskWords(mask)
        bits = native.empty(torch.uint8, *self.bits.shape)
        native.load().drop_bits(native.run(torch.float32), x, words.arguments(len(self), len(self)), bits.data_ptr())
        return replace(self, bits=bits, scale=self._kept(self.scale, mask))


CompactRows = SparseRows | BitRows


def is_compact(x: object) -> TypeGuard[CompactRows]:
    return isinstance(x, _Rows)


def _bounds(rows: slice, count: int) -> tuple[int, int]:
    if not isinstance(rows, slice) or rows.step not in (None, 1):
        raise TypeError(f"compact rows take a slice without a step, not {rows!r}: use index_select(0, index)")
    start, stop, _ = rows.indices(count)
    return start, max(start, stop)


def _check_dim(dim: int) -> None:
    if dim != 0:
        raise ValueError(f"compact rows are selected by row (dim=0), not along dim={dim}: use dense() first")

"""A node table's rows as they are held, cached and sent, and the way back to what the model takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.kernels.compact import BitRows, CompactRows, SparseRows
from halograph.kernels.cpu import native
from halograph.storage.inputs.passes import Rows
from halograph.storage.model import ModelCard
from halograph.storage.transform import row_divisors
from halograph.trainer import _packing  # type: ignore[attr-defined]
from halograph.trainer.distributed.part import Part
from halograph.trainer.features.device_unpacking import DeviceUnpacker
from halograph.trainer.features.layout import Form, Layout, form_of
from halograph.trainer.features.survey import layouts_of

InputRows = Tensor | CompactRows
CAST_AT_ONCE = 1 << 16  # values that pass through float32 on their way to another precision: they stay in the cache


class RowFormat(ABC):
    width: int  # of the model's rows
    stored_width: int
    stored_dtype: torch.dtype

    @abstractmethod
    def pack(self, raw: Rows) -> Tensor:
        """Raw rows, coded and as they are stored, in host memory."""

    @abstractmethod
    def unpack(self, stored: Tensor) -> InputRows:
        """On the device that they are on."""


def row_formats(part: Part, card: ModelCard) -> list[RowFormat]:
    """One for each node table. They share a dtype, as the rows of all types travel in one message."""
    layouts, dtype = layouts_of(part.stored, card, part.transport.events.advance), getattr(torch, card.precision)
    formats: list[RowFormat] = []
    for kind, (layout, width) in enumerate(zip(layouts, card.feature_widths, strict=True)):
        transform = card.node_transforms[kind]
        if layout:
            encode = transform.bind_undivided(part.stored.node_tables[kind])
            formats.append(PackedFormat(encode, layout, dtype, form_of(layout, card), part.device))
        else:
            encode = transform.bind(part.stored.node_tables[kind]) if width else lambda raw: raw[:, :0]
            formats.append(DenseFormat(encode, width, dtype, torch.uint8 if any(layouts) else dtype))
    return formats


class DenseFormat(RowFormat):
    def __init__(
        self, encode: Callable[[Rows], Rows], width: int, dtype: torch.dtype, stored_dtype: torch.dtype
    ) -> None:
        self._encode, self._dtype = encode, dtype
        self.width, self.stored_dtype = width, stored_dtype
        self.stored_width = width * dtype.itemsize // stored_dtype.itemsize

    def pack(self, raw: Rows) -> Tensor:
        encoded = torch.from_numpy(np.require(self._encode(raw), requirements=["C", "W"])).to(self._dtype)
        _check_range(encoded)
        return encoded.view(self.stored_dtype)

    def unpack(self, stored: Tensor) -> Tensor:
        if stored.dtype == self._dtype:
            return stored
        if not stored.numel():  # which torch may refuse to view
            return stored.new_empty((len(stored), self.width), dtype=self._dtype)
        return stored.view(self._dtype)


class PackedFormat(RowFormat):
    """`encode` gives rows that are yet to be divided. A GPU gets dense rows, whatever the `form`."""

    stored_dtype = torch.uint8

    def __init__(
        self, encode: Callable[[Rows], Rows], layout: Layout, dtype: torch.dtype, form: Form, device: torch.device
    ) -> None:
        self._encode, self._layout, self._dtype = encode, layout, dtype
        self.width, self.stored_width = len(layout.kinds), layout.row_bytes
        sizes = layout.steps, layout.entries, layout.value_bytes
        self._packer = _packing.Packer(layout.kinds, layout.starts, layout.palette, layout.divides, *sizes)
        self._form, self._on_gpu = form, DeviceUnpacker(layout, dtype, device) if is_gpu(device) else None

    def pack(self, raw: Rows) -> Tensor:
        rows = np.ascontiguousarray(self._encode(raw))
        divisors = row_divisors(rows)[:, 0] if self._layout.divides else np.empty(0, np.float32)
        if self._dtype == torch.float16 and not self._layout.divides:
            _check_range(torch.tensor([rows.min(initial=0), rows.max(initial=0)], dtype=self._dtype))
        packed = np.empty((len(rows), self.stored_width), np.uint8)
        self._packer.pack(rows.view(np.uint32), divisors, packed)
        return torch.from_numpy(packed)

    def unpack(self, stored: Tensor) -> InputRows:
        if self._on_gpu:
            return self._on_gpu(stored)
        if self._form == "dense":
            return self._dense(stored)
        return self._bits(stored) if self._form == "bits" else self._sparse(stored)

    def _dense(self, stored: Tensor) -> Tensor:
        packed, rows = stored.numpy(), native.empty(self._dtype, len(stored), self.width)
        if self._dtype == torch.float32:
            self._packer.unpack(packed, rows.numpy())
            return rows
        step = max(CAST_AT_ONCE // self.width, 1)
        room = np.empty((min(step, len(packed)), self.width), np.float32)
        for start in range(0, len(packed), step):
            floats = room[: len(packed) - start]
            self._packer.unpack(packed[start : start + step], floats)
            rows[start : start + step] = torch.from_numpy(floats)
        return rows

    def _sparse(self, stored: Tensor) -> SparseRows:
        packed, offsets = stored.numpy(), np.empty(len(stored) + 1, np.int64)
        self._packer.count_entries(packed, offsets)
        are_ones = self._layout.is_binary and not self._layout.divides
        columns, values = np.empty(offsets[-1], np.int32), np.empty(0 if are_ones else offsets[-1], np.float32)
        self._packer.unpack_entries(packed, columns, values)
        given = None if are_ones else torch.from_numpy(values).to(self._dtype)
        return SparseRows(torch.from_numpy(offsets), torch.from_numpy(columns), given, self.width, self._dtype)

    def _bits(self, stored: Tensor) -> BitRows:
        if not self._layout.divides:
            return BitRows(stored, self.width, self._dtype)
        divisors = np.frombuffer(stored.numpy()[:, :4].tobytes(), np.float32)
        return BitRows(stored[:, 4:], self.width, self._dtype, torch.from_numpy(1 / divisors).to(self._dtype))


def _check_range(values: Tensor) -> None:
    if values.dtype == torch.float16 and not values.isfinite().all():
        raise OverflowError("a feature is too large for float16. Set data.normalize, or use bfloat16")

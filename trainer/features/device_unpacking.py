"""Unpacks compact rows in plain torch, for a GPU. No shape depends on a value, so the host never waits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.device import upload
from halograph.trainer.features.layout import CODE, FLAG, REAL, SKIP, Layout

VALUES_AT_ONCE = 1 << 22  # each takes up to 20 bytes on the way


class DeviceUnpacker:
    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        def tensor(array: NDArray[np.generic]) -> Tensor:
            return upload(torch.from_numpy(np.array(array)), device)

        self._layout, self._dtype, self._width = layout, dtype, len(layout.kinds)
        self._reals, self._codes, self._flags = (tensor(layout.columns(kind)) for kind in (REAL, CODE, FLAG))
        self._starts = tensor(layout.starts.astype(np.int64))
        # Steps that list nothing go to a spare column after the last, whose palette is all zeros.
        self._palette = tensor(np.pad(layout.palette, (0, 256)).view(np.float32))
        self._masks = tensor(np.uint8(1) << np.arange(8, dtype=np.uint8))

    def __call__(self, stored: Tensor) -> Tensor:
        out = stored.new_empty((len(stored), self._width), dtype=self._dtype)
        step = max(VALUES_AT_ONCE // self._width, 1)
        for start in range(0, len(stored), step):
            out[start : start + step].copy_(self._rows(stored[start : start + step]))
        return out

    def _rows(self, stored: Tensor) -> Tensor:
        divisors, reals, codes, flags, steps, values = stored.split(list(self._layout.part_bytes), dim=1)
        rows = stored.new_zeros((len(stored), self._width + 1), dtype=torch.float32)
        if reals.shape[1]:
            rows.index_copy_(1, self._reals, _floats(reals))
        if codes.shape[1]:
            rows.index_copy_(1, self._codes, self._values(self._codes, codes))
        if flags.shape[1]:
            bits = (flags[:, :, None] & self._masks).flatten(1)[:, : len(self._flags)] != 0
            rows.index_copy_(1, self._flags, self._values(self._flags, bits))
        if self._layout.entries:
            rows.scatter_(1, *self._listed(steps, values))
        return rows[:, :-1] / _floats(divisors) if self._layout.divides else rows[:, :-1]

    def _listed(self, steps: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """A column and a value for each step."""
        is_entry = (steps != 0) & (steps != SKIP)
        columns = (steps.clamp(max=SKIP - 1).cumsum(1) - 1).masked_fill(~is_entry, self._width)
        if not self._layout.value_bytes:
            return columns, self._values(columns, is_entry)
        places = (is_entry.cumsum(1) - 1).clamp(min=0)
        if self._layout.value_bytes == 1:
            return columns, self._values(columns, values.gather(1, places))
        return columns, _floats(values).gather(1, places)

    def _values(self, columns: Tensor, codes: Tensor) -> Tensor:
        return self._palette.take(self._starts.take(columns) + codes)


def _floats(part: Tensor) -> Tensor:
    """From a copy, as a part need not start on a multiple of four bytes."""
    return part.new_empty(part.shape).copy_(part).view(torch.float32)

# mypy: allow-untyped-defs
"""Dropout, and the hash of `halograph.kernels.hashing` in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import kernel, launch, power_of_two, wide_type
from halograph.kernels.hashing import Mask

_ELEMENTS = 1024  # for each program: 8 a thread


@triton.jit
def is_kept(first, second, counter, threshold):
    x = first.to(tl.uint32, bitcast=True) + counter.to(tl.uint32, bitcast=True) * 0x9E3779B9
    x = (x ^ (x >> 17)) * 0xED5AD4BB
    x = x ^ second.to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 11)) * 0xAC4C1B51
    x = (x ^ (x >> 15)) * 0x31848BAB
    return (x >> 8).to(tl.int32, bitcast=True) >= threshold


@triton.jit
def edge_factors(first, second, threshold, scale, j, has_j, i, has_i, head, WIDE: tl.constexpr):
    """0 or `scale` for the edges from sources j to destinations i; 1 without a mask."""
    if first is not None:
        kept = is_kept(tl.load(first + j, has_j, 0), tl.load(second + i, has_i, 0), head, threshold)
        factors = tl.where(kept, tl.full((), scale, WIDE), 0.0)
    else:
        factors = tl.full((), 1.0, WIDE)
    return factors


def mask_arguments(mask: Mask | None) -> tuple[Tensor | None, Tensor | None, int, float]:
    """The kernels' `first, second, threshold, scale`. They declare the scale float64, or Triton would round it."""
    if mask is None:
        return None, None, 0, 1.0
    return mask.first.contiguous(), mask.second.contiguous(), mask.threshold, float(mask.scale)


@kernel
def _dropout(
    x, out, num_rows, first, second, threshold, scale: tl.float64,
    PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // PARTS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = row < num_rows
    live = exists & (channel < WIDTH)
    kept = is_kept(tl.load(first + row, exists, 0), tl.load(second + row, exists, 0), channel, threshold)
    scaled = tl.load(x + row * WIDTH + channel, live, 0.0).to(WIDE) * tl.full((), scale, WIDE)
    tl.store(out + row * WIDTH + channel, tl.where(kept, scaled, 0.0).to(out.dtype.element_ty), live)


def dropout(x: Tensor, mask: Mask) -> Tensor:
    count, width = x.shape
    out = x.new_empty(count, width)
    block = min(256, power_of_two(width))
    rows, parts = _ELEMENTS // block, -(-width // block)
    constants = {"PARTS": parts, "ROWS": rows, "BLOCK": block, "WIDTH": width, "WIDE": wide_type(x.dtype)}
    launch(_dropout, -(-count // rows) * parts, x, out, count, *mask_arguments(mask), **constants, num_warps=4)
    return out

# mypy: allow-untyped-defs
"""Dropout, and the hash of `halograph.kernels.hashing` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import kernel, launch, power_of_two, wide_type
from halograph.kernels.hashing import Mask

_ELEMENTS = 1024  # for each program: 8 a thread


@triton.jit
def _words_of(keys, seed):
    x = (keys ^ seed).to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x = x ^ (x >> 31)
    return x.to(tl.int32), (x >> 32).to(tl.int32)


@triton.jit
def is_kept(first, second, counter, threshold):
    x = first.to(tl.uint32, bitcast=True) + counter.to(tl.uint32, bitcast=True) * 0x9E3779B9
    x = (x ^ (x >> 17)) * 0xED5AD4BB
    x = x ^ second.to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 11)) * 0xAC4C1B51
    x = (x ^ (x >> 15)) * 0x31848BAB
    return (x >> 8).to(tl.int32, bitcast=True) >= threshold


@triton.jit
def read_words(edge_words, slot, live):
    """The edges' own words, or 0 where they have no keys."""
    if edge_words is not None:  # noqa: SIM108  (the branches differ in shape)
        word = tl.load(edge_words + slot, live, 0)
    else:
        word = tl.full((), 0, tl.int32)
    return word


@triton.jit
def edge_factors(first, second, threshold, scale, j, has_j, i, has_i, head, WIDE: tl.constexpr, word=0):
    """0 or `scale` for the edges from sources j to destinations i, with their `read_words`; 1 without a mask."""
    if first is not None:
        kept = is_kept(tl.load(first + j, has_j, 0) ^ word, tl.load(second + i, has_i, 0), head, threshold)
        factors = tl.where(kept, tl.full((), scale, WIDE), 0.0)
    else:
        factors = tl.full((), 1.0, WIDE)
    return factors


@kernel
def _node_words(keys, first, second, num_rows, seed: tl.int64, BLOCK: tl.constexpr):
    node = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = node < num_rows
    low, high = _words_of(tl.load(keys + node, exists, 0), seed)
    tl.store(first + node, low, exists)
    tl.store(second + node, high, exists)


def mask_arguments(mask: Mask | None) -> tuple[Tensor | None, Tensor | None, int, float]:
    """The attention kernels' `first, second, threshold, scale`. They declare the scale float64, or Triton rounds it.

    The words take a launch of their own, so that the 64-bit hash is computed once a node and not once an edge.
    """
    if mask is None:
        return None, None, 0, 1.0
    keys, count = mask.keys.contiguous(), mask.keys.shape[0]
    first, second = keys.new_empty(count, dtype=torch.int32), keys.new_empty(count, dtype=torch.int32)
    launch(_node_words, -(-count // _ELEMENTS), keys, first, second, count, mask.seed, BLOCK=_ELEMENTS, num_warps=4)
    return first, second, mask.threshold, float(mask.scale)


@kernel
def _dropout(
    x, out, num_rows, keys, seed: tl.int64, threshold, scale: tl.float64,
    PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // PARTS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = row < num_rows
    live = exists & (channel < WIDTH)
    first, second = _words_of(tl.load(keys + row, exists, 0), seed)
    kept = is_kept(first, second, channel, threshold)
    scaled = tl.load(x + row * WIDTH + channel, live, 0.0).to(WIDE) * tl.full((), scale, WIDE)
    tl.store(out + row * WIDTH + channel, tl.where(kept, scaled, 0.0).to(out.dtype.element_ty), live)


def dropout(x: Tensor, mask: Mask) -> Tensor:
    count, width = x.shape
    out = x.new_empty(count, width)
    block = min(256, power_of_two(width))
    rows, parts = _ELEMENTS // block, -(-width // block)
    constants = {"PARTS": parts, "ROWS": rows, "BLOCK": block, "WIDTH": width, "WIDE": wide_type(x.dtype)}
    settings = (mask.keys.contiguous(), mask.seed, mask.threshold, float(mask.scale))
    launch(_dropout, -(-count // rows) * parts, x, out, count, *settings, **constants, num_warps=4)
    return out

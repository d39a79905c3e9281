"""Launch settings: how a program's threads are spread over rows, edges and channels."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl

from halograph.kernels.csr import Csr
from halograph.kernels.gpu.hubs import Hubs, hubs_of

# "neighbours": a warp takes up to four of a row's edges at once. "features": fewer edges each, of more rows.
Layout = Literal["neighbours", "features"]

# The constants and shapes here were chosen on an H200: see docs/benchmarks/gpu.md.
FEWEST_NEIGHBOURS = 32  # a mean row length; "features" was faster at 17, and "neighbours" at 88
WIDEST_BLOCK = 128  # channels: a 16-byte load for each thread of a warp
MOST_WARPS = 8  # any more, and a thread cannot have the full 255 registers

# Sizes change with every sampled block, and Triton would compile again for a 1 or a multiple of 16.
_SIZES = ["num_rows", "out_rows", "num_pieces", "piece_length", "num_hubs", "limit", "threshold", "seed"]
kernel = triton.jit(do_not_specialize=_SIZES)


def layout_for(num_rows: int, num_edges: int) -> Layout:
    return "neighbours" if num_edges >= FEWEST_NEIGHBOURS * num_rows else "features"


def wide_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Shape:
    """A program holds [items, lanes, block]. An item is one of a segment's `parts`: heads, or blocks of channels."""

    parts: int
    items: int
    lanes: int
    block: int
    warps: int

    def programs(self, segments: int) -> int:
        return -(-segments * self.parts // self.items)

    @property
    def constants(self) -> dict[str, int]:
        tile = {"PARTS": self.parts, "ITEMS": self.items, "LANES": self.lanes, "BLOCK": self.block}
        return {**tile, "num_warps": self.warps}


@cache
def channel_shape(width: int, layout: Layout) -> Shape:
    """For kernels whose channels are independent.

    A program is one warp, so it needs no barrier, and waits for no other warp's long row. It takes two items at least:
    a GPU starts fewer than two programs a nanosecond, which is slower than it adds up short rows.
    """
    block = min(WIDEST_BLOCK, power_of_two(width))
    if layout == "neighbours":
        items, lanes = min(8, 64 // block), min(4, 256 // block)
    else:
        items, lanes = min(32, 128 // block), 1
    return Shape(-(-width // block), max(2, items), lanes, block, warps=1)


@cache
def head_shape(heads: int, channels: int, layout: Layout) -> Shape:
    """For kernels that need all of a head's channels at once. A thread holds 8 numbers of each tile."""
    block = power_of_two(channels)
    edges = max(1, min(32, 256 // block))
    lanes = 4 if layout == "neighbours" else 2
    if heads * block > 64:  # a row's heads then fill the warp with fewer edges
        lanes //= 2
    lanes = min(lanes, edges)
    return Shape(heads, edges // lanes, lanes, block, warps=max(1, min(MOST_WARPS, block // 256)))


def launch(function: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """The grid has one dimension, as CUDA allows the others only 65,535 programs."""
    if programs:
        function[(programs,)](*arguments, **constants)


def over_segments(function: Any, csr: Csr, shape: Shape, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel whose arguments begin with those of `walk.segment`, and then the columns."""
    hubs = hubs_of(csr)
    schedule = (csr.offsets, hubs.piece_rows, hubs.piece_starts, csr.num_rows, hubs.num_pieces, hubs.length)
    programs = shape.programs(hubs.num_pieces + csr.num_rows)
    launch(function, programs, *schedule, csr.columns, *arguments, **shape.constants, **constants)


def over_hubs(function: Any, hubs: Hubs, shape: Shape, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel whose arguments begin with those of `walk.hub`."""
    schedule = (hubs.rows, hubs.offsets, hubs.count)
    launch(function, shape.programs(hubs.count), *schedule, *arguments, **shape.constants, **constants)

"""Launch settings: how a program's threads are spread over rows, edges and channels."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl

from halograph.kernels.csr import Csr
from halograph.kernels.gpu.hubs import Hubs, hubs_of

# "neighbours": a row's edges lie side by side in a warp. "features": one edge at a time, of several rows.
Layout = Literal["neighbours", "features"]

FEWEST_NEIGHBOURS = 8  # the mean row length from which most of the side-by-side lanes have an edge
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


def _shape(parts: int, block: int, layout: Layout, elements: int, most_lanes: int) -> Shape:
    """A program is one warp where it can be: it then needs no barrier, and waits for no other warp's long row."""
    edges = max(1, min(32, elements // block))
    lanes = min(edges, most_lanes) if layout == "neighbours" else 1
    return Shape(parts, edges // lanes, lanes, block, max(1, min(MOST_WARPS, block // elements)))


@cache
def channel_shape(width: int, layout: Layout) -> Shape:
    """For kernels whose channels are independent. A thread holds 8 numbers of each tile."""
    block = min(WIDEST_BLOCK, power_of_two(width))
    return _shape(-(-width // block), block, layout, elements=256, most_lanes=8)


@cache
def head_shape(heads: int, channels: int, layout: Layout) -> Shape:
    """For kernels that need all of a head's channels at once. A row's heads share the lanes that are left."""
    return _shape(heads, power_of_two(channels), layout, elements=256, most_lanes=4)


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

"""A dense product in which each group of rows has a matrix of its own, in a number of calls that ignores the groups.

Our CPU kernels go through the groups themselves. Everywhere else the rows are laid out in tiles, for one `bmm`.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import dense
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.csr import Cache
from halograph.kernels.tensors import packed

# Each tile gets a copy of its group's matrix, and each group's last tile is padded. With this many tiles to the average
# group, the padding is about 6% of the rows.
TILES_PER_GROUP = 8
LONGEST_TILE = 2048  # rows; a weight's gradient is summed tile by tile, and a GPU needs many of those to be full


@dataclass(frozen=True, eq=False)
class RowTiles:
    """Rows in tiles of one length, none of which mixes groups."""

    groups: Tensor  # int64[tiles]
    rows: Tensor  # int64[tiles, length]: padding is the row after the last
    places: Tensor  # int64[rows]: in the flattened `rows`


@dataclass(frozen=True, eq=False)
class Groups:
    """Consecutive rows, so many in each group. None is empty."""

    sizes: tuple[int, ...]
    cache: Cache = field(default_factory=Cache, repr=False)

    def bounds(self) -> Tensor:
        """int64[groups + 1], on the host."""
        return self.cache.get("bounds", lambda: torch.tensor([0, *itertools.accumulate(self.sizes)], device="cpu"))

    def tiles(self, device: torch.device) -> RowTiles:
        """`device` is that of the rows, which is always the same."""

        def build() -> RowTiles:
            sizes, count = torch.tensor(self.sizes, dtype=torch.int64, device="cpu"), sum(self.sizes)
            wanted = count // max(1, TILES_PER_GROUP * len(sizes))
            length = min(LONGEST_TILE, max(8, wanted // 8 * 8))
            tiles = (sizes + length - 1) // length
            padding = tiles * length - sizes
            own = torch.arange(count, device="cpu")
            places = own + (padding.cumsum(0) - padding).repeat_interleave(sizes)
            rows = own.new_full((int(tiles.sum()) * length,), count).index_copy_(0, places, own)
            return RowTiles(*(x.to(device) for x in (torch.repeat_interleave(tiles), rows.view(-1, length), places)))

        return self.cache.get("tiles", build)


def _project(x: Tensor, weights: Tensor, groups: Groups, addend: Tensor | None, *, transposed: bool) -> Tensor:
    """addend + x @ weights[group], or the same with each matrix transposed."""
    (rows, depth), width, dtype = x.shape, weights.shape[1 if transposed else 2], x.dtype
    shape, steps = ((width, depth), (1, depth)) if transposed else ((depth, width), (width, 1))
    count, out = len(groups.sizes), native.empty(dtype, rows, width)
    inputs = address(x, dtype, sum(groups.sizes), depth), address(weights, dtype, count, *shape)
    bounds, start = address(groups.bounds(), torch.int64, count + 1), address(addend, dtype, rows, width)
    native.load().project_groups(native.run(dtype), count, bounds, depth, width, *steps, *inputs, start, out.data_ptr())
    return out


def _sum_outer(left: Tensor, right: Tensor, groups: Groups) -> Tensor:
    """left.T @ right, over the rows of each group."""
    height, width, dtype, rows = left.shape[1], right.shape[1], left.dtype, sum(groups.sizes)
    count = len(groups.sizes)
    bounds, out = address(groups.bounds(), torch.int64, count + 1), native.empty(dtype, count, height, width)
    inputs = address(left, dtype, rows, height), address(right, dtype, rows, width)
    native.load().sum_outer_groups(native.run(dtype), count, bounds, height, width, *inputs, out.data_ptr())
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        ctx.groups = groups
        ctx.save_for_backward(x, weights)
        return _project(x, weights, groups, addend, transposed=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), grad = ctx.saved_tensors, packed(grad)
        needs_x, needs_weights, needs_addend, _ = ctx.needs_input_grad
        d_x = _project(grad, weights, ctx.groups, None, transposed=False) if needs_x else None
        d_weights = None
        if needs_weights and x.shape[1] < grad.shape[1]:  # the kernel pads its result's rows to whole vectors
            d_weights = _sum_outer(x, grad, ctx.groups).mT
        elif needs_weights:
            d_weights = _sum_outer(grad, x, ctx.groups)
        return d_x, d_weights, grad if needs_addend else None, None


def _in_tiles(x: Tensor, weights: Tensor, tiles: RowTiles) -> Tensor:
    rows = torch.nn.functional.pad(x, (0, 0, 0, 1)).index_select(0, tiles.rows.flatten())
    # The gradient of an embedding is summed in a fixed order on a GPU, which that of `index_select` is not.
    matrices = torch.nn.functional.embedding(tiles.groups, weights.flatten(1)).unflatten(1, weights.shape[1:])
    with torch.autocast(x.device.type, enabled=False):
        out = torch.bmm(rows.unflatten(0, tiles.rows.shape), matrices.to(x.dtype).mT)
    return out.flatten(0, 1).index_select(0, tiles.places)


def linear(x: Tensor, weights: Tensor, groups: Groups, addend: Tensor | None = None) -> Tensor:
    """addend + x @ weights[group].T, in x's dtype. x is [rows, inputs], and `weights` is [groups, outputs, inputs]."""
    if dense.is_native(x, weights, *([] if addend is None else [addend])):
        addend = None if addend is None else addend.contiguous()
        return _GroupedLinear.apply(x.contiguous(), weights.contiguous(), addend, groups)
    out = _in_tiles(x, weights, groups.tiles(x.device))
    return out if addend is None else dense.add(out, addend)

# mypy: allow-untyped-defs
"""Sparse products in Triton. They need nothing but the pattern and its hubs, and apply scales and bias on the way."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu.launch import Layout, channel_shape, kernel, over_segments, wide_type
from halograph.kernels.gpu.walk import add_pieces, axes, partials_for, read, segment, write


@triton.jit
def finish(total, x, row_scale, diagonal, bias, limit, row, channel, live, leads, WIDTH: tl.constexpr):
    """Scales the sums, and adds the diagonal (of length `limit`) and the bias where a segment `leads` its row."""
    if row_scale is not None:
        total *= tl.load(row_scale + row, live, 0.0)
    if diagonal is not None:
        has_loop = live & leads & (row < limit)
        total += tl.load(diagonal + row, has_loop, 0.0) * read(x, row, 0, channel, has_loop, 1, WIDTH, total.dtype)
    if bias is not None:
        total += tl.where(leads, tl.load(bias + channel, channel < WIDTH, 0.0), 0.0)
    return total


@kernel
def _spmm(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns,
    x, values, row_scale, column_scale, diagonal, bias, limit, out, partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    index, part, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, start, length, position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    channel = part * BLOCK + channel
    # Each lane keeps its own sum, so that threads exchange nothing until the row ends.
    sums = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        slot = start + step + lane
        column = tl.load(columns + slot, live, 0).to(tl.int64)
        message = read(x, column, 0, channel, live, 1, WIDTH, WIDE)
        if column_scale is not None:
            message *= tl.load(column_scale + column, live, 0.0)
        if values is not None:
            message *= tl.load(values + slot, live, 0.0)
        sums += message
    total = tl.sum(sums, 1, keep_dims=True)
    total = finish(total, x, row_scale, diagonal, bias, limit, row, channel, is_piece | is_whole, position == 0, WIDTH)
    write(out, partials, total, index, row, channel, channel < WIDTH, is_piece, is_whole, WIDTH)


def factors_of(matrix: Matrix, bias: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """The kernels' arguments from `row_scale` to `limit`."""
    limit = 0 if matrix.diagonal is None else matrix.diagonal.shape[0]
    return matrix.row_scale, matrix.column_scale, matrix.diagonal, bias, limit


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None, layout: Layout) -> Tensor:
    csr, width = matrix.csr, x.shape[1]
    out = x.new_empty(csr.num_rows, width)
    partials = partials_for(csr, out)
    tensors = (x, matrix.values, *factors_of(matrix, bias), out, partials)
    over_segments(_spmm, csr, channel_shape(width, layout), *tensors, WIDTH=width, WIDE=wide_type(x.dtype))
    add_pieces(csr, partials, out)
    return out


@kernel
def _edge_dot(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns, by_row, by_column, out,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    index, _part, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, start, length, _position, _is_piece, _is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        slot = start + step + lane
        column = tl.load(columns + slot, live, 0).to(tl.int64)
        products = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
        for base in range(0, WIDTH, BLOCK):
            own = read(by_row, row, 0, base + channel, length > 0, 1, WIDTH, WIDE)
            products += own * read(by_column, column, 0, base + channel, live, 1, WIDTH, WIDE)
        tl.store(out + slot, tl.sum(products, 2, keep_dims=True), live)


def edge_dot(csr: Csr, by_row: Tensor, by_column: Tensor, layout: Layout) -> Tensor:
    width = by_row.shape[1]
    out = by_row.new_empty(csr.num_edges, dtype=accumulation_dtype(by_row.dtype))
    shape = replace(channel_shape(width, layout), parts=1)  # one program goes through all the channels
    over_segments(_edge_dot, csr, shape, by_row, by_column, out, WIDTH=width, WIDE=wide_type(by_row.dtype))
    return out

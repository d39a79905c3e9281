# mypy: allow-untyped-defs
"""The sparse product on tensor cores. See `halograph.kernels.gpu.tiles` for the format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Matrix
from halograph.kernels.gpu.launch import Shape, kernel, over_segments, power_of_two
from halograph.kernels.gpu.spmm import factors_of, finish
from halograph.kernels.gpu.tiles import SIDE, tile_values, tiles_of
from halograph.kernels.gpu.walk import add_pieces, partials_for, read, segment, write

LEAST_BLOCK = 16  # channels: the smallest side of a product in Triton


@triton.jit
def _remainder(x):
    """What a tensor core ignores of x: all but the 11 leading bits that tf32 keeps."""
    return x - (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@triton.jit
def multiply(a, b, total, SPLIT: tl.constexpr):
    """a @ b, plus any total. Tensor cores take tf32, which holds either 16-bit type exactly; float32 is SPLIT in two.

    Triton's own "tf32x3" rounds and tests each number, which up to doubles the instructions in these kernels.
    """
    if SPLIT:
        product = tl.dot(_remainder(a), b, input_precision="tf32")
        product = tl.dot(a, _remainder(b), product, input_precision="tf32")
        product = tl.dot(a, b, product, input_precision="tf32")
        if total is not None:
            product += total  # outside the tensor core, whose sums round towards zero and would drift over a long row
    else:
        product = tl.dot(a, b, total, input_precision="tf32")
    return product


@triton.jit
def tile_axes(PARTS: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    """This program's one segment and part, a window's rows [SIDE, 1], and channels [1, BLOCK]."""
    index, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    return index, part, tl.arange(0, SIDE)[:, None], tl.arange(0, BLOCK)[None, :]


@triton.jit
def window_segment(offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index, SIDE: tl.constexpr):
    """As `walk.segment`, but the last three are [SIDE, 1]: the interpreter cannot broadcast a scalar's truth."""
    window, start, length, position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    rows = tl.zeros((SIDE, 1), tl.int32)
    return window, start, length, rows + position, rows + is_piece.to(tl.int32) > 0, rows + is_whole.to(tl.int32) > 0


@triton.jit
def next_tile(columns, words, start, remaining, SIDE: tl.constexpr):
    """A tile's columns [SIDE], which of them exist, and its edges [rows, columns]."""
    lane = tl.arange(0, SIDE)
    live = lane < remaining
    edges = ((tl.load(words + start + lane, live, 0)[None, :] >> lane[:, None]) & 1) != 0
    return tl.load(columns + start + lane, live, 0).to(tl.int64), live, edges


@kernel
def _tile_spmm(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns, words, out_rows,
    x, values, row_scale, column_scale, diagonal, bias, limit, out, partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    index, part, member, channel = tile_axes(PARTS, LANES, BLOCK)
    window, start, length, position, is_piece, is_whole = window_segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index, LANES
    )
    channel = part * BLOCK + channel
    total = tl.zeros((LANES, BLOCK), tl.float32)
    for step in range(0, length, LANES):
        column, live, edges = next_tile(columns, words, start + step, length - step, LANES)
        if values is not None:
            tile = tl.load(values + (start + step + tl.arange(0, LANES)[None, :]) * LANES + member, live[None, :], 0.0)
        else:
            tile = tl.where(edges, 1.0, 0.0)
        if column_scale is not None:
            tile *= tl.load(column_scale + column, live, 0.0)[None, :]
        messages = read(x, column[:, None], 0, channel, live[:, None], 1, WIDTH, tl.float32)
        total = multiply(tile, messages, total, SPLIT)
    row = window * LANES + member
    exists = row < out_rows
    total = finish(total, x, row_scale, diagonal, bias, limit, row, channel, exists, position == 0, WIDTH)
    wanted = (channel < WIDTH) & (exists | is_piece)
    write(out, partials, total, index, window, member * WIDTH + channel, wanted, is_piece, is_whole, LANES * WIDTH)


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """For every dtype but float64."""
    tiles, (rows, width) = tiles_of(matrix.csr), (matrix.csr.num_rows, x.shape[1])
    out = x.new_empty(rows, width)
    partials = partials_for(tiles.windows, out, SIDE)
    block = max(LEAST_BLOCK, min(64, power_of_two(width)))
    shape = Shape(parts=-(-width // block), items=1, lanes=SIDE, block=block, warps=4)
    tensors = (tiles.words, rows, x, tile_values(matrix), *factors_of(matrix, bias), out, partials)
    constants = {"WIDTH": width, "SPLIT": x.dtype == torch.float32, "num_stages": 2}
    over_segments(_tile_spmm, tiles.windows, shape, *tensors, **constants)
    add_pieces(tiles.windows, partials, out)
    return out

# mypy: allow-untyped-defs
"""Minimum and maximum. A winner is a position within its row, or -1, as in the reference, so a pass can fall back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Csr
from halograph.kernels.gpu.hubs import hubs_of
from halograph.kernels.gpu.launch import Layout, channel_shape, kernel, over_hubs, over_segments, wide_type
from halograph.kernels.gpu.positions import positions_of
from halograph.kernels.gpu.walk import add_pieces, axes, hub, partials_for, read, segment, write


@triton.jit
def _challenge(best, winner, value, position, live):
    """Positions come in rising order, so only a larger value wins, or the first NaN."""
    wins = live & ((winner < 0) | (value > best) | ((value != value) & (best == best)))
    return tl.where(wins, value, best), tl.where(wins, position, winner)


@triton.jit
def _best_lane(best, winner):
    """The earliest of the lanes' best, and 0 and -1 where no lane has a winner."""
    is_nan = best != best
    any_nan = tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0
    top = tl.max(tl.where(is_nan | (winner < 0), float("-inf"), best), 1, keep_dims=True)
    is_top = (winner >= 0) & tl.where(any_nan, is_nan, best == top)
    first = tl.min(tl.where(is_top, winner, 0x7FFFFFFF), 1, keep_dims=True)
    found = first < 0x7FFFFFFF
    return tl.where(found, tl.where(any_nan, float("nan"), top), 0.0), tl.where(found, first, -1)


@kernel
def _extreme(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns,
    x, out, winners, partials, partial_winners,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr, SIGN: tl.constexpr,
):  # fmt: skip
    index, part, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, start, length, position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    channel = part * BLOCK + channel
    best = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    winner = tl.full((ITEMS, LANES, BLOCK), -1, tl.int32)
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        column = tl.load(columns + start + step + lane, live, 0).to(tl.int64)
        value = read(x, column, 0, channel, live, 1, WIDTH, WIDE) * SIGN
        best, winner = _challenge(best, winner, value, position.to(tl.int32) + step + lane, live)
    top, first = _best_lane(best, winner)
    top = tl.where(first < 0, 0.0, top * SIGN)
    write(out, partials, top, index, row, channel, channel < WIDTH, is_piece, is_whole, WIDTH)
    write(winners, partial_winners, first, index, row, channel, channel < WIDTH, is_piece, is_whole, WIDTH)


@kernel
def _best_piece(
    hub_rows, hub_offsets, num_hubs, out, winners, partials, partial_winners,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr, SIGN: tl.constexpr,
):  # fmt: skip
    index, part, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, first_piece, count = hub(hub_rows, hub_offsets, num_hubs, index)
    channel = part * BLOCK + channel
    best = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    winner = tl.full((ITEMS, LANES, BLOCK), -1, tl.int32)
    for step in range(0, tl.max(count), LANES):
        live = (step + lane < count) & (channel < WIDTH)
        at = (first_piece + step + lane) * WIDTH + channel
        value = tl.load(partials + at, live, 0.0) * SIGN
        best, winner = _challenge(best, winner, value, tl.load(partial_winners + at, live, -1), live)
    top, first = _best_lane(best, winner)
    wanted = (count > 0) & (channel < WIDTH)
    tl.store(out + row * WIDTH + channel, (top * SIGN).to(out.dtype.element_ty), wanted)
    tl.store(winners + row * WIDTH + channel, first, wanted)


def extreme(csr: Csr, x: Tensor, largest: bool, layout: Layout) -> tuple[Tensor, Tensor]:
    width = x.shape[1]
    out, winners = x.new_empty(csr.num_rows, width), x.new_empty(csr.num_rows, width, dtype=torch.int32)
    partials = partials_for(csr, out)
    results = (out, winners, partials, winners.new_empty(partials.shape))
    constants = {"WIDTH": width, "WIDE": wide_type(x.dtype), "SIGN": 1 if largest else -1}
    over_segments(_extreme, csr, channel_shape(width, layout), x, *results, **constants)
    over_hubs(_best_piece, hubs_of(csr), channel_shape(width, "neighbours"), *results, **constants)
    return out, winners


@kernel
def _collect_wins(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns,
    positions, winners, grad, out, partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Each source looks for its own wins, which takes no atomic additions and so repeats bit for bit."""
    index, part, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, start, length, _position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    channel = part * BLOCK + channel
    sums = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        slot = start + step + lane
        at = tl.load(columns + slot, live, 0).to(tl.int64) * WIDTH + channel
        won = tl.load(winners + at, live & (channel < WIDTH), -1) == tl.load(positions + slot, live, -2)
        sums += tl.load(grad + at, won, 0.0).to(WIDE)
    total = tl.sum(sums, 1, keep_dims=True)
    write(out, partials, total, index, row, channel, channel < WIDTH, is_piece, is_whole, WIDTH)


def extreme_backward(csr: Csr, grad: Tensor, winners: Tensor, layout: Layout) -> Tensor:
    """`layout` is that of the transpose."""
    positions = positions_of(csr)
    width = grad.shape[1]
    out = grad.new_empty(csr.num_columns, width)
    partials = partials_for(csr.transposed, out)
    shape, tensors = channel_shape(width, layout), (positions, winners, grad, out, partials)
    over_segments(_collect_wins, csr.transposed, shape, *tensors, WIDTH=width, WIDE=wide_type(grad.dtype))
    add_pieces(csr.transposed, partials, out)
    return out

# mypy: allow-untyped-defs
"""Dot-product attention without per-edge inputs, on tensor cores. See `halograph.kernels.gpu.tiles` for the format.

The three passes are those of `halograph.kernels.gpu.attention`, and save the same things, so either backward pass can
follow either forward pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.backend import Attention, AttentionGradients
from halograph.kernels.csr import Csr
from halograph.kernels.gpu.attention import results_for
from halograph.kernels.gpu.dropout import edge_factors, mask_arguments
from halograph.kernels.gpu.launch import Shape, kernel, over_segments, power_of_two
from halograph.kernels.gpu.softmax import below, merge_states, states_for, weights_of, write_result, write_state
from halograph.kernels.gpu.tile_spmm import LEAST_BLOCK, multiply, next_tile, tile_axes, window_segment
from halograph.kernels.gpu.tiles import SIDE, tiles_of
from halograph.kernels.gpu.walk import add_pieces, partials_for, read, write

WIDEST_HEAD = 64  # the backward pass of a wider one does not fit in registers


@triton.jit
def _products(own, others, SPLIT: tl.constexpr):
    """[rows, columns]: each of the window's vectors times each of the tile's."""
    return multiply(own, tl.trans(others), None, SPLIT)


@triton.jit
def _combine(weights, vectors, total, table, tile, HEADS: tl.constexpr, CHANNELS: tl.constexpr, SPLIT: tl.constexpr):
    """weights @ vectors + total. The weights come from `_products`, and `vectors` are the tile's rows of `table`.

    A product leaves a thread with the columns 2t and 2t + 1 of every eight, and the next wants t and t + 4. A sum may
    take its terms in any order, so for a narrow head both operands are reordered, and no weight changes threads. A
    wider head has a tile's columns in several warps, which must exchange their weights anyway.
    """
    SIDE: tl.constexpr = weights.shape[0]
    if CHANNELS <= 16:
        columns, remaining, head, channel = tile
        term = tl.arange(0, SIDE)[:, None]
        lane = term // 8 * 8 + term % 4 * 2 + term // 4 % 2
        node = tl.load(columns + lane, lane < remaining, 0).to(tl.int64)
        # Read again: reordering the loaded vectors would keep Triton from fetching them a step ahead.
        vectors = read(table, node, head, channel, lane < remaining, HEADS, CHANNELS, tl.float32)
        weights = tl.reshape(tl.permute(tl.reshape(weights, (SIDE, SIDE // 8, 4, 2)), (0, 1, 3, 2)), (SIDE, SIDE))
    return multiply(weights, vectors, total, SPLIT)


@kernel
def _tile_attend(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns, words, out_rows,
    value, source, destination, first, second, threshold, scale: tl.float64,
    out, log_sum, peaks, totals, partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    index, head, member, channel = tile_axes(PARTS, LANES, BLOCK)
    window, start, length, _position, is_piece, is_whole = window_segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index, LANES
    )
    i = window * LANES + member
    exists = i < out_rows
    query = read(destination, i, head, channel, exists, PARTS, CHANNELS, tl.float32)
    peak = tl.full((LANES, 1), float("-inf"), tl.float32)
    total = tl.zeros((LANES, 1), tl.float32)
    sums = tl.zeros((LANES, BLOCK), tl.float32)
    for step in range(0, length, LANES):
        j, live, edges = next_tile(columns, words, start + step, length - step, LANES)
        tile = (columns + start + step, length - step, head, channel)
        key = read(source, j[:, None], head, channel, live[:, None], PARTS, CHANNELS, tl.float32)
        message = read(value, j[:, None], head, channel, live[:, None], PARTS, CHANNELS, tl.float32)
        score = tl.where(edges, _products(query, key, SPLIT) * CHANNELS**-0.5, float("-inf"))
        top = tl.maximum(peak, tl.max(score, 1, keep_dims=True))
        old, weights = below(peak, top), below(score, top)
        factors = edge_factors(first, second, threshold, scale, j[None, :], live[None, :], i, exists, head, tl.float32)
        total = total * old + tl.sum(weights, 1, keep_dims=True)
        sums = _combine(weights * factors, message, sums * old, value, tile, PARTS, CHANNELS, SPLIT)
        peak = top
    write_result(out, log_sum, peak, total, sums, i * PARTS + head, channel, exists & is_whole, CHANNELS)
    at = (index * LANES + member) * PARTS + head
    write_state(peaks, totals, partials, peak, total, sums, at, channel, is_piece, CHANNELS)


@kernel
def _tile_by_destination(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns, words, out_rows,
    value, source, destination, first, second, threshold, scale: tl.float64,
    out, log_sum, grad, corrections, d_destination, partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    index, head, member, channel = tile_axes(PARTS, LANES, BLOCK)
    window, start, length, position, is_piece, is_whole = window_segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index, LANES
    )
    i = window * LANES + member
    exists = (i < out_rows) & (is_piece | is_whole)
    query = read(destination, i, head, channel, exists, PARTS, CHANNELS, tl.float32)
    row_grad = read(grad, i, head, channel, exists, PARTS, CHANNELS, tl.float32)
    row_log_sum = tl.load(log_sum + i * PARTS + head, exists, 0.0)
    correction = tl.sum(row_grad * read(out, i, head, channel, exists, PARTS, CHANNELS, tl.float32), 1, keep_dims=True)
    tl.store(corrections + i * PARTS + head, correction, exists & (position == 0))
    sums = tl.zeros((LANES, BLOCK), tl.float32)
    for step in range(0, length, LANES):
        j, live, edges = next_tile(columns, words, start + step, length - step, LANES)
        tile = (columns + start + step, length - step, head, channel)
        key = read(source, j[:, None], head, channel, live[:, None], PARTS, CHANNELS, tl.float32)
        message = read(value, j[:, None], head, channel, live[:, None], PARTS, CHANNELS, tl.float32)
        weights = weights_of(_products(query, key, SPLIT) * CHANNELS**-0.5, row_log_sum, edges)
        factors = edge_factors(first, second, threshold, scale, j[None, :], live[None, :], i, exists, head, tl.float32)
        d_score = weights * (factors * _products(row_grad, message, SPLIT) - correction)
        sums = _combine(d_score, key, sums, source, tile, PARTS, CHANNELS, SPLIT)
    within = (member * PARTS + head) * CHANNELS + channel
    wanted = (channel < CHANNELS) & (exists | is_piece)
    sums *= CHANNELS**-0.5
    write(d_destination, partials, sums, index, window, within, wanted, is_piece, is_whole, LANES * PARTS * CHANNELS)


@kernel
def _tile_by_source(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns, words, out_rows,
    value, source, destination, first, second, threshold, scale: tl.float64,
    log_sum, grad, corrections, d_value, value_partials, d_source, source_partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    index, head, member, channel = tile_axes(PARTS, LANES, BLOCK)
    window, start, length, _position, is_piece, is_whole = window_segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index, LANES
    )
    j = window * LANES + member
    exists = j < out_rows
    key = read(source, j, head, channel, exists, PARTS, CHANNELS, tl.float32)
    message = read(value, j, head, channel, exists, PARTS, CHANNELS, tl.float32)
    value_sums = tl.zeros((LANES, BLOCK), tl.float32)
    key_sums = tl.zeros((LANES, BLOCK), tl.float32)
    for step in range(0, length, LANES):
        i, live, edges = next_tile(columns, words, start + step, length - step, LANES)
        tile = (columns + start + step, length - step, head, channel)
        query = read(destination, i[:, None], head, channel, live[:, None], PARTS, CHANNELS, tl.float32)
        row_grad = read(grad, i[:, None], head, channel, live[:, None], PARTS, CHANNELS, tl.float32)
        row_log_sum = tl.load(log_sum + i * PARTS + head, live, 0.0)[None, :]
        correction = tl.load(corrections + i * PARTS + head, live, 0.0)[None, :]
        weights = weights_of(_products(key, query, SPLIT) * CHANNELS**-0.5, row_log_sum, edges)
        factors = edge_factors(first, second, threshold, scale, j, exists, i[None, :], live[None, :], head, tl.float32)
        value_sums = _combine(weights * factors, row_grad, value_sums, grad, tile, PARTS, CHANNELS, SPLIT)
        d_score = weights * (factors * _products(message, row_grad, SPLIT) - correction)
        key_sums = _combine(d_score, query, key_sums, destination, tile, PARTS, CHANNELS, SPLIT)
    within = (member * PARTS + head) * CHANNELS + channel
    wanted = (channel < CHANNELS) & (exists | is_piece)
    key_sums *= CHANNELS**-0.5
    WIDTH: tl.constexpr = LANES * PARTS * CHANNELS
    write(d_value, value_partials, value_sums, index, window, within, wanted, is_piece, is_whole, WIDTH)
    write(d_source, source_partials, key_sums, index, window, within, wanted, is_piece, is_whole, WIDTH)


def _over_tiles(function: Any, csr: Csr, problem: Attention, *arguments: Any) -> None:
    tiles, (_, heads, channels) = tiles_of(csr), problem.value.shape
    block = max(LEAST_BLOCK, power_of_two(channels))
    # Fewer warps repeat less work, but need more registers each, and so does dropout.
    warps = 4 if block > LEAST_BLOCK else 1 if problem.mask is None else 2
    shape = Shape(parts=heads, items=1, lanes=SIDE, block=block, warps=warps)
    inputs = (problem.value, problem.source, problem.destination)
    constants = {"CHANNELS": channels, "SPLIT": problem.value.dtype == torch.float32, "num_stages": 2}
    constants["maxnreg"] = 255  # given no limit, ptxas picks a lower one and spills a few registers to keep to it
    over_segments(function, tiles.windows, shape, tiles.words, csr.num_rows, *inputs, *arguments, **constants)


def attention(csr: Csr, problem: Attention) -> tuple[Tensor, Tensor]:
    windows = tiles_of(csr).windows
    out, log_sum = results_for(csr, problem)
    states = states_for(windows, out, SIDE)
    _over_tiles(_tile_attend, csr, problem, *mask_arguments(problem.mask), out, log_sum, *states)
    merge_states(windows, states, out, log_sum)
    return out, log_sum


def attention_backward(csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor) -> AttentionGradients:
    corrections, d_destination = log_sum.new_empty(log_sum.shape), out.new_empty(out.shape)
    windows, mask = tiles_of(csr).windows, mask_arguments(problem.mask)
    partials = partials_for(windows, d_destination, SIDE)
    _over_tiles(_tile_by_destination, csr, problem, *mask, out, log_sum, grad, corrections, d_destination, partials)
    add_pieces(windows, partials, d_destination)

    windows = tiles_of(csr.transposed).windows
    d_value, d_source = out.new_empty(problem.value.shape), out.new_empty(problem.value.shape)
    value_partials, source_partials = partials_for(windows, d_value, SIDE), partials_for(windows, d_source, SIDE)
    results = (d_value, value_partials, d_source, source_partials)
    _over_tiles(_tile_by_source, csr.transposed, problem, *mask, log_sum, grad, corrections, *results)
    add_pieces(windows, value_partials, d_value)
    add_pieces(windows, source_partials, d_source)
    return AttentionGradients(d_value, d_source, d_destination, None, None)

# mypy: allow-untyped-defs
"""Fused attention: one pass forward, and one by destination and one by source backward. Nothing is kept per edge."""

import triton.language as tl
from torch import Tensor

from halograph.kernels.backend import Attention, AttentionGradients, accumulation_dtype
from halograph.kernels.csr import Csr
from halograph.kernels.gpu.dropout import edge_factors, read_words
from halograph.kernels.gpu.hubs import hubs_of
from halograph.kernels.gpu.launch import Layout, head_shape, kernel, over_segments
from halograph.kernels.gpu.scores import (
    add_edge,
    arguments_of,
    constants_of,
    edge_gradients,
    read_att,
    read_source,
    score_of,
    term_axis,
)
from halograph.kernels.gpu.softmax import below, merge_lanes, merge_states, states_for, write_result, write_state
from halograph.kernels.gpu.walk import add_pieces, axes, partials_for, read, segment, write


@kernel
def _attend(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns,
    value, source, destination, edge, att, slope: tl.float64, first, second, threshold, scale: tl.float64, edge_words,
    out, log_sum, peaks, totals, partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    SCORE: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    index, head, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    i, start, length, _position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    term = term_axis(channel, TERMS)
    vector = read_att(att, head, channel, CHANNELS, WIDE)
    query = read(destination, i, head, term, length > 0, PARTS, TERMS, WIDE)
    # Each lane runs its own softmax, so that lanes exchange nothing until the row ends.
    peak = tl.full((ITEMS, LANES, 1), float("-inf"), WIDE)
    total = tl.zeros((ITEMS, LANES, 1), WIDE)
    sums = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        slot = start + step + lane
        j = tl.load(columns + slot, live, 0).to(tl.int64)
        message, key = read_source(value, source, j, head, channel, term, live, PARTS, CHANNELS, TERMS, WIDE)
        if edge is not None:
            message, key = add_edge(message, key, edge, slot, head, term, live, SCORE, PARTS, TERMS)
        score = tl.where(live, score_of(key, query, vector, slope, SCORE, CHANNELS), float("-inf"))
        top = tl.maximum(peak, score)
        old, weight = below(peak, top), below(score, top)
        word = read_words(edge_words, slot, live)
        factors = edge_factors(first, second, threshold, scale, j, live, i, length > 0, head, WIDE, word)
        total = total * old + weight
        sums = sums * old + weight * factors * message
        peak = top
    row_peak, row_total, row_sums = merge_lanes(peak, total, sums)
    write_result(out, log_sum, row_peak, row_total, row_sums, i * PARTS + head, channel, is_whole, CHANNELS)
    at = index * PARTS + head
    write_state(peaks, totals, partials, row_peak, row_total, row_sums, at, channel, is_piece, CHANNELS)


def results_for(csr: Csr, problem: Attention) -> tuple[Tensor, Tensor]:
    value = problem.value
    log_sum = value.new_empty(csr.num_rows, value.shape[1], dtype=accumulation_dtype(value.dtype))
    return value.new_empty(csr.num_rows, *value.shape[1:]), log_sum


def attention(csr: Csr, problem: Attention, layout: Layout) -> tuple[Tensor, Tensor]:
    out, log_sum = results_for(csr, problem)
    states = states_for(csr, out)
    shape = head_shape(*problem.value.shape[1:], layout)
    over_segments(_attend, csr, shape, *arguments_of(problem), out, log_sum, *states, **constants_of(problem))
    merge_states(csr, states, out, log_sum)
    return out, log_sum


@kernel
def _by_destination(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns,
    value, source, destination, edge, att, slope: tl.float64, first, second, threshold, scale: tl.float64, edge_words,
    out, log_sum, grad, corrections, d_destination, partials, d_edge, att_shares,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    SCORE: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    index, head, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    i, start, length, position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    term = term_axis(channel, TERMS)
    vector = read_att(att, head, channel, CHANNELS, WIDE)
    query = read(destination, i, head, term, length > 0, PARTS, TERMS, WIDE)
    row_grad = read(grad, i, head, channel, length > 0, PARTS, CHANNELS, WIDE)
    row_log_sum = tl.load(log_sum + i * PARTS + head, length > 0, 0.0)
    correction = tl.sum(row_grad * read(out, i, head, channel, length > 0, PARTS, CHANNELS, WIDE), 2, keep_dims=True)
    tl.store(corrections + i * PARTS + head, correction, (length > 0) & (position == 0))
    query_sums = tl.zeros((ITEMS, LANES, term.shape[2]), WIDE)
    att_sums = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        slot = start + step + lane
        j = tl.load(columns + slot, live, 0).to(tl.int64)
        message, key = read_source(value, source, j, head, channel, term, live, PARTS, CHANNELS, TERMS, WIDE)
        if edge is not None:
            message, key = add_edge(message, key, edge, slot, head, term, live, SCORE, PARTS, TERMS)
        word = read_words(edge_words, slot, live)
        factors = edge_factors(first, second, threshold, scale, j, live, i, length > 0, head, WIDE, word)
        d_message, d_key, d_query, d_att = edge_gradients(
            message, key, query, vector, slope, factors, row_grad, row_log_sum, correction, live, SCORE, CHANNELS
        )
        query_sums += d_query
        if att is not None:
            att_sums += d_att
        if edge is not None:
            if SCORE == "dot":
                d_key += d_message
            at = (slot * PARTS + head) * TERMS + term
            tl.store(d_edge + at, d_key.to(d_edge.dtype.element_ty), live & (term < TERMS))
    total = tl.sum(query_sums, 1, keep_dims=True)
    within = head * TERMS + term
    write(d_destination, partials, total, index, i, within, term < TERMS, is_piece, is_whole, PARTS * TERMS)
    if att is not None:
        share = tl.sum(att_sums, 1, keep_dims=True)
        tl.store(att_shares + (index * PARTS + head) * CHANNELS + channel, share, (i < num_rows) & (channel < CHANNELS))


@kernel
def _by_source(
    offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, columns,
    value, source, destination, edge, att, slope: tl.float64, first, second, threshold, scale: tl.float64, edge_words,
    slots, log_sum, grad, corrections, d_value, value_partials, d_source, source_partials,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    SCORE: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    index, head, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    j, start, length, _position, is_piece, is_whole = segment(
        offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index
    )
    term = term_axis(channel, TERMS)
    vector = read_att(att, head, channel, CHANNELS, WIDE)
    own_message, own_key = read_source(value, source, j, head, channel, term, length > 0, PARTS, CHANNELS, TERMS, WIDE)
    value_sums = tl.zeros((ITEMS, LANES, BLOCK), WIDE)
    key_sums = tl.zeros((ITEMS, LANES, term.shape[2]), WIDE)
    for step in range(0, tl.max(length), LANES):
        live = step + lane < length
        i = tl.load(columns + start + step + lane, live, 0).to(tl.int64)
        message, key = own_message, own_key
        slot = start + step + lane
        if slots is not None:
            slot = tl.load(slots + slot, live, 0)
        if edge is not None:
            message, key = add_edge(message, key, edge, slot, head, term, live, SCORE, PARTS, TERMS)
        query = read(destination, i, head, term, live, PARTS, TERMS, WIDE)
        row_grad = read(grad, i, head, channel, live, PARTS, CHANNELS, WIDE)
        row_log_sum = tl.load(log_sum + i * PARTS + head, live, 0.0)
        correction = tl.load(corrections + i * PARTS + head, live, 0.0)
        word = read_words(edge_words, slot, live)
        factors = edge_factors(first, second, threshold, scale, j, length > 0, i, live, head, WIDE, word)
        d_message, d_key, _d_query, _d_att = edge_gradients(
            message, key, query, vector, slope, factors, row_grad, row_log_sum, correction, live, SCORE, CHANNELS
        )
        if source is not None:
            value_sums += d_message
            key_sums += d_key
        else:
            value_sums += d_message + d_key
    total = tl.sum(value_sums, 1, keep_dims=True)
    within = head * CHANNELS + channel
    write(d_value, value_partials, total, index, j, within, channel < CHANNELS, is_piece, is_whole, PARTS * CHANNELS)
    if source is not None:
        total = tl.sum(key_sums, 1, keep_dims=True)
        within = head * TERMS + term
        write(d_source, source_partials, total, index, j, within, term < TERMS, is_piece, is_whole, PARTS * TERMS)


def attention_backward(
    csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor, layout: Layout, transposed_layout: Layout
) -> AttentionGradients:
    value, source, destination, edge, att = (inputs := arguments_of(problem))[:5]
    constants, (_, heads, channels) = constants_of(problem), value.shape
    corrections = log_sum.new_empty(log_sum.shape)  # out . grad, from the first pass to the second

    d_destination = destination.new_empty(destination.shape)
    partials = partials_for(csr, d_destination)
    d_edge = None if edge is None else edge.new_empty(edge.shape)
    att_shares = None if att is None else att.new_empty(hubs_of(csr).num_pieces + csr.num_rows, heads, channels)
    tensors = (out, log_sum, grad, corrections, d_destination, partials, d_edge, att_shares)
    over_segments(_by_destination, csr, head_shape(heads, channels, layout), *inputs, *tensors, **constants)
    add_pieces(csr, partials, d_destination)
    d_att = None if att_shares is None else att_shares.sum(0)
    del tensors, partials, att_shares  # lowers the peak by up to a table of features

    slots = csr.transposed_slots if problem.reads_slots else None
    by_source, shape = csr.transposed, head_shape(heads, channels, transposed_layout)
    d_value = value.new_empty(value.shape)
    value_partials = partials_for(by_source, d_value)
    d_source = None if source is None else source.new_empty(source.shape)
    source_partials = None if d_source is None else partials_for(by_source, d_source)
    results = (d_value, value_partials, d_source, source_partials)
    over_segments(_by_source, by_source, shape, *inputs, slots, log_sum, grad, corrections, *results, **constants)
    add_pieces(by_source, value_partials, d_value)
    if d_source is not None and source_partials is not None:
        add_pieces(by_source, source_partials, d_source)
    return AttentionGradients(d_value, d_source, d_destination, d_edge, d_att)

"""The back end in plain torch: the specification of the others. It runs on any device, and makes per-edge tensors."""

import math

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from halograph.kernels.backend import Attention, AttentionGradients, accumulation_dtype
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.hashing import Mask, draw, edge_factors
from halograph.kernels.indexing import rows_in

_DRAWS_AT_ONCE = 1 << 20  # keeps the hash's temporaries small beside a wide input
_MATCHES_AT_ONCE = 1 << 25  # enough to fill a GPU


def _wide(x: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x.dtype))


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return _wide(x).index_select(0, index)


def _sum_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_add(0, index, values)


def _reduce_by(index: Tensor, values: Tensor, size: int, reduce: str, empty: int = 0) -> Tensor:
    start = values.new_full((size, values.shape[1]), empty)
    return start.scatter_reduce(0, index[:, None].expand_as(values), values, reduce, include_self=False)


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    csr = matrix.csr
    messages = _gather(x if matrix.column_scale is None else x * matrix.column_scale[:, None], csr.columns)
    if matrix.values is not None:
        messages *= matrix.values[:, None]
    out = _sum_by(csr.rows(), messages, csr.num_rows)
    if matrix.row_scale is not None:
        out *= matrix.row_scale[:, None]
    if matrix.diagonal is not None:
        size = len(matrix.diagonal)
        out[:size] += matrix.diagonal[:, None] * x[:size]
    return (out if bias is None else out + bias).to(x.dtype)


def edge_dot(csr: Csr, by_row: Tensor, by_column: Tensor) -> Tensor:
    return (_gather(by_row, csr.rows()) * _gather(by_column, csr.columns)).sum(1)


def extreme(csr: Csr, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """A winner is a position within its row, or -1 in an empty row."""
    rows, messages = csr.rows(), _gather(x, csr.columns)
    out = _reduce_by(rows, messages, csr.num_rows, "amax" if largest else "amin")
    positions = (torch.arange(csr.num_edges, device=x.device) - csr.offsets[rows]).int()
    candidates = torch.where((messages == out[rows]) | messages.isnan(), positions[:, None], 2**31 - 1)
    return out.to(x.dtype), _reduce_by(rows, candidates, csr.num_rows, "amin", empty=-1)


def extreme_backward(csr: Csr, grad: Tensor, winners: Tensor) -> Tensor:
    rows = csr.rows()
    positions = torch.arange(csr.num_edges, device=grad.device) - csr.offsets[rows]
    won = torch.where(winners[rows] == positions[:, None], _gather(grad, rows), 0)
    return _sum_by(csr.columns.long(), won, csr.num_columns).to(grad.dtype)


def sum_matches(csr: Csr, own: Tensor, other: Tensor, weights: Tensor | None) -> Tensor:
    """For each row i and channel, the sum of weights[j] (or of ones) over its columns j where other[j] == own[i].

    A back end need not have this. `weights` and the result have the accumulation dtype.
    """
    out = own.new_zeros(own.shape, dtype=accumulation_dtype(own.dtype))
    step = max(1, _MATCHES_AT_ONCE // max(1, own.shape[1]))
    for start in range(0, csr.num_edges, step):
        slots = slice(start, min(start + step, csr.num_edges))
        rows, columns = rows_in(csr.offsets, slots), csr.columns[slots]
        equal = own.index_select(0, rows) == other.index_select(0, columns)
        terms = equal.to(out.dtype) if weights is None else torch.where(equal, weights.index_select(0, columns), 0)
        out.index_add_(0, rows, terms)
    return out


def _plus_edge(x: Tensor, problem: Attention) -> Tensor:
    return x if problem.edge is None else x + problem.edge


def _scores(problem: Attention, sources: Tensor, destinations: Tensor) -> tuple[Tensor, Tensor]:
    """The scores [edges, H], and what the backward pass needs: leaky's argument, or for "dot" each edge's key."""
    from_source = _plus_edge(_gather(problem.value if problem.source is None else problem.source, sources), problem)
    from_destination = _gather(problem.destination, destinations)
    if problem.score == "dot":
        return (from_source * from_destination).sum(2) / math.sqrt(problem.value.shape[2]), from_source
    inner = from_source + from_destination
    active = leaky_relu(inner, problem.negative_slope)
    return (active if problem.att is None else (active * problem.att).sum(2)), inner


def _messages(problem: Attention, sources: Tensor) -> Tensor:
    messages = _gather(problem.value, sources)
    return _plus_edge(messages, problem) if problem.score == "dot" else messages


def _dropped(weights: Tensor, mask: Mask | None, sources: Tensor, destinations: Tensor) -> Tensor:
    if mask is None:
        return weights
    return weights * edge_factors(mask, sources, destinations, weights.shape[1], weights.dtype)


def softmax_weights(problem: Attention, sources: Tensor, destinations: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [edges, H] of any list of edges, before dropout, and the log-sum-exp. Autograd can follow it."""
    size = problem.destination.shape[0]
    scores, _ = _scores(problem, sources, destinations)
    peak = _reduce_by(destinations, scores.detach(), size, "amax")
    weights = (scores - peak.index_select(0, destinations)).exp()
    total = _sum_by(destinations, weights, size)
    return weights / total.index_select(0, destinations), peak + total.clamp(min=1).log()


def attention(csr: Csr, problem: Attention) -> tuple[Tensor, Tensor]:
    sources, destinations = csr.columns.long(), csr.rows()
    weights, log_sum = softmax_weights(problem, sources, destinations)
    weights = _dropped(weights, problem.mask, sources, destinations)
    out = _sum_by(destinations, weights[..., None] * _messages(problem, sources), csr.num_rows)
    return out.to(problem.value.dtype), log_sum


def attention_backward(csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor) -> AttentionGradients:
    sources, destinations = csr.columns.long(), csr.rows()
    scores, inner = _scores(problem, sources, destinations)
    weights = (scores - log_sum[destinations]).exp()
    kept = _dropped(weights, problem.mask, sources, destinations)
    edge_grad = _gather(grad, destinations)
    correction = (_wide(out) * grad).sum(2)
    d_scores = kept * (edge_grad * _messages(problem, sources)).sum(2) - weights * correction[destinations]

    # Each d_ below is per edge, and is summed to its node at the end.
    d_value, d_att = kept[..., None] * edge_grad, None
    if problem.score == "dot":
        d_scores = d_scores[..., None] / math.sqrt(problem.value.shape[2])
        d_source, d_destination = d_scores * _gather(problem.destination, destinations), d_scores * inner
        d_edge = d_source + d_value
    else:
        d_active = d_scores if problem.att is None else d_scores[..., None] * problem.att
        d_source = d_destination = d_edge = torch.where(inner > 0, d_active, d_active * problem.negative_slope)
        if problem.score == "gatv2":
            d_value = d_value + d_source
            d_att = (d_scores[..., None] * leaky_relu(inner, problem.negative_slope)).sum(0)
    return AttentionGradients(
        _sum_by(sources, d_value, csr.num_columns).to(problem.value.dtype),
        None if problem.source is None else _sum_by(sources, d_source, csr.num_columns).to(problem.source.dtype),
        _sum_by(destinations, d_destination, csr.num_rows).to(problem.destination.dtype),
        None if problem.edge is None else d_edge.to(problem.edge.dtype),
        d_att,
    )


def dropout(x: Tensor, mask: Mask) -> Tensor:
    out = torch.empty_like(x)
    channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    step = max(1, _DRAWS_AT_ONCE // max(1, x.shape[1]))
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        kept = draw(mask.first[rows, None], mask.second[rows, None], channels) >= mask.threshold
        out[rows] = torch.where(kept, _wide(x[rows]) * mask.scale, 0)
    return out

# mypy: allow-untyped-defs
"""An edge's score and its derivatives, for the three kinds of `halograph.kernels.backend.Attention`.

A source has a message and a key, and a destination a query. Keys, queries and edge features have TERMS channels: one
for "gat", and otherwise as many as a message.
"""

from typing import Any

import triton
import triton.language as tl

from halograph.kernels.backend import Attention
from halograph.kernels.gpu.dropout import mask_arguments
from halograph.kernels.gpu.launch import wide_type
from halograph.kernels.gpu.softmax import weights_of
from halograph.kernels.gpu.walk import read


def arguments_of(problem: Attention) -> tuple[Any, ...]:
    """The kernels' arguments from `value` to `edge_words`."""
    tensors = (problem.value, problem.source, problem.destination, problem.edge, problem.att)
    return *tensors, float(problem.negative_slope), *mask_arguments(problem.mask), problem.edge_words


def constants_of(problem: Attention) -> dict[str, Any]:
    channels = problem.value.shape[2]
    terms = 1 if problem.score == "gat" else channels
    constants = {"SCORE": problem.score, "CHANNELS": channels, "TERMS": terms, "WIDE": wide_type(problem.value.dtype)}
    # Per-edge inputs need more registers. Given no limit, ptxas picks a low one, and spills a few to keep to it.
    return {**constants, "maxnreg": 255} if problem.reads_slots else constants


@triton.jit
def term_axis(channel, TERMS: tl.constexpr):
    if TERMS == 1:  # noqa: SIM108  (the branches differ in shape)
        term = tl.zeros((1, 1, 1), tl.int32)
    else:
        term = channel
    return term


@triton.jit
def read_att(att, head, channel, CHANNELS: tl.constexpr, WIDE: tl.constexpr):
    if att is not None:
        vector = tl.load(att + head * CHANNELS + channel, channel < CHANNELS, 0.0)
    else:
        vector = tl.full((1, 1, 1), 1.0, WIDE)
    return vector


@triton.jit
def read_source(
    value, source, j, head, channel, term, live,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    message = read(value, j, head, channel, live, HEADS, CHANNELS, WIDE)
    key = message
    if source is not None:
        key = read(source, j, head, term, live, HEADS, TERMS, WIDE)
    return message, key


@triton.jit
def add_edge(message, key, edge, slot, head, term, live, SCORE: tl.constexpr, HEADS: tl.constexpr, TERMS: tl.constexpr):
    features = read(edge, slot, head, term, live, HEADS, TERMS, key.dtype)
    if SCORE == "dot":
        message = message + features
    return message, key + features


@triton.jit
def _leaky(values, inner, slope):
    return tl.where(inner > 0, values, values * tl.full((), slope, values.dtype))


@triton.jit
def score_of(key, query, vector, slope, SCORE: tl.constexpr, CHANNELS: tl.constexpr):
    if SCORE == "dot":
        score = tl.sum(key * query, 2, keep_dims=True) * tl.full((), CHANNELS**-0.5, key.dtype)
    else:
        score = tl.sum(_leaky(key + query, key + query, slope) * vector, 2, keep_dims=True)
    return score


@triton.jit
def edge_gradients(
    message, key, query, vector, slope, factors, grad, log_sum, correction, live,
    SCORE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """What each edge adds to the gradients of its message, key, query and att. The compiler drops those left unused."""
    weights = weights_of(score_of(key, query, vector, slope, SCORE, CHANNELS), log_sum, live)
    d_score = weights * (factors * tl.sum(grad * message, 2, keep_dims=True) - correction)
    if SCORE == "dot":
        d_product = d_score * tl.full((), CHANNELS**-0.5, key.dtype)
        d_key, d_query, d_att = d_product * query, d_product * key, d_score
    else:
        inner = key + query
        d_key = _leaky(d_score * vector, inner, slope)
        d_query, d_att = d_key, d_score * _leaky(inner, inner, slope)
    # A lane without an edge has a weight of 0, but that times its own node's infinity would be NaN.
    d_message = tl.where(live, weights * factors * grad, 0.0)
    return d_message, tl.where(live, d_key, 0.0), tl.where(live, d_query, 0.0), tl.where(live, d_att, 0.0)

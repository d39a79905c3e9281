"""The primitives of `halograph.kernels.backend.Backend` on the C++ kernels.

The kernels work on whole vectors of channels, so inputs that are too narrow for them are padded with zeros here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.backend import Attention, AttentionGradients, accumulation_dtype
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address, empty, resized, schedule
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.hashing import Mask

module = native.load()
_VECTOR: int = module.VECTOR_WIDTH


def _whole_vectors(width: int) -> int:
    return max(1, -(-width // _VECTOR)) * _VECTOR


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    csr, real, width = matrix.csr, accumulation_dtype(x.dtype), max(x.shape[1], _VECTOR)
    padded, bias = resized(x, width), None if bias is None else resized(bias, width)
    out = empty(x.dtype, csr.num_rows, width)
    module.spmm(
        native.run(x.dtype),
        schedule(csr),
        width,
        address(padded, x.dtype, csr.num_columns, width),
        address(matrix.values, real, csr.num_edges),
        address(matrix.row_scale, real, csr.num_rows),
        address(matrix.column_scale, real, csr.num_columns),
        address(matrix.diagonal, real, min(csr.num_rows, csr.num_columns)),
        address(bias, real, width),
        out.data_ptr(),
    )
    return resized(out, x.shape[1])


def edge_dot(csr: Csr, by_row: Tensor, by_column: Tensor) -> Tensor:
    dtype, width = by_row.dtype, _whole_vectors(by_row.shape[1])
    by_row, by_column = resized(by_row, width), resized(by_column, width)
    out = empty(accumulation_dtype(dtype), csr.num_edges)
    inputs = address(by_row, dtype, csr.num_rows, width), address(by_column, dtype, csr.num_columns, width)
    module.edge_dot(native.run(by_row.dtype), schedule(csr), width, *inputs, out.data_ptr())
    return out


def extreme(csr: Csr, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """A winner is a source: the backward pass goes by winner, not by edge, so parallel edges cannot count twice."""
    width = max(x.shape[1], _VECTOR)
    padded = resized(x, width)
    out, winners = empty(x.dtype, csr.num_rows, width), empty(torch.int32, csr.num_rows, width)
    source = address(padded, x.dtype, csr.num_columns, width)
    module.extreme(native.run(x.dtype), schedule(csr), width, largest, source, out.data_ptr(), winners.data_ptr())
    return resized(out, x.shape[1]), resized(winners, x.shape[1])


def extreme_backward(csr: Csr, grad: Tensor, winners: Tensor) -> Tensor:
    width = grad.shape[1]
    out = empty(accumulation_dtype(grad.dtype), csr.num_columns, width)
    inputs = address(grad, grad.dtype, csr.num_rows, width), address(winners, torch.int32, csr.num_rows, width)
    module.extreme_backward(native.run(grad.dtype), schedule(csr), width, *inputs, out.data_ptr())
    return out.to(grad.dtype)


def sum_matches(csr: Csr, own: Tensor, other: Tensor, weights: Tensor | None) -> Tensor:
    """See `halograph.kernels.reference.sum_matches`."""
    dtype, real, width = own.dtype, accumulation_dtype(own.dtype), max(own.shape[1], _VECTOR)
    by_row, by_column = resized(own, width), resized(other, width)
    weights, out = None if weights is None else resized(weights, width), empty(real, csr.num_rows, width)
    module.sum_matches(
        native.run(dtype),
        schedule(csr),
        width,
        address(by_row, dtype, csr.num_rows, width),
        address(by_column, dtype, csr.num_columns, width),
        address(weights, real, csr.num_columns, width),
        out.data_ptr(),
    )
    return resized(out, own.shape[1])


class _PaddedAttention:
    """A problem's five tensors with the channels in whole vectors."""

    def __init__(self, csr: Csr, problem: Attention) -> None:
        self.csr, self.problem, self.mask = csr, problem, native.MaskWords(problem.mask)
        self.dtype, self.real = problem.value.dtype, accumulation_dtype(problem.value.dtype)
        self.heads, self.channels = problem.value.shape[1], _whole_vectors(problem.value.shape[2])
        self.given = (problem.value, problem.source, problem.destination, problem.edge, problem.att)
        if (problem.source is None) != (problem.score == "gatv2") or (problem.att is None) == (
            problem.score == "gatv2"
        ):
            raise ValueError("gatv2 scores need att and no source, and the other scores a source and no att")
        vectors = (self.heads, self.channels)
        dtype, operand = (self.real, (self.heads,)) if problem.score == "gat" else (self.dtype, vectors)
        self.layouts = (
            (self.dtype, (csr.num_columns, *vectors)),
            (dtype, (csr.num_columns, *operand)),
            (dtype, (csr.num_rows, *operand)),
            (dtype, (csr.num_edges, *operand)),
            (self.real, vectors),
        )
        self.tensors = [
            None if tensor is None else resized(tensor, shape[-1])
            for tensor, (_, shape) in zip(self.given, self.layouts, strict=True)
        ]

    def addresses(self, tensors: list[Tensor | None]) -> tuple[int, ...]:
        return tuple(address(x, dtype, *shape) for x, (dtype, shape) in zip(tensors, self.layouts, strict=True))

    def result_address(self, x: Tensor) -> int:
        return address(x, self.dtype, self.csr.num_rows, self.heads, self.channels)

    def arguments(self, out: Tensor, log_sum: Tensor) -> tuple[Any, ...]:
        problem, csr = self.problem, self.csr
        return (
            module.Score[problem.score],
            self.heads,
            self.channels,
            1 / math.sqrt(max(1, problem.value.shape[2])) if problem.score == "dot" else problem.negative_slope,
            self.addresses(self.tensors),
            self.mask.arguments(csr.num_columns, csr.num_rows),
            address(problem.edge_words, torch.int32, csr.num_edges),
            self.result_address(out),
            address(log_sum, self.real, csr.num_rows, self.heads),
        )


def attention(csr: Csr, problem: Attention) -> tuple[Tensor, Tensor]:
    padded = _PaddedAttention(csr, problem)
    out = empty(padded.dtype, csr.num_rows, padded.heads, padded.channels)
    log_sum = empty(padded.real, csr.num_rows, padded.heads)
    module.attention(native.run(out.dtype), schedule(csr), padded.arguments(out, log_sum))
    return resized(out, problem.value.shape[2]), log_sum


def attention_backward(csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor) -> AttentionGradients:
    padded = _PaddedAttention(csr, problem)
    out, grad = resized(out, padded.channels), resized(grad, padded.channels)
    slots = csr.transposed_slots if problem.reads_slots else None
    grads = [None if x is None else empty(x.dtype, *x.shape) for x in padded.tensors]
    module.attention_backward(
        native.run(out.dtype),
        schedule(csr),
        schedule(csr.transposed),
        padded.arguments(out, log_sum),
        padded.result_address(grad),
        address(slots, torch.int64, csr.num_edges),
        padded.addresses(grads),
    )
    cut: list[Any] = [
        None if d is None or x is None else resized(d, x.shape[-1]) for d, x in zip(grads, padded.given, strict=True)
    ]
    return AttentionGradients(*cut)


def dropout(x: Tensor, mask: Mask) -> Tensor:
    rows, width = x.shape[0], max(x.shape[1], _VECTOR)
    padded, out = resized(x, width), empty(x.dtype, rows, width)
    start, words = address(padded, x.dtype, rows, width), native.MaskWords(mask)
    module.dropout(native.run(x.dtype), rows, width, start, words.arguments(rows, rows), out.data_ptr())
    return resized(out, x.shape[1])

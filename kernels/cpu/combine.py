"""activation(x @ weight.T + second_x @ second_weight.T + bias), in one pass over the rows each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import dense
from halograph.kernels.activation import Activation, code_of, gradient
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.tensors import packed

Term = tuple[Tensor, Tensor]  # x [rows, depth] and its weight [width, depth]

MOST_WEIGHTS = 1 << 17  # they and their gradients must stay in the second-level cache


def suits(terms: Sequence[Term], bias: Tensor | None) -> bool:
    tensors = [tensor for term in terms for tensor in term]
    if not dense.is_native(*tensors, *([] if bias is None else [bias])):
        return False
    rows, width, vector = len(tensors[0]), len(tensors[1]), native.load().VECTOR_WIDTH
    return (
        width % vector == 0
        and sum(weight.numel() for _, weight in terms) <= MOST_WEIGHTS
        and all(x.shape == (rows, weight.shape[1]) for x, weight in terms)
        and not any(x.requires_grad and x.shape[1] % vector for x, _ in terms)
    )


def _terms(tensors: Sequence[Tensor]) -> list[Term]:
    return list(zip(tensors[0::2], tensors[1::2], strict=True))


def _arguments(terms: Sequence[Term], activation: Activation, out: Tensor | None) -> tuple[Any, ...]:
    rows, width, dtype = len(terms[0][0]), len(terms[0][1]), terms[0][0].dtype
    given = [(0, 0, 0), (0, 0, 0)]
    for place, (x, weight) in enumerate(terms):
        depth = x.shape[1]
        given[place] = depth, address(x, dtype, rows, depth), address(weight, dtype, width, depth)
    return rows, width, *given, code_of(activation), address(out, dtype, rows, width)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        dtype, width = tensors[0].dtype, len(tensors[1])
        out = native.empty(dtype, len(tensors[0]), width)
        arguments = _arguments(_terms(tensors), activation, out)
        native.load().combine(native.run(dtype), arguments, address(bias, dtype, width))
        ctx.activation = activation
        ctx.save_for_backward(out if activation else None, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result, *tensors), (_, needs_bias, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        terms, grad, dtype = _terms(tensors), packed(grad), grad.dtype
        grads: list[Tensor | None] = []
        if torch.is_grad_enabled():  # a second derivative may follow
            grad = gradient(ctx.activation, result, grad)
            grads += [part for x, weight in terms for part in (grad @ weight, grad.T @ x)]
            return None, grad.sum(0) if needs_bias else None, *grads
        for (x, weight), needs_x in zip(terms, needs[0::2], strict=True):
            grads += [native.empty(dtype, *x.shape) if needs_x else None, native.empty(dtype, *weight.shape)]
        arguments = _arguments(terms, ctx.activation, result)
        d_bias = native.empty(dtype, grad.shape[1])
        places = [0 if part is None else part.data_ptr() for part in (*grads, None, None)[:4]]
        start = address(grad, dtype, *arguments[:2])
        native.load().combine_backward(native.run(dtype), arguments, start, (*places, d_bias.data_ptr()))
        return None, d_bias if needs_bias else None, *grads


def combine(terms: Sequence[Term], bias: Tensor | None, activation: Activation) -> Tensor:
    """For one or two terms that it `suits`."""
    tensors = (tensor.contiguous() for term in terms for tensor in term)
    return _Combine.apply(activation, None if bias is None else bias.contiguous(), *tensors)

"""torch's dense products and sums, with large CPU results placed on huge pages.

For a tall, narrow result, faulting in fresh 4 KB pages takes longer than the arithmetic. These functions give torch
the memory to write to and change nothing else.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels.cpu import native


def _gains(x: Tensor, width: int) -> bool:
    if torch.compiler.is_compiling() or not x.is_cpu or x.dim() != 2 or torch.is_autocast_enabled("cpu"):
        return False
    return x.shape[0] * width * x.element_size() >= native.HUGE_BYTES


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    out = native.empty(left.dtype, left.shape[0], right.shape[1])
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        multiply = torch.mm if torch.is_grad_enabled() else _product  # a second derivative cannot pass through out=
        return (
            multiply(grad, weight) if needs_x else None,
            grad.T @ x if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        ctx.shape = other.shape
        return torch.add(x, other, out=native.empty(x.dtype, *x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.sum_to_size(ctx.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _gains(x, max(weight.shape)):
        return _Linear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def add(x: Tensor, other: Tensor) -> Tensor:
    """x + other in x's dtype, where `other` is a bias or has x's shape."""
    other = other.to(x.dtype)
    return _Add.apply(x, other) if _gains(x, x.shape[-1]) else x + other

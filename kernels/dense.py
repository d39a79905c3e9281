"""The layers' dense products and sums.

On the CPU they run on our own kernels, for two reasons. A BLAS rounds differently with each thread count. And for a
tall, narrow result, faulting in fresh 4 KB pages takes longer than the arithmetic, while ours reuse memory.
Everywhere else these functions are torch's.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.tensors import is_plain, packed


@functools.cache
def _blas_is_no_wider() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_native(*tensors: Tensor) -> bool:
    """Where torch has wider vectors than our kernels, speed comes first unless repeatability was asked for."""
    if torch.compiler.is_compiling():
        return False
    dtype = tensors[0].dtype
    return (
        all(x.is_cpu and x.dtype == dtype and is_plain(x) and x.numel() for x in tensors)
        and dtype in (torch.float32, torch.float64)
        and tensors[0].dim() == 2
        and not torch.is_autocast_enabled("cpu")
        and (_blas_is_no_wider() or torch.are_deterministic_algorithms_enabled())
    )


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
    """x @ weight + bias, or x @ weight.T + bias."""
    (rows, depth), width, dtype = x.shape, weight.shape[0 if transposed else 1], x.dtype
    shape, steps = ((width, depth), (1, depth)) if transposed else ((depth, width), (width, 1))
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    inputs = address(x, dtype, rows, depth), address(weight, dtype, *shape), address(bias, dtype, width)
    out = native.empty(dtype, rows, width)
    native.load().project(native.run(dtype), rows, depth, width, *steps, *inputs, out.data_ptr())
    return out


def _sum_outer(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right"""
    (rows, height), width, dtype = left.shape, right.shape[1], left.dtype
    left, right, out = left.contiguous(), right.contiguous(), native.empty(dtype, height, width)
    inputs = address(left, dtype, rows, height), address(right, dtype, rows, width)
    native.load().sum_outer(native.run(dtype), rows, height, width, *inputs, out.data_ptr())
    return out


def sum_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A bias's gradient. torch shares the columns among its threads, but a single column it cuts by thread count."""
    if x.shape[1] == 1 and not torch.is_grad_enabled() and _is_native(x):
        return _sum_outer(x, torch.ones_like(x))[0]
    return x.sum(0, dtype=dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _project(x, weight, bias, transposed=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad, d_x, d_weight = packed(grad), None, None
        differentiable = torch.is_grad_enabled()  # a second derivative may follow
        if needs_x:
            d_x = grad @ weight if differentiable else _project(grad, weight, None, transposed=False)
        if needs_weight:
            d_weight = grad.T @ x if differentiable else _sum_outer(grad, x)
        return d_x, d_weight, sum_rows(grad, grad.dtype) if needs_bias else None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        ctx.is_bias = other.dim() == 1
        return torch.add(x, other, out=native.empty(x.dtype, *x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, sum_rows(grad, grad.dtype) if ctx.is_bias else grad


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, and x may be sparse."""
    if x.layout != torch.strided:
        out = torch.sparse.mm(x, weight.T)
        return out if bias is None else out + bias
    if _is_native(x, weight, *([] if bias is None else [bias])) and x.shape[1] == weight.shape[1]:
        return _Linear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def add(x: Tensor, other: Tensor) -> Tensor:
    """x + other in x's dtype, where `other` is a bias or has x's shape."""
    other = other.to(x.dtype)
    return _Add.apply(x, other) if _is_native(x, other) else x + other

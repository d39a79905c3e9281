"""The layers' dense products and sums.

On the CPU they run on our own kernels, for two reasons. A BLAS rounds differently with each thread count. And for a
tall, narrow result, faulting in fresh 4 KB pages takes longer than the arithmetic, while ours reuse memory.
Everywhere else these functions are torch's.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.tensors import is_plain, packed

if TYPE_CHECKING:
    from halograph.kernels.compact import CompactRows

NARROW = 32  # the kernels pad a result to this many columns, so a narrower one is better computed transposed


@functools.cache
def _is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def is_readable(*tensors: Tensor) -> bool:
    """Whether our kernels for float32 and float64 can take these. The first is a matrix."""
    if torch.compiler.is_compiling():
        return False
    dtype = tensors[0].dtype
    return (
        all(x.is_cpu and x.dtype == dtype and is_plain(x) and x.numel() for x in tensors)
        and dtype in (torch.float32, torch.float64)
        and tensors[0].dim() == 2
        and not torch.is_autocast_enabled("cpu")
    )


def is_native(*tensors: Tensor) -> bool:
    """Where we have only portable kernels, torch's are faster, and speed comes first unless asked otherwise."""
    return is_readable(*tensors) and (_is_x86() or torch.are_deterministic_algorithms_enabled())


def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, *, transposed: bool, in_place: bool = False
) -> Tensor:
    """addend + x @ weight + bias, or the same with weight.T. The addend is contiguous."""
    (rows, depth), width, dtype = x.shape, weight.shape[0 if transposed else 1], x.dtype
    shape, steps = ((width, depth), (1, depth)) if transposed else ((depth, width), (width, 1))
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    inputs = address(x, dtype, rows, depth), address(weight, dtype, *shape), address(bias, dtype, width)
    start = address(addend, dtype, rows, width)
    out = addend if in_place and addend is not None else native.empty(dtype, rows, width)
    native.load().project(native.run(dtype), rows, depth, width, *steps, *inputs, start, out.data_ptr())
    return out


def _sum_outer(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right"""
    (rows, height), width, dtype = left.shape, right.shape[1], left.dtype
    if width < NARROW <= height:
        return _sum_outer(right, left).T.contiguous()
    left, right, out = left.contiguous(), right.contiguous(), native.empty(dtype, height, width)
    inputs = address(left, dtype, rows, height), address(right, dtype, rows, width)
    native.load().sum_outer(native.run(dtype), rows, height, width, *inputs, out.data_ptr())
    return out


def sum_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A bias's gradient. torch shares the columns among its threads, but a single column it cuts by thread count."""
    if x.shape[1] == 1 and not torch.is_grad_enabled() and is_native(x):
        return _sum_outer(x, torch.ones_like(x))[0]
    return x.sum(0, dtype=dtype)


class _Linears(torch.autograd.Function):
    """Products of one x, whose gradient is then summed inside the products. The addend goes with the last of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, *weights_and_biases: Any) -> tuple[Tensor, ...]:
        weights, biases = weights_and_biases[0::2], weights_and_biases[1::2]
        ctx.save_for_backward(x, *weights)
        addends = [*[None] * (len(weights) - 1), None if addend is None else addend.contiguous()]
        return tuple(_project(x, *terms, transposed=True) for terms in zip(weights, biases, addends, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs_x, needs_addend, *needs = ctx.needs_input_grad
        differentiable = torch.is_grad_enabled()  # a second derivative may follow
        d_x, others = None, []
        for grad, weight, needs_weight, needs_bias in zip(grads, weights, needs[0::2], needs[1::2], strict=True):
            grad = packed(grad)
            if needs_x and differentiable:
                d_x = grad @ weight if d_x is None else d_x + grad @ weight
            elif needs_x:
                d_x = _project(grad, weight, None, d_x, transposed=False, in_place=True)
            d_weight = None if not needs_weight else grad.T @ x if differentiable else _sum_outer(grad, x)
            others += [d_weight, sum_rows(grad, grad.dtype) if needs_bias else None]
        return d_x, grads[-1] if needs_addend else None, *others


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        ctx.is_bias = other.dim() == 1
        return torch.add(x, other, out=native.empty(x.dtype, *x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, sum_rows(grad, grad.dtype) if ctx.is_bias else grad


def _can_multiply(x: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    given = (other for other in others if other is not None)
    return isinstance(x, Tensor) and is_native(x, weight, *given) and x.shape[1] == weight.shape[1]


def linear(
    x: "Tensor | CompactRows", weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """As torch's, and x may be sparse or compact. An `addend` of the result's shape is added, and decides the dtype."""
    if not isinstance(x, Tensor):
        out = x.linear(weight, bias)
    elif _can_multiply(x, weight, bias, addend):
        return _Linears.apply(x, addend, weight, bias)[0]
    elif x.layout == torch.strided:
        out = torch.nn.functional.linear(x, weight, bias)
    else:
        out = torch.sparse.mm(x, weight.T) if bias is None else torch.sparse.mm(x, weight.T) + bias
    return out if addend is None else add(addend, out)


def linears(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Sequence[Tensor]:
    """`linear` for each weight and bias."""
    if all(_can_multiply(x, *layer) for layer in layers):
        return _Linears.apply(x, None, *(part for layer in layers for part in layer))
    return [linear(x, *layer) for layer in layers]


def add(x: Tensor, other: Tensor) -> Tensor:
    """x + other in x's dtype, where `other` is a bias or has x's shape."""
    other = other.to(x.dtype)
    return _Add.apply(x, other) if is_native(x, other) else x + other

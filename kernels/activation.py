"""The activations that follow a layer. On the CPU they reuse memory, and a layer's last kernel may apply them."""

from typing import Any, Literal

import torch
from torch import Tensor

from halograph.kernels import dense
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.tensors import packed

Activation = Literal["relu", "elu"] | None


def code_of(activation: Activation) -> Any:
    """What the C++ kernels call it."""
    return native.load().Activation[activation or "none"]


def gradient(activation: Activation, result: Tensor, grad: Tensor) -> Tensor:
    """The gradient before the activation, from its result, in torch's differentiable operations."""
    if activation is None:
        return grad
    return torch.where(result > 0, grad, 0 if activation == "relu" else grad * (result + 1))


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation, in_place: bool) -> Tensor:
        out = x if in_place else native.empty(x.dtype, *x.shape)
        start = address(x, x.dtype, *x.shape)
        native.load().activate(native.run(x.dtype), code_of(activation), x.numel(), start, out.data_ptr())
        if in_place:
            ctx.mark_dirty(x)
        ctx.activation = activation
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (result,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow
            return gradient(ctx.activation, result, grad), None, None
        dtype, shape, grad = result.dtype, result.shape, packed(grad)
        inputs, out = (address(result, dtype, *shape), address(grad, dtype, *shape)), native.empty(dtype, *shape)
        native.load().activate_backward(
            native.run(dtype), code_of(ctx.activation), out.numel(), *inputs, out.data_ptr()
        )
        return out, None, None


def activate(x: Tensor, activation: Activation, *, spare: bool = False) -> Tensor:
    """`spare` says that nothing else reads x, not even a backward pass, so the result may take its place."""
    if activation is None:
        return x
    if dense.is_native(x) and x.is_contiguous():
        return _Activate.apply(x, activation, spare)
    return x.relu() if activation == "relu" else torch.nn.functional.elu(x)

"""A linear map of features that may be mostly zeros, as those of text, tags and categories are.

On the CPU it passes over the zeros. The rows stay an ordinary tensor, and nothing is kept between calls.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import dense
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.tensors import packed

MOST_NONZERO = 0.15  # as a share; the dense product catches up at about twice that
FEWEST_INPUTS = 128  # below this, the dense product costs little beside the layers
SAMPLED_ROWS = 64


def _is_mostly_zero(x: Tensor) -> bool:
    sample = x[:: max(1, len(x) // SAMPLED_ROWS)]
    return int(np.count_nonzero(sample.numpy() != 0)) <= MOST_NONZERO * sample.numel()  # quicker than torch's count


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        (rows, depth), width, dtype = x.shape, len(weight), x.dtype
        by_input, out = weight.T.contiguous(), native.empty(dtype, rows, width)
        inputs = address(x, dtype, rows, depth), address(by_input, dtype, depth, width), address(bias, dtype, width)
        native.load().project_mostly_zero(native.run(dtype), rows, depth, width, *inputs, out.data_ptr())
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        (x,), grad = ctx.saved_tensors, packed(grad)
        (rows, depth), width, dtype = x.shape, grad.shape[1], x.dtype
        inputs = address(x, dtype, rows, depth), address(grad, dtype, rows, width)
        by_input = native.empty(dtype, depth, width)
        native.load().sum_outer_mostly_zero(native.run(dtype), rows, depth, width, *inputs, by_input.data_ptr())
        return None, by_input.T, dense.sum_rows(grad, dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As `dense.linear`, which it falls back on."""
    suits = (
        dense.is_native(x, weight, bias)
        and not x.requires_grad
        and x.shape[1] == weight.shape[1] >= FEWEST_INPUTS
        and len(weight) % native.load().VECTOR_WIDTH == 0
    )
    if suits and _is_mostly_zero(x):
        return _Linear.apply(x.contiguous(), weight, bias.contiguous())
    return dense.linear(x, weight, bias)

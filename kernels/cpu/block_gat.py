"""A GAT layer as one kernel, for blocks with far more sources than destinations. It aggregates before it projects.

In head h, with weight W_h, a node's score is x . (att_h @ W_h), so no row has to be projected to find it. And as the
projection is linear, out[i] = W_h @ (the sum of weight[e, h] * x[j] over i's edges). So only the destinations are
projected. An edge then moves a row of x once for all heads, and keeps two numbers a head for the backward pass.

Inputs that are too wide for that are projected beforehand. The kernel then gets no weight, and does all the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.activation import Activation, code_of
from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address
from halograph.kernels.csr import Csr
from halograph.kernels.hashing import Mask
from halograph.kernels.tensors import packed

HEADS_AT_ONCE = 4
MOST_WEIGHTS = 1 << 16  # they and their gradients must stay in the second-level cache


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded_sizes(depth: int, channels: int) -> tuple[int, int]:
    vector = native.load().VECTOR_WIDTH
    return _rounded_up(depth, vector if depth <= vector else 2 * vector), _rounded_up(channels, vector)


def suits_projected(num_src: int, num_dst: int, num_edges: int, heads: int, channels: int) -> bool:
    """Whether the edges' numbers take no more memory than the projected rows do."""
    return num_dst < num_src and 2 * num_edges * _rounded_up(heads, HEADS_AT_ONCE) <= num_src * heads * channels


def is_cheaper(num_src: int, num_dst: int, num_edges: int, depth: int, heads: int, channels: int) -> bool:
    """Than projecting first, in time and in memory. The factors are measured, in multiply-adds of a dense product."""
    (width, channels), slots = _padded_sizes(depth, channels), _rounded_up(heads, HEADS_AT_ONCE)
    outputs = heads * channels
    aggregating = 3 * num_dst * width * outputs + num_edges * slots * (10 * width + 200)
    projecting = num_src * outputs * (3 * depth + 250) + 30 * num_edges * outputs + 100 * num_src * depth
    fits = width * outputs <= MOST_WEIGHTS and 2 * num_edges * slots <= num_src * max(outputs, width)
    return num_dst < num_src and fits and aggregating < projecting


@dataclass(frozen=True)
class Problem:
    csr: Csr  # whose destinations are its first sources
    negative_slope: float
    mask: Mask | None
    activation: Activation
    in_steps: Callable[..., Tensor]  # the same function of the same five tensors, for a second derivative


class _Call:
    """One forward pass's tensors as the kernels take them, with x's columns and each head's in whole vectors."""

    def __init__(self, problem: Problem, x: Tensor, weight: Tensor | None, att_src: Tensor, att_dst: Tensor) -> None:
        self.problem, self.dtype, self.depth = problem, x.dtype, x.shape[1]
        self.heads, self.given_channels = att_src.shape[1:]
        self.width, self.channels = _padded_sizes(self.depth, self.given_channels)
        if weight is None:
            self.depth = self.width = self.channels
        self.x = self.padded(x, 1) if weight is None else native.resized(x, self.width)
        self.weight = None if weight is None else self.padded(weight, 0)
        self.att_src, self.att_dst = self.padded(att_src), self.padded(att_dst)
        self.mask = native.MaskWords(problem.mask)

    def _with_channels(self, x: Tensor, axis: int, channels: int) -> Tensor:
        if self.channels == self.given_channels:
            return x.contiguous()
        by_head = x.reshape(x.shape[:axis].numel() * self.heads, -1, x.shape[axis + 1 :].numel())
        resized = torch.nn.functional.pad(by_head, (0, 0, 0, channels - by_head.shape[1]))
        return resized.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]).contiguous()

    def padded(self, x: Tensor, axis: int | None = None) -> Tensor:
        """Along the `axis` that runs over all heads' channels. Without one, x is flattened."""
        return self._with_channels(x.flatten() if axis is None else x, axis or 0, self.channels)

    def cut(self, x: Tensor, axis: int = 0) -> Tensor:
        return self._with_channels(x, axis, self.given_channels)

    def arguments(self, per_edge: Tensor, out: Tensor | None) -> tuple[Any, ...]:
        csr, dtype, outputs, mask = self.problem.csr, self.dtype, self.heads * self.channels, self.problem.mask
        scores = address(per_edge, dtype, *self.per_edge_shape)
        return (
            self.heads,
            self.channels,
            self.depth,
            self.width,
            self.problem.negative_slope,
            address(self.x, dtype, csr.num_columns, outputs if self.weight is None else self.width),
            address(self.weight, dtype, outputs, self.depth),
            address(self.att_src, dtype, outputs),
            address(self.att_dst, dtype, outputs),
            self.mask.arguments(csr.num_columns, csr.num_rows),
            address(None if mask is None else mask.edge_words, torch.int32, csr.num_edges),
            scores,
            scores + per_edge.nbytes // 2,
            code_of(self.problem.activation),
            address(out, dtype, csr.num_rows, outputs),
        )

    @property
    def per_edge_shape(self) -> tuple[int, int]:
        """Of the scores and the weights."""
        return 2, self.problem.csr.num_edges * _rounded_up(self.heads, HEADS_AT_ONCE)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Problem, *tensors: Any) -> Tensor:
        call, bias, csr = _Call(problem, *tensors[:4]), tensors[4], problem.csr
        outputs, bias = call.heads * call.channels, None if bias is None else call.padded(bias)
        out, per_edge = native.empty(call.dtype, csr.num_rows, outputs), native.empty(call.dtype, *call.per_edge_shape)
        arguments = call.arguments(per_edge, out), address(bias, call.dtype, outputs)
        native.load().block_gat(native.run(call.dtype), native.schedule(csr), *arguments)
        out = out if call.channels == call.given_channels else call.cut(out, 1).clone()  # autograd wants no view
        ctx.problem = problem
        ctx.save_for_backward(per_edge, out if problem.activation else None, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (per_edge, result, *tensors), problem, needs = ctx.saved_tensors, ctx.problem, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(problem, tensors, needs, grad)
        call, csr = _Call(problem, *tensors[:4]), problem.csr
        dtype, outputs = call.dtype, call.heads * call.channels
        grad, result = call.padded(packed(grad), 1), None if result is None else call.padded(result, 1)
        d_x = native.empty(dtype, *call.x.shape) if needs[0] else None
        d_weight = None if call.weight is None else native.empty(dtype, outputs, call.depth)
        others: list[Any] = [d_weight, *(native.empty(dtype, outputs) for _ in range(3))]
        native.load().block_gat_backward(
            native.run(dtype),
            native.schedule(csr),
            call.arguments(per_edge, result),
            address(grad, dtype, csr.num_rows, outputs),
            tuple(0 if part is None else part.data_ptr() for part in (d_x, *others)),
        )
        wanted = zip(others, tensors[1:], needs[1:], strict=True)
        grads = [call.cut(part).view(tensor.shape) if is_needed else None for part, tensor, is_needed in wanted]
        if d_x is not None:
            d_x = call.cut(d_x, 1) if call.weight is None else native.resized(d_x, call.depth)
        return None, d_x, *grads


def _differentiable_gradients(
    problem: Problem, tensors: list[Any], needs: tuple[bool, ...], grad: Tensor
) -> list[Tensor | None]:
    # Aliases, because one input may be made from another, and autograd would then count that path twice.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    wanted: list[Any] = [tensor for tensor, is_needed in zip(inputs, needs, strict=True) if is_needed]
    grads = iter(torch.autograd.grad(problem.in_steps(*inputs), wanted, grad, create_graph=True))
    return [next(grads) if is_needed else None for is_needed in needs]


def layer(
    problem: Problem, x: Tensor, weight: Tensor | None, att_src: Tensor, att_dst: Tensor, bias: Tensor | None
) -> Tensor:
    """[num_dst, H * C], from x [num_src, depth], vectors [1, H, C] and, unless x is projected, a weight."""
    return _Layer.apply(problem, x.contiguous(), weight, att_src, att_dst, bias)

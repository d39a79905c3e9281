"""Minimum and maximum whose gradient is shared among tied neighbours, as in torch's `scatter_reduce` and so in PyG.

Sharing takes two more passes over the edges, which the one winner of `halograph.kernels.ops` avoids.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import ops, reference
from halograph.kernels.backend import accumulation_dtype, select
from halograph.kernels.structure import structure_of
from halograph.kernels.tensors import packed

_ops = torch.ops.halograph


def _sum_matches(weights: Tensor | None, own: Tensor, other: Tensor, handle: Tensor, transposed: bool) -> Tensor:
    csr, backend = structure_of(handle).csr, select("native", own.device)
    kernel = getattr(backend, "sum_matches", reference.sum_matches)
    weights = None if weights is None else packed(weights)
    return kernel(csr.transposed if transposed else csr, packed(own), packed(other), weights)


def _sum_matches_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, own, other, ctx.handle, ctx.transposed = inputs
    ctx.save_for_backward(own, other)


def _sum_matches_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    own, other = ctx.saved_tensors
    return _ops.sum_matches(grad, other, own, ctx.handle, not ctx.transposed), *[None] * 4


ops.register(
    "sum_matches(Tensor? weights, Tensor own, Tensor other, Tensor handle, bool transposed) -> Tensor",
    _sum_matches,
    lambda weights, own, *_: own.new_empty(own.shape, dtype=accumulation_dtype(own.dtype)),
    _sum_matches_backward,
    _sum_matches_save,
)


def _shared_extreme(x: Tensor, handle: Tensor, largest: bool, rows: int) -> Tensor:
    return select("native", x.device).extreme(structure_of(handle).csr, packed(x), largest)[0]


def _shared_extreme_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle = inputs[1]
    ctx.save_for_backward(inputs[0], output)


def _shared_extreme_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, out = (tensor.detach() for tensor in ctx.saved_tensors)
    # PyG reduces into a tensor of zeros, which torch counts as one more tied neighbour where the result is 0.
    tied = _ops.sum_matches(None, out, x, ctx.handle, False) + (out == 0)
    return _ops.sum_matches(grad / tied, x, out, ctx.handle, True).to(x.dtype), None, None, None


ops.register(
    "shared_extreme(Tensor x, Tensor handle, bool largest, SymInt rows) -> Tensor",
    _shared_extreme,
    lambda x, handle, largest, rows: x.new_empty(rows, x.shape[1]),
    _shared_extreme_backward,
    _shared_extreme_save,
)

extreme = _ops.shared_extreme

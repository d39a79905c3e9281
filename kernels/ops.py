"""The operators `torch.ops.halograph.*`: schemas, shapes and gradients around the back ends' primitives.

They are the inside of `halograph.kernels.functional`, which checks their arguments. A graph reaches them as its handle
(see `halograph.kernels.structure`), so its caches are filled here, where torch.compile does not look.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from halograph.kernels import dense, hashing, reference
from halograph.kernels.backend import Attention, Score, accumulation_dtype, is_gpu, select
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.structure import GraphStructure, structure_of
from halograph.kernels.tensors import packed

# torch.library.custom_op would do, but its first call imports the compiler, which delays every process by seconds.
_LIBRARY = torch.library.Library("halograph", "DEF")
_ops = torch.ops.halograph


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    pass


def _refuse_gradient(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("Halograph's min and max have no second derivatives")


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _refuse_gradient,
    save: Callable[..., None] = _save_nothing,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"halograph::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"halograph::{name}", backward, setup_context=save, lib=_LIBRARY)


def _packed(x: Tensor | None) -> Tensor | None:
    return None if x is None else packed(x)


# Index arrays. They are copied because a compiled program may write over an operator's result.


def _index(handle: Tensor, name: str, loops: str, shape: list[int], device: torch.device) -> Tensor:
    return structure_of(handle).index(name, loops).clone()


register(
    "index(Tensor handle, str name, str loops, SymInt[] shape, Device device) -> Tensor",
    _index,
    lambda handle, name, loops, shape, device: torch.empty(shape, dtype=torch.int64, device=device),
)


# Sparse products. `values`, in slot order, stand in for the constant matrix named by `kind`.


def _spmm(
    x: Tensor,
    values: Tensor | None,
    bias: Tensor | None,
    handle: Tensor,
    kind: str,
    loops: str,
    transposed: bool,
    rows: int,
    backend: str,
) -> Tensor:
    structure = structure_of(handle)
    if values is None:
        matrix = structure.matrix(kind, loops, accumulation_dtype(x.dtype))
    else:
        matrix = Matrix(structure.pattern(loops), packed(values))
    return select(backend, x.device).spmm(matrix.transposed if transposed else matrix, packed(x), _packed(bias))


def _spmm_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, ctx.handle, ctx.kind, ctx.loops, ctx.transposed, _, ctx.backend = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(x if values is not None and values.requires_grad else None, values)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values = ctx.saved_tensors
    d_x = d_values = d_bias = None
    grad = grad.contiguous()
    if ctx.needs_input_grad[0]:
        d_x = _ops.spmm(grad, values, None, ctx.handle, ctx.kind, ctx.loops, not ctx.transposed, ctx.rows, ctx.backend)
    if ctx.needs_input_grad[1]:
        by_row, by_column = (x, grad) if ctx.transposed else (grad, x)
        d_values = _ops.edge_dot(by_row, by_column, ctx.handle, ctx.loops, values.shape[0], ctx.backend)
    if ctx.needs_input_grad[2]:
        d_bias = dense.sum_rows(grad, accumulation_dtype(grad.dtype))
    return d_x, d_values, d_bias, *[None] * 6


register(
    "spmm(Tensor x, Tensor? values, Tensor? bias, Tensor handle, str kind, str loops, bool transposed, SymInt rows, "
    "str backend) -> Tensor",
    _spmm,
    lambda x, values, bias, handle, kind, loops, transposed, rows, backend: x.new_empty(rows, x.shape[1]),
    _spmm_backward,
    _spmm_save,
)


class ConstantProduct(torch.autograd.Function):
    """`spmm` with a constant matrix, for eager calls. On a small graph the dispatcher costs as much as the sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, matrix: Matrix, transposed: bool, backend: str) -> Tensor:
        ctx.backwards = matrix, not transposed, backend
        return select(backend, x.device).spmm(matrix.transposed if transposed else matrix, packed(x), _packed(bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, needs_bias = ctx.needs_input_grad[:2]
        d_x = ConstantProduct.apply(grad, None, *ctx.backwards) if needs_x else None
        return d_x, dense.sum_rows(grad, accumulation_dtype(grad.dtype)) if needs_bias else None, None, None, None


class ProductAndFirstRows(torch.autograd.Function):
    """`ConstantProduct` on a block, and its destinations' own rows of x.

    As a slice, those would get a gradient the size of x that is mostly zeros, to be added to the product's.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, backend: str) -> tuple[Tensor, Tensor]:
        ctx.backwards = matrix, True, backend
        return select(backend, x.device).spmm(matrix, packed(x), None), x[: matrix.csr.num_rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, own_grad: Tensor) -> tuple[Tensor, None, None]:
        d_x = ConstantProduct.apply(grad, None, *ctx.backwards)
        d_x[: len(own_grad)].add_(own_grad)
        return d_x, None, None


def _edge_dot(by_row: Tensor, by_column: Tensor, handle: Tensor, loops: str, edges: int, backend: str) -> Tensor:
    csr = structure_of(handle).pattern(loops)
    return select(backend, by_row.device).edge_dot(csr, packed(by_row), packed(by_column))


def _edge_dot_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    by_row, by_column, ctx.handle, ctx.loops, _, ctx.backend = inputs
    ctx.save_for_backward(by_row, by_column)


def _edge_dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_row, by_column = ctx.saved_tensors
    d_row = _ops.spmm(by_column, grad, None, ctx.handle, "sum", ctx.loops, False, by_row.shape[0], ctx.backend)
    d_column = _ops.spmm(by_row, grad, None, ctx.handle, "sum", ctx.loops, True, by_column.shape[0], ctx.backend)
    return d_row, d_column, *[None] * 4


register(
    "edge_dot(Tensor by_row, Tensor by_column, Tensor handle, str loops, SymInt edges, str backend) -> Tensor",
    _edge_dot,
    lambda by_row, by_column, handle, loops, edges, backend: by_row.new_empty(
        edges, dtype=accumulation_dtype(by_row.dtype)
    ),
    _edge_dot_backward,
    _edge_dot_save,
)


# Minimum and maximum.


def _extreme(x: Tensor, handle: Tensor, largest: bool, rows: int, backend: str) -> tuple[Tensor, Tensor]:
    return select(backend, x.device).extreme(structure_of(handle).pattern_by_key(), packed(x), largest)


def _extreme_fake(x: Tensor, handle: Tensor, largest: bool, rows: int, backend: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(rows, x.shape[1]), x.new_empty(rows, x.shape[1], dtype=torch.int32)


def _extreme_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.handle, _, _, ctx.backend = inputs
    ctx.rows = x.shape[0]
    ctx.set_materialize_grads(False)  # or autograd fills a tensor of zeros as the winners' gradient
    ctx.save_for_backward(output[1])


def _extreme_gradient(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    return _ops.extreme_backward(grad, *ctx.saved_tensors, ctx.handle, ctx.rows, ctx.backend), *[None] * 4


def _extreme_backward(grad: Tensor, winners: Tensor, handle: Tensor, rows: int, backend: str) -> Tensor:
    csr = structure_of(handle).pattern_by_key()
    return select(backend, grad.device).extreme_backward(csr, packed(grad), packed(winners))


register(
    "extreme(Tensor x, Tensor handle, bool largest, SymInt rows, str backend) -> (Tensor, Tensor)",
    _extreme,
    _extreme_fake,
    _extreme_gradient,
    _extreme_save,
)
register(
    "extreme_backward(Tensor grad, Tensor winners, Tensor handle, SymInt rows, str backend) -> Tensor",
    _extreme_backward,
    lambda grad, winners, handle, rows, backend: grad.new_empty(rows, grad.shape[1]),
)


class EagerExtreme(torch.autograd.Function):
    """`extreme` without the dispatcher, which takes longer than a GPU needs for a graph of a million edges."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
        output = _extreme(x, *settings)
        _extreme_save(ctx, (x, *settings), output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or torch.is_grad_enabled():  # the operator knows to refuse a second derivative
            return _extreme_gradient(ctx, grad, None)
        return _extreme_backward(grad, ctx.saved_tensors[0], ctx.handle, ctx.rows, ctx.backend), *[None] * 4


# Attention. The first five arguments are the tensors of `Attention`, which may have gradients.

_ATTENTION = (
    "Tensor value, Tensor? source, Tensor destination, Tensor? edge, Tensor? att, Tensor handle, Tensor? stream, "
    "str score, str loops, float negative_slope, float p, str backend"
)


def _mask_on(structure: GraphStructure, stream: Tensor, p: float, edge_words: Tensor | None) -> hashing.Mask:
    csr = structure.csr
    return hashing.edge_mask(structure.keys, csr.num_columns, csr.num_rows, p, int(stream), edge_words)


def edge_mask(handle: Tensor, stream: Tensor, p: float, loops: str) -> hashing.Mask:
    """For the slots of the pattern with these `loops`."""
    structure = structure_of(handle)
    return _mask_on(structure, stream, p, structure.slot_words(loops))


def _problem(arguments: tuple[Any, ...]) -> tuple[Csr, Attention]:
    value, source, destination, edge, att, handle, stream, score, loops, negative_slope, p, _ = arguments
    mask = None if stream is None else edge_mask(handle, stream, p, loops)
    tensors = (packed(value), _packed(source), packed(destination), _packed(edge), _packed(att))
    return structure_of(handle).pattern(loops), Attention(cast(Score, score), *tensors, negative_slope, mask)


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return select(arguments[-1], arguments[0].device).attention(*_problem(arguments))


def _attention_fake(value: Tensor, source: Tensor | None, destination: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, (_, heads, channels) = destination.shape[0], value.shape  # type: ignore[assignment]
    return value.new_empty(rows, heads, channels), value.new_empty(rows, heads, dtype=accumulation_dtype(value.dtype))


def _attention_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:5])


def _attention_gradient(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _input_gradients(_ops.attention_backward, ctx, grad)


def _differentiable_backward(grad: Tensor, _out: Tensor, _log_sum: Tensor, *arguments: Any) -> list[Tensor]:
    """For a second derivative: the same gradients by way of plain torch, with its per-edge tensors."""
    # Aliases, because one input may be another or be made from it, and autograd would then count that path twice.
    inputs = [None if x is None else x.view_as(x).requires_grad_() for x in arguments[:5]]
    out, _ = reference.attention(*_problem((*inputs, *arguments[5:])))
    return list(torch.autograd.grad(out, [x for x in inputs if x is not None], grad, create_graph=True))


def _input_gradients(backward: Callable[..., list[Tensor]], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    out, log_sum, *tensors = ctx.saved_tensors
    backward = _differentiable_backward if torch.is_grad_enabled() else backward
    grads = iter(backward(grad, out, log_sum, *tensors, *ctx.settings))
    return *(None if tensor is None else next(grads) for tensor in tensors), *[None] * len(ctx.settings)


def _attention_backward(grad: Tensor, out: Tensor, log_sum: Tensor, *arguments: Any) -> list[Tensor]:
    saved = (packed(out), packed(log_sum), packed(grad))
    grads = select(arguments[-1], grad.device).attention_backward(*_problem(arguments), *saved)
    return [tensor for tensor in grads if tensor is not None]


register(
    f"attention({_ATTENTION}) -> (Tensor, Tensor)", _attention, _attention_fake, _attention_gradient, _attention_save
)
register(
    f"attention_backward(Tensor grad, Tensor out, Tensor log_sum, {_ATTENTION}) -> Tensor[]",
    _attention_backward,
    lambda *arguments: [tensor.new_empty(tensor.shape) for tensor in arguments[3:8] if tensor is not None],
)


class EagerAttention(torch.autograd.Function):
    """`attention` without the dispatcher. See `EagerExtreme`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out, log_sum = _attention(*inputs)
        ctx.settings = inputs[5:]
        ctx.save_for_backward(out, log_sum, *inputs[:5])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _input_gradients(_attention_backward, ctx, grad)


# Dropout.


def _edge_factors(
    edge_index: Tensor, ids: Tensor, handle: Tensor, stream: Tensor, p: float, heads: int, dtype: torch.dtype
) -> Tensor:
    structure = structure_of(handle)
    mask = _mask_on(structure, stream, p, structure.edge_words(ids))
    return hashing.edge_factors(mask, edge_index[0], edge_index[1], heads, dtype)


register(
    "edge_factors(Tensor edge_index, Tensor ids, Tensor handle, Tensor stream, float p, SymInt heads, "
    "ScalarType dtype) -> Tensor",
    _edge_factors,
    lambda edge_index, ids, handle, stream, p, heads, dtype: ids.new_empty(ids.shape[0], heads, dtype=dtype),
)


def _dropout(x: Tensor, keys: Tensor, p: float, stream: int, backend: str) -> Tensor:
    return select(backend, x.device).dropout(packed(x), hashing.feature_mask(keys, p, stream))


def _dropout_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = inputs[2:]
    ctx.save_for_backward(inputs[1])


register(
    "dropout(Tensor x, Tensor keys, float p, SymInt stream, str backend) -> Tensor",
    _dropout,
    lambda x, *_: x.new_empty(x.shape),
    lambda ctx, grad: (_ops.dropout(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 4),
    _dropout_save,
)


class EagerDropout(torch.autograd.Function):
    """`dropout` without the dispatcher. See `EagerExtreme`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out = _dropout(*inputs)
        _dropout_save(ctx, inputs, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        again = EagerDropout.apply if torch.is_grad_enabled() else _dropout
        return again(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 4


def is_eager(x: Tensor) -> bool:
    """Whether nothing is tracing the call, so that it need not be an operator."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and (x.is_cpu or is_gpu(x.device))

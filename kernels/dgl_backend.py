"""The same mathematics and masks on DGL's operators, with DGL's own gradients: the baseline for whole models."""

import contextlib
import io
import math
import os
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.hashing import edge_factors
from halograph.kernels.structure import GraphStructure


def require_dgl() -> ModuleType:
    """Imports DGL quietly, or raises an ImportError that says what to install."""
    # Without this DGL announces a default and writes it to ~/.dgl/config.json.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            import dgl
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"this needs DGL, which cannot be imported ({error}). On Python 3.11 run `pip install dgl==1.1.3`; "
            "on a newer Python, install a DGL build made for your version of torch"
        ) from error
    return dgl


def _operators(csr: Csr) -> tuple[Any, Any]:
    """DGL's operators, and the pattern as a DGL block whose edge ids are the slots."""

    def build() -> Any:
        dgl = require_dgl()
        ids = torch.int32 if csr.num_edges < 2**31 else torch.int64
        # The ids are spelt out: without them, DGL's libxsmm kernels fail on any operator that reads edge values.
        arrays = (
            csr.offsets.to(ids),
            csr.columns.to(ids),
            torch.arange(csr.num_edges, dtype=ids, device=csr.columns.device),
        )
        return dgl.ops, dgl.create_block(("csc", arrays), csr.num_columns, csr.num_rows)

    return csr.cache.get("dgl", build)


def _wide(x: Tensor) -> Tensor:
    """DGL's CPU kernels do not accumulate 16-bit inputs in float32."""
    return x.to(accumulation_dtype(x.dtype))


def _zeros(shape: tuple[int, ...], *inputs: Tensor | None) -> Tensor:
    """The result on a graph without edges, where DGL's operators would cut the autograd graph."""
    connected = torch.stack([_wide(x).flatten()[:0].sum() for x in inputs if x is not None]).sum()
    return connected.expand(shape).clone()


def spmm(
    structure: GraphStructure, x: Tensor, kind: str, loops: str, values: Tensor | None, bias: Tensor | None
) -> Tensor:
    wide = _wide(x)
    matrix = structure.matrix(kind, loops, wide.dtype) if values is None else Matrix(structure.pattern(loops), values)
    csr = matrix.csr
    if csr.num_edges == 0:
        out = _zeros((csr.num_rows, x.shape[1]), x, values)
    else:
        ops, block = _operators(csr)
        scaled = wide if matrix.column_scale is None else wide * matrix.column_scale[:, None]
        with torch.autocast(x.device.type, enabled=False):
            weights = matrix.values
            out = ops.copy_u_sum(block, scaled) if weights is None else ops.u_mul_e_sum(block, scaled, weights[:, None])
    if matrix.row_scale is not None:
        out = out * matrix.row_scale[:, None]
    if matrix.diagonal is not None:
        out = torch.addcmul(out, matrix.diagonal[:, None], wide[: csr.num_rows])
    return (out if bias is None else out + bias).to(x.dtype)


def extreme(structure: GraphStructure, x: Tensor, reduce: str) -> Tensor:
    csr = structure.pattern_by_key()
    if csr.num_edges == 0:
        return _zeros((csr.num_rows, x.shape[1]), x).to(x.dtype)
    ops, block = _operators(csr)
    with torch.autocast(x.device.type, enabled=False):
        out = ops.gspmm(block, "copy_lhs", reduce, _wide(x), None)
    return out.masked_fill(csr.degrees()[:, None] == 0, 0).to(x.dtype)


def _scores(ops: Any, block: Any, problem: Attention) -> Tensor:
    """[edges, H, 1]"""
    source = _wide(problem.value if problem.source is None else problem.source)
    destination = _wide(problem.destination)
    if problem.score == "dot":
        scores = ops.u_dot_v(block, source, destination)
        if problem.edge is not None:
            scores = scores + ops.e_dot_v(block, _wide(problem.edge), destination)
        return scores / math.sqrt(problem.value.shape[2])
    inner = ops.u_add_v(block, source, destination)
    active = torch.nn.functional.leaky_relu(
        inner if problem.edge is None else inner + problem.edge, problem.negative_slope
    )
    return (active if problem.att is None else (active * problem.att).sum(2))[..., None]


def attention(csr: Csr, problem: Attention) -> Tensor:
    value = problem.value
    if csr.num_edges == 0:
        inputs = (value, problem.source, problem.destination, problem.edge, problem.att)
        return _zeros((csr.num_rows, *value.shape[1:]), *inputs).to(value.dtype)
    ops, block = _operators(csr)
    with torch.autocast(value.device.type, enabled=False):
        weights = ops.edge_softmax(block, _scores(ops, block, problem))
        if problem.mask is not None:
            factors = edge_factors(problem.mask, csr.columns, csr.rows(), value.shape[1], weights.dtype)
            weights = weights * factors[..., None]
        out = ops.u_mul_e_sum(block, _wide(value), weights)
        if problem.score == "dot" and problem.edge is not None:
            out = out + ops.copy_e_sum(block, weights * problem.edge)
    return out.to(value.dtype)

"""The primitives of `halograph.kernels.backend.Backend` on CUDA: which kernels each call tries, and in what order."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.backend import Attention, AttentionGradients
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu import attention as row_attention
from halograph.kernels.gpu import cusparse, guard, memory, tile_attention, tile_spmm, tiles
from halograph.kernels.gpu import dropout as row_dropout
from halograph.kernels.gpu import extreme as row_extreme
from halograph.kernels.gpu import spmm as row_spmm
from halograph.kernels.gpu.guard import Path
from halograph.kernels.gpu.launch import Layout, layout_for
from halograph.kernels.hashing import Mask

# A smaller product does not repay the sort that makes cuSPARSE's matrix, and the reference has room for its edges.
CUSPARSE_FEWEST_EDGES = 100_000
# Tiles with float32 heads of 64 channels took 1.3 times as long as the row kernel on an H200, at a density of 0.17.
WIDE_HEAD_DENSITY = 1 / 4


def _layout(csr: Csr) -> Layout:
    return layout_for(csr.num_rows, csr.num_edges)


def _transposed_layout(csr: Csr) -> Layout:
    return layout_for(csr.num_columns, csr.num_edges)


@cache
def has_tf32(device: torch.device) -> bool:
    """From Ampere on. CPU tensors mean the interpreter, which has every instruction."""
    return device.type == "cpu" or (torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8)


def _is_dense(csr: Csr) -> bool:
    return not memory.is_lean(csr) and tiles.is_dense(csr)


def _suits_tiles(csr: Csr, features: Tensor) -> bool:
    return features.dtype != torch.float64 and has_tf32(features.device) and _is_dense(csr)


def _suits_cusparse(matrix: Matrix, x: Tensor) -> bool:
    csr = matrix.csr
    return (
        x.dtype in (torch.float32, torch.float64)  # torch would round the matrix to a 16-bit type too
        and CUSPARSE_FEWEST_EDGES <= csr.num_edges <= cusparse.MOST_ENTRIES - csr.num_rows
        and max(csr.num_rows, csr.num_columns) * x.shape[1] <= cusparse.MOST_ENTRIES
        and not memory.is_lean(csr)
        and not torch.are_deterministic_algorithms_enabled()
    )


def _attention_suits_tiles(csr: Csr, problem: Attention) -> bool:
    value, channels = problem.value, problem.value.shape[2]
    plain = problem.score == "dot" and not problem.reads_slots
    if not (plain and channels <= tile_attention.WIDEST_HEAD and _suits_tiles(csr, value)):
        return False
    is_costly = value.dtype == torch.float32 and channels > tile_spmm.LEAST_BLOCK
    return not is_costly or tiles.tiles_of(csr).density >= WIDE_HEAD_DENSITY


def spmm_paths(matrix: Matrix, x: Tensor) -> Iterator[Path]:
    if _suits_tiles(matrix.csr, x):
        yield tile_spmm.spmm, ()
    yield row_spmm.spmm, (_layout(matrix.csr),)
    # cuSPARSE is slower, and keeps a copy of the matrix. It serves where Triton fails, as it does without a C compiler.
    if _suits_cusparse(matrix, x):
        yield cusparse.spmm, ()


def attention_paths(csr: Csr, problem: Attention) -> Iterator[Path]:
    if _attention_suits_tiles(csr, problem):
        yield tile_attention.attention, ()
    yield row_attention.attention, (_layout(csr),)


def attention_backward_paths(csr: Csr, problem: Attention) -> Iterator[Path]:
    if _attention_suits_tiles(csr, problem) and _is_dense(csr.transposed):
        yield tile_attention.attention_backward, ()
    yield row_attention.attention_backward, (_layout(csr), _transposed_layout(csr))


def _run(primitive: str, paths: Iterator[Path] | list[Path], csr: Csr, features: Tensor, *arguments: Any) -> Any:
    """Without edges or channels there is nothing for a kernel to do, and the reference makes the zeros."""
    return guard.run(primitive, paths if csr.num_edges and features.numel() else (), features, *arguments)


def _run_or_shed(
    primitive: str, paths: Callable[[], Iterator[Path]], csr: Csr, features: Tensor, *arguments: Any
) -> Any:
    """If memory runs out, frees the tiles and cuSPARSE's matrix, and tries once more without them."""
    try:
        return _run(primitive, paths(), csr, features, *arguments)
    except torch.OutOfMemoryError:
        if memory.is_lean(csr):
            raise
    # Only past the handler are the failed attempt's tensors freed, as its traceback holds them.
    for side in (csr, csr.transposed) if "transposed" in csr.cache else (csr,):
        memory.keep_lean(side)
        side.cache.discard("gpu tiles", "gpu tile places")
    if isinstance(matrix := arguments[0], Matrix):
        for copy in (matrix, matrix.transposed) if "transposed" in matrix.cache else (matrix,):
            copy.cache.discard("cusparse", "gpu tile values")
    result = _run(primitive, paths(), csr, features, *arguments)
    warnings.warn(
        f"{features.device} ran out of memory in {primitive} on a graph of {csr.num_edges:,} edges, which from now on "
        "uses neither tiles nor cuSPARSE. Results stay right, but may come more slowly.",
        guard.KernelFallbackWarning,
        stacklevel=2,
    )
    return result


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    return _run_or_shed("spmm", lambda: spmm_paths(matrix, x), matrix.csr, x, matrix, x, bias)


def edge_dot(csr: Csr, by_row: Tensor, by_column: Tensor) -> Tensor:
    return _run("edge_dot", [(row_spmm.edge_dot, (_layout(csr),))], csr, by_row, csr, by_row, by_column)


def extreme(csr: Csr, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    return _run("extreme", [(row_extreme.extreme, (_layout(csr),))], csr, x, csr, x, largest)


def extreme_backward(csr: Csr, grad: Tensor, winners: Tensor) -> Tensor:
    path = (row_extreme.extreme_backward, (_transposed_layout(csr),))
    return _run("extreme_backward", [path], csr, grad, csr, grad, winners)


def attention(csr: Csr, problem: Attention) -> tuple[Tensor, Tensor]:
    if problem.mask is not None and problem.value.is_cuda and torch.cuda.is_current_stream_capturing():
        warnings.warn(
            "Attention dropout is being captured in a CUDA graph, so every replay will drop the same edges. "
            "Set the layer's dropout to 0, or run this step without the CUDA graph.",
            stacklevel=2,
        )
    return _run_or_shed("attention", lambda: attention_paths(csr, problem), csr, problem.value, csr, problem)


def attention_backward(csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor) -> AttentionGradients:
    arguments = (csr, problem.value, csr, problem, out, log_sum, grad)
    return _run_or_shed("attention_backward", lambda: attention_backward_paths(csr, problem), *arguments)


def dropout(x: Tensor, mask: Mask) -> Tensor:
    return guard.run("dropout", [(row_dropout.dropout, ())] if x.numel() else (), x, x, mask)

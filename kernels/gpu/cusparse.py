"""Sparse products through torch's CSR tensors, which on CUDA are cuSPARSE's."""

import warnings

import torch
from torch import Tensor

from halograph.kernels.csr import Matrix

MOST_ENTRIES = 2**31 - 1  # the indices are int32


def _assemble(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Scales and diagonal are folded in, and rows sorted with parallel edges merged, as a CSR tensor must have them."""
    csr = matrix.csr
    rows, columns = csr.rows(), csr.columns.long()
    values = torch.ones_like(rows, dtype=dtype) if matrix.values is None else matrix.values
    if matrix.row_scale is not None:
        values = values * matrix.row_scale[rows]
    if matrix.column_scale is not None:
        values = values * matrix.column_scale[columns]
    if matrix.diagonal is not None:
        loops = torch.arange(len(matrix.diagonal), device=rows.device)
        rows, columns = torch.cat([rows, loops]), torch.cat([columns, loops])
        values = torch.cat([values, matrix.diagonal])
    size, device = (csr.num_rows, csr.num_columns), values.device
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", UserWarning)
        listed = torch.sparse_coo_tensor(
            torch.stack([rows, columns]), values, size, device=device, check_invariants=False
        )
        merged = listed.coalesce().to_sparse_csr()
        parts = (merged.crow_indices().int(), merged.col_indices().int(), merged.values())
        return torch.sparse_csr_tensor(*parts, size, device=device, check_invariants=False)


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """For float32 and float64."""
    sparse = matrix.cache.get("cusparse", lambda: _assemble(matrix, x.dtype))
    with torch.autocast(x.device.type, enabled=False):
        out = torch.mm(sparse, x).contiguous()
    return out if bias is None else out.add_(bias)

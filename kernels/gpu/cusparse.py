"""Sparse products through torch's CSR tensors, which on CUDA are cuSPARSE's."""

import warnings

import torch
from torch import Tensor

from halograph.kernels import indexing
from halograph.kernels.csr import Matrix

MOST_ENTRIES = 2**31 - 1  # the indices are int32


def _entries(matrix: Matrix, rows: slice, slots: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cells (row * num_columns + column) and values of some rows, with scales and diagonal folded in."""
    csr = matrix.csr
    row, column = indexing.rows_in(csr.offsets, slots), csr.columns[slots]
    values = torch.ones_like(row, dtype=dtype) if matrix.values is None else matrix.values[slots]
    if matrix.row_scale is not None:
        values = values * matrix.row_scale.index_select(0, row)
    if matrix.column_scale is not None:
        values = values * matrix.column_scale.index_select(0, column)
    cells = row.long().mul_(csr.num_columns).add_(column)
    if matrix.diagonal is None:
        return cells, values
    diagonal = matrix.diagonal[rows]
    loops = torch.arange(rows.start, rows.start + len(diagonal), device=row.device)
    return torch.cat([cells, loops * (csr.num_columns + 1)]), torch.cat([values, diagonal])


def _merged(cells: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Sorted, with parallel edges added up, as a CSR tensor must have them."""
    cells, order = cells.sort(stable=True)
    cells, entry = cells.unique_consecutive(return_inverse=True)
    return cells, values.new_zeros(len(cells)).index_add_(0, entry, values[order])


def _assemble(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Keeps an int32 column and a value for each entry, and needs scratch memory for only one chunk of rows."""
    csr = matrix.csr
    room = csr.num_edges + (0 if matrix.diagonal is None else len(matrix.diagonal))
    offsets, columns = csr.columns.new_empty(csr.num_rows + 1), csr.columns.new_empty(room)
    values, count = csr.columns.new_empty(room, dtype=dtype), 0
    for rows, slots in indexing.row_chunks(csr.offsets, csr.num_edges):
        cells, sums = _merged(*_entries(matrix, rows, slots, dtype))
        first_cells = torch.arange(rows.start, rows.stop + 1, device=cells.device) * csr.num_columns
        offsets[rows.start : rows.stop + 1] = torch.searchsorted(cells, first_cells) + count
        columns[count : count + len(cells)] = cells % csr.num_columns
        values[count : count + len(cells)] = sums
        count += len(cells)
        del cells, sums  # before the next chunk's sort
    parts, size = (offsets, columns[:count], values[:count]), (csr.num_rows, csr.num_columns)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", UserWarning)
        return torch.sparse_csr_tensor(*parts, size, device=values.device, check_invariants=False)


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """For float32 and float64."""
    sparse = matrix.cache.get("cusparse", lambda: _assemble(matrix, x.dtype))
    with torch.autocast(x.device.type, enabled=False):
        out = torch.mm(sparse, x).contiguous()
    return out if bias is None else out.add_(bias)

"""The functions of `halograph.kernels.indexing` for CPU tensors, in linear time. Indices have been checked."""

import torch
from torch import Tensor

from halograph.kernels.cpu import native
from halograph.kernels.cpu.native import address, empty

module = native.load()


def _new_rows(rows: int, edges: int, with_slots: bool) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int, int]]:
    offsets, columns = empty(torch.int64, rows + 1), empty(torch.int32, edges)
    slots = empty(torch.int64, edges if with_slots else 0)
    return (offsets, columns, slots), (offsets.data_ptr(), columns.data_ptr(), slots.data_ptr() if with_slots else 0)


def compress(rows: Tensor, columns: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    edges = rows.shape[0]
    result, addresses = _new_rows(num_rows, edges, with_slots=True)
    inputs = address(rows, torch.int64, edges), address(columns, torch.int64, edges)
    module.compress(torch.get_num_threads(), *inputs, edges, num_rows, addresses)
    return result


def transpose(offsets: Tensor, columns: Tensor, num_columns: int, *, with_slots: bool) -> tuple[Tensor, Tensor, Tensor]:
    result, addresses = _new_rows(num_columns, columns.shape[0], with_slots)
    module.transpose(torch.get_num_threads(), native.rows(offsets, columns), num_columns, addresses)
    return result


def same(left: Tensor, right: Tensor) -> bool:
    if not (left.is_contiguous() and right.is_contiguous()):
        return torch.equal(left, right)
    inputs = (address(x, left.dtype, *left.shape) for x in (left, right))
    return module.same_bytes(torch.get_num_threads(), *inputs, left.nbytes)


def count_loops(offsets: Tensor, columns: Tensor) -> int:
    return module.count_loops(native.rows(offsets, columns))


def replace_loops(
    offsets: Tensor, columns: Tensor, removed: int, added: int, *, with_slots: bool
) -> tuple[Tensor, Tensor, Tensor]:
    result, addresses = _new_rows(offsets.shape[0] - 1, columns.shape[0] - removed + added, with_slots)
    module.replace_loops(native.rows(offsets, columns), added, addresses)
    return result


def sort_rows(offsets: Tensor, columns: Tensor, keys: Tensor) -> Tensor:
    inputs = native.rows(offsets, columns), address(keys, torch.int64, keys.shape[0])
    if module.rows_are_sorted(*inputs):
        return columns
    result = empty(torch.int32, columns.shape[0])
    module.sort_rows(torch.get_num_threads(), *inputs, result.data_ptr())
    return result

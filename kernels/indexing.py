"""Builds and rearranges the index arrays of a graph: by sorting on any device, and in linear time on the CPU."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _native_on_cpu(plain: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Sends CPU tensors to the function of the same name in `halograph.kernels.cpu.indexing`."""

    @functools.wraps(plain)
    def choose(*args: Any, **kwargs: Any) -> Result:
        if not args[0].is_cpu:
            return plain(*args, **kwargs)
        return getattr(importlib.import_module("halograph.kernels.cpu.indexing"), plain.__name__)(*args, **kwargs)

    return choose


def slot_rows(offsets: Tensor, num_edges: int) -> Tensor:
    return torch.repeat_interleave(offsets.diff(), output_size=num_edges)


def _offsets_of(rows: Tensor, num_rows: int) -> Tensor:
    return torch.nn.functional.pad(torch.bincount(rows, minlength=num_rows).cumsum(0), (1, 0))


@_native_on_cpu
def compress(rows: Tensor, columns: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Groups edges by row, keeping their order: offsets, int32 columns, and the edge in each slot."""
    order = rows.argsort(stable=True)
    return _offsets_of(rows, num_rows), columns[order].int(), order


@_native_on_cpu
def transpose(offsets: Tensor, columns: Tensor, num_columns: int, *, with_slots: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets and columns of the transpose, and the original slots (which may be left empty unless asked for)."""
    return compress(columns.long(), slot_rows(offsets, len(columns)), num_columns)


@_native_on_cpu
def count_loops(offsets: Tensor, columns: Tensor) -> int:
    return int((slot_rows(offsets, len(columns)) == columns).sum())


@_native_on_cpu
def replace_loops(
    offsets: Tensor, columns: Tensor, removed: int, added: int, *, with_slots: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Drops the `removed` self loops there are, and ends each of the first `added` rows with one.

    Gives offsets, columns and the original slots, where the new loop of row i counts as slot `len(columns) + i`.
    """
    rows = slot_rows(offsets, len(columns))
    kept = (rows != columns).nonzero().flatten()
    loops = torch.arange(added, device=columns.device)
    offsets, new_columns, order = compress(
        torch.cat([rows[kept], loops]), torch.cat([columns[kept], loops]), len(offsets) - 1
    )
    return offsets, new_columns, torch.cat([kept, loops + len(columns)])[order]


@_native_on_cpu
def sort_rows(offsets: Tensor, columns: Tensor, keys: Tensor) -> Tensor:
    """The columns with each row in rising order of `keys[column]`; the very same tensor if they are so already."""
    by_key = keys[columns].argsort(stable=True)
    result = columns[by_key[slot_rows(offsets, len(columns))[by_key].argsort(stable=True)]]
    return columns if torch.equal(result, columns) else result

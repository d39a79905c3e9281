"""Builds and rearranges the index arrays of a graph: by sorting on any device, and in linear time on the CPU."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A sort's temporaries are ten times the size of the pattern, so edges are taken this many at a time. That bounds the
# scratch memory whatever the graph, and a chunk still fills a GPU.
CHUNK_EDGES = 1 << 21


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


def rows_at(offsets: Tensor, slots: Tensor) -> Tensor:
    """int32: the row that holds each of `slots`."""
    return torch.searchsorted(offsets[1:], slots, right=True, out_int32=True)


def rows_in(offsets: Tensor, slots: slice) -> Tensor:
    return rows_at(offsets, torch.arange(slots.start, slots.stop, device=offsets.device))


def chunks(num_edges: int) -> Iterator[slice]:
    for start in range(0, num_edges, CHUNK_EDGES):
        yield slice(start, min(start + CHUNK_EDGES, num_edges))


def row_chunks(offsets: Tensor, num_edges: int, multiple: int = 1) -> list[tuple[slice, slice]]:
    """Ranges of whole rows, and their slots: about a chunk of edges each, and starting at a `multiple` of rows."""
    num_rows = len(offsets) - 1
    if num_edges <= CHUNK_EDGES:  # spares a sampled block the wait for the device
        return [(slice(0, num_rows), slice(0, num_edges))]
    cuts = rows_at(offsets, torch.arange(0, num_edges, CHUNK_EDGES, device=offsets.device)) // multiple * multiple
    rows = sorted({0, *cuts.tolist(), num_rows})
    bounds = zip(itertools.pairwise(rows), itertools.pairwise(offsets[rows].tolist()), strict=True)
    return [(slice(*row_range), slice(*slot_range)) for row_range, slot_range in bounds]


def _group(labels: Tensor, size: int, carried: Callable[[Tensor], Tensor], with_order: bool) -> tuple[Tensor, ...]:
    """A stable sort of edges by labels below `size`: the groups' offsets, `carried(order)` as int32, and the order."""
    count, device = len(labels), labels.device
    if count <= CHUNK_EDGES:
        ordered, order = labels.int().sort(stable=True)
        offsets = torch.searchsorted(ordered, torch.arange(size + 1, dtype=torch.int32, device=device))
        return offsets, carried(order).int(), order
    one = torch.ones(1, dtype=torch.int64, device=device)
    offsets = one.new_zeros(size + 1)
    for chunk in chunks(count):
        offsets[1:].index_add_(0, labels[chunk], one.expand(chunk.stop - chunk.start))
    next_free = offsets.cumsum_(0).clone()
    values, order = one.new_empty(count, dtype=torch.int32), one.new_empty(count if with_order else 0)
    for chunk in chunks(count):
        ordered, edges = labels[chunk].int().sort(stable=True)
        edges += chunk.start
        places = torch.arange(len(edges), device=device)
        places -= torch.searchsorted(ordered, ordered)  # leaves each edge's rank among the chunk's edges of its label
        places += next_free.index_select(0, ordered)
        next_free.index_add_(0, ordered, one.expand(len(edges)))
        values[places] = carried(edges).int()
        if with_order:
            order[places] = edges
    return offsets, values, order


@_native_on_cpu
def compress(rows: Tensor, columns: Tensor, num_rows: int) -> tuple[Tensor, ...]:
    """Groups edges by row, keeping their order: offsets, int32 columns, and the edge in each slot."""
    return _group(rows, num_rows, lambda edges: columns[edges], with_order=True)


@_native_on_cpu
def transpose(offsets: Tensor, columns: Tensor, num_columns: int, *, with_slots: bool) -> tuple[Tensor, ...]:
    """Offsets and columns of the transpose, and the original slots (which may be left empty unless asked for)."""
    return _group(columns, num_columns, lambda slots: rows_at(offsets, slots), with_slots)


@_native_on_cpu
def same(left: Tensor, right: Tensor) -> bool:
    """For two plain tensors of one shape, dtype and device."""
    return torch.equal(left, right)


@_native_on_cpu
def count_loops(offsets: Tensor, columns: Tensor) -> int:
    return int(sum((rows_in(offsets, chunk) == columns[chunk]).sum() for chunk in chunks(len(columns))))


@_native_on_cpu
def replace_loops(
    offsets: Tensor, columns: Tensor, removed: int, added: int, *, with_slots: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Drops the `removed` self loops there are, and ends each of the first `added` rows with one.

    Gives offsets, columns and the original slots (which may be left empty unless asked for), where the new loop of
    row i counts as slot `len(columns) + i`.
    """
    count, device = len(columns) - removed + added, columns.device
    new_columns, slots = columns.new_empty(count), offsets.new_empty(count if with_slots else 0)
    growth = torch.zeros_like(offsets)  # at i + 1, the edges that row i gains
    growth[1 : added + 1] = 1
    done = 0
    for chunk in chunks(len(columns)):
        kept = torch.arange(chunk.start, chunk.stop, device=device)
        rows = rows_at(offsets, kept)
        if removed:
            is_loop = rows == columns[chunk]
            growth[1:].index_add_(0, rows, is_loop.long(), alpha=-1)
            others = is_loop.logical_not().nonzero().flatten()
            kept, rows = kept[others], rows[others]
        places = torch.arange(done, done + len(kept), device=device) + rows.clamp(max=added)  # past earlier rows' loops
        new_columns[places] = columns[kept]
        if with_slots:
            slots[places] = kept
        done += len(kept)
    new_offsets = offsets + growth.cumsum(0)
    loops, places = torch.arange(added, device=device), new_offsets[1 : added + 1] - 1
    new_columns[places] = loops.int()
    if with_slots:
        slots[places] = loops + len(columns)
    return new_offsets, new_columns, slots


@_native_on_cpu
def sort_rows(offsets: Tensor, columns: Tensor, keys: Tensor) -> Tensor:
    """The columns with each row in rising order of `keys[column]`; the very same tensor if they are so already."""
    result = torch.empty_like(columns)
    for _, slots in row_chunks(offsets, len(columns)):
        by_key = keys.index_select(0, columns[slots]).argsort(stable=True)
        result[slots] = columns[slots][by_key[rows_in(offsets, slots)[by_key].argsort(stable=True)]]
    return columns if torch.equal(result, columns) else result

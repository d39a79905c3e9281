"""The block-sparse form of a pattern, for tensor cores, and the measurement that says whether it is worth having.

Rows are taken in windows of 32. The distinct columns of a window are packed together, each with a word whose bits say
which of the rows have it. A kernel takes 32 of them at a time: a dense tile, for which it reads each column's features
once and not once an edge.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from halograph.kernels import indexing
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu.hubs import hubs_of

SIDE = 32  # the bits of a word
PIECE_COLUMNS = 8 * SIDE  # longer pieces left a GPU part idle on 2M edges, and shorter ones write more partial results
# At this density a column that is read serves four edges, for eight times the arithmetic.
LEAST_DENSITY = 1 / 8
# Measuring takes a sort of the edges. Below these sizes, as in sampled blocks, tiles could not repay it.
FEWEST_EDGES = 100_000
LEAST_MEAN_DEGREE = 32


@dataclass(frozen=True, eq=False)
class Tiles:
    windows: Csr  # a row for each window, with its distinct columns in rising order
    words: Tensor  # int32, one for each slot of `windows`: bit r is set if the window's row r has that column
    density: float  # edges over the cells of all tiles
    exact: bool  # False if there are parallel edges, which a bit cannot count


def _cells(csr: Csr, slots: slice) -> Tensor:
    """For each slot its window, column and row within the window, as one number below 2^62 that sorts in that order."""
    rows = indexing.rows_in(csr.offsets, slots)
    return ((rows // SIDE).long() * csr.num_columns + csr.columns[slots]) * SIDE + rows % SIDE


def _pack_rows(csr: Csr, rows: slice, slots: slice) -> tuple[Tensor, Tensor, Tensor, int]:
    """For whole windows: how many packed columns each has, those columns, their words, and the distinct edges."""
    cells = _cells(csr, slots).unique()
    pairs, packed = (cells // SIDE).unique_consecutive(return_inverse=True)
    words = torch.zeros_like(pairs).index_add_(0, packed, 1 << cells % SIDE).int()
    bounds = torch.arange(rows.start // SIDE, -(-rows.stop // SIDE) + 1, device=pairs.device) * csr.num_columns
    return torch.searchsorted(pairs, bounds).diff(), (pairs % csr.num_columns).int(), words, len(cells)


def _packed_chunks(csr: Csr) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    for rows, slots in indexing.row_chunks(csr.offsets, csr.num_edges, SIDE):
        yield _pack_rows(csr, rows, slots)


def _count_cells(lengths: Tensor) -> int:
    return int(((lengths + SIDE - 1) // SIDE).sum()) * SIDE * SIDE


def pack(csr: Csr, piece_columns: int = PIECE_COLUMNS) -> Tiles:
    """For a pattern with at least one edge."""
    lengths, columns, words, edges = zip(*_packed_chunks(csr), strict=True)
    offsets = torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0))
    windows = Csr(offsets, torch.cat(columns), csr.num_columns)
    del columns  # before the words are copied too
    hubs_of(windows, piece_columns)
    return Tiles(windows, torch.cat(words), sum(edges) / _count_cells(windows.degrees()), sum(edges) == csr.num_edges)


def tiles_of(csr: Csr, piece_columns: int = PIECE_COLUMNS) -> Tiles:
    """The pattern's one set of tiles. The first call decides the pieces' length."""
    tiles = csr.cache.get("gpu tiles", lambda: pack(csr, piece_columns))
    if not tiles.exact:
        raise ValueError("a graph with parallel edges cannot be tiled")
    return tiles


def is_dense(csr: Csr) -> bool:
    """Measured once, and without keeping the tiles, which for a sparse pattern are twice its size."""

    def measure() -> bool:
        cells = edges = 0
        for lengths, _, _, distinct in _packed_chunks(csr):
            cells, edges = cells + _count_cells(lengths), edges + distinct
            if cells * LEAST_DENSITY > csr.num_edges:
                return False
        return edges == csr.num_edges

    if csr.num_edges < max(FEWEST_EDGES, LEAST_MEAN_DEGREE * csr.num_rows):
        return False
    return csr.cache.get("gpu dense", measure)


def tile_values(matrix: Matrix) -> Tensor | None:
    """[packed columns, SIDE]: the matrix's values, with zeros where there is no edge."""
    csr, values = matrix.csr, matrix.values
    if values is None:
        return None

    def find_places() -> Tensor:
        places, windows = csr.offsets.new_empty(csr.num_edges), tiles_of(csr).windows
        for rows, slots in indexing.row_chunks(csr.offsets, csr.num_edges, SIDE):
            cells = _cells(csr, slots)
            packed = (cells // SIDE).unique(return_inverse=True)[1] + windows.offsets[rows.start // SIDE]
            places[slots] = packed * SIDE + cells % SIDE
        return places

    def spread() -> Tensor:
        places = csr.cache.get("gpu tile places", find_places)
        return values.new_zeros(len(tiles_of(csr).words) * SIDE).index_copy_(0, places, values).view(-1, SIDE)

    return matrix.cache.get("gpu tile values", spread)

"""The block-sparse form of a pattern, for tensor cores, and the measurement that says whether it is worth having.

Rows are taken in windows of 32. The distinct columns of a window are packed together, each with a word whose bits say
which of the rows have it. A kernel takes 32 of them at a time: a dense tile, for which it reads each column's features
once and not once an edge.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu.hubs import hubs_of

SIDE = 32  # the bits of a word
PIECE_COLUMNS = 16 * SIDE  # a piece writes a window of partial results, which is then a sixteenth of what it reads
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


def _cells(csr: Csr) -> Tensor:
    """For each slot its window, column and row within the window, as one number below 2^62 that sorts in that order."""
    rows = csr.rows()
    return (rows // SIDE * csr.num_columns + csr.columns) * SIDE + rows % SIDE


def pack(csr: Csr, piece_columns: int = PIECE_COLUMNS) -> Tiles:
    """For a pattern with at least one edge."""
    cells = _cells(csr).unique()
    pairs, packed = (cells // SIDE).unique_consecutive(return_inverse=True)
    words = torch.zeros_like(pairs).index_add_(0, packed, torch.ones_like(cells) << cells % SIDE).int()
    bounds = torch.arange(-(-csr.num_rows // SIDE) + 1, device=pairs.device) * csr.num_columns
    windows = Csr(torch.searchsorted(pairs, bounds), (pairs % csr.num_columns).int(), csr.num_columns)
    hubs_of(windows, piece_columns)
    count = int(((windows.degrees() + SIDE - 1) // SIDE).sum())
    return Tiles(windows, words, len(cells) / (count * SIDE * SIDE), len(cells) == csr.num_edges)


def tiles_of(csr: Csr, piece_columns: int = PIECE_COLUMNS) -> Tiles:
    """The pattern's one set of tiles. The first call decides the pieces' length."""
    tiles = csr.cache.get("gpu tiles", lambda: pack(csr, piece_columns))
    if not tiles.exact:
        raise ValueError("a graph with parallel edges cannot be tiled")
    return tiles


def is_dense(csr: Csr) -> bool:
    """Measured once. Only tiles that will be used are kept."""

    def measure() -> bool:
        tiles = pack(csr)
        dense = tiles.exact and tiles.density >= LEAST_DENSITY
        if dense:
            csr.cache.get("gpu tiles", lambda: tiles)
        return dense

    if csr.num_edges < max(FEWEST_EDGES, LEAST_MEAN_DEGREE * csr.num_rows):
        return False
    return csr.cache.get("gpu dense", measure)


def tile_values(matrix: Matrix) -> Tensor | None:
    """[packed columns, SIDE]: the matrix's values, with zeros where there is no edge."""
    csr, values = matrix.csr, matrix.values
    if values is None:
        return None

    def find_places() -> Tensor:
        cells = _cells(csr)
        return (cells // SIDE).unique(return_inverse=True)[1] * SIDE + cells % SIDE

    def spread() -> Tensor:
        places = csr.cache.get("gpu tile places", find_places)
        return values.new_zeros(len(tiles_of(csr).words) * SIDE).index_copy_(0, places, values).view(-1, SIDE)

    return matrix.cache.get("gpu tile values", spread)

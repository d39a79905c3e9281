"""Features that are made for all nodes at once, and then stored beside those that were read in chunks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import DEGREE_COLUMNS
from halograph.storage.inputs.dates import DATE_WIDTH
from halograph.tasks.ingest.dates import read_dates
from halograph.tasks.ingest.edges import StoredEdges
from halograph.tasks.ingest.feature_columns import Block, Layout
from halograph.tasks.ingest.ids import read_arrow
from halograph.tasks.ingest.nodes import Chunk
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.values import Origin


@dataclass(frozen=True)
class WholeColumn:
    name: str
    layout: Layout
    values: Path  # float32 [rows, width], as `.npy`
    rows: Path | None = None  # each node's row of the values, unless they are in node order

    def read(self, start: int, stop: int) -> Block:
        rows = slice(start, stop) if self.rows is None else np.load(self.rows, mmap_mode="r")[start:stop]
        return np.array(np.load(self.values, mmap_mode="r")[rows])


def degree_columns(edges: StoredEdges, scratch: Path) -> list[WholeColumn]:
    columns: list[WholeColumn] = []
    for name, degrees in zip(DEGREE_COLUMNS, (edges.in_degrees, edges.out_degrees), strict=True):
        columns.append(WholeColumn(name, Layout("number", 1, ""), scratch / f"degrees-{len(columns)}.npy"))
        np.save(columns[-1].values, np.log1p(degrees).astype(np.float32)[:, None])
    return columns


def date_columns(
    table: Table, names: tuple[str, ...], chunks: list[Chunk], order: NDArray[np.int64], scratch: Path
) -> list[WholeColumn]:
    """Each is read whole, as a single 31/01 tells the order of day and month for all its rows."""
    columns = []
    for at, name in enumerate(names):
        pieces = [(read_arrow(c.path.with_suffix(".whole"), mapped=True)[name], c.date_origins[at]) for c in chunks]
        columns.append(WholeColumn(name, Layout("date", DATE_WIDTH, table.name), scratch / f"dates-{at}.npy"))
        np.save(columns[-1].values, read_dates(pieces, Origin(table.name, name, table.key))[order])
    return columns

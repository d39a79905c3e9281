"""Links have no label column, as each is its own example. A link is stored as 1 (int8), or as 0 if it is no example."""

import numpy as np
import pyarrow as pa

from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest.labels.column import LabelColumn, Labels


def fits(column: LabelColumn) -> bool:
    return True


def read(column: LabelColumn) -> Labels:
    """The column says which links are examples."""
    flags = [piece.values.cast(pa.int8()).fill_null(0).to_numpy() for piece in column.pieces]
    values = np.concatenate(flags)
    return Labels(values, values > 0, 0, (), "int8")


def restore(graph: StoredGraph) -> pa.Array:
    values = graph.labels()
    return pa.array(values, mask=values == 0)

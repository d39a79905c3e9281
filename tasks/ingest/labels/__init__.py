"""Readers of labels. An objective names its reader, a module here that has three functions:

fits(column: LabelColumn) -> bool      whether the column is for this reader, where a task has several
read(column: LabelColumn) -> Labels    the labels, or an `InputError` that says what is wrong with them
restore(graph) -> pa.Array             each example's stored label in the user's values again, with null for none
"""

import importlib
from collections.abc import Sequence

import pyarrow as pa

from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest.labels.column import LabelColumn, Labels


def read_labels(column: LabelColumn, kinds: Sequence[str]) -> tuple[str, Labels]:
    """The one of `kinds` that fits the column, and what it read."""
    readers = {kind: importlib.import_module(f"{__name__}.{kind}") for kind in kinds}
    kind = next(kind for kind, reader in readers.items() if reader.fits(column))
    return kind, readers[kind].read(column)


def user_labels(graph: StoredGraph) -> pa.Array:
    """Each example's label as the user gave it, or null."""
    return importlib.import_module(f"{__name__}.{graph.label_kind}").restore(graph)

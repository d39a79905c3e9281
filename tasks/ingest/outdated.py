"""Stages that an earlier release may have misread.

A stage's name does not change when a reader is corrected, as that would ingest every stored graph again. Instead an
older stage is made again only if it, or its input, shows something that is now read differently.
"""

import re
from pathlib import Path

from halograph.storage.graph import StoredGraph
from halograph.storage.stages import read_manifest
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import ROW_NUMBERS
from halograph.tasks.ingest.edge_hints import DIRECTION_COLUMNS
from halograph.tasks.ingest.ids import has_floats
from halograph.tasks.ingest.readers.formats import format_of
from halograph.tasks.ingest.readers.parquet import has_range_index
from halograph.tasks.ingest.sources import Sources

READERS_VERSION = 2  # in each manifest; the first release wrote none
_FIRST_FORMATS = ("parquet", "text", "json lines", "npz", "npy", "mtx", "dgl")


def is_read_right(folder: Path, sources: Sources) -> bool:
    if read_manifest(folder).get("readers_version") == READERS_VERSION:
        return True
    return not _shows_a_misreading(StoredGraph.open(folder)) and not _is_read_differently(sources)


def _shows_a_misreading(graph: StoredGraph) -> bool:
    edges = graph.report["edges"]
    signs = [
        graph.report["labels"]["split_by"] == "time",  # far dates wrapped around
        edges["dangling"] > 0 or has_floats(graph.ids()),  # `7.0` was not the node 7
        any(names.plain(name) in DIRECTION_COLUMNS or name == names.positional(2) for name in edges["unused_columns"]),
        any(ROW_NUMBERS.fullmatch(column["name"]) for column in graph.columns),
        any(re.match(r"\w*[\[(]", text) for column in graph.columns for text in column.get("categories", ())),
    ]
    return any(signs)


def _is_read_differently(sources: Sources) -> bool:
    for key, (file, *_) in sources.files.items():
        kind = "text" if file.ogb_name else format_of(file, sources.settings(key).encoding)
        if kind not in _FIRST_FORMATS or (kind == "parquet" and has_range_index(file)):
            return True
    return False

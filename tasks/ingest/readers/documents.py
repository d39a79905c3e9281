"""What the formats that are parsed in one piece share: a limit on their size, and the way to tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.ids import as_integers
from halograph.tasks.ingest.readers.arrays import EDGES_FILE, NODES_FILE, write_tables
from halograph.tasks.ingest.readers.files import InputFile, open_bytes
from halograph.tasks.ingest.readers.json_lines import as_column

Attributes = Mapping[str, Any]
_MEMORY_PER_BYTE = 40  # as Python objects


def read_whole(file: InputFile) -> bytes:
    content = bytearray()
    with open_bytes(file) as (stream, _):
        while block := stream.read(1 << 20):
            content += block
            if len(content) > limits.MAX_DOCUMENT_BYTES:
                raise InputError(
                    f"{file.name} holds over {limits.MAX_DOCUMENT_BYTES >> 20} MiB, in a format that must be read in "
                    "one piece. Export it as Parquet, CSV or JSON Lines."
                )
    limits.check_memory(file.name, "to be read in one piece", _MEMORY_PER_BYTE * len(content))
    return bytes(content)


@dataclass
class GraphDocument:
    nodes: list[tuple[Any, Attributes]] = field(default_factory=list)
    edges: list[tuple[Any, Any, Attributes]] = field(default_factory=list)

    def add_edge(self, src: Any, dst: Any, attributes: Attributes, *, directed: bool) -> None:
        self.edges.append((src, dst, attributes))
        if not directed and src != dst:
            self.edges.append((dst, src, attributes))

    def write(self, folder: Path) -> None:
        """As an edge table and a node table, with a column for each attribute."""
        edges = _columns([attributes for _, _, attributes in self.edges], ("src", "dst"))
        if "weight" in edges:  # these tools leave out a weight of 1
            edges["weight"] = as_column([attributes.get("weight", 1) for _, _, attributes in self.edges])
        ends = {name: id_column([edge[at] for edge in self.edges]) for at, name in enumerate(("src", "dst"))}
        write_tables(folder / EDGES_FILE, [pa.table(ends | edges)])

        ids = id_column([node for node, _ in self.nodes])
        nodes = _columns([attributes for _, attributes in self.nodes], ("id",))
        for name in [name for name in nodes if name.casefold() == "label"]:
            if _names_each_node(nodes[name], ids):
                nodes["display_name"] = nodes.pop(name)
        write_tables(folder / NODES_FILE, [pa.table({"id": ids} | nodes)])


def id_column(ids: Sequence[Any]) -> pa.Array:
    """Integers where all are written as such, as most of these formats have only text for ids."""
    text = pa.array([None if node is None else str(node) for node in ids], pa.string())
    integers = as_integers(text)
    return text if integers is None else integers


def _columns(rows: Sequence[Attributes], taken: Sequence[str]) -> dict[str, pa.Array]:
    """Nested attributes say how to draw the graph, and are left out."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if not isinstance(value, dict))
    limits.check_memory("The graph", f"{len(keys):,} different attributes", 16 * len(keys) * len(rows))
    return {str(key): as_column([row.get(key) for row in rows]) for key in keys if key not in taken}


def _names_each_node(labels: pa.Array, ids: pa.Array) -> bool:
    """To graph tools, `label` is the text to draw beside a node."""
    return bool(labels.type == pa.string() and len(labels.drop_null().unique()) == len(ids))

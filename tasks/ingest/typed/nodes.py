"""The nodes of each type, and their one numbering."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.keys import node_keys
from halograph.storage.pairs import NODES
from halograph.storage.settings.graph_types import naming
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.columns import NO_ID, EdgeColumns, raw_width
from halograph.tasks.ingest.edges import named_ids
from halograph.tasks.ingest.ids import GAPS, TEXT, IdIndex, as_integers, distinct_ids, read_arrow, sort_order
from halograph.tasks.ingest.nodes import Chunk, Nodes, gather_nodes, scan_nodes
from halograph.tasks.ingest.pairs.keys import Keys, joined, made_distinct
from halograph.tasks.ingest.pairs.rows import End
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.target import with_target_ids
from halograph.tasks.ingest.typed.tables import NodeTable, Request, Tables
from halograph.tasks.ingest.work import release_memory


@dataclass(frozen=True)
class TypeNodes:
    name: str
    key: str  # its section of the job
    start: int
    nodes: Nodes  # with the keys of a plain graph
    scratch: Path  # holds its `IdIndex` and its chunks
    source: NodeTable | None
    chunks: list[Chunk] = field(repr=False)
    order: NDArray[np.int64] = field(repr=False)  # for each node, its row of the table

    def __len__(self) -> int:
        return len(self.nodes.ids)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self))

    @property
    def end(self) -> End:
        return End(self.scratch, self.start, self.nodes.ids)


@dataclass(frozen=True)
class Numbering:
    """All nodes. Like a plain graph's array of ids, it gives the id at an index."""

    types: dict[str, TypeNodes]  # in the order of their names

    def __len__(self) -> int:
        return sum(map(len, self.types.values()))

    def __getitem__(self, node: int) -> Any:
        holder = next(each for each in self.types.values() if node < each.span.stop)
        return holder.nodes.ids[node - holder.start]

    @cached_property
    def keys(self) -> Keys:
        """User 7 and item 7 must not share their random draws."""
        if len(self.types) == 1:
            return next(iter(self.types.values())).nodes.keys
        of_names = node_keys(pa.array(list(self.types)))
        by_type = zip(self.types.values(), of_names, strict=True)
        return np.concatenate([joined(x.nodes.keys, np.broadcast_to(name, len(x))) for x, name in by_type])

    def place(self, name: str) -> int:
        return list(self.types).index(name)


def read_nodes(request: Request, tables: Tables) -> Numbering:
    types: dict[str, TypeNodes] = {}
    start = 0
    for name in request.types.nodes:
        key, scratch, source = request.types.node_key(name), request.new_scratch(), tables.nodes.get(name)
        chunks: list[Chunk] = []
        order = np.empty(0, np.int64)
        if source:
            with naming(key):
                nodes, chunks, order = _from_table(request, name, source, scratch)
        else:
            nodes = _named_nodes(request, name, tables)
        if not source or source.roles.id != NO_ID:
            IdIndex.write(scratch, nodes.ids, nodes.keys)
        types[name] = TypeNodes(name, key, start, nodes, scratch, source, chunks, order)
        start += len(nodes.ids)
        release_memory()
    limits.check_size("The graph", request.scratch, nodes=start)
    return Numbering(types)


def _from_table(
    request: Request, name: str, source: NodeTable, scratch: Path
) -> tuple[Nodes, list[Chunk], NDArray[np.int64]]:
    table, roles = source.table, source.roles
    limits.check_size(table.name, scratch, nodes=table.rows, width=raw_width(table, roles.features))
    chunks = scan_nodes(table, roles, scratch, request.pool)
    if roles.id == NO_ID:  # exact duplicates are numbered, and it does not matter which gets which number
        hashes = np.concatenate(
            [read_arrow(x.path.with_suffix(".arrow"), mapped=True)["id"].to_numpy() for x in chunks]
        )
        ids = made_distinct(hashes, np.zeros(len(hashes), np.int8))
        order = np.argsort(ids)
        return Nodes.unlabelled(pa.array(ids[order]), {"int64"}, request.kinds), chunks, order
    roles = replace(roles, time=None) if source.own_time else roles  # examples with times are split later
    nodes, order = gather_nodes(table, roles, request.types.nodes[name], chunks, request.kinds)
    return nodes, chunks, order


def _named_nodes(request: Request, name: str, tables: Tables) -> Nodes:
    """A type without a table has the nodes that edges, references and the target table name."""
    types, id_types = request.types, set()

    def ids_in(table: Table, columns: list[str], key: str) -> pa.Array:
        with naming(key):
            ends = EdgeColumns(columns[0], columns[-1], None)
            found, kinds = named_ids(table, ends, request.new_scratch(), request.pool)
        id_types.update(kinds)
        return found

    def named() -> Iterator[pa.Array]:
        for holder, source in tables.nodes.items():
            for column in (each.column for each in source.references if each.to == name):
                yield _without_gaps(ids_in(source.table, [column], types.node_key(holder)))
        for edge, (table, ends) in tables.edges.items():
            if columns := _naming(name, ends, types.edges[edge].src_type, types.edges[edge].dst_type):
                yield ids_in(table, columns, types.edge_key(edge))

    ids = distinct_ids(list(named()))
    if not len(ids):
        raise InputError(
            f"{types.node_key(name)} has no table, and no row of another table names one of its nodes. Export them "
            "again, or leave that type out."
        )
    if tables.target:
        learned = None if request.unit == NODES else types.edges[request.learned]
        ends = (learned.src_type, learned.dst_type) if learned else (request.learned,) * 2
        if columns := _naming(name, tables.target[1], *ends):
            more, keys = ids_in(tables.target[0], columns, request.learned_key), "target.src and target.dst"
            ids = with_target_ids(ids, more, tables.target[0].name, keys if learned else "target.id")
    return Nodes.unlabelled(ids.take(sort_order(ids)), id_types, request.kinds)


def _naming(name: str, ends: EdgeColumns, src_type: str, dst_type: str) -> list[str]:
    return [column for column, kind in ((ends.src, src_type), (ends.dst, dst_type)) if kind == name]


def _without_gaps(ids: pa.Array) -> pa.Array:
    r"""Among integers, `NULL` or `\N` is a foreign key that is null. Among words it may be an id."""
    if ids.type != TEXT:
        return ids
    integers = as_integers(ids.filter(pc.invert(pc.is_in(ids, pa.array(GAPS, TEXT)))))
    return ids if integers is None else integers

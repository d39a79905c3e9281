"""The rows of each edge type: those of a table, or those of a reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.feature_rows import EdgeTable
from halograph.storage.pairs import EDGES, NODES, Pairs
from halograph.storage.schema import Moments, edge_type_folder
from halograph.storage.settings.graph_types import naming
from halograph.tasks.ingest.features import StoredFeatures
from halograph.tasks.ingest.labels.column import Labels
from halograph.tasks.ingest.pairs.keys import Keys
from halograph.tasks.ingest.pairs.rows import RowReader, Rows
from halograph.tasks.ingest.pairs.store import PairTable, store_row_features
from halograph.tasks.ingest.typed.moments import Clock, column_of
from halograph.tasks.ingest.typed.nodes import Numbering, TypeNodes
from halograph.tasks.ingest.typed.references import Referred
from halograph.tasks.ingest.typed.tables import Request, Tables

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class TypeEdges:
    name: str
    key: str  # its section of the job
    number: int
    src: TypeNodes
    dst: TypeNodes
    pairs: Pairs  # in the one numbering
    report: dict[str, Any]
    rows: Rows | None = None  # None for a reference
    moments: Moments | None = None  # its own
    undirected: bool = False  # only between like nodes
    has_reverse: bool = True
    is_learned: bool = False
    merges: bool = False  # whether repeated rows are one edge
    features: StoredFeatures | None = None
    table: EdgeTable | None = None
    row_keys: Keys | None = None  # where parallel edges differ in more than their moments

    @property
    def relations(self) -> tuple[Any, ...]:
        return self.rows.relations if self.rows else ()

    @property
    def weights(self) -> NDArray[np.float32] | None:
        return self.rows.weights if self.rows else None


def read_edge_types(
    request: Request, tables: Tables, numbering: Numbering, referred: Sequence[Referred], clock: Clock
) -> dict[str, TypeEdges]:
    """In the order of their names."""
    order = sorted([*tables.edges, *(each.name for each in referred)])
    found = [_of_reference(each, order.index(each.name), numbering) for each in referred]
    found += [_of_table(request, x, order.index(x), table, numbering, clock) for x, table in tables.edges.items()]
    return {each.name: each for each in sorted(found, key=lambda each: each.number)}


def read_rows(
    request: Request,
    numbering: Numbering,
    table: PairTable,
    ends: tuple[TypeNodes, TypeNodes],
    relations: tuple[Any, ...] | None = None,
) -> Rows:
    rule, scratch = request.sources.data.dangling, request.new_scratch()
    return RowReader(numbering, rule, scratch, request.pool, (ends[0].end, ends[1].end)).read(*table, "rows", relations)


def with_features(request: Request, edges: TypeEdges, labels: Labels | None = None) -> TypeEdges:
    """Store them, if it has any. No feature should repeat the `labels`."""
    if edges.rows is None or edges.features or not edges.rows.feature_names:
        return edges
    folder = edge_type_folder(request.folder, edges.number)
    with naming(edges.key):
        features = store_row_features(edges.rows, labels, request.new_scratch(), folder, request.pool)
    return replace(
        edges, features=features, table=EdgeTable(folder, features.columns, tuple(features.pieces), edges.key)
    )


def _of_reference(referred: Referred, number: int, numbering: Numbering) -> TypeEdges:
    holder, other = referred.holder, numbering.types[referred.reference.to]
    rows = np.flatnonzero(referred.nodes >= 0).astype(np.int32)
    pairs = Pairs(rows + holder.start, referred.nodes[rows] + other.start, np.broadcast_to(np.int32(0), len(rows)))
    return TypeEdges(referred.name, referred.key, number, holder, other, pairs, referred.report)


def _of_table(
    request: Request, name: str, number: int, table: PairTable, numbering: Numbering, clock: Clock
) -> TypeEdges:
    settings, key = request.types.edges[name], request.types.edge_key(name)
    src, dst = numbering.types[settings.src_type], numbering.types[settings.dst_type]
    with naming(key):
        rows = read_rows(request, numbering, table, (src, dst))
    has_times = rows.times is not None and settings.time is not None
    undirected, is_learned = settings.undirected and src is dst, request.unit != NODES and name == request.learned
    # In a task on edges they stay apart even without labels, as a model must find the graph that it was trained on.
    stay_apart = rows.times is not None or bool(rows.feature_names) or (is_learned and request.unit == EDGES)
    return TypeEdges(
        name,
        key,
        number,
        src,
        dst,
        rows.pairs,
        rows.report,
        rows,
        moments=clock.of_rows(rows.times, rows.are_dates, column_of(rows)) if has_times else None,  # type: ignore[arg-type]
        undirected=undirected,
        has_reverse=not undirected and not (request.types.is_plain and request.unit == NODES),
        is_learned=is_learned,
        merges=not stay_apart,
    )

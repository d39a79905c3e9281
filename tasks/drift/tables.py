"""A graph's tables of features, under the names that the user knows their columns by."""

from dataclasses import dataclass

import numpy as np

from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import StoredGraph
from halograph.storage.schema import NEVER, EdgeType, Moments, NodeType

OF_EDGES = "edges."  # before the name of a column of the edge table, which the node table may have too
EDGES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class NamedTable:
    prefix: str  # of its columns' names
    rows: FeatureRows
    timed_type: NodeType | EdgeType | None = None  # if its rows have times

    def moments(self, graph: StoredGraph) -> Moments:
        """Of each row. An edge's is that of its earlier message."""
        if isinstance(self.timed_type, NodeType):
            return self.timed_type.moments()
        topology, edges = graph.topology(), self.timed_type
        assert edges and edges.table and topology.ids is not None and topology.moments is not None
        moments = np.full(edges.table.num_rows, NEVER)
        for start in range(0, topology.num_edges, EDGES_AT_ONCE):
            span = slice(start, start + EDGES_AT_ONCE)
            rows = (topology.ids[span] >> 1) - edges.first_row
            own = (rows >= 0) & (rows < len(moments))
            np.minimum.at(moments, rows[own], topology.moments[span][own])
        return moments


def column_prefix(table: FeatureRows) -> str:
    """`TYPE.` for a node type. A plain job's columns keep their names, with or without times."""
    return f"{table.name}." if isinstance(table, NodeType) and table.section != "data.nodes" else ""


def node_tables(graph: StoredGraph) -> list[NamedTable]:
    """Those with columns."""
    return [
        NamedTable(column_prefix(table), table, table if isinstance(table, NodeType) and table.has_times else None)
        for table in graph.node_tables
        if table.columns
    ]


def edge_tables(graph: StoredGraph) -> list[NamedTable]:
    if graph.schema is None:
        return [NamedTable(OF_EDGES, table)] if (table := graph.edge_table()) else []
    of_nodes, found = {each.name for each in graph.schema.nodes}, []
    for each in graph.schema.edges:
        if each.table and each.table.columns:
            typed = f"{OF_EDGES * (each.name in of_nodes)}{each.name}."
            prefix = OF_EDGES if each.table.section == "data.edges" else typed
            found.append(NamedTable(prefix, each.table, each if each.has_times and graph.timed else None))
    return found

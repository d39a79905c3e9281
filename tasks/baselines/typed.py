"""What the trees take of an example in a typed graph: its own row, and aggregates of the related rows before it."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.assignment import TREES, TREES_WITH_NEIGHBOURS
from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import EDGES
from halograph.tasks.baselines.choice import choose_columns
from halograph.tasks.baselines.edges import LabelsAtEnds, Places
from halograph.tasks.baselines.known_labels import KnownLabels
from halograph.tasks.baselines.paths import Hops, find_paths, follow
from halograph.tasks.baselines.related import RelatedRows, edge_rows
from halograph.tasks.baselines.sampling import RELATED_WIDTH, Limits, Nodes, sample
from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.table import Table, write_table
from halograph.tasks.baselines.visible import Visits

EXAMPLES_AT_ONCE = 1 << 13  # so many training examples also choose the paths and the aggregates
# An example reads this many rows along a path, and more where the work allows: examples times rows times their width.
FEWEST_READ, MOST_READ, READING_WORK = 32, 4096, 1 << 32

Met = list[tuple[Places, Nodes]]  # training examples, and for each a row of some table that it sees


class TypedRows:
    """`labels` has a row for every example, which is empty unless it is `known`. `training` is a sample of those."""

    def __init__(
        self,
        graph: StoredGraph,
        known: NDArray[np.bool_],
        training: Places,
        labels: sparse.csr_array,
        scored: int,
        limits: Limits,
        scratch: Path,
    ) -> None:
        assert graph.schema is not None and graph.end_types is not None
        self._graph, self._schema, self._topology = graph, graph.schema, graph.topology()
        self._on_edges, self._moments = graph.unit == EDGES, graph.example_moments() if graph.timed else None
        self._types = [self._schema.nodes.index(each) for each in graph.end_types[: 1 + self._on_edges]]  # of the ends
        self._born = [self._schema.nodes[at].moments() for at in self._types] if graph.timed else []
        self._read, probe = FEWEST_READ, training[:EXAMPLES_AT_ONCE]
        self._paths = [
            (end, hops)
            for end, node_type in enumerate(self._types)
            for hops in find_paths(self._schema, self._topology, node_type, self._visits(end, probe))
        ]
        self._nodes, self._edges = self._write_tables(training, labels, limits, scratch)
        self._labels = None if self._on_edges else KnownLabels(graph, known, labels)
        self._at_ends = LabelsAtEnds(graph, known, labels) if self._on_edges else None
        nodes, edges = ({at: np.asarray(x.features) for at, x in each.items()} for each in (self._nodes, self._edges))
        self._related = RelatedRows(self._schema, self._topology, nodes, edges, self._labels)
        width = sum(self._related.width(hops) for _, hops in self._paths) or 1
        self._read = int(np.clip(READING_WORK // (width * (len(training) + scored)), FEWEST_READ, MOST_READ))

        blocks: list[Callable[[Places], Rows]] = [partial(self._along, *path) for path in self._paths]
        blocks += [self._history] if graph.timed and not self._on_edges else []
        chosen = choose_columns((block(probe) for block in blocks), labels[probe].toarray(), RELATED_WIDTH)
        self._blocks = [(block, columns) for block, columns in zip(blocks, chosen, strict=True) if len(columns)]

    def by_baseline(self) -> dict[str, Callable[[Places], Rows]]:
        tables = [self._own_edge_table(), *(self._nodes.get(at) for at in self._types)]
        alone = {TREES: self._own} if any(table and table.features.shape[1] for table in tables) else {}
        return alone | {TREES_WITH_NEIGHBOURS: self._with_related}

    def label_means(
        self, examples: Places, labels: sparse.csr_array, overall: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Of another table of the known labels, over the related nodes of held-out examples.

        The `overall` mean counts as one more label. Each path has an equal say.
        """
        assert self._labels is not None
        visits = Visits.starting_at(self._ends(0, examples), self._moments_of(examples), FEWEST_READ)
        sums, paths = np.tile(overall, (len(examples), 1)), np.ones((len(examples), 1))
        for hops in [(), *(hops for _, hops in self._paths if self._source(hops) == self._schema.target)]:
            reached = follow(self._topology, visits, hops) if hops else None
            found = self._labels.examples_at(reached.onward if reached else visits)
            owners = reached.owners[found.owners] if reached else found.owners
            sums += (_averaging(owners, found.onward.nodes, (len(examples), labels.shape[0])) @ labels).toarray()
            paths[np.unique(owners)] += 1
        return sums / paths

    def _own(self, examples: Places) -> Rows:
        """The rows of the edge and its ends, or of the node. With times, also the example's and those rows' ages."""
        columns: list[NDArray[np.floating]] = [np.zeros((len(examples), 0), np.float32)]
        if table := self._own_edge_table():
            columns.append(table.rows(examples))
        for end, node_type in enumerate(self._types):
            rows = self._ends(end, examples) - self._schema.nodes[node_type].start
            if table := self._nodes.get(node_type):
                # A node's scores would have learned from the labels of its own edges.
                columns.append(table.features[rows] if self._on_edges else table.rows(rows))
            if self._moments is not None and self._schema.nodes[node_type].has_times:
                columns.append(np.maximum(self._moments[examples] - self._born[end][rows], 0)[:, None])
        if self._moments is not None:
            columns.append(self._moments[examples, None])
        return np.hstack(columns, dtype=np.float32)

    def _with_related(self, examples: Places) -> Rows:
        def rows(some: Places) -> Rows:
            columns = [self._own(some), *(block(some)[:, columns] for block, columns in self._blocks)]
            found = np.hstack([*columns, self._at_ends.rows(some)] if self._at_ends else columns)
            return found if found.shape[1] else np.zeros((len(some), 1), np.float32)  # trees need an input

        return np.concatenate(
            [rows(x) for x in np.split(examples, range(EXAMPLES_AT_ONCE, len(examples), EXAMPLES_AT_ONCE))]
        )

    def _along(self, end: int, hops: Hops, examples: Places) -> Rows:
        return self._related.along(self._visits(end, examples), hops)

    def _history(self, examples: Places) -> Rows:
        assert self._labels is not None and self._schema.times is not None
        return self._labels.history(self._visits(0, examples), self._schema.times.span)

    def _ends(self, end: int, examples: Places) -> Nodes:
        if self._graph.examples_are_nodes:
            return examples
        pairs = self._graph.pairs()
        return (pairs.dst if end else pairs.src)[examples].astype(np.int64)

    def _moments_of(self, examples: Places) -> NDArray[np.float64] | None:
        return None if self._moments is None else self._moments[examples]

    def _visits(self, end: int, examples: Places) -> Visits:
        return Visits.starting_at(self._ends(end, examples), self._moments_of(examples), self._read)

    def _source(self, hops: Hops) -> int:
        return self._schema.ends_of(self._schema.messages[hops[-1]])[0]

    def _own_edge_table(self) -> Table | None:
        return self._edges.get(self._schema.target) if self._graph.pairs_are_edge_rows else None

    def _write_tables(
        self, training: Places, labels: sparse.csr_array, limits: Limits, scratch: Path
    ) -> tuple[dict[int, Table], dict[int, Table]]:
        """By node type and by edge type. A wide one is summarised by the labels of the examples that see its rows."""
        schema, probe = self._schema, training[:EXAMPLES_AT_ONCE]
        nodes: dict[int, Met] = defaultdict(list)
        edges: dict[int, Met] = defaultdict(list)
        for end, node_type in enumerate(self._types):
            nodes[node_type].append((training, self._ends(end, training) - schema.nodes[node_type].start))
        if self._graph.pairs_are_edge_rows:
            edges[schema.target].append((training, training))
        for end, hops in self._paths:
            taken, source = follow(self._topology, self._visits(end, probe), hops), self._source(hops)
            if source not in self._types:
                nodes[source].append((probe[taken.owners], taken.onward.nodes - schema.nodes[source].start))
            edge_type = schema.messages[hops[-1]].edge_type
            if schema.edges[edge_type].table and not (self._graph.pairs_are_edge_rows and edge_type == schema.target):
                edges[edge_type].append((probe[taken.owners], edge_rows(schema, self._topology, taken, edge_type)))

        def written(tables: list[FeatureRows | None], met: dict[int, Met]) -> dict[int, Table]:
            found = {}
            for at, pieces in met.items():
                examples, rows = map(np.concatenate, zip(*pieces, strict=True))
                if (table := tables[at]) and table.columns and len(rows):
                    (folder := scratch / f"{table.noun}-{at}").mkdir()
                    by_row = _averaging(rows, examples, (table.feature_pieces[-1][1], labels.shape[0])) @ labels
                    fitting = sample(np.unique(rows), table.keys(), limits.rows)
                    found[at] = write_table(self._graph, table, fitting, by_row, limits.text_width, folder)
            return found

        return written(list(schema.nodes), nodes), written([each.table for each in schema.edges], edges)


def _averaging(rows: Nodes, columns: Nodes, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array(((1 / np.bincount(rows)[rows]).astype(np.float32), (rows, columns)), shape)

"""What the trees take of an edge: its own features and its ends', and then what the graph adds to those."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.assignment import TREES, TREES_WITH_NEIGHBOURS
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.tasks.baselines.sampling import Limits, Nodes, sample
from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.table import Table, write_table
from halograph.trainer.edges.end_labels import EndLabels, TimedEdges, mean_of_ends
from halograph.trainer.objectives.base import LabelObjective

Places = Nodes  # among the graph's pairs


class LabelsAtEnds:
    """The count and mean of the training labels out of and into each end. `labels` is as for `EdgeRows`."""

    def __init__(self, graph: StoredGraph, is_training: NDArray[np.bool_], labels: sparse.csr_array) -> None:
        self._edges, self._learning = TimedEdges.of(graph), TimedEdges.for_learning(graph, seed=0)
        self._is_training = is_training
        rows = labels[is_training].toarray().astype(np.float64)
        self._overall = rows.mean(axis=0)
        self._known, self._known_in_learning = (
            EndLabels(edges[is_training], rows, undirected=graph.undirected) for edges in (self._edges, self._learning)
        )

    def rows(self, examples: Places) -> Rows:
        """`examples` are of one split. Training edges see fewer labels, for the reason that the model's do."""
        if self._is_training[examples].any():
            sums = self._known_in_learning.around(self._learning[examples])
        else:
            sums = self._known.around(self._edges[examples])
        counts = sums[..., -1:]
        by_end = np.concatenate([counts, (sums[..., :-1] + self._overall) / (counts + 1)], axis=-1)
        flat = by_end.reshape(len(examples), np.prod(by_end.shape[1:]))
        return np.hstack([flat, mean_of_ends(sums, self._overall)], dtype=np.float32)


class EdgeRows:
    """`labels` has a row for every example, which is empty unless it is for training. `training` is a sample."""

    def __init__(
        self,
        graph: StoredGraph,
        objective: LabelObjective,
        training: Places,
        labels: sparse.csr_array,
        limits: Limits,
        scratch: Path,
    ) -> None:
        self._edges, self._is_training = TimedEdges.of(graph), objective.members(graph, TRAIN)
        self._own = Table(*np.zeros((2, graph.num_pairs, 0), np.float32))
        if graph.pairs_are_edge_rows and (table := graph.edge_table()):
            self._own = write_table(graph, table, training, labels, limits.text_width, scratch)
        ends = sample(np.flatnonzero(objective.seeds(graph, TRAIN)), graph.keys(), limits.rows)
        # A node's scores in that table would have learned from its own edges' labels, so they are left out.
        self._nodes = write_table(graph, graph, ends, self._by_node(graph, labels), limits.text_width, scratch).features
        self._degrees = graph.topology().in_degrees()
        self._labels = LabelsAtEnds(graph, self._is_training, labels)

    def by_baseline(self) -> dict[str, Callable[[Places], Rows]]:
        has_features = self._own.features.shape[1] or self._nodes.shape[1]
        return ({TREES: self._features} if has_features else {}) | {TREES_WITH_NEIGHBOURS: self._with_graph}

    def _features(self, examples: Places) -> Rows:
        edges = self._edges[examples]
        return np.hstack([self._own.rows(examples), self._nodes[edges.src], self._nodes[edges.dst]])

    def _with_graph(self, examples: Places) -> Rows:
        edges = self._edges[examples]
        degrees = self._degrees[edges.src], self._degrees[edges.dst]
        return np.column_stack([self._features(examples), *degrees, self._labels.rows(examples)]).astype(np.float32)

    def _by_node(self, graph: StoredGraph, labels: sparse.csr_array) -> sparse.csr_array:
        """The mean label of each node's training edges, by which a wide node table's inputs are chosen."""
        known = np.flatnonzero(self._is_training)
        nodes = np.concatenate([self._edges.src[known], self._edges.dst[known]])
        shares = 1 / np.bincount(nodes)[nodes]
        averaging = sparse.csr_array((shares, (nodes, np.tile(known, 2))), (graph.num_nodes, graph.num_pairs))
        return sparse.csr_array(averaging @ labels, dtype=np.float32)

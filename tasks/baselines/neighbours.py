"""What a node's neighbours add to its row. Its neighbours are the nodes that it hears from, never itself."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.topology import Topology
from halograph.tasks.baselines.sampling import Keys, Nodes, edge_draws
from halograph.tasks.baselines.summary import Rows

SAMPLED_NEIGHBOURS = 256  # on average, for the feature means of a node with more; known labels may be few, so all count
EDGES_AT_ONCE = 1 << 20
# The second hop takes a pass over all edges and a table for all nodes. These bound them, times the features' width.
SECOND_HOP_WORK, SECOND_HOP_VALUES = 1 << 30, 1 << 25


@dataclass(frozen=True)
class _Edges:
    """Those to some nodes, without self loops."""

    row: NDArray[np.int64]  # the target's place among those nodes
    sources: NDArray[np.int32]
    weights: NDArray[np.float32]
    shape: tuple[int, int]  # those nodes, and all nodes

    def averaging(self, chosen: NDArray[np.bool_]) -> sparse.csr_array:
        """The matrix whose product with a table is the table's mean over the `chosen` edges."""
        row, weights = self.row[chosen], self.weights[chosen]
        shares = weights / np.bincount(row, weights)[row]
        return sparse.csr_array((shares.astype(np.float32), (row, self.sources[chosen])), self.shape)


class Neighbourhoods:
    """`labels` has a row for every node, which is empty unless the node is `known`. Means heed the edges' weights."""

    def __init__(
        self, topology: Topology, keys: Keys, features: Rows, labels: sparse.csr_array, known: NDArray[np.bool_]
    ) -> None:
        self._topology, self._keys, self._features = topology, keys, features
        self._labels, self._known = labels, known
        self._in_degrees = topology.in_degrees()
        self._log_degrees = np.log1p(self._in_degrees, dtype=np.float32)
        self._out_degrees = np.zeros(topology.num_nodes, np.int64)
        for start in range(0, topology.num_edges, step := max(EDGES_AT_ONCE, topology.num_nodes)):
            self._out_degrees += np.bincount(topology.sources[start : start + step], minlength=topology.num_nodes)
        width = features.shape[1] + 1
        self._near: Rows | None = None  # every node's means, which its neighbours average again
        if topology.num_edges * width <= SECOND_HOP_WORK and topology.num_nodes * width <= SECOND_HOP_VALUES:
            chunks = self._chunks(np.arange(topology.num_nodes))
            self._near = np.concatenate([self._means(self._sampled(self._edges_to(x), x)) for x in chunks])

    def rows(self, nodes: Nodes) -> Rows:
        """In- and out-degree, known labels' count and mean, and the mean degree and features. A mean of none is NaN.

        Where the graph is small enough, the neighbours' own mean degree and features follow, averaged again.
        """
        return np.concatenate([self._rows(chunk) for chunk in self._chunks(nodes)])

    def label_means(self, nodes: Nodes, labels: sparse.csr_array, overall: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of another table of the known labels. Their `overall` mean counts as one more neighbour."""

        def means(chunk: Nodes) -> NDArray[np.float64]:
            edges = self._edges_to(chunk)
            labelled = edges.averaging(self._known[edges.sources])
            counts = np.diff(labelled.indptr)[:, None]
            return ((labelled @ labels).toarray() * counts + overall) / (counts + 1)

        return np.concatenate([means(chunk) for chunk in self._chunks(nodes)])

    def _chunks(self, nodes: Nodes) -> list[Nodes]:
        return np.split(nodes, np.flatnonzero(np.diff(np.cumsum(self._in_degrees[nodes]) // EDGES_AT_ONCE)) + 1)

    def _edges_to(self, nodes: Nodes) -> _Edges:
        topology, degrees = self._topology, self._in_degrees[nodes]
        row = np.repeat(np.arange(len(nodes)), degrees)
        places = np.arange(len(row)) + (topology.offsets[nodes] - (np.cumsum(degrees) - degrees))[row]
        sources = topology.sources[places]
        weights = np.ones(len(places), np.float32) if topology.weights is None else topology.weights[places]
        others = (sources != nodes[row]) & (weights > 0)
        return _Edges(row[others], sources[others], weights[others], (len(nodes), topology.num_nodes))

    def _sampled(self, edges: _Edges, nodes: Nodes) -> sparse.csr_array:
        draws = edge_draws(self._keys[edges.sources], self._keys[nodes][edges.row])
        return edges.averaging(draws * self._in_degrees[nodes][edges.row] <= SAMPLED_NEIGHBOURS)

    def _means(self, averaging: sparse.csr_array) -> Rows:
        return np.column_stack([averaging @ self._log_degrees, averaging @ self._features])

    def _rows(self, nodes: Nodes) -> Rows:
        edges, degrees = self._edges_to(nodes), self._in_degrees[nodes]
        sampled = self._sampled(edges, nodes)
        labelled = edges.averaging(self._known[edges.sources])
        labels = (labelled @ self._labels).toarray()
        features = self._means(sampled)
        features = features if self._near is None else np.hstack([features, sampled @ self._near])
        counts = np.diff(labelled.indptr)
        labels[counts == 0] = np.nan
        features[np.diff(sampled.indptr) == 0] = np.nan
        return np.column_stack([degrees, self._out_degrees[nodes], counts, labels, features]).astype(np.float32)

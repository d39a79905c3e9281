"""What a node's neighbours add to its row. Its neighbours are the nodes that it hears from, never itself."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.topology import Topology
from halograph.tasks.baselines.sampling import Keys, Nodes, edge_draws
from halograph.tasks.baselines.summary import Rows

SAMPLED_NEIGHBOURS = 256  # on average, for the feature means of a node with more; known labels may be few, so all count
EDGES_AT_ONCE = 1 << 20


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

    def rows(self, nodes: Nodes) -> Rows:
        """In- and out-degree, known labels' count and mean, and the mean degree and features. A mean of none is NaN."""
        cuts = np.flatnonzero(np.diff(np.cumsum(self._in_degrees[nodes]) // EDGES_AT_ONCE)) + 1
        return np.concatenate([self._rows(chunk) for chunk in np.split(nodes, cuts)])

    def _rows(self, nodes: Nodes) -> Rows:
        topology, degrees = self._topology, self._in_degrees[nodes]
        row = np.repeat(np.arange(len(nodes)), degrees)
        edges = np.arange(len(row)) + (topology.offsets[nodes] - (np.cumsum(degrees) - degrees))[row]
        sources = topology.sources[edges]
        weights = np.ones(len(edges), np.float32) if topology.weights is None else topology.weights[edges]
        others = (sources != nodes[row]) & (weights > 0)

        def averaging(chosen: NDArray[np.bool_]) -> sparse.csr_array:
            """[nodes, all nodes]: its product with a table is the table's mean over the `chosen` edges."""
            shares = weights[chosen] / np.bincount(row[chosen], weights[chosen])[row[chosen]]
            shape = len(nodes), topology.num_nodes
            return sparse.csr_array((shares.astype(np.float32), (row[chosen], sources[chosen])), shape)

        drawn = edge_draws(self._keys[sources], self._keys[nodes][row]) * degrees[row] <= SAMPLED_NEIGHBOURS
        labelled, sampled = averaging(others & self._known[sources]), averaging(others & drawn)
        labels = (labelled @ self._labels).toarray()
        features = np.column_stack([sampled @ self._log_degrees, sampled @ self._features])
        counts = np.diff(labelled.indptr)
        labels[counts == 0] = np.nan
        features[np.diff(sampled.indptr) == 0] = np.nan
        return np.column_stack([degrees, self._out_degrees[nodes], counts, labels, features]).astype(np.float32)

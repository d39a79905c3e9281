"""Shrink a graph by merging clusters of nodes. Memory follows the nodes; the edges stay in mapped files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.map.adjacency import CHUNK_EDGES, Adjacency, offsets_of, row_ranges, write_rows

# Labels spread through a large community slowly at first. Sweeps end earlier once under 1% of the nodes move.
ROUNDS = 10


@dataclass(frozen=True)
class Level:
    """A graph whose nodes may each stand for many."""

    graph: Adjacency
    loads: NDArray[np.int64]  # [nodes, kinds]: what each node weighs in every quantity that is to be balanced

    def clusters(self, limits: NDArray[np.int64]) -> NDArray[np.int32]:
        """Number densely linked groups from 0. None of several nodes weighs more than `limits` [kinds]."""
        graph = self.graph
        return _graph.propagate_labels(graph.offsets, graph.neighbours, graph.weights, self.loads, limits, ROUNDS)

    def contract(self, cluster: NDArray[np.int32], folder: Path) -> "Level":
        """The level with a node for each cluster, written to `folder`."""
        graph = self.graph
        members = np.argsort(cluster, kind="stable").astype(np.int32)
        member_offsets = offsets_of(np.bincount(cluster))
        count = len(member_offsets) - 1
        longest = np.minimum(sum_by(cluster, np.diff(graph.offsets), count), count)
        chunks = (
            _graph.contracted_rows(graph.offsets, graph.neighbours, graph.weights, cluster, member_offsets, members, *r)
            for r in row_ranges(offsets_of(longest), CHUNK_EDGES)
        )
        return Level(write_rows(folder, chunks, weighted=True), self.loads_by(cluster, count))

    def loads_by(self, group: NDArray[np.int32], count: int) -> NDArray[np.int64]:
        return np.stack([sum_by(group, kind, count) for kind in self.loads.T], axis=1)


def sum_by(group: NDArray[np.int32], values: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return np.bincount(group, values, count).astype(np.int64)  # through float64, which is exact below 2^53

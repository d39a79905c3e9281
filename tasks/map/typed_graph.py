"""What the planner must know of a typed graph: each node's type, and where each type's edges lie in a node's row."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import StoredGraph
from halograph.storage.schema import NEVER, Moments
from halograph.storage.topology import Topology, spans
from halograph.tasks.workload import node_counts
from halograph.trainer.cost.load import TypeLoad
from halograph.trainer.cost.workload import Workload

Ints = NDArray[np.int64]


class Runs:
    """A run is a node's in-edges of one message type, which are in the order of their moments."""

    def __init__(self, topology: Topology) -> None:
        assert topology.types is not None
        self.topology = topology
        is_first = np.ones(topology.num_edges + 1, bool)
        np.not_equal(topology.types[1:], topology.types[:-1], out=is_first[1:-1])
        is_first[topology.offsets] = True
        self._starts = np.flatnonzero(is_first)  # [runs + 1] places among the edges
        self._offsets = np.searchsorted(self._starts, topology.offsets)  # [nodes + 1] places among the runs

    def counts(self, nodes: NDArray[np.integer] | None = None) -> Ints:
        """How many runs each of these nodes has, or each of all."""
        return np.diff(self._offsets) if nodes is None else self._offsets[nodes + 1] - self._offsets[nodes]

    def seen(self, nodes: NDArray[np.integer], moments: Moments | None) -> tuple[Ints, Ints, Ints]:
        """Each run of which these nodes see an edge at these moments: its node's place, its start, and how many."""
        counts = self.counts(nodes)
        runs, rows = spans(self._offsets[nodes], counts), np.repeat(np.arange(len(nodes)), counts)
        starts, stops = self._starts[runs], self._starts[runs + 1]
        if self.topology.moments is not None:
            before = np.full(len(rows), NEVER) if moments is None else moments[rows]
            stops = _first_not_before(np.asarray(self.topology.moments), starts, stops, before)
        kept = stops > starts
        return rows[kept], starts[kept], (stops - starts)[kept]


def _first_not_before(values: Moments, starts: Ints, stops: Ints, limits: Moments) -> Ints:
    """A binary search in each of many ascending stretches of `values`, none of them empty."""
    low, high = np.where(values[stops - 1] < limits, stops, starts), stops.copy()
    open_ = np.flatnonzero(low < high)
    while len(open_):
        middle = (low[open_] + high[open_]) // 2
        is_before = values[middle] < limits[open_]
        low[open_[is_before]], high[open_[~is_before]] = middle[is_before] + 1, middle[~is_before]
        open_ = open_[low[open_] < high[open_]]
    return low


@dataclass(frozen=True, eq=False)
class TypedGraph:
    types: NDArray[np.int16]  # by stored index
    widths: NDArray[np.int64]  # by type, as is the next
    has_vectors: NDArray[np.bool_]
    runs: Runs

    @classmethod
    def of(cls, graph: StoredGraph, workload: Workload) -> Self:
        counts = node_counts(graph)
        types = np.repeat(np.arange(len(counts), dtype=np.int16), counts)
        return cls(types, np.array(workload.stored_widths), np.array(workload.vector_types), Runs(graph.topology()))

    def owned(self, owner: NDArray[np.int32], ranks: int) -> NDArray[np.float64]:
        """[types, ranks]"""
        bounds = np.searchsorted(self.types, np.arange(1, len(self.widths), dtype=np.int16))
        return np.array([np.bincount(of_type, minlength=ranks) for of_type in np.split(owner, bounds)], np.float64)

    def count(self, nodes: NDArray[np.integer]) -> Ints:
        """By type."""
        return np.bincount(self.types[nodes], minlength=len(self.widths))

    def traffic(self, nodes: NDArray[np.integer], owners: Any, holders: Any, ranks: int) -> NDArray[np.float64]:
        """[types, owner, holder], from the two ranks of each of these nodes."""
        cells = (self.types[nodes].astype(np.int64) * ranks + owners) * ranks + holders
        return np.bincount(cells, minlength=len(self.widths) * ranks**2).reshape(-1, ranks, ranks).astype(np.float64)

    def load(self, owned: NDArray[np.float64], inputs: NDArray[np.float64], remote: NDArray[np.float64]) -> TypeLoad:
        return TypeLoad(self.has_vectors, owned, inputs, remote)

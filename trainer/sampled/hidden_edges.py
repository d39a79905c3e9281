"""The edges that a step leaves out of the graph, so that a link cannot be read off its own message."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch  # noqa: F401  (first, so that the native module shares torch's OpenMP runtime)
from numpy.typing import NDArray

from halograph.storage.pairs import unordered_codes
from halograph.storage.topology import Topology, distinct, spans
from halograph.trainer import _sampler  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class HiddenEdges:
    """Edges go by their place in the topology. A *visible place* counts only those that are not hidden."""

    places: NDArray[np.int64]  # ascending
    nodes: NDArray[np.int32]  # ascending: those that lose an in-edge
    lost: NDArray[np.float64]  # for each of `nodes`, the weight of those edges

    @classmethod
    def between(
        cls, topology: Topology, keys: NDArray[np.int64], first: NDArray[np.int32], second: NDArray[np.int32]
    ) -> Self:
        """Every edge that joins one of these pairs of nodes, either way and of any type."""
        codes = distinct(unordered_codes(first[first != second], second[first != second]))
        lower, upper = codes >> 32, codes & 0xFFFFFFFF
        both = np.sort(np.concatenate([codes, upper << 32 | lower]))
        targets, sources = both >> 32, both & 0xFFFFFFFF
        find = _plain_edges if topology.types is None else _typed_edges
        places, rows = find(topology, keys, targets, sources)
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        weights = np.ones(len(places)) if topology.weights is None else topology.weights[places].astype(np.float64)
        lost = np.add.reduceat(weights, firsts) if len(firsts) else weights
        return cls(np.sort(places), rows[firsts].astype(np.int32), lost)

    def visible_places(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each place, how many visible edges come before it."""
        return places - np.searchsorted(self.places, places)

    def hides(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.isin(places, self.places)

    def lost_by(self, nodes: NDArray[np.integer]) -> NDArray[np.float64]:
        if not len(self.nodes):
            return np.zeros(len(nodes))
        at = np.minimum(np.searchsorted(self.nodes, nodes), len(self.nodes) - 1)
        return np.where(self.nodes[at] == nodes, self.lost[at], 0.0)


def _plain_edges(
    topology: Topology, keys: NDArray[np.int64], targets: NDArray[np.int64], sources: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The places of the edges from `sources` to `targets`, and their rows. Each row lists its sources in key order."""
    start, stop = topology.offsets[targets], topology.offsets[targets + 1]
    start = _bisect(topology, keys, start, stop, keys[sources], np.less)
    if topology.ids is None:  # no edge has a parallel one
        inside, counts = start < stop, np.zeros(len(start), np.int64)
        counts[inside] = topology.sources[start[inside]] == sources[inside]
    else:
        counts = _bisect(topology, keys, start, stop, keys[sources], np.less_equal) - start
    return spans(start, counts), np.repeat(targets, counts)


def _typed_edges(
    topology: Topology, keys: NDArray[np.int64], targets: NDArray[np.int64], sources: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The same where each row is in the order of (type, moment, source's key). The pairs are in ascending order."""
    rows = _sampler.TypedRows(topology.offsets, topology.sources, topology.types, topology.moments, keys)
    places = rows.edges_between(targets, sources)
    return places, np.searchsorted(topology.offsets, places, "right") - 1


def _bisect(
    topology: Topology,
    keys: NDArray[np.int64],
    start: NDArray[np.int64],
    stop: NDArray[np.int64],
    sought: NDArray[np.int64],
    comes_before: np.ufunc,
) -> NDArray[np.int64]:
    """In each range of edges, the place of the first whose source's key no longer `comes_before` the one sought."""
    start, stop = np.array(start), np.array(stop)
    open_ranges = np.flatnonzero(start < stop)
    while len(open_ranges):
        low, high = start[open_ranges], stop[open_ranges]
        middle = (low + high) >> 1
        before = comes_before(keys[topology.sources[middle]], sought[open_ranges])
        low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
        start[open_ranges], stop[open_ranges] = low, high
        open_ranges = open_ranges[low < high]
    return start

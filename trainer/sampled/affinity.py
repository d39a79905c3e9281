"""How likely each node's features are to be needed in a step, and which rows a cache should therefore hold."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from halograph.storage.schema import Moments
from halograph.storage.topology import Topology, spans

CHUNK_EDGES = 1 << 19
ALMOST_ONE = 1 - 1e-9  # keeps logarithms finite


def affinity(topology: Topology, seed_chance: NDArray[np.float64], fanouts: Sequence[int]) -> NDArray[np.float64]:
    """Each node's chance of being in a step's input layer, given its chance of being a seed.

    It treats the paths to a node as independent: exact for one hop from independent seeds, and somewhat high after.
    """
    degrees = np.maximum(topology.in_degrees(), 1)
    chance = np.minimum(seed_chance, ALMOST_ONE)
    for fanout in fanouts:
        edge_chance = chance if fanout < 0 else chance * np.minimum(1, fanout / degrees)
        log_missed = np.log1p(-chance) + sum_over_out_edges(topology, np.log1p(-edge_chance))
        chance = np.minimum(-np.expm1(log_missed), ALMOST_ONE)
    return chance


def typed_affinity(
    topology: Topology, seed_chance: NDArray[np.float64], fanouts: Sequence[int], moments: Moments | None = None
) -> NDArray[np.float64]:
    """`affinity` where a fanout counts for each message type. `moments` are the examples', ascending.

    Over all examples, the latest edges of a type and a uniform draw of them come to about the same rows.
    """
    chance = np.minimum(seed_chance, ALMOST_ONE)
    for fanout in fanouts:
        log_missed = np.log1p(-chance)
        for sources, destinations, taken in _taken_edges(topology, fanout, moments):
            missed = np.log1p(-chance[destinations] * taken) * (sources != destinations)
            np.add.at(log_missed, sources, missed)
        chance = np.minimum(-np.expm1(log_missed), ALMOST_ONE)
    return chance


def sum_over_taken_edges(topology: Topology, values: NDArray[np.float64], fanout: int) -> NDArray[np.float64]:
    """For each node of a typed graph, the expected sum of `values` over its sampled neighbours."""
    total = np.zeros(topology.num_nodes)
    for sources, destinations, taken in _taken_edges(topology, fanout, None):
        np.add.at(total, destinations, values[sources] * taken * (sources != destinations))
    return total


def _taken_edges(
    topology: Topology, fanout: int, moments: Moments | None
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float64]]]:
    """A typed graph's edges in chunks, each with its chance of being sampled when its destination is expanded."""
    assert topology.types is not None
    start = 0
    for sources, destinations in _edge_chunks(topology):
        edges, start = slice(start, start + len(sources)), start + len(sources)
        seen = np.ones(len(sources))  # by this share of the examples
        if moments is not None and topology.moments is not None:
            seen -= np.searchsorted(moments, topology.moments[edges], "right") / max(len(moments), 1)
        is_first = (np.diff(destinations, prepend=-1) != 0) | (np.diff(topology.types[edges], prepend=-1) != 0)
        runs = np.cumsum(is_first) - 1
        visible = np.maximum(np.bincount(runs, seen > 0), 1)[runs]
        yield sources, destinations, seen if fanout < 0 else np.minimum(seen, fanout / visible)


def sum_over_out_edges(topology: Topology, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each node, the sum of `values` over the other nodes that it has an edge to."""
    total = np.zeros(topology.num_nodes)
    for start, stop in _row_chunks(topology):
        offsets, rows = topology.offsets[start : stop + 1], np.flatnonzero(values[start:stop])
        if 2 * len(rows) < stop - start:  # near the seeds few nodes have a value, and only their edges are read
            counts = offsets[rows + 1] - offsets[rows]
            sources = topology.sources[spans(offsets[rows], counts)]
        else:
            rows, counts, sources = (
                np.arange(stop - start),
                np.diff(offsets),
                topology.sources[offsets[0] : offsets[-1]],
            )
        by_edge = np.repeat(values[start + rows], counts)
        by_edge[sources == np.repeat((start + rows).astype(np.int32), counts)] = 0
        np.add.at(total, sources, by_edge)
    return total


def sum_over_in_edges(topology: Topology, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each node, the sum of `values` over the other nodes that have an edge to it."""
    total = np.zeros(topology.num_nodes)
    for sources, destinations in _edge_chunks(topology):
        np.add.at(total, destinations, values[sources] * (sources != destinations))
    return total


def most_valuable(value: NDArray[np.floating], capacity: int) -> NDArray[np.int32]:
    """Up to `capacity` rows of the highest value, ascending; in a tie, the first. Never a worthless row."""
    candidates = np.flatnonzero(value > 0).astype(np.int32)
    if not 0 < capacity < len(candidates):
        return candidates[:capacity]
    values = value[candidates]
    least = np.partition(values, -capacity)[-capacity]
    is_taken = values > least
    is_taken[np.flatnonzero(values == least)[: capacity - np.count_nonzero(is_taken)]] = True
    return candidates[is_taken]


def _row_chunks(topology: Topology) -> Iterator[tuple[int, int]]:
    inner = np.searchsorted(topology.offsets, np.arange(CHUNK_EDGES, topology.num_edges, CHUNK_EDGES))
    return pairwise([0, *inner.tolist(), topology.num_nodes])


def _edge_chunks(topology: Topology) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32]]]:
    offsets = topology.offsets
    for start, stop in _row_chunks(topology):
        destinations = np.repeat(np.arange(start, stop, dtype=np.int32), np.diff(offsets[start : stop + 1]))
        yield topology.sources[offsets[start] : offsets[stop]], destinations

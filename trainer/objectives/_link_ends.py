"""Which nodes a link may start or end at, and since when. Nodes go by stored index."""

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import SOURCE
from halograph.storage.schema import NEVER, Moments


def on_side(graph: StoredGraph, side: int) -> NDArray[np.bool_]:
    """For each node, whether it is of the kind that is a link's SOURCE, or its DESTINATION."""
    if graph.two_sided:
        return graph.sides() == side
    if graph.end_types is None:
        return np.ones(graph.num_nodes, bool)
    if sides := _sides_by_events(graph):
        return sides[0] if side == SOURCE else sides[1]
    return is_an_end(graph)


def _sides_by_events(graph: StoredGraph) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
    """The sources and the destinations, where one type holds both, such as users and items, and no node is both."""
    if not graph.timed or graph.two_sided or graph.undirected or graph.relations:
        return None
    pairs = graph.pairs()
    is_source, is_destination = (np.bincount(end, minlength=graph.num_nodes) > 0 for end in (pairs.src, pairs.dst))
    return (is_source, is_destination) if len(pairs) and not (is_source & is_destination).any() else None


def is_an_end(graph: StoredGraph) -> NDArray[np.bool_]:
    """For each node, whether it has the type of one of an example's ends."""
    found = np.full(graph.num_nodes, graph.end_types is None)
    for kind in graph.end_types or ():
        found[kind.start : kind.stop] = True
    return found


def exists_since(graph: StoredGraph) -> Moments:
    """For each node of the destinations' type in a timed graph: its own time, or in a type without, its first edge's.

    All other nodes get NEVER. Where only its events tell that a node is a destination, it is none before the first.
    """
    since = _first_moments(graph)
    if _sides_by_events(graph):
        first_event = np.full(graph.num_nodes, NEVER)
        np.minimum.at(first_event, graph.pairs().dst, graph.example_moments())
        np.maximum(since, first_event, out=since)
    return since


def _first_moments(graph: StoredGraph) -> Moments:
    assert graph.end_types is not None
    kind, since = graph.end_types[1], np.full(graph.num_nodes, NEVER)
    if kind.has_times:
        since[kind.start : kind.stop] = kind.moments()
        return since
    topology = graph.topology()
    assert topology.moments is not None
    offsets = topology.offsets[kind.start : kind.stop + 1]
    linked = np.flatnonzero(np.diff(offsets))
    if len(linked):
        since[kind.start + linked] = np.minimum.reduceat(topology.moments[: offsets[-1]], offsets[linked])
    return since

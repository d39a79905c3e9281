"""Known labels as inputs: for each node, the mean label one hop and two hops away, and how many labels that is.

Only the head sees them. In a message, a neighbour's mean would bring a node's own label back to it. Here the walks
that return are taken out exactly, so a training node is in the same position as any other, and nothing needs masking.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from halograph.storage.files import replacing
from halograph.storage.graph import NO_SPLIT, TRAIN, StoredGraph
from halograph.storage.model import KNOWN_LABELS, ModelCard
from halograph.storage.pairs import EDGES
from halograph.storage.topology import Topology
from halograph.trainer.cost.workload import label_input_width
from halograph.trainer.edges import end_labels
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import Floats, LabelObjective, with_labels

Nodes = NDArray[np.integer[Any]]  # stored indices

EDGES_AT_ONCE = 1 << 21
NO_WEIGHT = 1e-10  # what rounding may leave of a sum whose only term was taken out again; a real term is over 2^-31


@dataclass(frozen=True)
class KnownLabels:
    """Some nodes of a graph, and their labels as `LabelObjective.label_rows` gives them."""

    nodes: Nodes
    rows: Floats

    @classmethod
    def of(cls, objective: LabelObjective, graph: StoredGraph, model: Path | None = None) -> Self:
        """The labels of `graph`'s training nodes, and for nodes that it leaves unlabelled, those stored with `model`.

        So tables without labels score as they did in training, and no label of today's held-out nodes is known.
        """
        nodes, rows = np.empty(0, np.intp), np.empty((0, objective.width))
        if graph.label_kind == objective.target.label_kind and graph.num_labelled:
            nodes = np.flatnonzero(objective.members(graph, TRAIN))
            rows = objective.label_rows(objective.labels(graph)[nodes], graph)
        if model is None:
            return cls(nodes, rows)
        stored = safetensors.numpy.load_file(model / KNOWN_LABELS)
        unlabelled = np.flatnonzero(graph.splits() == NO_SPLIT)
        _, here, there = np.intersect1d(graph.keys()[unlabelled], stored["keys"], True, return_indices=True)
        as_trained = replace(graph, classes=objective.target.classes)
        earlier = objective.label_rows(stored["labels"][there], as_trained)
        return cls(np.concatenate([nodes, unlabelled[here]]), np.concatenate([rows, earlier]))


def store_known_labels(model: Path, graph: StoredGraph) -> None:
    """Add the training labels to the folder that holds a card, if its model has label inputs."""
    card = ModelCard.open(model)
    if not card.settings.label_inputs:
        return
    objective = with_labels(objective_of(card.target))
    training = objective.members(graph, TRAIN)
    if objective.unit == EDGES:
        arrays = end_labels.to_store(objective, graph)
    elif graph.timed:
        arrays = {"keys": graph.keys()[graph.pairs().src[training]], "labels": objective.labels(graph)[training]}
        arrays["moments"] = graph.example_moments()[training]
    else:
        arrays = {"keys": graph.keys()[training], "labels": objective.labels(graph)[training]}
    with replacing(model / KNOWN_LABELS) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays))


def label_inputs(topology: Topology, known: KnownLabels, targets: Nodes) -> NDArray[np.float32]:
    """[targets, label_input_width]. It reads the in-edges of the targets and of their sources, and no edge weights.

    A walk of two hops counts as one over the in-degree of the node between, so that hubs do not drown the rest.
    """
    if topology.ids is not None or topology.types is not None:
        topology = _each_source_once(topology)
    counted = np.hstack([known.rows, np.ones((len(known.rows), 1))])  # a sum of these rows ends in its count
    row_of = _places(known.nodes, topology.num_nodes)
    is_near = np.zeros(topology.num_nodes, bool)
    is_near[targets] = True
    for _, _, sources in _in_edges(topology, targets):
        is_near[sources] = True
    near = np.flatnonzero(is_near)
    near_place = _places(near, topology.num_nodes)

    one_hop = np.empty((len(near), counted.shape[1]))
    for span, rows, sources in _in_edges(topology, near):
        labelled = row_of[sources] >= 0
        columns = row_of[sources[labelled]]
        one_hop[span] = weighted_sums(rows[labelled], columns, np.ones(len(columns)), counted, span.stop - span.start)

    inputs = np.empty((len(targets), label_input_width(known.rows.shape[1])), np.float32)
    for span, rows, between in _in_edges(topology, targets):
        nodes = targets[span]
        shares = 1 / np.maximum(topology.offsets[between + 1] - topology.offsets[between], 1)
        two_hops = weighted_sums(rows, near_place[between], shares, one_hop, len(nodes))
        returns = np.flatnonzero(row_of[nodes[rows]] >= 0)
        returns = returns[_has_edge(topology, nodes[rows[returns]], between[returns])]
        two_hops -= weighted_sums(rows[returns], row_of[nodes[rows[returns]]], shares[returns], counted, len(nodes))
        inputs[span] = np.hstack([described(one_hop[near_place[nodes]]), described(two_hops)])
    return inputs


def _each_source_once(topology: Topology) -> Topology:
    """In rising order. Along parallel edges a node's label would return more often than it is taken out."""
    from scipy.sparse import csr_array  # here, as it costs a rank 50 MB

    arrays = np.ones(topology.num_edges, bool), np.array(topology.sources), np.array(topology.offsets)
    matrix = csr_array(arrays, shape=(topology.num_nodes,) * 2)
    matrix.sum_duplicates()
    return Topology(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False))


def described(sums: Floats) -> Floats:
    """The mean label, and the count twice: as a logarithm, and in a form that tells none from a few."""
    count = np.where(sums[:, -1:] > NO_WEIGHT, sums[:, -1:], 0)
    means = np.divide(sums[:, :-1], count, out=np.zeros_like(sums[:, :-1]), where=count > 0)
    return np.hstack([means, np.log1p(count) / 2, 1 / (1 + count)])


def _places(nodes: Nodes, num_nodes: int) -> NDArray[np.int32]:
    """For each node of the graph, where it stands among `nodes`, or -1."""
    places = np.full(num_nodes, -1, np.int32)
    places[nodes] = np.arange(len(nodes))
    return places


def _in_edges(topology: Topology, nodes: Nodes) -> Iterator[tuple[slice, Nodes, Nodes]]:
    """Runs of `nodes`, each with its in-edges but for self loops: their node's place in the run, and their source."""
    starts, counts = topology.offsets[nodes], topology.offsets[nodes + 1] - topology.offsets[nodes]
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // EDGES_AT_ONCE)) + 1
    for span in map(slice, [0, *cuts], [*cuts, len(nodes)]):
        rows = np.repeat(np.arange(span.stop - span.start), counts[span])
        first_of_row = np.cumsum(counts[span]) - counts[span]
        sources = topology.sources[(starts[span] - first_of_row)[rows] + np.arange(len(rows))]
        other = sources != nodes[span][rows]
        yield span, rows[other], sources[other]


def weighted_sums(rows: Nodes, columns: Nodes, weights: Floats, table: Floats, count: int) -> Floats:
    """For each of `count` rows, the weighted sum of the table's rows that its entries name. `rows` is ascending."""
    from scipy.sparse import csr_array  # here, as it costs a rank 50 MB

    offsets = np.searchsorted(rows, np.arange(count + 1))
    return np.asarray(csr_array((weights, columns, offsets), shape=(count, len(table))) @ table)


def _has_edge(topology: Topology, sources: Nodes, destinations: Nodes) -> NDArray[np.bool_]:
    """For each pair, by a binary search among the destination's sources, which are in rising order."""
    found, pairs = np.zeros(len(sources), bool), np.arange(len(sources))
    low, high = topology.offsets[destinations], topology.offsets[destinations + 1]
    while (open_ := low < high).any():
        pairs, low, high = pairs[open_], low[open_], high[open_]
        middle = (low + high) // 2
        seen, wanted = topology.sources[middle], sources[pairs]
        found[pairs] = seen == wanted
        low, high = np.where(seen <= wanted, middle + 1, low), np.where(seen >= wanted, middle, high)
    return found

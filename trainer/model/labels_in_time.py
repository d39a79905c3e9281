"""Known labels as inputs, where examples have times: a node's own earlier labels, and those of the nodes around it.

Only training labels count, and only those of strictly earlier examples. So no example sees its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from halograph.storage.graph import NO_SPLIT, TRAIN, StoredGraph
from halograph.storage.keys import keys_at
from halograph.storage.model import KNOWN_LABELS
from halograph.storage.schema import Moments
from halograph.storage.vectors import KeyIndex
from halograph.trainer.model.label_inputs import Nodes, described, weighted_sums
from halograph.trainer.objectives.base import Floats, LabelObjective
from halograph.trainer.sampled.sampler import Block


class EarlierLabels:
    """Those of `graph`'s training examples, and those stored with `model` that `graph` has no label for."""

    def __init__(self, objective: LabelObjective, graph: StoredGraph, model: Path | None) -> None:
        nodes, moments, rows = _known(objective, graph, model)
        self._times = np.unique(moments)
        codes = self._codes(nodes, moments)
        order = np.argsort(codes)
        self._rising = codes[order]
        counted = np.hstack([rows[order], np.ones((len(rows), 1))])  # a sum of these rows ends in its count
        self._sums = np.vstack([np.zeros(counted.shape[1]), np.cumsum(counted, axis=0)])

    def inputs(self, blocks: Sequence[Block], stored_indices: Nodes) -> NDArray[np.float32]:
        """[seeds, label_input_width], given the stored index of each of the first block's nodes."""
        assert blocks[0].moments is not None
        own = self._before(stored_indices, blocks[0].moments)
        around = np.zeros_like(own)
        for block in blocks:  # each node takes the mean of what its sampled neighbours have, and have heard of
            counts = np.diff(block.offsets)
            rows = np.repeat(np.arange(block.num_dst), counts)
            around = weighted_sums(rows, block.sources, 1 / counts[rows], own[: len(around)] + around, block.num_dst)
        return np.hstack([described(own[: len(around)]), described(around)], dtype=np.float32)

    def _codes(self, nodes: Nodes, moments: Moments) -> NDArray[np.int64]:
        """They sort by node and then by time."""
        return nodes.astype(np.int64) * (len(self._times) + 1) + np.searchsorted(self._times, moments)

    def _before(self, nodes: Nodes, moments: Moments) -> Floats:
        first = np.searchsorted(self._rising, self._codes(nodes, np.full(len(nodes), -np.inf)))
        return self._sums[np.searchsorted(self._rising, self._codes(nodes, moments))] - self._sums[first]


def _known(objective: LabelObjective, graph: StoredGraph, model: Path | None) -> tuple[Nodes, Moments, Floats]:
    of_example, moments = graph.pairs().src, graph.example_moments()
    training, rows = np.empty(0, np.intp), np.empty((0, objective.width))
    if graph.label_kind == objective.target.label_kind and graph.num_labelled:
        training = np.flatnonzero(objective.members(graph, TRAIN))
        rows = objective.label_rows(objective.labels(graph)[training], graph)
    if model is None:
        return of_example[training], moments[training], rows
    stored, keys, labelled = safetensors.numpy.load_file(model / KNOWN_LABELS), graph.keys(), graph.splits() != NO_SPLIT
    there, nodes = KeyIndex(keys).match(stored["keys"])
    today = keys_at(keys[of_example[labelled]], moments[labelled])
    kept = ~np.isin(keys_at(stored["keys"][there], stored["moments"][there]), today)
    earlier = objective.label_rows(stored["labels"][there[kept]], replace(graph, classes=objective.target.classes))
    return (
        np.concatenate([of_example[training], nodes[kept]]),
        np.concatenate([moments[training], stored["moments"][there[kept]]]),
        np.concatenate([rows, earlier]),
    )

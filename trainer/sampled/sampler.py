"""Cuts blocks out of the whole graph: some destinations, their chosen in-edges, and the sources of those."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch  # noqa: F401  (first, so that the native module shares torch's OpenMP runtime)
from numpy.typing import NDArray

from halograph.storage.schema import Moments
from halograph.storage.topology import Topology
from halograph.trainer import _sampler  # type: ignore[attr-defined]
from halograph.trainer.sampled.hidden_edges import HiddenEdges
from halograph.trainer.streams import stream

ALL_NEIGHBOURS = -1


@dataclass(frozen=True)
class Block:
    """One layer's edges in CSR form. Its destinations are the first `num_dst` of `nodes`.

    With `moments`, a node is here once for each moment that it is seen from.
    """

    nodes: NDArray[np.int32]  # [sources] each source's number in the whole graph
    offsets: NDArray[np.int64]  # [destinations + 1]
    sources: NDArray[np.int32]  # [edges] indices into `nodes`
    weights: NDArray[np.float32] | None  # [edges]
    sampling_scale: NDArray[np.float64] | None  # [destinations] in-degree / sampled; None if no edge was left out
    ids: NDArray[np.int64] | None = None  # [edges] as `Topology.ids`
    hidden: HiddenEdges | None = None  # what the graph was without; the sources' degrees must be too
    types: NDArray[np.int16] | None = None  # [edges] as `Topology.types`, and so ascending within a row
    degrees: NDArray[np.int64] | None = None  # [edges] the destination's visible in-edges of this type, sampled or not
    moments: Moments | None = None  # [sources] the moment that each is seen from
    edge_moments: Moments | None = None  # [edges] as `Topology.moments`

    @property
    def num_dst(self) -> int:
        return len(self.offsets) - 1

    def with_sorted_sources(self) -> "Block":
        """The same block with the sources after the destinations in ascending order, and so grouped by owner."""
        order = np.concatenate([np.arange(self.num_dst), self.num_dst + np.argsort(self.nodes[self.num_dst :])])
        moved_to = np.empty(len(order), np.int32)
        moved_to[order] = np.arange(len(order), dtype=np.int32)
        moments = None if self.moments is None else self.moments[order]
        return replace(self, nodes=self.nodes[order], sources=moved_to[self.sources], moments=moments)

    def over(self, nodes: NDArray[np.int32], moments: Moments | None = None) -> "Block":
        """The same block with its sources numbered as in `nodes`, which starts with the destinations too."""
        if self.moments is not None:
            if moments is None:
                raise ValueError("this block's nodes are seen from moments, so the new nodes need moments too")
            known = np.unique(moments)
            theirs = np.searchsorted(known, moments) << 32 | nodes
            ours = np.searchsorted(known, self.moments) << 32 | self.nodes
            order = np.argsort(theirs)
            moved_to = order[np.searchsorted(theirs[order], ours)].astype(np.int32)
            return replace(self, nodes=nodes, sources=moved_to[self.sources], moments=moments)
        place = np.empty(nodes.max(initial=0) + 1, np.int32)
        place[nodes] = np.arange(len(nodes), dtype=np.int32)
        return replace(self, nodes=nodes, sources=place[self.nodes][self.sources])

    def has_loop(self) -> NDArray[np.bool_]:
        """For each destination, whether it is among its own sources."""
        rows = np.repeat(np.arange(self.num_dst, dtype=np.int32), np.diff(self.offsets))
        return np.bincount(rows[rows == self.sources], minlength=self.num_dst) > 0


class Sampler:
    """Samples without replacement. Each row of `topology` must list its sources in key order. Not thread-safe."""

    def __init__(self, topology: Topology, keys: NDArray[np.int64]) -> None:
        self._topology = topology
        self._keys = keys
        self._slots = np.full(topology.num_nodes, -1, np.int32)
        self.hidden: HiddenEdges | None = None

    def hiding(self, hidden: HiddenEdges | None) -> "Sampler":
        """Samples as if the graph lacked these edges. It shares this one's scratch space, and so its thread."""
        view = copy.copy(self)
        view.hidden = hidden
        return view

    def in_degrees(self) -> NDArray[np.int64]:
        offsets = self._topology.offsets
        return np.diff(self.hidden.visible_places(offsets) if self.hidden else offsets)

    @staticmethod
    def distinct(nodes: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The distinct nodes in order of first appearance, and each entry's place among them. For any thread."""
        nodes = np.ascontiguousarray(nodes, np.int32)
        found, places = np.empty_like(nodes), np.empty_like(nodes)
        return found[: _sampler.distinct(nodes, found, places)], places

    def block(
        self, targets: NDArray[np.int32], fanout: int = ALL_NEIGHBOURS, stream: int = 0, moments: Moments | None = None
    ) -> Block:
        """At most `fanout` in-edges of each of `targets`, which are distinct."""
        if moments is not None:
            raise ValueError("this sampler cannot honour moments: take one from `sampler_for`")
        whole, targets = self._topology, self._checked(targets)
        first, last = whole.offsets[targets], whole.offsets[targets + 1]
        if self.hidden:
            first, last = self.hidden.visible_places(first), self.hidden.visible_places(last)
        degrees = last - first
        counts = degrees if fanout == ALL_NEIGHBOURS else np.minimum(degrees, fanout)
        offsets = np.concatenate([[0], np.cumsum(counts)])

        edges = np.empty(offsets[-1], np.int64)
        if self.hidden:  # pick from the targets' visible edges, laid end to end
            visible, rows = np.concatenate([[0], np.cumsum(degrees)]), np.arange(len(targets), dtype=np.int32)
            _sampler.pick_edges(visible, np.asarray(self._keys[targets]), rows, offsets, stream, edges)
            edges = self.hidden.true_places(edges + np.repeat(first - visible[:-1], counts))
        else:
            _sampler.pick_edges(whole.offsets, self._keys, targets, offsets, stream, edges)
        sources = np.empty(len(edges), np.int32)
        nodes = np.empty(len(targets) + min(len(edges), whole.num_nodes), np.int32)
        count = _sampler.renumber(whole.sources, edges, targets, self._slots, sources, nodes)

        weights = None if whole.weights is None else np.asarray(whole.weights[edges])
        scale = None if len(edges) == degrees.sum() else np.maximum(degrees, 1) / np.maximum(counts, 1)
        ids = None if whole.ids is None else np.asarray(whole.ids[edges])
        return Block(nodes[:count], offsets, sources, weights, scale, ids, self.hidden)

    def blocks(
        self, seeds: NDArray[np.int32], fanouts: Sequence[int], seed: int, step: int, moments: Moments | None = None
    ) -> list[Block]:
        """One block a layer, input layer first.

        Every hop expands the whole frontier again. Expanding only new nodes would make a node's sample depend on
        who else is in the batch, and so on the partition.
        """
        blocks: list[Block] = []
        for hop, fanout in enumerate(fanouts):
            blocks.append(self.block(seeds, fanout, stream(seed, "sample", step, hop), moments))
            seeds, moments = blocks[-1].nodes, blocks[-1].moments
        return blocks[::-1]

    def _checked(self, targets: NDArray[np.int32]) -> NDArray[np.int32]:
        if len(targets) and not 0 <= np.min(targets) <= np.max(targets) < self._topology.num_nodes:
            raise IndexError(f"targets must be between 0 and {self._topology.num_nodes - 1}")
        return np.ascontiguousarray(targets, np.int32)

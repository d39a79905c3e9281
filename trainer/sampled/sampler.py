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
        offsets, scale, hidden = np.empty(len(targets) + 1, np.int64), np.empty(len(targets)), self._hidden_places()
        leaves_out = _sampler.count_edges(whole.offsets, hidden, targets, fanout, offsets, scale)

        edges = int(offsets[-1])
        sources = np.empty(edges, np.int32)
        places = None if whole.weights is None and whole.ids is None else np.empty(edges, np.int64)
        _sampler.pick_sources(
            whole.offsets, whole.sources, self._keys, hidden, targets, offsets, stream, sources, places
        )
        nodes = np.empty(len(targets) + min(edges, whole.num_nodes) + 1, np.int32)
        count = _sampler.renumber(targets, sources, self._slots, nodes)

        weights = None if whole.weights is None else np.asarray(whole.weights)[places]
        ids = None if whole.ids is None else np.asarray(whole.ids)[places]
        return Block(nodes[:count], offsets, sources, weights, scale if leaves_out else None, ids, self.hidden)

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

    def _hidden_places(self) -> NDArray[np.int64]:
        return self.hidden.places if self.hidden else np.empty(0, np.int64)

    def _checked(self, targets: NDArray[np.int32]) -> NDArray[np.int32]:
        targets = np.asarray(targets)
        if len(targets) and not 0 <= targets.min() <= targets.max() < self._topology.num_nodes:
            raise IndexError(f"targets must be between 0 and {self._topology.num_nodes - 1}")
        return np.ascontiguousarray(targets, np.int32)

"""Reads the surroundings of some nodes from a stored graph, with no partition. Nodes go by their stored index."""

import numpy as np
from numpy.typing import NDArray

from halograph.kernels import Graph
from halograph.storage.graph import StoredGraph
from halograph.storage.topology import Topology
from halograph.trainer.cost.scoring import CHUNK_BYTES, EDGE_BYTES
from halograph.trainer.model.block_graphs import BlockGraphs
from halograph.trainer.model.edge_inputs import MessageInputs
from halograph.trainer.sampled.sampler import Block
from halograph.trainer.sampled.typed_sampler import sampler_for

Nodes = NDArray[np.int32]


class Neighbourhoods:
    def __init__(self, stored: StoredGraph, backend: str = "native", chunk_bytes: int = CHUNK_BYTES) -> None:
        self.stored = stored
        self.backend = backend
        self.topology = stored.topology()
        self.keys = stored.keys()
        self.sampler = sampler_for(self.topology, self.keys, stored.schema, "uniform")
        self.bounds = stored.schema.bounds if stored.schema else np.array([0, stored.num_nodes])  # of the tables
        self.node_types = stored.schema.types_of(np.arange(stored.num_nodes)) if stored.schema else None
        self._chunk_bytes = chunk_bytes
        # Filled in for the nodes that a block names.
        self._gcn_degrees, self._loop_weights = np.full((2, stored.num_nodes), np.nan)

    def tables_of(self, nodes: Nodes) -> NDArray[np.intp]:
        """Places among the graph's `node_tables`."""
        return np.searchsorted(self.bounds, nodes, "right") - 1

    def in_degrees(self, nodes: Nodes) -> NDArray[np.int64]:
        return np.asarray(self.topology.offsets[nodes + 1] - self.topology.offsets[nodes])

    def chunks(self, nodes: Nodes, row_bytes: int = 0) -> list[Nodes]:
        """Runs of `nodes` whose in-edges, and a row for each, take at most a chunk's bytes, give or take one node's."""
        taken = np.cumsum(self.in_degrees(nodes) + 1) * max(EDGE_BYTES, row_bytes)
        return np.split(nodes, np.flatnonzero(np.diff(taken // self._chunk_bytes)) + 1)

    def with_sources(self, nodes: Nodes) -> Nodes:
        """`nodes` and all that they hear from, ascending."""
        reached = np.zeros(self.stored.num_nodes, bool)
        for chunk in self.chunks(nodes):
            reached[self.sampler.block(chunk).nodes] = True
        return np.flatnonzero(reached).astype(np.int32)

    def graph(self, block: Block, messages: MessageInputs | None = None) -> Graph:
        """The block as the layers take it. GCN's degrees are those of the whole graph, even at the block's rim."""
        missing = block.nodes[np.isnan(self._gcn_degrees[block.nodes])]
        for chunk in self.chunks(missing):
            rows = self.sampler.block(chunk)
            terms = Topology(rows.offsets, rows.sources, rows.weights).gcn_terms()
            self._gcn_degrees[chunk], self._loop_weights[chunk] = terms
        loops = self._loop_weights[block.nodes[: block.num_dst]] if self.stored.weighted else None
        graph = BlockGraphs(self.keys, self.node_types, messages).graph(block, self._gcn_degrees[block.nodes], loops)
        return graph.with_backend(self.backend)

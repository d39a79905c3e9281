"""From a sampler's block to the graph that the layers take."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.kernels.graph import GraphTypes, WholeGraph
from halograph.storage.keys import keys_at
from halograph.storage.settings.job import ATTENTION_TYPES, ModelSettings
from halograph.trainer.model.edge_inputs import MessageInputs, Messages
from halograph.trainer.sampled.sampler import Block, Sampler
from halograph.trainer.sampled.typed_sampler import TypedSampler


@dataclass(frozen=True, eq=False)
class BlockGraphs:
    """The arrays have an entry for each node of the whole graph."""

    keys: NDArray[np.int64]
    node_types: NDArray[np.int16] | None
    messages: MessageInputs | None

    def graph(self, block: Block, gcn_degrees: NDArray[np.float64], loop_weights: NDArray[np.float64] | None) -> Graph:
        """On the host. `gcn_degrees` are those of the block's sources, and `loop_weights` of its destinations."""
        messages = self.messages.of(block) if self.messages else Messages()
        keys = np.asarray(self.keys).take(block.nodes)
        return Graph.from_csr(
            torch.from_numpy(block.offsets),
            torch.from_numpy(block.sources),
            len(block.nodes),
            weights=_optional(block.weights),
            keys=torch.from_numpy(keys_at(keys, block.moments)),
            whole=WholeGraph(torch.from_numpy(gcn_degrees), _optional(loop_weights), _optional(block.sampling_scale)),
            edge_features=messages.features,
            edge_keys=messages.keys,
            types=self._types(block, messages.types),
        )

    def in_time(self, block: Block, sampler: Sampler, settings: ModelSettings) -> Graph:
        """Degrees are those at each node's moment. They are counted only for the layers that may divide by them."""
        assert block.moments is not None and isinstance(sampler, TypedSampler)
        if settings.type in ("sage", "gin", *ATTENTION_TYPES):
            return self.graph(block, np.ones(len(block.nodes)), None)
        return self.graph(block, sampler.visible_degrees(block.nodes, block.moments).astype(np.float64) + 1, None)

    def _types(self, block: Block, of_edges: Tensor | None) -> GraphTypes | None:
        if of_edges is None:
            return None
        of_nodes = np.zeros(len(block.nodes)) if self.node_types is None else self.node_types[block.nodes]
        degrees = None if block.degrees is None else block.degrees.astype(np.float32)
        return GraphTypes(torch.from_numpy(of_nodes.astype(np.int64)), of_edges, _optional(degrees))


def _optional(array: NDArray[np.floating] | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(np.asarray(array))

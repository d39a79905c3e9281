"""A few nodes as of their moments, from the same sample of the past that a rank draws for them."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from halograph.storage.schema import Moments
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.local.node_inputs import NodeInputs, stored_vectors
from halograph.trainer.local.scoring import scored_rows
from halograph.trainer.model.block_graphs import BlockGraphs
from halograph.trainer.model.edge_inputs import message_inputs
from halograph.trainer.model.in_time import SCORING_DRAW, ModelInTime, Past
from halograph.trainer.model.labels_in_time import EarlierLabels
from halograph.trainer.model.model import Model
from halograph.trainer.sampled.sampler import Block
from halograph.trainer.sampled.typed_sampler import sampler_for


class Pasts:
    """It is also the `Numbering` of its blocks, which go by stored index."""

    def __init__(self, model: Model, around: Neighbourhoods) -> None:
        assert model.card.types and model.card.types.timing
        stored, self.timing = around.stored, model.card.types.timing
        self.keys, self.backend = around.keys, around.backend
        self.nodes = np.arange(stored.num_nodes, dtype=np.int32)
        self.labels = EarlierLabels(model.labelled, stored, model.folder) if model.settings.label_inputs else None
        self._model, self._around = model, around
        self._sampler = sampler_for(around.topology, self.keys, stored.schema, self.timing.neighbours)
        self._graphs = BlockGraphs(self.keys, around.node_types, message_inputs(model.card, stored))

    @cached_property
    def node_moments(self) -> Moments:
        return self._around.stored.node_moments()

    def blocks(self, seeds: Nodes, moments: Moments) -> list[Block]:
        return self._sampler.blocks(seeds, self.timing.fanouts, *SCORING_DRAW, moments=moments)

    def of(self, seeds: Nodes, moments: Moments) -> tuple[Past, NodeInputs]:
        """For distinct seeds. The inputs are those of the past's `nodes`."""
        model, blocks = self._model, self.blocks(seeds, moments)
        graphs = [
            self._graphs.in_time(x, self._sampler, model.card.settings).with_backend(self.backend) for x in blocks
        ]
        nodes, places = self._sampler.distinct(blocks[0].nodes)
        inputs, vectors = NodeInputs(model, self._around, nodes), stored_vectors(model, self._around, nodes)
        return Past(blocks, graphs, nodes, places, inputs.features(), vectors), inputs


@torch.no_grad()
def score_in_time(
    model: Model, around: Neighbourhoods, targets: Nodes, moments: Moments
) -> dict[str, NDArray[np.floating]]:
    """As `score_nodes`."""
    pasts = Pasts(model, around)
    network, size = ModelInTime(model, pasts, pasts.labels), pasts.timing.batch_size
    spans = (slice(start, start + size) for start in range(0, len(targets), size))
    batches = [network.embeddings(pasts.of(targets[span], moments[span])[0], None) for span in spans]
    return scored_rows(model, *(torch.cat(rows) for rows in zip(*batches, strict=True)))

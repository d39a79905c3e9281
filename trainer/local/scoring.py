"""Exact scores of a few nodes: each layer runs only for the nodes whose outputs the next one needs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.errors import RunError
from halograph.trainer.cost.scoring import chunk_row_bytes
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.local.node_inputs import NodeInputs, stored_vectors
from halograph.trainer.model.edge_inputs import message_inputs
from halograph.trainer.model.model import Model


@torch.no_grad()
def score_nodes(model: Model, around: Neighbourhoods, targets: Nodes) -> dict[str, NDArray[np.floating]]:
    """The `scores` and `embedding` rows that a rank would leave for these distinct nodes, in their order."""
    needed = [np.sort(targets)]  # for each layer, the nodes that it takes; last, those that the last one gives
    for _ in model.layers:
        needed.insert(0, around.with_sources(needed[0]))

    first = NodeInputs(model, around, needed[0])
    vectors, edges = stored_vectors(model, around, needed[0]), message_inputs(model.card, around.stored)
    table: Tensor | None = None  # the hidden rows of `needed[index]`

    def inputs(index: int, nodes: Nodes) -> Tensor:
        places = np.searchsorted(needed[index], nodes)
        if table is None:  # encoded a chunk at a time, as they may be far wider than the raw rows
            features = first.features(places)
            own = None if vectors is None else vectors[torch.from_numpy(places)]
            return model.first_rows(features, own, torch.from_numpy(around.keys[nodes]), around.backend, None)
        return table[torch.from_numpy(places)]

    def layer(index: int) -> Tensor:
        row_bytes = max(chunk_row_bytes(model.workload, model.workload.layers[index]))
        blocks = map(around.sampler.block, around.chunks(needed[index + 1], row_bytes))
        return torch.cat([model.layer(index, inputs(index, x.nodes), around.graph(x, edges)) for x in blocks])

    last = len(model.layers) - 1
    for index in range(last):
        table = layer(index)
    embedding = inputs(last, targets)
    table = layer(last)
    rows = model.head_rows(around.stored, targets)
    return scored_rows(model, model.embeddings(inputs(last + 1, targets), rows, around.backend), embedding)


def scored_rows(model: Model, for_head: Tensor, embedding: Tensor) -> dict[str, NDArray[np.floating]]:
    outputs = model.outputs(for_head)
    if not outputs.isfinite().all():
        raise RunError("The model gives scores that are not finite. Check these nodes' and their neighbours' features.")
    return {"scores": model.labelled.scores(outputs).numpy(), "embedding": embedding.to(model.exact_dtype).numpy()}

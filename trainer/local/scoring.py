"""Exact scores of a few nodes: each layer runs only for the nodes whose outputs the next one needs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.errors import RunError
from halograph.storage.vectors import read_vectors
from halograph.trainer.cost.scoring import chunk_row_bytes
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.model.edge_inputs import message_inputs
from halograph.trainer.model.model import Model


@torch.no_grad()
def score_nodes(model: Model, around: Neighbourhoods, targets: Nodes) -> dict[str, NDArray[np.floating]]:
    """The `scores` and `embedding` rows that a rank would leave for these distinct nodes, in their order."""
    needed = [np.sort(targets)]  # for each layer, the nodes that it takes; last, those that the last one gives
    for _ in model.layers:
        needed.insert(0, around.with_sources(needed[0]))

    raw, encode = around.raw_features(needed[0]), model.card.transform.bind(around.stored)
    vectors, edges = stored_vectors(model, around.keys[needed[0]]), message_inputs(model.card, around.stored)
    table: Tensor | None = None  # the hidden rows of `needed[index]`

    def inputs(index: int, nodes: Nodes) -> Tensor:
        places = np.searchsorted(needed[index], nodes)
        if table is None:  # encoded a chunk at a time, as they may be far wider than the raw rows
            features = torch.from_numpy(np.require(encode(raw[places]), requirements="W")).to(model.dtype)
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
    outputs = model.outputs(model.embeddings(inputs(last + 1, targets), rows, around.backend))
    if not outputs.isfinite().all():
        raise RunError("The model gives scores that are not finite. Check these nodes' and their neighbours' features.")
    return {"scores": model.labelled.scores(outputs).numpy(), "embedding": embedding.to(model.exact_dtype).numpy()}


def stored_vectors(model: Model, keys: NDArray[np.int64]) -> Tensor | None:
    """A trained model's vectors for the nodes with these keys, and its fallback for those that it does not know."""
    if not model.card.inputs.vector_width or model.folder is None:
        return None
    rows = model.fallback.vectors[0].detach().repeat(len(keys), 1)
    for places, vectors in read_vectors(model.folder, keys):
        rows[torch.from_numpy(places)] = torch.from_numpy(vectors).to(rows.dtype)
    return rows

"""Exact scores of a few nodes: each layer runs only for the nodes whose outputs the next one needs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.errors import RunError
from halograph.trainer.cost.scoring import chunk_row_bytes
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.model.model import Model


@torch.no_grad()
def score_nodes(model: Model, around: Neighbourhoods, targets: Nodes) -> dict[str, NDArray[np.floating]]:
    """The `scores` and `embedding` rows that a rank would leave for these distinct nodes, in their order."""
    needed = [np.sort(targets)]  # for each layer, the nodes that it takes; last, those that the last one gives
    for _ in model.layers:
        needed.insert(0, around.with_sources(needed[0]))

    raw, encode = around.raw_features(needed[0]), model.card.transform.bind(around.stored)
    table: Tensor | None = None  # the hidden rows of `needed[index]`

    def inputs(index: int, nodes: Nodes) -> Tensor:
        places = np.searchsorted(needed[index], nodes)
        if table is None:  # encoded a chunk at a time, as they may be far wider than the raw rows
            return torch.from_numpy(np.require(encode(raw[places]), requirements="W")).to(model.dtype)
        return table[torch.from_numpy(places)]

    def layer(index: int) -> Tensor:
        row_bytes = max(chunk_row_bytes(model.workload, model.workload.layers[index]))
        blocks = map(around.sampler.block, around.chunks(needed[index + 1], row_bytes))
        return torch.cat([model.layer(index, inputs(index, block.nodes), around.graph(block)) for block in blocks])

    last = len(model.layers) - 1
    for index in range(last):
        table = layer(index)
    embedding = inputs(last, targets)
    table = layer(last)
    rows = model.head_rows(around.stored, targets)
    outputs = model.outputs(model.embeddings(inputs(last + 1, targets), rows, around.backend))
    if not outputs.isfinite().all():
        raise RunError("The model gives scores that are not finite. Check these nodes' and their neighbours' features.")
    return {"scores": model.objective.scores(outputs).numpy(), "embedding": embedding.to(model.exact_dtype).numpy()}

"""Exact inference, one layer at a time over all neighbours, in bounded memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.cost.memory import CHUNK_BYTES
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.model import Model

CHUNK_EDGES = 4 << 20


@torch.no_grad()
def infer(model: Model, part: Part, features: RowTable, targets: NDArray[np.int32]) -> tuple[Tensor, RowTable]:
    """The embeddings of `targets`, which this rank owns, and every node's input to the last layer. A collective."""
    inputs = features
    for index in range(len(model.layers) - 1):
        inputs = RowTable(part, _layer(model, index, part, inputs, part.owned))
    return _layer(model, len(model.layers) - 1, part, inputs, targets), inputs


def _layer(model: Model, index: int, part: Part, inputs: RowTable, targets: NDArray[np.int32]) -> Tensor:
    out, done = None, 0
    for chunk in _chunks(part, targets, inputs.row_bytes):
        block = part.sampler.block(chunk)
        rows = model.layer(index, inputs.fetch(block.nodes), part.graph(block))
        out = rows.new_empty((len(targets), rows.shape[1])) if out is None else out
        out[done : done + len(chunk)] = rows
        done += len(chunk)
        part.transport.events.advance()
    assert out is not None
    return out


def _chunks(part: Part, targets: NDArray[np.int32], row_bytes: int) -> list[NDArray[np.int32]]:
    """Runs of targets with about equal edges: as many on every rank, since each is a collective, and at least one."""
    offsets = part.topology.offsets
    rows_touched = np.cumsum(offsets[targets + 1] - offsets[targets] + 1)
    total = int(rows_touched[-1]) if len(targets) else 0
    all_rows_fit = part.topology.num_nodes * row_bytes <= CHUNK_BYTES
    limit = CHUNK_EDGES if all_rows_fit else min(CHUNK_EDGES, max(1, CHUNK_BYTES // row_bytes))
    count = part.transport.max(total // limit + 1)
    return np.split(targets, np.searchsorted(rows_touched, np.arange(1, count) * total / count))

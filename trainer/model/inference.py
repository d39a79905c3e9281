"""Exact inference, one layer at a time over all neighbours, in bounded memory."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.cost.scoring import chunk_edge_bytes, chunk_row_bytes, first_row_bytes
from halograph.trainer.distributed.features import FeatureTable
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.model import HeadRows, Model
from halograph.trainer.sampled.sampler import ALL_NEIGHBOURS


class Embedder:
    """Turns the last layer's outputs for a rank's nodes into what the head takes."""

    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part = model, part
        # In time a head's rows depend on the moment, and `ModelInTime` makes them.
        self._owned = None if part.stored.timed else model.head_rows(part.stored, part.stored_indices())

    def rows(self, nodes: NDArray[np.int32]) -> HeadRows | None:
        return self._owned and self._owned.take(nodes - self._part.start, self._part.device)

    def __call__(self, last: Tensor, nodes: NDArray[np.int32], step: int | None = None) -> Tensor:
        return self._model.embeddings(last, self.rows(nodes), self._part.backend, step)

    def in_chunks(self, chunks: Iterator[Tensor], nodes: NDArray[np.int32]) -> Iterator[Tensor]:
        for last in chunks:
            yield self(last, nodes[: len(last)])
            nodes = nodes[len(last) :]


class Inference:
    """The `Embeddings` of a placed model, from a table of features."""

    def __init__(self, model: Model, part: Part, features: FeatureTable, embedder: Embedder | None = None) -> None:
        self._model, self._part, self.features = model, part, features
        self._embedder = embedder or Embedder(model, part)

    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        return infer(self._model, self._part, self.features, targets, self._embedder)[0]

    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        return infer(self._model, self._part, self.features, self._part.owned, self._embedder)


@torch.no_grad()
def infer(
    model: Model, part: Part, features: FeatureTable, targets: NDArray[np.int32], embedder: Embedder | None = None
) -> tuple[Iterator[Tensor], RowTable]:
    """The embeddings of `targets`, which this rank owns, and every node's input to the last layer. A collective.

    The embeddings come in chunks, each made when it is asked for. Every rank must ask for all of its own.
    """
    first = RowTable(part, joined(part, _first_rows(model, part, features))) if model.joins_inputs else features
    assert isinstance(first, RowTable)  # a typed graph's inputs are always joined
    inputs = first
    last = len(model.layers) - 1
    for index in range(last):
        inputs = RowTable(part, joined(part, layer_in_chunks(model, index, part, inputs, part.owned, first)))
    embedder = embedder or Embedder(model, part)
    return embedder.in_chunks(layer_in_chunks(model, last, part, inputs, targets, first), targets), inputs


def _first_rows(model: Model, part: Part, features: FeatureTable) -> Iterator[Tensor]:
    for rows in part.chunks(len(part.owned), first_row_bytes(model.workload)):
        own, keys = features.owned_rows(rows), part.tensor(part.keys[part.owned[rows]])
        yield model.first_rows(own, model.vectors.settled(rows) if model.vectors else None, keys, part.backend, None)


@torch.no_grad()
def layer_in_chunks(
    model: Model, index: int, part: Part, inputs: RowTable, targets: NDArray[np.int32], first: RowTable | None = None
) -> Iterator[Tensor]:
    """A layer's outputs for `targets`, in their order. `first` has the first layer's inputs. A collective."""
    fanout = ALL_NEIGHBOURS if model.settings.layers else 0

    def first_rows(chunk: NDArray[np.int32]) -> Tensor:
        assert first is not None
        offsets = torch.from_numpy(chunk - part.start).to(first.owned.device)
        return first.owned.index_select(0, offsets).to(part.device)

    def outputs_of(chunk: NDArray[np.int32]) -> Tensor:
        block = part.sampler.block(chunk, fanout)
        [graph] = part.prepare_blocks([block], model.workload, backward=False)()
        out = model.layer(index, inputs.fetch(block.nodes), graph)
        return model.with_first_rows(out, partial(first_rows, chunk))

    source_bytes, target_bytes = chunk_row_bytes(model.workload, model.workload.layers[index])
    edge_bytes = chunk_edge_bytes(model.workload, model.workload.layers[index])
    for chunk in _chunks(part, targets, source_bytes, target_bytes, edge_bytes):
        yield outputs_of(chunk)
        part.transport.events.advance()


def joined(part: Part, chunks: Iterator[Tensor]) -> Tensor:
    """A row for each owned node."""
    out, done = None, 0
    for rows in chunks:
        out = rows.new_empty((len(part.owned), rows.shape[1]), device=part.table_device) if out is None else out
        out[done : done + len(rows)].copy_(rows)
        done += len(rows)
    assert out is not None
    return out


def _chunks(
    part: Part, targets: NDArray[np.int32], source_bytes: int, target_bytes: int, edge_bytes: int
) -> list[NDArray[np.int32]]:
    """Runs of targets whose sources, edges and outputs each take at most a chunk's bytes, give or take one target's.

    There are as many on every rank, since each is a collective, and at least one.
    """
    offsets = part.topology.offsets
    all_sources_fit = part.topology.num_nodes * source_bytes <= part.chunk_bytes
    edge_bytes = edge_bytes if all_sources_fit else max(edge_bytes, source_bytes)
    taken = np.cumsum(np.maximum((offsets[targets + 1] - offsets[targets] + 1) * edge_bytes, target_bytes))
    total = int(taken[-1]) if len(targets) else 0
    count = part.transport.max(total // part.chunk_bytes + 1)
    return np.split(targets, np.searchsorted(taken, np.arange(1, count) * (total / count)))

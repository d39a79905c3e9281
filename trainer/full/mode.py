"""An epoch as one step on the whole graph."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.graph import TRAIN
from halograph.storage.routes import Routes
from halograph.trainer.cost.scoring import chunk_row_bytes, is_wide
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.full.layers import route_layers
from halograph.trainer.model.inference import Embedder, layer_in_chunks
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Step, load_features


class FullGraph:
    """One step an epoch. Remote feature rows are fetched once; hidden rows and their gradients cross at each layer.

    Where the outputs are too wide to hold for all nodes, as with thousands of classes, a step computes them for its
    seeds only, and validation and scoring take the last layer in chunks.
    """

    steps_per_epoch = 1

    def __init__(self, model: Model, part: Part, routes: Routes) -> None:
        self._model, self._part = model, part
        self._reduction = routes.reduction
        self._batch = part.seeds[TRAIN]
        self._seeds = part.owned_in(TRAIN)
        self._wide = bool(part.transport.max(int(is_wide(model.workload, len(part.owned), part.chunk_bytes))))
        remote, self._layers = route_layers(model, part, routes, self._seeds if self._wide else None)
        self._x = load_features(model, part, len(remote))
        self.features = RowTable(part, self._x, remote)
        self._embedder = Embedder(model, part)
        self._seed_offsets, self._seed_rows = self._offsets(self._seeds), self._embedder.rows(self._seeds)
        # Those last asked for stay on the device, as every epoch asks for the same.
        self._targets = self._seeds, self._seed_offsets, self._seed_rows

    def steps(self, epoch: int) -> Iterator[Step]:
        yield Step(self._batch, self._seeds, self._embeddings_of_seeds(epoch), self._reduction)

    def finish(self) -> None:
        """Nothing runs ahead."""

    @torch.no_grad()
    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        return self._embed(targets, self._last_inputs(None))

    @torch.no_grad()
    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        inputs = self._last_inputs(None)
        return self._embed(self._part.owned, inputs), RowTable(self._part, inputs)

    def _embeddings_of_seeds(self, step: int) -> Tensor:
        last = self._last_layer(self._last_inputs(step), step)
        # Selecting keeps even an empty result tied to the exchanges, so that their backward runs on every rank.
        last = last if self._wide else last.index_select(0, self._seed_offsets)
        return self._model.embeddings(last, self._seed_rows, self._part.backend, step)

    def _embed(self, targets: NDArray[np.int32], inputs: Tensor) -> Iterator[Tensor]:
        model, part = self._model, self._part
        if self._wide:
            return layer_in_chunks(model, len(self._layers) - 1, part, RowTable(part, inputs), targets)
        last = self._last_layer(inputs, None)
        _, row_bytes = chunk_row_bytes(model.workload, model.workload.layers[-1])
        chunks = part.chunks(len(targets), row_bytes)
        if targets is part.owned:
            return (self._embedder(last[rows], targets[rows]) for rows in chunks)
        if targets is not self._targets[0]:
            self._targets = targets, self._offsets(targets), self._embedder.rows(targets)
        _, offsets, head_rows = self._targets
        last = last.index_select(0, offsets)
        return (model.embeddings(last[rows], head_rows and head_rows[rows], part.backend) for rows in chunks)

    def _offsets(self, nodes: NDArray[np.int32]) -> Tensor:
        return self._part.tensor(nodes.astype(np.int64) - self._part.start)

    def _last_inputs(self, step: int | None) -> Tensor:
        x = self._x
        for index, layer in enumerate(self._layers[:-1]):
            x = layer(self._model, index, x, step)
        return x

    def _last_layer(self, inputs: Tensor, step: int | None) -> Tensor:
        return self._layers[-1](self._model, len(self._layers) - 1, inputs, step)

"""An epoch as one step on the whole graph."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.graph import TRAIN
from halograph.storage.routes import Routes
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.full.layers import route_layers
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Step, load_features


class FullGraph:
    """One step an epoch. Remote feature rows are fetched once; hidden rows and their gradients cross at each layer."""

    steps_per_epoch = 1

    def __init__(self, model: Model, part: Part, routes: Routes) -> None:
        self._model, self._part = model, part
        self._reduction = routes.reduction
        remote, self._layers = route_layers(model, part, routes)
        self._x = load_features(model, part, len(remote))
        self.features = RowTable(part, self._x, remote)
        self._batch = part.seeds[TRAIN]
        self._seeds = part.owned_in(TRAIN)

    def steps(self, epoch: int) -> Iterator[Step]:
        yield Step(self._batch, self._seeds, self._embeddings_of(self._seeds, step=epoch), self._reduction)

    def finish(self) -> None:
        """Nothing runs ahead."""

    @torch.no_grad()
    def embed(self, targets: NDArray[np.int32]) -> Tensor:
        return self._embeddings_of(targets, step=None)

    @torch.no_grad()
    def embed_all(self) -> tuple[Tensor, RowTable]:
        embeddings, inputs = self._forward(None)
        return embeddings, RowTable(self._part, inputs)

    def _embeddings_of(self, nodes: NDArray[np.int32], step: int | None) -> Tensor:
        # Indexing keeps even an empty result tied to the exchanges, so that their backward runs on every rank.
        return self._forward(step)[0][self._part.tensor(nodes - self._part.start)]

    def _forward(self, step: int | None) -> tuple[Tensor, Tensor]:
        x = inputs = self._x
        for index, layer in enumerate(self._layers):
            inputs = x
            x = layer(self._model, index, inputs, step)
        return x, inputs

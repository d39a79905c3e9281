"""The two ways through an epoch: the whole graph at once, or sampled mini-batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.graph import TRAIN
from halograph.storage.routes import Routes
from halograph.storage.settings import TrainSettings
from halograph.trainer.exchange import RowTable
from halograph.trainer.full_graph import route_layers
from halograph.trainer.inference import infer
from halograph.trainer.network import Network
from halograph.trainer.part import Part
from halograph.trainer.streams import shuffled, stream


@dataclass(frozen=True)
class Step:
    """This rank's share of one optimiser step, which may be empty."""

    batch: NDArray[np.int32]  # the seeds of all ranks
    seeds: NDArray[np.int32]  # those that this rank owns
    logits: Tensor  # of `seeds`
    reduction: tuple[int, ...] | None  # each rank's group, if gradients are summed inside groups first


class Mode(Protocol):
    features: RowTable
    steps_per_epoch: int

    def steps(self, epoch: int) -> Iterator[Step]:
        """The forward passes of an epoch, each made when it is asked for. Every rank yields equally many."""

    def exact_logits(self, targets: NDArray[np.int32]) -> Tensor:
        """Logits of owned nodes, from all neighbours and without dropout. A collective."""

    def outputs(self) -> tuple[Tensor, RowTable]:
        """The exact logits of all owned nodes, and their inputs to the last layer. A collective."""


class FullGraph:
    """One step an epoch. Remote feature rows are fetched once; hidden rows and their gradients cross at each layer."""

    steps_per_epoch = 1

    def __init__(self, network: Network, part: Part, routes: Routes) -> None:
        self._network, self._part = network, part
        self._reduction = routes.reduction
        remote, self._layers = route_layers(network, part, routes)
        self._x = load_features(network, part, len(remote))
        self.features = RowTable(part, self._x, remote)
        self._batch = np.flatnonzero(part.splits == TRAIN).astype(np.int32)
        self._seeds = part.owned_in(TRAIN)

    def steps(self, epoch: int) -> Iterator[Step]:
        yield Step(self._batch, self._seeds, self._logits(self._seeds, step=epoch), self._reduction)

    @torch.no_grad()
    def exact_logits(self, targets: NDArray[np.int32]) -> Tensor:
        return self._logits(targets, step=None)

    @torch.no_grad()
    def outputs(self) -> tuple[Tensor, RowTable]:
        logits, inputs = self._forward(None)
        return logits, RowTable(self._part, inputs)

    def _logits(self, nodes: NDArray[np.int32], step: int | None) -> Tensor:
        # Indexing keeps even an empty result tied to the exchanges, so that their backward runs on every rank.
        return self._forward(step)[0][self._part.tensor(nodes - self._part.start)]

    def _forward(self, step: int | None) -> tuple[Tensor, Tensor]:
        x = inputs = self._x
        for index, layer in enumerate(self._layers):
            inputs = x
            x = layer(self._network, index, inputs, step)
        return x, inputs


class Sampled:
    """Mini-batches from one shuffle of all training nodes. Each seed goes to its owner."""

    def __init__(
        self, network: Network, part: Part, train: TrainSettings, routes: Routes, cached: NDArray[np.int32]
    ) -> None:
        self._network, self._part, self._reduction = network, part, routes.reduction
        self._seed, self._fanouts = train.seed, train.fanouts_for(len(network.layers))
        self._training = np.flatnonzero(part.splits == TRAIN).astype(np.int32)
        self.steps_per_epoch = math.ceil(len(self._training) / train.batch_size)
        self.features = RowTable(part, load_features(network, part, len(cached)), cached)

    def batches(self, epoch: int) -> list[NDArray[np.int32]]:
        """Every training node once, in batches of even size: a last batch of one seed would make a wild step."""
        order = shuffled(self._part.keys[self._training], stream(self._seed, "shuffle", epoch))
        return np.array_split(self._training[order], self.steps_per_epoch)

    def steps(self, epoch: int) -> Iterator[Step]:
        part = self._part
        for step, batch in enumerate(self.batches(epoch), start=epoch * self.steps_per_epoch):
            with part.meter.phase("sample"):
                seeds = batch[part.owns(batch)]
                blocks = part.sampler.blocks(seeds, self._fanouts, self._seed, step)
                graphs = [part.graph(block) for block in blocks]
            logits = self._network.logits(self.features.fetch(blocks[0].nodes), graphs, step)
            yield Step(batch, seeds, logits, self._reduction)

    def exact_logits(self, targets: NDArray[np.int32]) -> Tensor:
        return infer(self._network, self._part, self.features, targets)[0]

    def outputs(self) -> tuple[Tensor, RowTable]:
        return infer(self._network, self._part, self.features, self._part.owned)


def load_features(network: Network, part: Part, spare_rows: int = 0) -> Tensor:
    """This rank's rows as the network takes them."""
    transform = network.card.transform
    return part.load_features(transform.bind(part.stored), transform.width, network.dtype, spare_rows)

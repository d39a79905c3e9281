"""The two ways through an epoch: the whole graph at once, or sampled mini-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.cache_plan import CachePlan, RankCache
from halograph.storage.graph import TRAIN
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.full.layers import route_layers
from halograph.trainer.model.inference import infer
from halograph.trainer.model.model import Network
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.sampled.cache.embeddings import Ages, EmbeddingStore
from halograph.trainer.sampled.cache.policy import Chooser
from halograph.trainer.sampled.cache.store import FeatureStore
from halograph.trainer.sampled.prefetch import Pipeline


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

    def finish(self) -> None:
        """No more steps will be asked for. A collective."""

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

    def finish(self) -> None:
        """Nothing runs ahead."""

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
    """Mini-batches, sampled and fetched ahead. Epochs are taken in order, from whichever is asked for first."""

    def __init__(
        self,
        network: Network,
        part: Part,
        train: TrainSettings,
        routes: Routes,
        cache: CachePlan | None,
        depth: int = FETCH_DEPTH,
    ) -> None:
        self._network, self._part, self._reduction = network, part, routes.reduction
        self._epochs, self._depth = train.epochs, depth
        rank, nodes = part.transport.rank, part.topology.num_nodes
        self._plan = plan = cache.ranks[rank] if cache else RankCache.none(part.transport.size)
        value = cache.value(rank) if cache else np.zeros(nodes, np.float32)
        self._chooser = Chooser(cache.policy if cache else "none", plan, value, part.bounds)
        self._store = FeatureStore(part, load_features(network, part, plan.device_rows), plan)
        self.features: RowTable = self._store
        ages = Ages(cache.embedded(rank), nodes, cache.embedding_max_age) if cache and plan.embedding_rows else None
        self._embeddings = EmbeddingStore(part, plan.embedding_rows)
        self._batches = Batches(part, train, len(network.layers), ages)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._pipeline: Pipeline | None = None

    def steps(self, epoch: int) -> Iterator[Step]:
        first = epoch * self.steps_per_epoch
        if self._pipeline is None:
            steps = range(first, self._epochs * self.steps_per_epoch)
            cache = self._store, self._chooser, self._plan.rounded
            self._pipeline = Pipeline(self._part, self._batches.sample, steps, *cache, self._depth)
        for step in range(first, first + self.steps_per_epoch):
            sample, graphs, x = self._pipeline.take(step)
            for index, graph in enumerate(graphs):
                x = self._network.layer(index, x, graph, step)
                if index == 0 and sample.reuse:
                    x = self._embeddings.complete(x, sample.reuse)
            yield Step(sample.batch, sample.seeds, x, self._reduction)

    def finish(self) -> None:
        if self._pipeline:
            self._pipeline.close()

    def exact_logits(self, targets: NDArray[np.int32]) -> Tensor:
        return infer(self._network, self._part, self.features, targets)[0]

    def outputs(self) -> tuple[Tensor, RowTable]:
        return infer(self._network, self._part, self.features, self._part.owned)


def load_features(network: Network, part: Part, spare_rows: int = 0) -> Tensor:
    """This rank's rows as the network takes them."""
    transform = network.card.transform
    return part.load_features(transform.bind(part.stored), transform.width, network.dtype, spare_rows)

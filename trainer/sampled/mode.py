"""An epoch as sampled mini-batches."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.cache_plan import RankCache
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.inference import Embedder, infer
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Step, load_features
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.sampled.cache.embeddings import Ages, EmbeddingStore
from halograph.trainer.sampled.cache.policy import CachePolicy
from halograph.trainer.sampled.cache.store import FeatureStore
from halograph.trainer.sampled.prefetch import Prefetcher


class Sampled:
    """Mini-batches, sampled and fetched ahead. Epochs are taken in order, from whichever is asked for first."""

    def __init__(
        self,
        model: Model,
        part: Part,
        train: TrainSettings,
        routes: Routes,
        depth: int = FETCH_DEPTH,
    ) -> None:
        self._model, self._part, self._reduction = model, part, routes.reduction
        self._epochs, self._depth = train.epochs, depth
        rank, nodes, cache = part.transport.rank, part.topology.num_nodes, part.cache
        self._plan = plan = cache.ranks[rank] if cache else RankCache.none(part.transport.size)
        value = cache.value(rank) if cache else np.zeros(nodes, np.float32)
        self._policy = CachePolicy(cache.policy if cache else "none", plan, value, part.bounds)
        hottest = cache.hottest(rank) if cache and part.spills else part.owned
        self._store = FeatureStore(part, partial(load_features, model, part), plan, hottest)
        self.features: RowTable = self._store
        ages = Ages(cache.embedded(rank), nodes, cache.embedding_max_age) if cache and plan.embedding_rows else None
        self._embeddings = EmbeddingStore(part, plan.embedding_rows)
        self._batches = Batches(part, train, len(model.layers), ages)
        self._embedder = Embedder(model, part)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._prefetcher: Prefetcher | None = None

    def steps(self, epoch: int) -> Iterator[Step]:
        first = epoch * self.steps_per_epoch
        if self._prefetcher is None:
            steps = range(first, self._epochs * self.steps_per_epoch)
            cache = self._store, self._policy, self._plan.rounded
            self._prefetcher = Prefetcher(
                self._part, self._model.workload, self._batches.sample, steps, *cache, self._depth
            )
        for step in range(first, first + self.steps_per_epoch):
            sample, graphs, x = self._prefetcher.take(step)
            for index, graph in enumerate(graphs):
                x = self._model.layer(index, x, graph, step)
                if index == 0 and sample.reuse:
                    x = self._embeddings.complete(x, sample.reuse)
            yield Step(sample.batch, sample.seeds, self._embedder(x, sample.seeds, step), self._reduction)

    def finish(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        return infer(self._model, self._part, self.features, targets, self._embedder)[0]

    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        return infer(self._model, self._part, self.features, self._part.owned, self._embedder)

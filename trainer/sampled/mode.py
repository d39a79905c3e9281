"""An epoch as sampled mini-batches."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.distributed.features import Features, FeatureTable
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.in_time import InferenceInTime, Past
from halograph.trainer.model.inference import Embedder, Inference
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Step
from halograph.trainer.sampled.batches import Batches, Sample
from halograph.trainer.sampled.cache.embeddings import Ages, EmbeddingStore
from halograph.trainer.sampled.cache.feature_cache import FeatureCache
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
        self._cache = FeatureCache.load(part, model.card)
        self.features: FeatureTable = self._cache.store
        plan = self._cache.plan
        ages = Ages(cache.embedded(rank), nodes, cache.embedding_max_age) if cache and plan.embedding_rows else None
        self._embeddings = EmbeddingStore(part, plan.embedding_rows)
        self._batches = Batches(part, train, model.settings.layers, ages, routes)
        self._embedder = Embedder(model, part)
        self._in_time = InferenceInTime(model, part).network if part.stored.timed else None
        self._inference = Inference(model, part, self.features, self._embedder)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._prefetcher: Prefetcher | None = None

    def steps(self, epoch: int) -> Iterator[Step]:
        first = epoch * self.steps_per_epoch
        if self._prefetcher is None:
            steps = range(first, self._epochs * self.steps_per_epoch)
            self._prefetcher = Prefetcher(
                self._part, self._model.workload, self._batches.sample, steps, self._cache, self._depth
            )
        for step in range(first, first + self.steps_per_epoch):
            sample, graphs, features = self._prefetcher.take(step)
            embeddings = self._embeddings_of_seeds(sample, graphs, features, step)
            yield Step(sample.batch, embeddings, self._reduction, self._prefetcher.work_ahead)

    def _embeddings_of_seeds(self, sample: Sample, graphs: list[Graph], features: Features, step: int) -> Tensor:
        model, table = self._model, self._model.vectors
        vectors = table.take(table.look_up(sample.nodes), step) if table else None
        if self._in_time and sample.places is not None:
            past = Past(sample.blocks, graphs, sample.nodes, sample.places, features, vectors)
            return self._in_time.embeddings(past, step)[0]
        part, places = self._part, sample.first_places
        keys = graphs[0].keys if places is None else part.tensor(part.keys[sample.nodes])
        first = model.first_rows(features, vectors, keys, part.backend, step)
        x = first if places is None else first[: graphs[0].num_src]

        def first_rows(index: int) -> Tensor:
            return first if places is None else first.index_select(0, part.tensor(places[index]))

        for index, graph in enumerate(graphs):
            x = model.with_first_rows(model.layer(index, x, graph, step), partial(first_rows, index))
            if index in sample.crossings:
                x = sample.crossings[index].inputs(part, x)
            if index == 0 and sample.reuse:
                x = self._embeddings.complete(x, sample.reuse)
        return self._embedder(x, sample.batch.seeds, step)

    def finish(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        return self._inference.embed(targets)

    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        return self._inference.embed_all()

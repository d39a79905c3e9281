"""The jobs, networks and variants that are compared."""

import math
import time
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from benchmarks.clusters.cases import CLUSTERS
from benchmarks.clusters.emulation import Shape
from halograph.storage.assignment import Assignment
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.storage.settings.job import CacheSettings, Job, MappingSettings, ModelSettings, TrainSettings
from halograph.storage.stages import StageStore
from halograph.tasks.cache import Room, plan_cache
from halograph.tasks.ingest import ingest
from halograph.tasks.map.forecast import Forecast
from halograph.tasks.map.route_search import TECHNIQUES
from halograph.tasks.map.stage import place
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.tasks.train.model_card import draft_card
from halograph.tasks.workload import workload_of
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.model.encoders import build_encoder
from halograph.trainer.objectives import objective_of

SHAPED, UNSHAPED = "two sites", "unshaped"
NETWORKS = {SHAPED: CLUSTERS[SHAPED], UNSHAPED: Shape(CLUSTERS[SHAPED].quotas, card_mbit=None)}
DISTANT = replace(CLUSTERS[SHAPED], trunk_delay_ms=20)  # each way, as across a continent
# No dropout: torch's takes DistDGL longer than a layer does, and most of its users leave the features undropped.
MODELS = {
    "gcn": ModelSettings(type="gcn", layers=3, hidden=128, dropout=0),
    "sage": ModelSettings(type="sage", layers=3, hidden=128, dropout=0),
    "gat": ModelSettings(type="gat", layers=3, hidden=32, heads=4, dropout=0),
}
SETTINGS = TrainSettings(mode="sampled", epochs=10**6, lr=0.005, batch_size=512, fanouts=(15, 10, 5))
EMBEDDING_AGE = 10


@dataclass(frozen=True)
class Variant:
    cache: CacheSettings = CacheSettings()  # noqa: RUF009 (it is frozen)
    backend: str = "native"
    depth: int = FETCH_DEPTH
    strategy: Any = "equal"
    techniques: tuple[str, ...] = TECHNIQUES


ALL = "all"
WITHOUT = {
    "cache": Variant(CacheSettings(policy="none")),
    "pipelining": Variant(depth=0),
    "computing at the owner": Variant(techniques=tuple(name for name in TECHNIQUES if name != "project")),
    "kernels": Variant(backend="dgl"),
}
ON_UNIFORM = {"equal": Variant(techniques=()), "auto": Variant(strategy="auto")}
APPROXIMATE = {  # under `lookahead`, whose bytes depend on no timing
    "exact": Variant(CacheSettings(policy="lookahead")),
    "embeddings": Variant(CacheSettings(policy="lookahead", embedding_max_age=EMBEDDING_AGE)),
    "16-bit rows": Variant(CacheSettings(policy="lookahead", lossy_below="500Mbit")),
}


class Case:
    """One model on one graph, ingested."""

    def __init__(self, folder: Path, model: str, store: StageStore, pool: Executor) -> None:
        edges, nodes = EdgeSettings(path=f"{folder}/edges.parquet"), NodeSettings(path=f"{folder}/nodes.parquet")
        data = DataSettings(edges=edges, nodes=nodes)
        self.job = Job(name="benchmark", data=data, model=MODELS[model], train=SETTINGS)
        self._store, self._pool, self._model = store, pool, store.root.parent / "models" / f"{folder.name}-{model}"
        began = time.perf_counter()
        self._graph = StoredGraph.open(ingest(data, store, pool).folder)
        self._card = draft_card(self.job, self._graph, pool)
        self.workload = workload_of(self.job, self._card, self._graph)
        self.ingest_seconds = time.perf_counter() - began
        self._card.save(self._model)
        self.steps = math.ceil((self._graph.splits() == TRAIN).sum() / SETTINGS.batch_size)

    @property
    def warm_epochs(self) -> int:
        return math.ceil(6 / self.steps)

    @property
    def timed_epochs(self) -> int:
        return math.ceil(18 / self.steps)

    @property
    def learning_epochs(self) -> int:
        return min(round(100 / self.steps), 30)

    @property
    def seeds(self) -> range:
        """Three where an epoch is so short that one run says little."""
        return range(3 if self.steps < 4 else 1)

    def first_weights(self, seed: int) -> Path:
        model = build_encoder(self._card.transform.width, objective_of(self._card.target).width, self.job.model, seed)
        save_file(model.state_dict(), path := self._model / f"first-{seed}.safetensors")
        return path

    def order(self, cluster: ClusterProfile, variant: Variant, seed: int = 0) -> tuple[dict[str, Any], Forecast]:
        """The stages before training, as the arguments of a rank's `start`, and what is expected of it."""
        job = replace(self.job, cache=variant.cache, mapping=MappingSettings(strategy=variant.strategy))
        graph, stages = self._graph, (self._store, self._pool)
        placement = place(
            job, graph, self.workload, cluster, *stages, keep_all=True, measured=False, techniques=variant.techniques
        )
        parts = partition(graph, placement.mapping, reorder(graph, ["none"], *stages), "none", *stages)
        rooms = [Room(worker.memory_bytes) for worker in cluster.workers]
        assignment = Assignment(
            graph=graph.folder,
            partition=parts.folder,
            model=self._model,
            scores=self._model,
            backend=variant.backend,
            train=replace(SETTINGS, seed=seed),
            cache=plan_cache(
                job, graph, self.workload, parts, cluster, rooms, *stages, placement.forecast.routes
            ).folder,
            routes=placement.forecast.routes,
        )
        return {"assignment": assignment.to_json(), "depth": variant.depth}, placement.forecast

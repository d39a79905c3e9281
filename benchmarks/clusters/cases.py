"""The clusters, jobs and plans that are compared."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.clusters.emulation import Shape
from halograph.storage.assignment import Assignment
from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import Job, MappingSettings, ModelSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest
from halograph.tasks.map.route_search import TECHNIQUES
from halograph.tasks.map.stage import Placement, place
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.tasks.train.model_card import draft_card
from halograph.tasks.workload import workload_of
from halograph.trainer.cost.workload import Workload

CLUSTERS = {
    "uniform": Shape((0.4, 0.4, 0.4, 0.4)),
    "unequal compute": Shape((0.6, 0.6, 0.2, 0.2)),
    "two sites": Shape((0.4, 0.4, 0.4, 0.4), far=(2, 3)),
    "strongest far": Shape((0.3, 0.3, 0.3, 0.7), far=(3,)),
}
BASELINE, AUTO, ALONE = "equal", "auto", "one worker"
MISREAD = "auto, from a wrong profile"  # on the uniform cluster, with the first worker's speed overestimated
OVERESTIMATE = 1.5
# By name: the strategy, and the techniques that the routes may use.
PLANS: dict[str, tuple[Any, tuple[str, ...]]] = {
    BASELINE: ("equal", ()),
    AUTO: ("auto", TECHNIQUES),
    "proportional": ("proportional", ()),
    "search": ("auto", ()),
    "migration": ("equal", TECHNIQUES),
    **{technique: ("equal", (technique,)) for technique in TECHNIQUES},
}


@dataclass
class Case:
    """One model on one graph, ingested."""

    job: Job
    graph: StoredGraph
    workload: Workload
    model: Path
    store: StageStore
    pool: ThreadPoolExecutor

    @classmethod
    def of(cls, folder: Path, model: str, store: StageStore, pool: ThreadPoolExecutor) -> "Case":
        edges, nodes = EdgeSettings(path=f"{folder}/edges.parquet"), NodeSettings(path=f"{folder}/nodes.parquet")
        data = DataSettings(edges=edges, nodes=nodes)
        job = Job(name="benchmark", data=data, model=ModelSettings(type=model, layers=3, hidden=128))
        graph = StoredGraph.open(ingest(data, store, pool).folder)
        card, saved = draft_card(job, graph, pool), store.root.parent / "models" / f"{folder.name}-{model}"
        card.save(saved)
        return cls(job, graph, workload_of(job, card, graph), saved, store, pool)

    def place(self, cluster: ClusterProfile, strategy: Any, techniques: tuple[str, ...]) -> Placement:
        job = replace(self.job, mapping=MappingSettings(strategy=strategy))
        stages = self.graph, self.workload, cluster, self.store, self.pool
        return place(job, *stages, keep_all=False, measured=False, techniques=techniques)

    def memory_cap(self) -> int:
        """The loosest cap, in steps of 5%, under which the planner finds no way to fit the job on two workers."""
        pair = DeclaredProfile(workers={"w": {"count": 2}}).cluster()
        # Under a cap that nothing meets, the planner takes the routes that need the least memory.
        cap = int(0.95 * max(self.place(capped(pair, 1), "equal", TECHNIQUES).forecast.memory_bytes))
        while (forecast := self.place(capped(pair, cap), "auto", TECHNIQUES).forecast).fits:
            cap = int(0.95 * max(forecast.memory_bytes))
        return cap

    def plans(self, cluster: ClusterProfile, cap: int, names: list[str]) -> dict[str, dict[str, Any]]:
        """What the ranks are to run and what is expected of it. The single worker is the fastest, and has no cap."""
        plans = {name: self._described(self.place(capped(cluster, cap), *PLANS[name])) for name in names}
        fastest = max(range(len(cluster.workers)), key=lambda rank: cluster.workers[rank].dense_speed)
        return plans | {
            ALONE: {**self._described(self.place(cluster.subset([fastest]), "equal", ())), "ranks": [fastest]}
        }

    def automatic(self, cluster: ClusterProfile, cap: int) -> dict[str, Any]:
        return self._described(self.place(capped(cluster, cap), *PLANS[AUTO]))

    def _described(self, placement: Placement) -> dict[str, Any]:
        orderings = reorder(self.graph, ["none"], self.store, self.pool)
        parts = partition(self.graph, placement.mapping, orderings, "none", self.store, self.pool)
        assignment = Assignment(
            graph=self.graph.folder,
            partition=parts.folder,
            model=self.model,
            scores=self.model,
            train=self.job.train,
            routes=placement.forecast.routes,
        )
        return {
            "assignment": assignment.to_json(),
            "ranks": list(placement.ranks),
            "shares": placement.mapping.manifest["shares"],
            "techniques": placement.forecast.routes.techniques(),
            "forecast": placement.forecast.to_json(),
        }


def capped(cluster: ClusterProfile, cap: int) -> ClusterProfile:
    return replace(cluster, workers=tuple(replace(worker, memory_bytes=cap) for worker in cluster.workers))

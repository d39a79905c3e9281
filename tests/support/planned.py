"""Generated jobs, planned as a run plans them. It needs no pydantic, Dask or METIS, which a GPU machine may lack."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from halograph.storage.assignment import Assignment
from halograph.storage.cache_plan import CachePlan
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import CacheSettings, Job, MappingSettings, ModelSettings, TrainSettings
from halograph.storage.stages import StageStore
from halograph.tasks.cache import plan_cache, rooms_left
from halograph.tasks.ingest import ingest_job
from halograph.tasks.map.stage import check_fit, place
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.tasks.train.model_card import draft_card
from halograph.tasks.workload import node_counts, workload_of
from halograph.trainer.model.label_inputs import store_known_labels

HOST_BYTES = 16 << 30
# By an objective's `label_kind`: labels, from each node's class and a number that its features show.
LABELS = {
    "classes": lambda classes, numbers: classes,
    "class_lists": lambda classes, numbers: [[c, *[-1] * int(n > 0)] for c, n in zip(classes, numbers, strict=True)],
    "numbers": lambda classes, numbers: 100.0 * classes + numbers,
}


def write_tables(folder, nodes, degree, width, classes=3, label_kind="classes", training=0.5, weighted=False):
    """Most edges join nodes of one class. Some nodes are hubs, and some have self loops or no edges."""
    random = np.random.default_rng(0)
    label = np.arange(nodes) % classes
    src, dst = (random.random((2, nodes * degree)) ** 1.5 * (nodes - classes - 2)).astype(np.int64)
    src = np.where(random.random(len(src)) < 0.8, src - label[src] + label[dst], src)
    features = random.standard_normal((nodes, width), np.float32)
    features[np.arange(nodes), label % width] += 1
    columns = {
        "id": np.arange(nodes),
        "features": pa.FixedSizeListArray.from_arrays(features.ravel(), width),
        "label": LABELS[label_kind](label, features[:, -1]),
        "split": random.choice(["train", "val", "test"], nodes, p=[training, *[(1 - training) / 2] * 2]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / "nodes.parquet", compression="none", use_dictionary=False)
    pq.write_table(pa.table({"src": src, "dst": dst, "w": random.uniform(0.5, 2, len(src))}), folder / "edges.parquet")
    edges = EdgeSettings(path=str(folder / "edges.parquet"), weight="w" if weighted else None)
    return DataSettings(edges=edges, nodes=NodeSettings(path=str(folder / "nodes.parquet")))


def pair_job(write, folder, model=None, train=None, vectors=None, cache=None, **tables):
    """The job of `write_link_job` or `write_edge_job`, with any of their `tables`' options."""
    written = yaml.safe_load(write(folder, **tables).read_text())
    keys = {key: tuple(x) if isinstance(x, list) else x for key, x in written["data"]["edges"].items()}
    edges = EdgeSettings(**keys | {"path": str(folder / "edges.parquet")})
    nodes = NodeSettings(path=str(folder / "nodes.parquet"), embedding=vectors)
    return job_on(
        DataSettings(edges=edges, nodes=nodes), model, train, task=written["task"], cache=cache or CacheSettings()
    )


def job_on(data, model=None, train=None, **sections):
    settings = {"model": ModelSettings(**model or {}), "train": TrainSettings(**train or {})}
    return Job(name="generated", data=data, mapping=MappingSettings(strategy="random"), **settings, **sections)


@dataclass(frozen=True)
class Planned:
    assignment: Assignment
    memory_bytes: list[int]  # what each rank is predicted to take, its cache included
    row_bytes: int  # that all are predicted to send in an epoch

    def again(self, **changes):
        """The assignment with folders of its own for what it writes."""
        out = self.assignment.model.parent.parent / uuid.uuid4().hex
        self.assignment.card().save(out / "model")
        store_known_labels(out / "model", StoredGraph.open(self.assignment.graph))
        return replace(self.assignment, **{"model": out / "model", "scores": out / "scores", **changes})


def plan(job, workspace, workers, memory="16GB", gpu=True):
    cluster = DeclaredProfile(workers={"w": {"count": workers, "memory": memory, "gpu": gpu}}).cluster()
    with StageStore(workspace) as store, ThreadPoolExecutor(2) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        card = draft_card(job, graph, pool)
        workload = workload_of(job, card, graph)
        placement = place(job, graph, workload, cluster, store, pool, keep_all=True, measured=False)
        check_fit(job, placement, cluster)
        parts = partition(graph, placement.mapping, reorder(graph, ["none"], store, pool), "none", store, pool)
        hosts = [HOST_BYTES if gpu else None] * workers
        rooms = rooms_left(job, workload, parts, cluster, placement.forecast, hosts, node_counts(graph))
        cache = plan_cache(job, graph, workload, parts, cluster, rooms, store, pool, placement.forecast.routes)
    out = workspace / "out" / uuid.uuid4().hex
    card.save(out / "model")
    store_known_labels(out / "model", graph)
    assignment = Assignment(
        graph=graph.folder,
        partition=parts.folder,
        model=out / "model",
        scores=out / "scores",
        embeddings=job.predict.embeddings,
        top_k=job.predict.top_k,
        search=job.predict.search,
        train=job.train,
        cache=cache.folder,
        routes=placement.forecast.routes,
        memory_bytes=tuple(worker.memory_bytes for worker in cluster.workers),
    )
    hidden, caches = job.model.hidden * job.model.heads, CachePlan.open(cache.folder).ranks
    cached = [rank.device_elements(max(workload.stored_widths), hidden) * workload.element_bytes for rank in caches]
    forecast = placement.forecast
    return Planned(assignment, np.add(forecast.memory_bytes, cached or 0).tolist(), int(np.sum(forecast.row_bytes)))

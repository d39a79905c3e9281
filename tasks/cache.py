"""The cache stage: decides which remote feature rows each worker holds."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from halograph.storage.cache_plan import RankCache, cached_path
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.settings import Job
from halograph.storage.stages import Stage, StageStore
from halograph.trainer.affinity import affinity, most_valuable, sum_over_out_edges
from halograph.trainer.memory import cache_capacity
from halograph.trainer.workload import ELEMENT_BYTES

VERSION = 1


def plan_cache(
    job: Job, graph: StoredGraph, width: int, parts: Stage, spare: Sequence[int], store: StageStore, pool: Executor
) -> Stage:
    """`spare` is the bytes that each rank has left. In full mode the routes have settled which rows it holds."""
    row = width * ELEMENT_BYTES[job.train.precision]
    wanted = 0 if job.cache.policy == "none" else job.cache.rows(graph.num_nodes, row)
    capacities = cache_capacity(wanted, np.array(spare), row).astype(np.int64).tolist()
    policy = "affinity" if job.cache.policy == "auto" else job.cache.policy
    if job.train.mode == "full":
        return store.build("cache", {"version": VERSION, "mode": "full"}, lambda _: {"policy": "halo", "ranks": []})
    fanouts, batch_size = job.fanouts, job.train.batch_size

    def write(folder: Path) -> dict[str, Any]:
        futures = [
            pool.submit(_plan_rank, graph, parts.folder, rank, policy, capacity, fanouts, batch_size, folder)
            for rank, capacity in enumerate(capacities)
        ]
        return {"policy": policy, "ranks": [asdict(future.result()) for future in futures]}

    inputs = {
        "version": VERSION,
        "partition": parts.key,
        "labels": graph.fingerprints.labels,
        "settings": [policy, capacities, fanouts, batch_size],
    }
    return store.build("cache", inputs, write)


def _plan_rank(
    graph: StoredGraph,
    partition: Path,
    rank: int,
    policy: str,
    capacity: int,
    fanouts: tuple[int, ...],
    batch_size: int,
    folder: Path,
) -> RankCache:
    parts = PartitionedGraph.open(partition)
    topology, owned = parts.topology(), slice(*parts.bounds[rank : rank + 2])
    need = np.zeros(graph.num_nodes)
    if parts.num_parts > 1:
        training = graph.splits()[parts.nodes()] == TRAIN
        need[owned] = training[owned] / max(1, math.ceil(training.sum() / batch_size))
        need = affinity(topology, need, fanouts)
        need[owned] = 0
    value = sum_over_out_edges(topology, np.ones(graph.num_nodes)) if policy == "degree" else need
    cached = most_valuable(value, owned, capacity)
    np.save(cached_path(folder, rank), cached)
    return RankCache(len(cached), float(need.sum()), float(need[cached].sum()))

"""The cache stage: decides which remote feature rows each worker holds."""

import math
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from halograph.storage.cache_plan import RankCache, cached_path
from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings import Job
from halograph.storage.stages import Stage, StageStore
from halograph.trainer.affinity import affinity, most_valuable, sum_over_out_edges
from halograph.trainer.memory import least_bytes, row_bytes

VERSION = 1
SPARE_FOR_CACHE = 0.5  # of the memory that is not certainly needed; batches and the allocator take the rest


def plan_cache(
    job: Job, graph: StoredGraph, width: int, parts: Stage, cluster: ClusterProfile, store: StageStore, pool: Executor
) -> Stage:
    """In full mode every remote row is needed in every step and held throughout, so there is nothing to choose."""
    capacities = _capacities(job, graph, width, PartitionedGraph.open(parts.folder), cluster)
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


def _capacities(
    job: Job, graph: StoredGraph, width: int, parts: PartitionedGraph, cluster: ClusterProfile
) -> list[int]:
    """The rows that each cache may hold. A part that cannot fit even without one is refused."""
    row = max(row_bytes(job, width), 1)
    wanted = 0 if job.cache.policy == "none" else job.cache.rows(graph.num_nodes, row)
    capacities = []
    for worker, part in zip(cluster.workers, parts.quality["parts"], strict=True):
        needed = least_bytes(job, width, part["nodes"], part["edges"], part["halo_rows"])
        if needed > worker.memory_bytes:
            advice = "set train.mode to sampled" if job.train.mode == "full" else "set train.precision to bfloat16"
            raise InputError(
                f"Worker {worker.name} would need at least {needed / 1e9:.2f} GB for its {part['nodes']:,} nodes, "
                f"and has {worker.memory_bytes / 1e9:.2f} GB. Add workers, or {advice}."
            )
        capacities.append(min(wanted, int((worker.memory_bytes - needed) * SPARE_FOR_CACHE) // row))
    return capacities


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

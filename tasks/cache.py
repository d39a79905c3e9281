"""The cache stage: sizes each worker's cache, ranks the remote rows for it, and predicts what it will save."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.cache_plan import Expected, RankCache, SizeForecast, embedded_path, hottest_path, value_path
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.routes import Routes
from halograph.storage.settings.job import CacheSettings, Job
from halograph.storage.stages import Stage, StageStore
from halograph.storage.topology import Topology
from halograph.tasks.cache_needs import first_layer_chances, steps_and_seed_chance
from halograph.tasks.cache_types import TypedTask, plan_typed_rank
from halograph.tasks.map.forecast import Forecast
from halograph.tasks.workload import node_counts
from halograph.trainer.cost.memory import cache_capacity
from halograph.trainer.cost.workload import PairWork, Workload
from halograph.trainer.full.routing import links_at_owner
from halograph.trainer.objectives import objective_type
from halograph.trainer.objectives.base import Objective
from halograph.trainer.sampled.affinity import affinity, most_valuable, sum_over_in_edges, sum_over_out_edges
from halograph.trainer.sampled.cache.forecast import EMBEDDING_SHARE, ID_BYTES, SHARES, Simulation, reuse_value
from halograph.trainer.sampled.cache.policy import first_rule

VERSION = 2


@dataclass(frozen=True)
class Room:
    """The bytes that a rank has left."""

    device: int
    host: int = 0  # none where the device is the host
    spills: bool = False  # whether its own rows are left in host memory, beside `host`
    maps: bool = False  # whether they are left in a file, for want of host memory


def rooms_left(
    job: Job,
    workload: Workload,
    parts: Stage,
    cluster: ClusterProfile,
    forecast: Forecast,
    host_bytes: Sequence[int | None],
    counts: Sequence[int] = (),
) -> list[Room]:
    """By rank. `host_bytes` is a GPU worker's share of its machine's memory, and None for any other.

    In a typed graph, `counts` has the number of nodes of each type.
    """
    feature_bytes = _owned_bytes(parts, workload.feature_bytes, counts)
    rooms = []
    for rank, worker in enumerate(cluster.workers):
        spilled, host = forecast.spilled_bytes[rank], host_bytes[rank]
        # Even a GPU that has all its rows serves other ranks from a copy on the host.
        on_host = spilled or int(feature_bytes[rank]) * (job.mode == "sampled" and len(cluster.workers) > 1)
        host_is_full = host is not None and on_host > host
        spare = 0 if host is None else max(host // 2 - on_host, 0)  # half is for the processes and the mapped graph
        device, maps = worker.memory_bytes - forecast.memory_bytes[rank], forecast.mapped_bytes[rank] > 0
        rooms.append(Room(device, spare, spilled > 0 or host_is_full, maps or host_is_full))
    return rooms


def _owned_bytes(stage: Stage, row_bytes: Sequence[int], counts: Sequence[int]) -> NDArray[np.int64]:
    """By rank, of its nodes' features."""
    parts = PartitionedGraph.open(stage.folder)
    if len(row_bytes) == 1:
        return np.diff(parts.bounds) * row_bytes[0]
    by_position = np.repeat(row_bytes, counts)[parts.nodes()]
    return np.array([rows.sum() for rows in np.split(by_position, parts.bounds[1:-1])])


@dataclass(frozen=True)
class _Task:
    graph: StoredGraph
    objective: type[Objective]
    partition: Path
    policy: str
    fanouts: tuple[int, ...]
    batch_size: int
    max_age: int
    rows_per_embedding: float  # the feature rows that take as many bytes
    pairs: PairWork | None
    has_features: bool
    at_owner: NDArray[np.bool_]  # [layers, owner, needer]


def plan_cache(
    job: Job,
    graph: StoredGraph,
    workload: Workload,
    parts: Stage,
    cluster: ClusterProfile,
    rooms: Sequence[Room],
    store: StageStore,
    pool: Executor,
    routes: Routes | None = None,
) -> Stage:
    """`cluster` has the ranks that take part. In full mode the routes have settled which rows each holds.

    Learned vectors change in each step, and are never cached.
    """
    if job.mode == "full":
        nothing = {"policy": "halo", "embedding_max_age": 0, "ranks": [], "expected": [], "by_size": []}
        return store.build("cache", {"version": VERSION, "mode": "full"}, lambda _: nothing)
    widths, pairs = workload.stored_widths, workload.pairs
    width, at_owner = max(widths), links_at_owner(routes or Routes.direct(len(rooms), len(job.fanouts)))
    if not width:
        job = replace(job, cache=CacheSettings(policy="none"))
    hidden = job.model.hidden * job.model.heads
    settings = job.cache.policy, job.fanouts, job.train.batch_size, job.cache.embedding_max_age, hidden / max(width, 1)
    task = _Task(graph, objective_type(job.task, graph.label_kind), parts.folder, *settings, pairs, width > 0, at_owner)
    plan_rank, units = partial(_plan_rank, task), (graph.num_nodes, workload.feature_bytes[0])
    inputs = {"version": VERSION, "partition": parts.key, "labels": graph.fingerprints.labels}
    inputs |= {"pairs": pairs} if pairs else {}
    inputs |= {"at_owner": np.flatnonzero(at_owner).tolist()} if at_owner.any() else {}
    if graph.schema:  # its room is counted in elements, as if those were rows
        units = int(np.dot(node_counts(graph), widths)), workload.element_bytes
        typed = TypedTask(graph, task.objective, parts.folder, *settings[:4], hidden, pairs, widths, at_owner)
        plan_rank, inputs = partial(plan_typed_rank, typed), {**inputs, "widths": widths}
    most = [_most(job, workload, *units, cluster.through_hosts(), rank, room) for rank, room in enumerate(rooms)]

    def write(folder: Path) -> dict[str, Any]:
        futures = [pool.submit(plan_rank, rank, limit, folder) for rank, limit in enumerate(most)]
        ranks, expected, by_size = zip(*(future.result() for future in futures), strict=True)
        needed = sum(sum(rank.needed) for rank in expected)
        sizes = zip(SHARES, np.sum(by_size, axis=0).tolist(), strict=True) if needed else ()
        return {
            "policy": task.policy,
            "embedding_max_age": task.max_age,
            "ranks": list(map(asdict, ranks)),
            "expected": list(map(asdict, expected)),
            "by_size": [asdict(SizeForecast(share, hits / needed, size)) for share, (hits, size) in sizes],
        }

    return store.build("cache", {**inputs, "settings": settings, "ranks": most}, write)


def _most(
    job: Job, workload: Workload, nodes: int, row: int, cluster: ClusterProfile, rank: int, room: Room
) -> RankCache:
    """All that the one budget allows: on the device as far as there is room, and then on the host."""
    halved = 2 * row // workload.element_bytes  # a row's bytes as bfloat16. Compact rows have no such form
    wanted = 0 if job.cache.policy == "none" else job.cache.rows(nodes, row)
    device, host = cache_capacity(wanted, np.array([room.device, room.host]), row).astype(np.int64).tolist()
    byte_seconds = cluster.byte_seconds[rank]
    rounded = (byte_seconds * job.cache.lossy_rate() > 1) & (row > halved and not workload.is_compact.any())
    most = RankCache(
        rows=min(wanted, device + host),
        device_rows=device,
        embedding_rows=0,
        row_bytes=tuple(np.where(rounded, halved, row).tolist()),
        byte_seconds=tuple(byte_seconds.tolist()),
        latency_seconds=tuple(cluster.latency[rank].tolist()),
        rounded=tuple(rounded.tolist()),
        mapped=room.maps,
    )
    if room.spills:  # its own rows compete for the device, so the cache counts on the host alone
        on_device = int(cache_capacity(nodes, np.array(room.device), row))
        return replace(most, rows=host, device_rows=min(device, host), hot_rows=on_device)
    return most


def _plan_rank(
    task: _Task, rank: int, most: RankCache, folder: Path
) -> tuple[RankCache, Expected, list[tuple[float, float]]]:
    """Also returns a step's hits and an epoch's bytes at each of `SHARES`."""
    parts = PartitionedGraph.open(task.partition)
    topology, bounds = parts.topology(), np.asarray(parts.bounds)
    owned = slice(*bounds[rank : rank + 2])
    steps, seed_chance = steps_and_seed_chance(task.graph, task.objective, task.batch_size, task.pairs)
    # Each remote node's chance of being a destination of the first layer, and a source.
    destination, need = np.zeros((2, topology.num_nodes))
    if task.has_features and (parts.num_parts > 1 or most.hot_rows is not None):
        spread, by_position = partial(affinity, topology), seed_chance[parts.nodes()]
        destination, need = first_layer_chances(spread, by_position, task.fanouts, bounds, rank, task.at_owner)
    own_need = need[owned].copy()
    destination[owned] = need[owned] = 0

    costs = most.row_seconds()
    embedded = np.empty(0, np.int32)
    if task.max_age:
        limit = int(min(EMBEDDING_SHARE * most.rows, most.device_rows) / task.rows_per_embedding)
        cost = np.repeat(costs, np.diff(bounds))
        cost[most_valuable(need * cost, most.rows)] = 0
        embedded = most_valuable(_embedding_value(topology, destination, cost, task), limit)
    taken = math.ceil(len(embedded) * task.rows_per_embedding)
    rows = min(max(most.rows - taken, 0), int(np.count_nonzero(need)))
    plan = replace(most, rows=rows, device_rows=min(max(most.device_rows - taken, 0), rows))
    if most.hot_rows is not None:
        hottest, device_rows = _divide_device(own_need, need, max(most.hot_rows - taken, 0), plan.device_rows)
        np.save(hottest_path(folder, rank), hottest + np.int32(owned.start))
        plan = replace(plan, device_rows=device_rows, hot_rows=len(hottest))

    value = sum_over_out_edges(topology, np.ones(len(need))) * (need > 0) if task.policy == "degree" else need
    np.save(value_path(folder, rank), value.astype(np.float32))
    np.save(embedded_path(folder, rank), embedded)

    simulation, rule = Simulation(need.astype(np.float32), value.astype(np.float32), bounds), first_rule(task.policy)
    hits = simulation.hits(rule, costs, plan.rows, plan.device_rows)
    by_size: list[tuple[float, float]] = []
    for share in SHARES:
        found = simulation.hits(rule, costs, int(share * len(need)), 0).by_owner
        by_size.append((found.sum(), steps * np.sum((simulation.needed - found) * np.add(most.row_bytes, ID_BYTES))))
    expected = Expected(tuple(simulation.needed.tolist()), tuple(hits.by_owner.tolist()), hits.on_device)
    return replace(plan, embedding_rows=len(embedded)), expected, by_size


def _divide_device(
    own_need: NDArray[np.float64], remote_need: NDArray[np.float64], slots: int, most_remote: int
) -> tuple[NDArray[np.int32], int]:
    """Gives a GPU's slots to the likeliest rows, whoever owns them: the owned ones' offsets, and how many others."""
    best = most_valuable(np.concatenate([own_need, remote_need[most_valuable(remote_need, most_remote)]]), slots)
    owned = best[best < len(own_need)]
    return owned, len(best) - len(owned)


def _embedding_value(
    topology: Topology, chance: NDArray[np.float64], cost: NDArray[np.float64], task: _Task
) -> NDArray[np.float64]:
    """How often a node's embedding would be reused, times what its own and its sampled neighbours' rows cost."""
    fanout = task.fanouts[-1]
    sampled = 1.0 if fanout < 0 else np.minimum(1, fanout / np.maximum(topology.in_degrees(), 1))
    return reuse_value(chance, task.max_age) * (cost + sampled * sum_over_in_edges(topology, cost))

"""The profile stage: times the workers, their links and the candidate orderings, and chooses from the timings."""

import statistics
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings import Job
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.cluster import Cluster, Member
from halograph.tasks.gang import Launcher
from halograph.tasks.hardware import quick_check
from halograph.tasks.reorder import load_order

VERSION = 1
DRIFT = 0.2  # a quick check this far off ends a profile
CHECK_ATTEMPTS = 20  # one timing that agrees is enough: a passing disturbance says nothing of the worker
LEAST_GAIN = 0.05  # an ordering must beat the noise of its own timing
SAME_SPEED = 0.25  # like workers measured this close get equal shares, so that noise causes no new partition


@dataclass(frozen=True)
class Measurements:
    cluster: ClusterProfile
    ordering: str
    layer_seconds: dict[str, float]  # by ordering; empty where there was no choice
    reused: bool


def profile(job: Job, graph: StoredGraph, orderings: Stage, store: StageStore, launcher: Launcher) -> Measurements:
    speeds = _profile_cluster(job, store, launcher)
    cluster = ClusterProfile.open(speeds.folder)
    costs = orderings.manifest["seconds"]
    if job.reorder != "auto" or len(costs) == 1:
        return Measurements(cluster, "none" if job.reorder == "auto" else job.reorder, {}, speeds.reused)
    timings = _profile_orderings(job, graph, orderings, store, launcher)
    seconds = timings.manifest["layer_seconds"]
    passes = job.train.epochs * job.model.layers / len(cluster.workers)
    return Measurements(cluster, best_ordering(seconds, costs, passes), seconds, speeds.reused and timings.reused)


def best_ordering(layer_seconds: dict[str, float], costs: dict[str, float], passes: float) -> str:
    """The ordering with the least total time over `passes` of a layer through the whole graph, its cost included."""
    faster = [method for method, seconds in layer_seconds.items() if seconds < layer_seconds["none"] * (1 - LEAST_GAIN)]
    return min(["none", *faster], key=lambda method: layer_seconds[method] * passes + costs[method])


def relative_speeds(cluster: ClusterProfile, members: tuple[Member, ...], graph: StoredGraph) -> dict[str, float]:
    """Each worker's speed on this graph, the fastest being 1."""
    share = 1 / len(members)
    speeds = [1 / worker.layer_seconds(graph.num_nodes * share, graph.num_edges * share) for worker in cluster.workers]
    kinds = [(member.worker.processor, member.worker.threads) for member in members]
    groups: list[list[int]] = []
    for rank in sorted(range(len(members)), key=lambda rank: (kinds[rank], -speeds[rank])):
        first = groups[-1][0] if groups else None
        if first is None or kinds[first] != kinds[rank] or speeds[rank] < speeds[first] * (1 - SAME_SPEED):
            groups.append([])
        groups[-1].append(rank)
    evened = {rank: statistics.mean(speeds[r] for r in group) for group in groups for rank in group}
    return {member.name: float(f"{evened[rank] / max(evened.values()):.2g}") for rank, member in enumerate(members)}


def _layer(job: Job) -> dict[str, Any]:
    """What decides a layer's speed."""
    model = {key: getattr(job.model, key) for key in ("type", "hidden", "heads", "aggr", "layer_norm", "residual")}
    return {"model": model, "precision": job.train.precision, "backend": job.train.backend}


def _profile_cluster(job: Job, store: StageStore, launcher: Launcher) -> Stage:
    cluster, members = launcher.cluster, launcher.cluster.members
    machines = [member.worker.machine for member in members]

    def write(folder: Path) -> dict[str, Any]:
        results = launcher.run("profile", {"layer": _layer(job), "machines": machines})
        workers = [
            {
                "name": member.name,
                **result["speed"],
                "memory_bytes": result["gpu_bytes"] or member.memory_bytes // machines.count(member.worker.machine),
                "check_seconds": statistics.median(cluster.call(member.address, quick_check) for _ in range(3)),
            }
            for member, result in zip(members, results, strict=True)
        ]
        return {"workers": workers, "links": [link for result in results for link in result["links"]]}

    def stands(folder: Path) -> bool:
        recorded = ClusterProfile.open(folder).workers
        return all(_agrees(cluster, m, worker.check_seconds) for m, worker in zip(members, recorded, strict=True))

    workers = [[asdict(member.worker), member.host, member.memory_bytes] for member in members]
    return store.build("profile", {"version": VERSION, "workers": workers, "layer": _layer(job)}, write, stands)


def _agrees(cluster: Cluster, member: Member, recorded: float) -> bool:
    return any(abs(cluster.call(member.address, quick_check) / recorded - 1) <= DRIFT for _ in range(CHECK_ATTEMPTS))


def _profile_orderings(job: Job, graph: StoredGraph, orderings: Stage, store: StageStore, launcher: Launcher) -> Stage:
    timer = launcher.cluster.members[0]

    def write(folder: Path) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            orders = {method: f"{scratch}/{method}.npy" for method in orderings.manifest["seconds"]}
            for method, path in orders.items():
                np.save(path, load_order(orderings.folder, method))
            request = {"layer": _layer(job), "graph": str(graph.folder), "orders": orders}
            return {"layer_seconds": launcher.run("orderings", request, [timer])[0]}

    inputs = {"version": VERSION, "orderings": orderings.key, "worker": asdict(timer.worker), "layer": _layer(job)}
    return store.build("profile", inputs, write)

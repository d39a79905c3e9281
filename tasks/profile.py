"""The profile stage: times the workers, their links and the candidate orderings, and chooses from the timings."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site
from halograph.storage.stages import Stage, StageStore, read_manifest
from halograph.tasks.cluster.connection import Member
from halograph.tasks.cluster.hardware import quick_check, usable_cores
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.feasibility import device_memory
from halograph.tasks.reorder import load_order
from halograph.trainer.cost.probes import for_timing_orderings, for_timing_speeds
from halograph.trainer.cost.workload import Workload
from halograph.trainer.requests import ProfileCluster, TimeOrderings

VERSION = 6
DRIFT = 0.2  # a quick check this far off ends a profile
# Local workers speed up and slow down together, as a virtual machine's neighbours come and go, and that moves no share.
LOCAL_DRIFT = 1.0
CHECK_ATTEMPTS = 20  # one timing that agrees is enough: a passing disturbance says nothing of the worker
LEAST_GAIN = 0.05  # an ordering must beat the noise of its own timing
SAME_SPEED = 0.25  # like workers measured this close count as equal, so that noise causes no new partition
SPEEDS = ("dense_speed", "sparse_speed", "sample_speed", "fixed_seconds", "plain_seconds")
LINKS = ("links", "shared", "host_links", "host_shared")

Processors = tuple[float, set[int]]  # how many cores a worker may use, and which


@dataclass(frozen=True)
class StoredSpeeds:
    """Where the workers' measured speeds are kept."""

    inputs: Mapping[str, Any]  # that name the stage
    stage: Stage
    kinds: Sequence[Hashable]  # by worker; those of one kind may count as equal

    @property
    def are_corrected(self) -> bool:
        """By the epochs of a run."""
        return "corrected_at" in self.stage.manifest


@dataclass(frozen=True)
class Measurements:
    cluster: ClusterProfile
    source: Literal["measured", "declared", "assumed"]
    speeds: StoredSpeeds | None  # None unless they were measured
    ordering: str
    layer_seconds: dict[str, float]  # by ordering; empty where there was no choice
    reused: bool


def profile(
    job: Job,
    workload: Workload,
    site: Site,
    graph: StoredGraph,
    orderings: Stage,
    store: StageStore,
    launcher: Launcher,
) -> Measurements:
    members = launcher.cluster.members
    memory, speeds = device_memory(site, members), None
    source: Literal["measured", "declared", "assumed"]
    if site.profile:
        cluster, source, reused = site.profile.cluster(), "declared", False
    elif len(members) == 1 and members[0].gpu_bytes is None:  # only a rank can tell how much of a GPU is free
        stage = _assume_speeds(members[0], store)
        cluster, source, reused = ClusterProfile.open(stage.folder), "assumed", stage.reused
    else:
        timed = workload
        for member in members:  # all time the same model, or their speeds would not compare
            timed = for_timing_speeds(timed, memory[member.name], member.gpu_bytes is not None, job.mode == "sampled")
        speeds = _profile_cluster(timed, site, store, launcher)
        # Workers that we started on one kind of processor are alike, whatever else the machine was doing meanwhile.
        cluster = evened(ClusterProfile.open(speeds.stage.folder), speeds.kinds, SAME_SPEED if site.scheduler else 1.0)
        source, reused = "measured", speeds.stage.reused
    caps = site.memory_caps(cluster.names)
    workers = (replace(w, memory_bytes=min(w.memory_bytes, caps.get(w.name, w.memory_bytes))) for w in cluster.workers)
    cluster = replace(cluster, workers=tuple(workers))

    costs = orderings.manifest["seconds"]
    imagined = not {member.name for member in members} & set(cluster.names)
    if job.reorder != "auto" or len(costs) == 1 or imagined:
        return Measurements(cluster, source, speeds, "none" if job.reorder == "auto" else job.reorder, {}, reused)
    timed = for_timing_orderings(workload, memory[members[0].name], graph.num_nodes)
    timings = _profile_orderings(timed, graph, orderings, store, launcher)
    seconds = timings.manifest["layer_seconds"]
    steps = workload.pairs.steps if workload.pairs else 1
    passes = job.train.epochs * steps * job.model.layers / len(cluster.workers)
    ordering = best_ordering(seconds, costs, passes)
    return Measurements(cluster, source, speeds, ordering, seconds, reused and timings.reused)


def best_ordering(layer_seconds: dict[str, float], costs: dict[str, float], passes: float) -> str:
    """The ordering with the least total time over `passes` of a layer through the whole graph, its cost included."""
    faster = [method for method, seconds in layer_seconds.items() if seconds < layer_seconds["none"] * (1 - LEAST_GAIN)]
    return min(["none", *faster], key=lambda method: layer_seconds[method] * passes + costs[method])


def evened(cluster: ClusterProfile, kinds: Sequence[Hashable], tolerance: float = SAME_SPEED) -> ClusterProfile:
    """Workers of one kind whose dense speeds lie within `tolerance` all get their median speeds."""
    workers = list(cluster.workers)
    groups: list[list[int]] = []
    for rank in sorted(range(len(workers)), key=lambda rank: -workers[rank].dense_speed):
        fastest = workers[rank].dense_speed / max(1 - tolerance, 1e-12)
        like = [g for g in groups if kinds[g[0]] == kinds[rank] and workers[g[0]].dense_speed <= fastest]
        if like:
            like[0].append(rank)
        else:
            groups.append([rank])
    for group in groups:
        typical = {name: statistics.median(getattr(workers[rank], name) for rank in group) for name in SPEEDS}
        for rank in group:
            workers[rank] = replace(workers[rank], **typical)
    return replace(cluster, workers=tuple(workers))


def cluster_of(members: Sequence[Member], results: Sequence[dict[str, Any]]) -> ClusterProfile:
    """From what each rank measured of itself and of the network."""
    workers = [
        {
            "name": member.name,
            **result["speed"],
            "memory_bytes": result["gpu_bytes"] or member.memory_bytes,
        }
        for member, result in zip(members, results, strict=True)
    ]
    return ClusterProfile.from_json({**results[0], "workers": workers})


def store_correction(measured: Measurements, corrected: ClusterProfile, store: StageStore) -> Measurements:
    """Replaces the stored speeds, for as long as the measurement would have stood."""
    assert measured.speeds is not None
    workers = [
        {**worker, **{name: getattr(new, name) for name in SPEEDS}}
        for worker, new in zip(measured.speeds.stage.manifest["workers"], corrected.workers, strict=True)
    ]
    speeds = _store_again(measured.speeds, store, workers=workers, corrected_at=time.time())
    return replace(measured, cluster=evened(corrected, speeds.kinds), speeds=speeds)


def undo_correction(measured: Measurements, store: StageStore) -> None:
    """`measured` is what `store_correction` was given."""
    assert measured.speeds is not None
    _store_again(measured.speeds, store)


def rivals_for_cores(members: Sequence[Member], processors: Sequence[Processors]) -> list[str]:
    """A label for each worker. Those that share one compete for cores, and so must take turns at being timed."""
    wanted: dict[str, float] = defaultdict(float)
    present: dict[str, set[int]] = defaultdict(set)
    for member, (usable, allowed) in zip(members, processors, strict=True):
        wanted[member.host_id] += min(member.worker.threads, usable)
        present[member.host_id] |= allowed
    crowded = {host for host in wanted if wanted[host] > len(present[host])}
    return [member.host_id if member.host_id in crowded else member.address for member in members]


def processors() -> Processors:
    return usable_cores(), os.sched_getaffinity(0)


def _store_again(speeds: StoredSpeeds, store: StageStore, **changes: Any) -> StoredSpeeds:
    own = {*(field.name for field in fields(ClusterProfile)), "check_seconds", "measured_at", "corrected_at"}
    entries = {name: value for name, value in speeds.stage.manifest.items() if name in own} | changes
    return replace(speeds, stage=store.build("profile", speeds.inputs, lambda folder: entries, lambda folder: False))


def _assume_speeds(member: Member, store: StageStore) -> Stage:
    """A lone worker gets all nodes whatever its speed, so typical cores stand in for its own."""
    core = DeclaredProfile(workers={member.name: {}}).cluster().workers[0]
    threads = member.worker.threads
    cores = replace(core, dense_speed=core.dense_speed * threads, sparse_speed=core.sparse_speed * threads)
    cluster = ClusterProfile((replace(cores, memory_bytes=member.memory_bytes),), ())
    return store.build("profile", {"version": VERSION, "assumed": cluster}, lambda folder: asdict(cluster))


def _profile_cluster(workload: Workload, site: Site, store: StageStore, launcher: Launcher) -> StoredSpeeds:
    """The links are a stage of their own, which serves every model on these workers."""
    cluster, members = launcher.cluster, launcher.cluster.members
    workers = [[asdict(member.worker), member.host, member.memory_bytes] for member in members]
    measured_now: dict[str, Any] = {}

    def checked() -> list[float]:
        return [statistics.median(cluster.call(m.address, quick_check) for _ in range(3)) for m in members]

    def agrees(member: Member, recorded: list[float]) -> bool:
        timings = (cluster.call(member.address, quick_check) for _ in range(CHECK_ATTEMPTS))
        return any(is_near(seconds, recorded, DRIFT if site.scheduler else LOCAL_DRIFT) for seconds in timings)

    def measure(with_links: bool) -> dict[str, Any]:
        labels = rivals_for_cores(members, [cluster.call(member.address, processors) for member in members])
        before = checked()
        found = cluster_of(members, launcher.run("profile", ProfileCluster(workload, labels, with_links)))
        checks = [sorted(pair) for pair in zip(before, checked(), strict=True)]
        return {**asdict(found), "check_seconds": checks, "measured_at": time.time()}

    def is_fresh(folder: Path) -> bool:
        return bool(time.time() - read_manifest(folder)["measured_at"] < site.profile_days * 86400)

    def write_links(folder: Path) -> dict[str, Any]:
        measured_now.update(measure(with_links=True))  # the speeds too, while the ranks are up
        return {name: measured_now[name] for name in (*LINKS, "measured_at")}

    links = store.build("profile", {"version": VERSION, "links between": workers}, write_links, is_fresh)

    def write(folder: Path) -> dict[str, Any]:
        found = measured_now or measure(with_links=False)
        return {**found, **{name: links.manifest[name] for name in LINKS}}

    def stands(folder: Path) -> bool:
        recorded = read_manifest(folder)
        has_these_links = all(recorded[name] == links.manifest[name] for name in LINKS)
        return has_these_links and is_fresh(folder) and all(map(agrees, members, recorded["check_seconds"]))

    inputs = {"version": VERSION, "workers": workers, "workload": workload}
    kinds = [(member.worker.processor, member.worker.threads) for member in members]
    return StoredSpeeds(inputs, store.build("profile", inputs, write, stands), kinds)


def is_near(seconds: float, recorded: Sequence[float], drift: float) -> bool:
    """`recorded` is the quick check from before and after the profile, which shows how much it varies anyway."""
    return min(recorded) / (1 + drift) <= seconds <= max(recorded) * (1 + drift)


def _profile_orderings(
    workload: Workload, graph: StoredGraph, orderings: Stage, store: StageStore, launcher: Launcher
) -> Stage:
    timer = launcher.cluster.members[0]

    def write(folder: Path) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            orders = {method: f"{scratch}/{method}.npy" for method in orderings.manifest["seconds"]}
            for method, path in orders.items():
                np.save(path, load_order(orderings.folder, method))
            request = TimeOrderings(workload, str(graph.folder), orders)
            return {"layer_seconds": launcher.run("orderings", request, [timer])[0]}

    inputs = {"version": VERSION, "orderings": orderings.key, "worker": asdict(timer.worker), "workload": workload}
    return store.build("profile", inputs, write)

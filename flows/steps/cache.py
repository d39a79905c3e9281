"""The cache step."""

from halograph.flows.reports.cache_rates import predicted_rates
from halograph.flows.run.context import Run
from halograph.storage.cache_plan import CachePlan
from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.stages import Stage
from halograph.tasks.cache import Room, plan_cache
from halograph.tasks.map.stage import Placement


def cache(
    run: Run, graph: StoredGraph, width: int, parts: Stage, cluster: ClusterProfile, placement: Placement
) -> CachePlan:
    """`width` is that of a row of features."""
    used = cluster.subset(placement.ranks)
    rooms = [
        Room(worker.memory_bytes - needed, _host_bytes(run, worker.name))
        for worker, needed in zip(used.workers, placement.forecast.memory_bytes, strict=True)
    ]
    stage = run.monitor.stage(
        "cache", lambda: plan_cache(run.job, graph, width, parts, used, rooms, run.store, run.cluster.pool)
    )
    plan = CachePlan.open(stage.folder)
    run.tracker.metrics({f"predicted_{name}": rate for name, rate in predicted_rates(plan).items()})
    return plan


def _host_bytes(run: Run, name: str) -> int:
    """What a GPU worker has of its machine's memory, less half for the processes and the mapped graph."""
    members = run.cluster.members
    member = next((member for member in members if member.name == name), None)
    if member is None or member.worker.device == "cpu":
        return 0
    return member.memory_bytes // 2

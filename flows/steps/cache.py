"""The cache step."""

from halograph.flows.reports.cache_rates import predicted_rates
from halograph.flows.run.context import Run
from halograph.storage.cache_plan import CachePlan
from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.stages import Stage
from halograph.tasks.cache import plan_cache, rooms_left
from halograph.tasks.map.stage import Placement
from halograph.tasks.workload import node_counts


def cache(run: Run, graph: StoredGraph, parts: Stage, cluster: ClusterProfile, placement: Placement) -> CachePlan:
    used, workload = cluster.subset(placement.ranks), placement.workload
    hosts = {member.name: member.memory_bytes for member in run.cluster.members if member.worker.device != "cpu"}

    def work() -> Stage:
        host_bytes = [hosts.get(name) for name in used.names]
        rooms = rooms_left(run.job, workload, parts, used, placement.forecast, host_bytes, node_counts(graph))
        stages = run.store, run.cluster.pool
        return plan_cache(run.job, graph, workload, parts, used, rooms, *stages, placement.forecast.routes)

    stage = run.monitor.stage("cache", work)
    plan = CachePlan.open(stage.folder)
    if mapping := [name for rank, name in enumerate(used.names) if plan.maps(rank)]:
        run.monitor.warn(
            f"The features of {', '.join(mapping)} do not fit in memory, and are read from a mapped file in the "
            "workspace. More workers or more memory would be faster."
        )
    run.tracker.metrics({f"predicted_{name}": rate for name, rate in predicted_rates(plan).items()})
    return plan

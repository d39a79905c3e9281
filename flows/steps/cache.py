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
    width = workload.feature_widths
    hosts = {member.name: member.memory_bytes for member in run.cluster.members if member.worker.device != "cpu"}

    def work() -> Stage:
        host_bytes = [hosts.get(name) for name in used.names]
        rooms = rooms_left(run.job, width, parts, used, placement.forecast, host_bytes, node_counts(graph))
        return plan_cache(run.job, graph, width, parts, used, rooms, run.store, run.cluster.pool, workload.pairs)

    stage = run.monitor.stage("cache", work)
    plan = CachePlan.open(stage.folder)
    run.tracker.metrics({f"predicted_{name}": rate for name, rate in predicted_rates(plan).items()})
    return plan

"""The map step."""

from halograph.flows.run.context import Run
from halograph.flows.tracking import records
from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.tasks.map.stage import Placement, check_fit, place
from halograph.trainer.cost.workload import Workload


def map_nodes(
    run: Run, graph: StoredGraph, workload: Workload, cluster: ClusterProfile, *, exact: bool = False
) -> Placement:
    """An `exact` profile is followed even where it is near the one that the last mapping was made for."""
    job, declared = run.job, run.site.profile is not None
    keep_all = not (run.site.scheduler or declared)  # whoever asks for N local workers wants to see N at work

    def work() -> Placement:
        pool, measured = run.cluster.pool, not (declared or exact)
        placement = place(job, graph, workload, cluster, run.store, pool, keep_all=keep_all, measured=measured)
        check_fit(job, placement, cluster)
        return placement

    placement = run.monitor.stage("map", work)
    if left_out := placement.left_out(cluster):
        run.monitor.warn(
            f"The plan leaves out {', '.join(left_out)}, as an epoch is predicted to be faster without. "
            "To use every worker, set mapping.strategy to proportional."
        )
    records.log_json(run.tracker, run.folder / "routes.json", placement.forecast.to_json())
    return placement

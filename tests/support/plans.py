"""A plan's summary, without planning."""

from halograph.flows.run.plan_summary import PlanSummary, TreeBranch, WorkerPlan
from halograph.tasks.map.forecast import Rival


def plan_for(names, migration=()):
    share = 1 / len(names)
    counts = dict.fromkeys(("nodes", "edges", "halo_rows", "cached_rows", "host_cached_rows"), 100)
    costs = {"speed": 1, "memory_bytes": 10**9, "predicted_memory_bytes": 10**6, "predicted_busy_seconds": 0.5}
    leaves = [TreeBranch(name=name, bytes_per_second=None, used=True, share=share, children=[]) for name in names]
    return PlanSummary(
        workers=[WorkerPlan(name=name, share=share, **counts, **costs) for name in names],
        profile="declared",
        ordering="none",
        layer_seconds_by_ordering={},
        strategy="equal",
        left_out=[],
        migration=list(migration),
        bottleneck=f"computing on {names[0]}",
        predicted_epoch_seconds=1.0,
        predicted_epoch_bytes=369_000,
        alternatives={"equal": Rival(1.1, True), "proportional": Rival(1.2, True), "one worker": Rival(2.0, True)},
        tree=TreeBranch(name=None, bytes_per_second=1e8, used=True, share=1.0, children=leaves),
        edge_cut=0.1,
        halo_rows=100,
        imbalance=1.0,
        cache_policy="degree",
        predicted_hit_rate=0.6,
        cache_by_size=[],
        cached_embeddings=0,
        lossy_links=0,
    )

"""The profile step, and the check that comes before it."""

from dataclasses import asdict

from halograph.flows.run.context import Run
from halograph.flows.tracking import records
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.stages import Stage
from halograph.tasks import feasibility
from halograph.tasks import profile as task
from halograph.tasks.profile import Measurements
from halograph.tasks.workload import node_counts, workload_of
from halograph.trainer.cost.workload import Workload


def check_feasible(run: Run, graph: StoredGraph, card: ModelCard) -> None:
    workload = workload_of(run.job, card, graph)
    feasibility.check_memory(run.job, workload, node_counts(graph), run.site, run.cluster.members)
    feasibility.check_backend(run.job, run.cluster)


def profile(run: Run, graph: StoredGraph, workload: Workload, orderings: Stage) -> Measurements:
    for warning in run.cluster.warnings():  # after a restart the workers may be others
        run.monitor.warn(warning)
    measured = run.monitor.stage(
        "profile", lambda: task.profile(run.job, workload, run.site, graph, orderings, run.store, run.launcher())
    )
    for name in run.site.memory if isinstance(run.site.memory, dict) else ():
        if name not in measured.cluster.names:  # no error, as that worker may only be down tonight
            run.monitor.warn(f"memory.{name} caps no worker. The workers are {', '.join(measured.cluster.names)}.")
    run.tracker.tags({"ordering": measured.ordering})
    records.log_json(run.tracker, run.folder / "profile.json", asdict(measured.cluster))
    return measured

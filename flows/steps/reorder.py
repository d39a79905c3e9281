"""The reorder step."""

from halograph.flows.run.context import Run
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import Stage
from halograph.tasks import reorder as task


def reorder(run: Run, graph: StoredGraph) -> Stage:
    methods: tuple[str, ...] = (run.job.reorder,)
    if run.job.reorder == "auto":
        # The sampler numbers each mini-batch's nodes afresh, so its layers never feel the stored order.
        methods = task.candidates(graph) if run.job.mode == "full" else ("none",)
    return run.monitor.stage("reorder", lambda: task.reorder(graph, methods, run.store, run.cluster.pool))

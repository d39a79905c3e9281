"""The partition step."""

from halograph.flows.run.context import Run
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.stages import Stage
from halograph.tasks import partition as task


def partition(run: Run, graph: StoredGraph, mapping: Stage, orderings: Stage, ordering: str) -> Stage:
    stage = run.monitor.stage(
        "partition", lambda: task.partition(graph, mapping, orderings, ordering, run.store, run.cluster.pool)
    )
    quality = PartitionedGraph.open(stage.folder).quality
    run.tracker.metrics({f"partition/{name}": value for name, value in quality.items() if name != "parts"})
    return stage

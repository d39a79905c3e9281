"""The stage's name and manifest. It depends on the data and on how models are judged, and on no model."""

from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from halograph.storage.graph import StoredGraph
from halograph.storage.model import Target
from halograph.storage.settings.baselines import BaselinesSettings
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.ingest.work import run_all
from halograph.tasks.map.limits import require_memory
from halograph.trainer.objectives import objective_of

VERSION = 1
BYTES_PER_NODE = 128  # keys, labels, degrees, folds and the held-out rows' tallies
BYTES_PER_ROW = 8192  # of the sample: scikit-learn copies up to 360 inputs as float64, with half as many to validate


def baselines(
    graph: StoredGraph, target: Target, settings: BaselinesSettings, store: StageStore, pool: Executor
) -> Stage:
    """The manifest's `metrics` has the trees' metrics, by name and then by split."""
    inputs = {
        "version": VERSION,
        "graph": graph.fingerprints,
        "task": target.task,
        "judged_by": objective_of(target).judged_by(),
        "rows": settings.rows,
    }
    return store.build("baselines", inputs, lambda to: run_all(pool, _write, [(graph, target, settings.rows, to)])[0])


def _write(graph: StoredGraph, target: Target, most_rows: int, folder: Path) -> dict[str, Any]:
    from halograph.tasks.baselines.trees import evaluate  # only a worker pays for importing scikit-learn

    needed = BYTES_PER_NODE * graph.num_nodes + BYTES_PER_ROW * min(most_rows, graph.num_labelled)
    require_memory("Fitting trees", graph, needed)
    return {"version": VERSION, "metrics": evaluate(graph, objective_of(target), most_rows, folder)}

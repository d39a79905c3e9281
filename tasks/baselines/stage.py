"""The stage's name and manifest. It depends on the data and on how models are judged, and on no model."""

from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from halograph.storage.graph import StoredGraph
from halograph.storage.model import Target
from halograph.storage.pairs import EDGES
from halograph.storage.settings.job import Job
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.baselines.sampling import Limits
from halograph.tasks.ingest.work import run_all
from halograph.tasks.map.limits import require_memory
from halograph.trainer.boosting import MOST_CLASSES
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import with_labels

VERSION = 1
BYTES_PER_NODE = 128  # keys, labels, degrees, folds and the held-out rows' tallies
BYTES_PER_EDGE, BYTES_PER_EDGE_LABEL = 256, 80  # the same, and the running sums of the labels at the ends
BYTES_PER_ROW = 11_000  # of the sample: scikit-learn copies up to 490 inputs as float64, with half as many to validate
# In a typed graph: a timed node example's key, time and tally; an edge's wider row; and a chunk of related rows.
BYTES_PER_TIMED_NODE, BYTES_PER_TYPED_EDGE_ROW, RELATED_BYTES = 128, 22_000, 600_000_000


def baselines(job: Job, graph: StoredGraph, target: Target, store: StageStore, pool: Executor) -> Stage:
    """The manifest's `metrics` has the trees' metrics, by name and then by split."""
    limits = Limits(job.baselines.rows, job.data.text_width)
    inputs = {
        "version": VERSION,
        "graph": graph.fingerprints,
        "task": target.task,
        "judged_by": with_labels(objective_of(target)).judged_by(),
        "limits": limits,
    }
    return store.build("baselines", inputs, lambda to: run_all(pool, _write, [(graph, target, limits, to)])[0])


def memory_needed(graph: StoredGraph, limits: Limits) -> int:
    """In bytes, without mapped files."""
    label_width = min(max(len(graph.classes), 1), MOST_CLASSES + 1)
    per_row, per_pair = BYTES_PER_ROW, BYTES_PER_EDGE + BYTES_PER_EDGE_LABEL * label_width
    if graph.schema and graph.unit == EDGES:
        per_row = BYTES_PER_TYPED_EDGE_ROW
    elif graph.schema:
        per_pair = BYTES_PER_TIMED_NODE
    needed = BYTES_PER_NODE * graph.num_nodes + per_row * min(limits.rows, graph.num_labelled)
    return needed + per_pair * graph.num_pairs + (RELATED_BYTES if graph.schema else 0)


def _write(graph: StoredGraph, target: Target, limits: Limits, folder: Path) -> dict[str, Any]:
    from halograph.tasks.baselines.trees import evaluate  # only a worker pays for importing scikit-learn

    require_memory("Fitting trees", graph, memory_needed(graph, limits))
    return {"version": VERSION, "metrics": evaluate(graph, with_labels(objective_of(target)), limits, folder)}

"""Fits the trees and scores them. It runs on one worker, and loads scikit-learn there."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import sklearn.ensemble  # noqa: F401  # first, as a limit on threads reaches only the libraries that are loaded
from scipy import sparse
from threadpoolctl import threadpool_limits

from halograph.storage.assignment import HELD_OUT, TREES, TREES_WITH_NEIGHBOURS, Metrics
from halograph.storage.graph import TRAIN, VAL, StoredGraph
from halograph.storage.pairs import EDGES
from halograph.tasks.baselines.edges import EdgeRows
from halograph.tasks.baselines.neighbours import Neighbourhoods
from halograph.tasks.baselines.sampling import Limits, Nodes, sample
from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.table import VALUES_AT_ONCE, Table, write_table
from halograph.tasks.baselines.typed import TypedRows
from halograph.trainer.boosting import MOST_CLASSES, Examples, commonest
from halograph.trainer.objectives.base import Floats, LabelObjective, Labels

ROWS_AT_ONCE = 1 << 15
MOST_TREES = 2000
FITTING_WORK = 1 << 32  # trees times the training rows' values
SCORING_WORK = 1 << 28  # trees times held-out rows


def evaluate(
    graph: StoredGraph, objective: LabelObjective, limits: Limits, folder: Path
) -> dict[str, dict[str, Metrics]]:
    """By baseline and then by split. `folder` takes scratch files."""
    labels = objective.labels(graph)
    tallies: dict[str, dict[str, list[Floats]]] = {}
    # One thread gives the same sums on every worker. Several also slow to a crawl on a machine that is busy.
    with threadpool_limits(1), tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, split, examples, outputs in held_out_outputs(graph, objective, limits, Path(scratch)):
            by_split = tallies.setdefault(name, {title: [] for title in HELD_OUT})
            by_split[split].append(objective.tally(outputs, labels[examples], graph))
    return {
        name: {split: objective.metrics(np.concatenate(x), graph) if x else {} for split, x in by_split.items()}
        for name, by_split in tallies.items()
    }


def held_out_outputs(
    graph: StoredGraph, objective: LabelObjective, limits: Limits, scratch: Path
) -> Iterator[tuple[str, str, Nodes, Floats]]:
    """Each baseline's outputs for every held-out example, as chunks of (baseline, split, examples, outputs)."""
    keys, labels = graph.keys() if graph.examples_are_nodes else graph.pair_keys(), objective.labels(graph)
    held_out = {title: np.flatnonzero(objective.members(graph, split)) for title, split in HELD_OUT.items()}
    if not (scored := sum(map(len, held_out.values()))):
        return
    known = objective.members(graph, TRAIN)
    training = sample(np.flatnonzero(known), keys, limits.rows)
    validation = sample(np.flatnonzero(objective.members(graph, VAL)), keys, limits.rows // 2)
    all_labels = _label_table(graph, objective, labels, np.flatnonzero(known))
    overall = all_labels.sum(axis=0, dtype=np.float64) / known.sum()
    known_labels = _narrowed(all_labels)
    around: Neighbourhoods | TypedRows | None = None
    if graph.schema:
        typed = TypedRows(graph, known, training, known_labels, scored, limits, scratch)
        inputs, around = typed.by_baseline(), None if graph.unit == EDGES else typed
    elif graph.unit == EDGES:
        inputs = EdgeRows(graph, objective, training, known_labels, limits, scratch).by_baseline()
    else:
        table = write_table(graph, graph, training, known_labels, limits.text_width, scratch)
        around = Neighbourhoods(graph.topology(), keys, table.features, known_labels, known)
        inputs = _node_inputs(table, around)
    step = max(1, min(ROWS_AT_ONCE, VALUES_AT_ONCE // objective.width))
    for name, rows_of in inputs.items():
        to_learn, to_stop = (Examples(rows_of(some), labels[some]) for some in (training, validation))
        trees = min(MOST_TREES, FITTING_WORK // to_learn.inputs.size, SCORING_WORK // scored)
        predict = objective.fit_trees(to_learn, to_stop, trees)
        for split, examples in held_out.items():
            for chunk in _chunks(examples, step):
                guesses = np.tile(overall, (len(chunk), 1))
                if around and name == TREES_WITH_NEIGHBOURS and objective.width > MOST_CLASSES:
                    guesses = around.label_means(chunk, all_labels, overall)
                yield name, split, chunk, predict(rows_of(chunk), guesses)


def _node_inputs(table: Table, around: Neighbourhoods) -> dict[str, Callable[[Nodes], Rows]]:
    alone: dict[str, Callable[[Nodes], Rows]] = {TREES: table.rows} if table.features.shape[1] else {}
    return alone | {TREES_WITH_NEIGHBOURS: lambda nodes: np.hstack([table.rows(nodes), around.rows(nodes)])}


def _label_table(graph: StoredGraph, objective: LabelObjective, labels: Labels, training: Nodes) -> sparse.csr_array:
    """[all examples, labels]: the training examples' labels as numbers."""
    chunks = _chunks(training, max(1, VALUES_AT_ONCE // objective.width))
    blocks = [sparse.coo_array(objective.label_rows(labels[chunk], graph).astype(np.float32)) for chunk in chunks]
    rows = sparse.vstack(blocks, format="coo")
    return sparse.csr_array((rows.data, (training[rows.row], rows.col)), (len(labels), objective.width))


def _narrowed(labels: sparse.csr_array) -> sparse.csr_array:
    """Beyond the limit on classes: the commonest ones' columns, and the sum of the others."""
    if labels.shape[1] <= MOST_CLASSES:
        return labels
    own = commonest(np.bincount(labels.indices, minlength=labels.shape[1]))
    others = labels.sum(axis=1) - labels[:, own].sum(axis=1)
    return sparse.hstack([labels[:, own], sparse.csr_array(others[:, None])], format="csr")


def _chunks(nodes: Nodes, step: int) -> Iterator[Nodes]:
    return (nodes[start : start + step] for start in range(0, len(nodes), step))

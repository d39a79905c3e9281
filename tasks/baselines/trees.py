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
from halograph.tasks.baselines.neighbours import Neighbourhoods
from halograph.tasks.baselines.sampling import Limits, Nodes, sample
from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.table import VALUES_AT_ONCE, write_table
from halograph.trainer.boosting import MOST_CLASSES, Examples, commonest
from halograph.trainer.objectives.base import Floats, Labels, Objective

ROWS_AT_ONCE = 1 << 15
MOST_TREES = 2000
FITTING_WORK = 1 << 32  # trees times the training rows' values
SCORING_WORK = 1 << 28  # trees times held-out rows


def evaluate(graph: StoredGraph, objective: Objective, limits: Limits, folder: Path) -> dict[str, dict[str, Metrics]]:
    """By baseline and then by split. `folder` takes scratch files."""
    labels = objective.labels(graph)
    tallies: dict[str, dict[str, list[Floats]]] = {}
    # One thread gives the same sums on every worker. Several also slow to a crawl on a machine that is busy.
    with threadpool_limits(1), tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, split, nodes, outputs in held_out_outputs(graph, objective, limits, Path(scratch)):
            by_split = tallies.setdefault(name, {title: [] for title in HELD_OUT})
            by_split[split].append(objective.tally(outputs, labels[nodes], graph))
    return {
        name: {split: objective.metrics(np.concatenate(x), graph) if x else {} for split, x in by_split.items()}
        for name, by_split in tallies.items()
    }


def held_out_outputs(
    graph: StoredGraph, objective: Objective, limits: Limits, scratch: Path
) -> Iterator[tuple[str, str, Nodes, Floats]]:
    """Each baseline's outputs for every validation and test node, as chunks of (baseline, split, nodes, outputs)."""
    keys, labels = graph.keys(), objective.labels(graph)
    held_out = {title: np.flatnonzero(objective.seeds(graph, split)) for title, split in HELD_OUT.items()}
    if not (scored := sum(map(len, held_out.values()))):
        return
    known = objective.seeds(graph, TRAIN)
    training = sample(np.flatnonzero(known), keys, limits.rows)
    validation = sample(np.flatnonzero(objective.seeds(graph, VAL)), keys, limits.rows // 2)
    all_labels = _label_table(graph, objective, labels, np.flatnonzero(known))
    overall = all_labels.sum(axis=0, dtype=np.float64) / known.sum()
    known_labels = _narrowed(all_labels)
    table = write_table(graph, keys, training, known_labels, limits.text_width, scratch)
    around = Neighbourhoods(graph.topology(), keys, table.features, known_labels, known)

    inputs: dict[str, Callable[[Nodes], Rows]] = {TREES: table.rows} if table.features.shape[1] else {}
    inputs[TREES_WITH_NEIGHBOURS] = lambda nodes: np.hstack([table.rows(nodes), around.rows(nodes)])
    step = max(1, min(ROWS_AT_ONCE, VALUES_AT_ONCE // objective.width))
    for name, rows_of in inputs.items():
        to_learn, to_stop = (Examples(rows_of(nodes), labels[nodes]) for nodes in (training, validation))
        trees = min(MOST_TREES, FITTING_WORK // to_learn.inputs.size, SCORING_WORK // scored)
        predict = objective.fit_trees(to_learn, to_stop, trees)
        for split, nodes in held_out.items():
            for chunk in _chunks(nodes, step):
                guesses = np.tile(overall, (len(chunk), 1))
                if name == TREES_WITH_NEIGHBOURS and objective.width > MOST_CLASSES:
                    guesses = around.label_means(chunk, all_labels, overall)
                yield name, split, chunk, predict(rows_of(chunk), guesses)


def _label_table(graph: StoredGraph, objective: Objective, labels: Labels, training: Nodes) -> sparse.csr_array:
    """[all nodes, labels]: the training nodes' labels as numbers."""
    chunks = _chunks(training, max(1, VALUES_AT_ONCE // objective.width))
    blocks = [sparse.coo_array(objective.label_rows(labels[chunk], graph).astype(np.float32)) for chunk in chunks]
    rows = sparse.vstack(blocks, format="coo")
    return sparse.csr_array((rows.data, (training[rows.row], rows.col)), (graph.num_nodes, objective.width))


def _narrowed(labels: sparse.csr_array) -> sparse.csr_array:
    """Beyond the limit on classes: the commonest ones' columns, and the sum of the others."""
    if labels.shape[1] <= MOST_CLASSES:
        return labels
    own = commonest(np.bincount(labels.indices, minlength=labels.shape[1]))
    others = labels.sum(axis=1) - labels[:, own].sum(axis=1)
    return sparse.hstack([labels[:, own], sparse.csr_array(others[:, None])], format="csr")


def _chunks(nodes: Nodes, step: int) -> Iterator[Nodes]:
    return (nodes[start : start + step] for start in range(0, len(nodes), step))

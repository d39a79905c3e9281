"""Known labels as inputs: what they are, and whom they must not reach."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage.graph import TEST, TRAIN, VAL, StoredGraph
from halograph.storage.topology import Topology
from halograph.trainer.model import label_inputs as module
from halograph.trainer.model.label_inputs import KnownLabels, label_inputs
from halograph.trainer.objectives import objective_of
from support.jobs import account_here, assign, change_nodes, write_job

MODEL = {"type": "sage", "projection": True, "head": True, "label_inputs": True, "dropout": 0.2}


def random_case(seed, nodes=40):
    """With self loops, edges one way and both ways, and nodes without edges."""
    random = np.random.default_rng(seed)
    hears = random.random((nodes, nodes)) < 0.08
    hears |= hears.T & (random.random((nodes, nodes)) < 0.6)
    hears[:3] = False
    topology = Topology(np.append(0, np.cumsum(hears.sum(1))), np.nonzero(hears)[1].astype(np.int32))
    known = random.permutation(nodes)[: nodes // 2]
    return hears, topology, KnownLabels(known, random.normal(size=(len(known), 2)))


@pytest.mark.parametrize("seed", range(10))
def test_the_inputs_are_means_over_walks_that_do_not_end_at_the_node(seed, monkeypatch):
    monkeypatch.setattr(module, "EDGES_AT_ONCE", 16)
    hears, topology, known = random_case(seed)
    one = hears * (1 - np.eye(len(hears)))
    two = one @ (one / np.maximum(hears.sum(1), 1)[:, None]) * (1 - np.eye(len(hears)))
    expected = []
    for walks in (one[:, known.nodes], two[:, known.nodes]):
        count = walks.sum(1, keepdims=True)
        expected += [walks @ known.rows / np.where(count, count, 1), np.log1p(count) / 2, 1 / (1 + count)]
    for targets in (np.arange(len(hears)), np.array([17, 1, 5]), np.arange(0)):
        np.testing.assert_allclose(label_inputs(topology, known, targets), np.hstack(expected)[targets], atol=1e-6)


@pytest.mark.parametrize("marked_by", ["ids", "types"])
@pytest.mark.parametrize("seed", range(3))
def test_parallel_edges_in_any_order_count_once_and_return_no_nodes_own_label(seed, marked_by):
    (hears, topology, known), random = random_case(seed), np.random.default_rng(seed)
    rows = [random.permutation(np.repeat(np.arange(len(row)), row * random.integers(1, 4, len(row)))) for row in hears]
    sources, everyone = np.concatenate(rows).astype(np.int32), np.arange(len(hears))
    marks = {marked_by: np.zeros(len(sources), np.int64 if marked_by == "ids" else np.int16)}
    parallel = Topology(np.cumsum([0, *map(len, rows)]), sources, **marks)
    inputs = label_inputs(parallel, known, everyone)
    np.testing.assert_allclose(inputs, label_inputs(topology, known, everyone), atol=1e-6)
    for place, node in enumerate(known.nodes):
        without = KnownLabels(np.delete(known.nodes, place), np.delete(known.rows, place, axis=0))
        np.testing.assert_allclose(label_inputs(parallel, without, everyone)[node], inputs[node], atol=1e-6)


def scores_of(assignment):
    graph = StoredGraph.open(assignment.graph)
    return dict(zip(graph.ids().to_pylist(), np.load(assignment.scores / "scores-0.npy"), strict=True))


def rescored(job, trained):
    assignment = replace(assign(job, 1), model=trained.model, train=None)
    account_here(assignment)
    return scores_of(assignment)


@pytest.fixture
def trained(tmp_path):
    job = write_job(tmp_path, model=MODEL, reorder="none")
    account_here(assignment := assign(job, 1))
    return job, assignment, pq.read_table(tmp_path / "nodes.parquet").to_pandas()


def test_a_training_label_changes_other_scores_and_not_its_own(trained):
    job, assignment, nodes = trained
    chosen = nodes[(nodes.split == "train") & nodes.label.notna()].index[:3]
    for node in chosen:
        labels = nodes.label.copy()
        labels[node] = "cat" if labels[node] != "cat" else "ant"
        change_nodes(job, label=pa.array(labels))
        before, after = scores_of(assignment), rescored(job, assignment)
        moved = {name for name in before if np.abs(before[name] - after[name]).max() > 1e-7}
        assert moved and nodes.id[node] not in moved


def test_other_test_labels_change_no_prediction(trained):
    job, assignment, nodes = trained
    changed = nodes.label.mask((nodes.split == "test") & nodes.label.notna(), "bee")
    change_nodes(job, label=pa.array(changed))
    account_here(again := assign(job, 1))
    np.testing.assert_equal(scores_of(again), scores_of(assignment))


def test_tables_without_labels_score_as_in_training(trained):
    job, assignment, _ = trained
    unlabelled = assign(job, 1, {"data.nodes.label": None, "data.nodes.split": None})
    assert StoredGraph.open(unlabelled.graph).num_labelled == 0
    account_here(unlabelled := replace(unlabelled, model=assignment.model, train=None))
    np.testing.assert_allclose(*(list(scores_of(each).values()) for each in (unlabelled, assignment)), atol=1e-6)


@pytest.mark.parametrize("labels", ["class", "list", "number"])
def test_a_stored_label_is_not_known_once_its_node_is_held_out(tmp_path, labels):
    job = write_job(tmp_path, labels=labels, model=MODEL, train={"epochs": 1})
    account_here(assignment := assign(job, 1))
    nodes = pq.read_table(tmp_path / "nodes.parquet")
    split = np.array(nodes["split"].to_pylist(), object)
    split[:80], split[80:160] = "val", None
    change_nodes(job, split=pa.array(split))
    then, now = StoredGraph.open(assignment.graph), StoredGraph.open(assign(job, 1).graph)
    objective = objective_of(assignment.card().target)
    known = KnownLabels.of(objective, now, assignment.model)
    assert set(known.nodes) == set(np.flatnonzero((then.splits() == TRAIN) & ~np.isin(now.splits(), (VAL, TEST))))
    np.testing.assert_array_equal(known.rows, objective.label_rows(then.labels()[known.nodes], then))

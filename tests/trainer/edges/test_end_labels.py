"""The labels around an edge's ends: what they add up to, and that no label reaches its own score."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from halograph.storage.graph import StoredGraph
from halograph.trainer.edges.end_labels import EndLabels, TimedEdges
from support.edge_jobs import LABEL_INPUTS, edges_of, probabilities
from support.jobs import account_here, assign, losses
from support.pair_jobs import change_edges, write_edge_job

BRIEF = {"epochs": 2, "steps_per_epoch": 2}


def random_edges(draw, count, timed):
    """Among so few nodes that repeats, reverses, self loops and equal times abound."""
    moments = np.where(draw.random(count) < 0.8 * timed, draw.integers(6, size=count), np.nan)
    return TimedEdges(*draw.integers(7, size=(2, count)), moments)


def plain_sums(known, rows, edge, undirected):
    (a, b, moment), counted = edge, np.column_stack([rows, np.ones(len(rows))])
    own_pair = ((known.src == a) & (known.dst == b)) | ((known.src == b) & (known.dst == a))
    seen = ~own_pair & (np.isnan(moment) | (known.moments < moment))
    (out_a, in_a), (out_b, in_b) = ([counted[seen & (x == n)].sum(0) for x in (known.src, known.dst)] for n in (a, b))
    return [[out_a + in_a], [out_b + in_b]] if undirected else [[out_a, in_a], [in_b, out_b]]


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize(("count", "timed"), [(60, False), (60, True), (0, False)])
def test_the_sums_are_those_of_earlier_labels_of_other_pairs(count, timed, undirected):
    draw = np.random.default_rng(0)
    known, rows, asked = random_edges(draw, count, timed), draw.normal(size=(count, 2)), random_edges(draw, 80, timed)
    expected = [plain_sums(known, rows, edge, undirected) for edge in zip(*vars(asked).values(), strict=True)]
    np.testing.assert_allclose(EndLabels(known, rows, undirected=undirected).around(asked), expected, atol=1e-6)


@pytest.mark.parametrize("undirected", [False, True])
def test_a_pairs_labels_leave_not_even_a_rounding_error_in_its_own_sums(undirected):
    draw = np.random.default_rng(1)
    known, rows = random_edges(draw, 200, timed=False), draw.normal(size=(200, 1))
    own = (np.minimum(known.src, known.dst) == 2) & (np.maximum(known.src, known.dst) == 5)
    changed = np.where(own[:, None], 1e9 / 3, rows)
    before, after = (EndLabels(known, each, undirected=undirected).around(known) for each in (rows, changed))
    assert own.sum() > 2
    np.testing.assert_array_equal(after[own], before[own])
    assert (after[~own] != before[~own]).any()


def test_the_inputs_of_learning_do_not_betray_the_labels_of_a_busy_node(tmp_path):
    """Where each edge only leaves itself out, those of one node sort perfectly by their random labels."""
    job = write_edge_job(tmp_path, nodes=400)
    rows = range(len(edges_of(job)))
    change_edges(job, src=[f"n{row % 8}" for row in rows], dst=[f"n{8 + row // 8}" for row in rows])
    edges = TimedEdges.of(graph := StoredGraph.open(assign(job, 1).graph))
    labels = np.random.default_rng(0).integers(2, size=len(edges))

    def area_within_nodes(ordered):
        sums, counts = EndLabels(ordered, labels[:, None], undirected=False).around(ordered)[:, 0, 0].T
        means = (sums + 0.5) / (counts + 1)
        rivals = (edges.src[:, None] == edges.src) & (labels[:, None] > labels)
        return np.mean((1 + np.sign(means - means[:, None]))[rivals] / 2)

    assert area_within_nodes(edges) > 0.95
    assert area_within_nodes(TimedEdges.for_learning(graph, seed=0)) == pytest.approx(0.5, abs=0.06)


def trained(folder, **sections):
    job = write_edge_job(folder, model={"type": "gat", **LABEL_INPUTS}, train=BRIEF, **sections)
    return job, account_here(assignment := assign(job, 1)), assignment


def rescored(job, model, overrides=None):
    """Today's tables under the fixed model of an earlier assignment."""
    account_here(assignment := replace(assign(job, 1, overrides), model=model.model, train=None))
    return probabilities(assignment)


def flipped(edges, rows):
    return pa.array(edges.label.mask(rows, edges.label.map({"ok": "fraud", "fraud": "ok"})))


def test_under_a_fixed_model_a_label_moves_other_pairs_scores_and_never_its_own(tmp_path):
    job, _, model = trained(tmp_path)
    edges = edges_of(job)
    reverse = edges[(edges.split == "train") & edges.label.notna() & (edges.src != edges.dst)].iloc[-1]
    ends = [reverse.src, reverse.dst]
    own = edges.src.isin(ends) & edges.dst.isin(ends) & (edges.src != edges.dst)
    change_edges(job, label=flipped(edges, own))
    moved = np.abs(rescored(job, model) - probabilities(model)).max(axis=1) > 1e-6
    assert edges.src[own].nunique() == 2
    assert moved.any()
    assert not moved[own | ~(edges.src.isin(ends) | edges.dst.isin(ends))].any()


def test_held_out_labels_change_neither_the_training_nor_a_score(tmp_path):
    job, account, model = trained(tmp_path)
    edges = edges_of(job)
    change_edges(job, label=flipped(edges, edges.split != "train"))
    assert losses(account_here(assign(job, 1))) == losses(account)
    np.testing.assert_allclose(rescored(job, model), probabilities(model), atol=1e-6)


def test_a_later_label_changes_no_earlier_score(tmp_path):
    job = write_edge_job(tmp_path, data={"edges": {"split_time": "day"}}, model=LABEL_INPUTS, train=BRIEF)
    edges = edges_of(job)
    days = np.random.default_rng(0).integers(1, 21, len(edges))
    change_edges(job, day=[f"{day} March 2024" for day in days])  # which do not sort as text
    account_here(model := assign(job, 1))
    change_edges(job, label=flipped(edges, days >= 10))
    moved = np.abs(rescored(job, model) - probabilities(model)).max(axis=1) > 1e-6
    assert not moved[days <= 10].any()
    assert moved[days > 10].mean() > 0.5


def test_random_labels_score_at_chance_even_where_each_edge_has_a_twin_with_its_label(tmp_path):
    model, train = {"dropout": 0, **LABEL_INPUTS}, {"epochs": 8, "steps_per_epoch": 3}
    job = write_edge_job(tmp_path, edge_features=False, model=model, train=train)
    edges = edges_of(job)
    labels = np.random.default_rng(0).choice(["fraud", "ok"], len(edges))
    there, back = [*edges.src, *edges.dst, *edges.src], [*edges.dst, *edges.src, *edges.dst]
    splits = np.repeat(["train", "train", "test"], len(edges))
    table = pa.table({"src": there, "dst": back, "label": np.tile(labels, 3), "split": splits})
    pq.write_table(table, tmp_path / "edges.parquet")
    # Without layers or features that tell nodes apart, only the label inputs could give a twin's label away.
    pq.write_table(pa.table({"id": [f"n{n}" for n in range(120)], "x": [1.0] * 120}), tmp_path / "nodes.parquet")
    account = account_here(assignment := assign(job, 1, {"model.layers": 0}))
    assert roc_auc_score(table["label"], probabilities(assignment)[:, 1]) == pytest.approx(0.5, abs=0.1)
    assert account.baselines["ends"]["test"]["roc_auc"] == pytest.approx(0.5, abs=0.1)


def test_tables_without_labels_or_old_edges_are_scored_with_the_labels_that_the_model_keeps(tmp_path):
    sections = {"edge_features": False, "model": {"layers": 0, **LABEL_INPUTS}, "train": BRIEF}
    job = write_edge_job(tmp_path, **sections)
    account_here(model := assign(job, 1))
    edges, nodes = pq.read_table(tmp_path / "edges.parquet"), pq.read_table(tmp_path / "nodes.parquet")
    pq.write_table(few := edges.select(["src", "dst"])[100:110], tmp_path / "edges.parquet")
    named = np.isin(nodes["id"].to_pylist(), [*few["src"].to_pylist(), *few["dst"].to_pylist()])
    pq.write_table(nodes.filter(named), tmp_path / "nodes.parquet")
    scores = rescored(job, model, {"model.label_inputs": False})
    np.testing.assert_allclose(scores, probabilities(model)[100:110], atol=1e-6)

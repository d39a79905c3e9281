"""Classifying edges and regressing on them, on real ranks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as sklearn

from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import key_fields, node_rows
from halograph.trainer.work import carry_out
from support.edge_jobs import LABEL_INPUTS, edges_of, predictions_of, probabilities
from support.jobs import account_here, assign, losses
from support.pair_jobs import change_edges, write_edge_job
from support.ranks import on_ranks

QUICK = {"epochs": 8, "steps_per_epoch": 3, "lr": 0.02}


def accounts_of(assignments, workers):
    return on_ranks(workers, lambda transport: [carry_out(each, transport) for each in assignments])[0]


def same_on_any_workers(job, overrides):
    by_workers = {n: [assign(job, n, each) for each in overrides] for n in (1, 2, 3)}
    expected = [account_here(each) for each in by_workers[1]]
    for workers in (2, 3):
        for alone, spread in zip(expected, accounts_of(by_workers[workers], workers), strict=True):
            np.testing.assert_allclose(losses(spread), losses(alone), rtol=1e-9)
            assert spread.val == pytest.approx(alone.val, rel=1e-9)
            assert spread.test == pytest.approx(alone.test, rel=1e-9)
            assert spread.baselines["ends"]["test"] == pytest.approx(alone.baselines["ends"]["test"], rel=1e-9)
        for alone, spread in zip(by_workers[1], by_workers[workers], strict=True):
            ours, theirs = (np.stack(predictions_of(each).iloc[:, -1]) for each in (alone, spread))
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_one_two_and_three_workers_give_the_same_result_in_both_modes(tmp_path):
    train = {"epochs": 2, "steps_per_epoch": 2, "batch_size": 256, "fanouts": [4, 3], "precision": "float64"}
    model = {"type": "gatv2", "dropout": 0.2, **LABEL_INPUTS}
    job = write_edge_job(tmp_path, model=model, train=train | {"class_weights": "balanced"})
    same_on_any_workers(job, [{"train.mode": mode} for mode in ("full", "sampled")])


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["number", "list"])
def test_so_do_they_with_vectors_and_with_ranks_that_have_no_examples(tmp_path, labels):
    train = {"epochs": 2, "steps_per_epoch": 4, "batch_size": 1, "precision": "float64"}
    data = {"edges": {"undirected": True}, "nodes": {"embedding": 4}}
    job = write_edge_job(tmp_path, labels=labels, data=data, model={"type": "sage", **LABEL_INPUTS}, train=train)
    split = np.full(len(edges_of(job)), None)
    split[[1, 40, 80, 300]], split[100:104], split[-5:] = "train", "val", "test"
    change_edges(job, split=pa.array(split, pa.string()))
    same_on_any_workers(job, [{"train.mode": "full"}, {"train.mode": "sampled"}, {"model.layers": 0}])


def test_each_row_gets_the_prediction_that_was_scored(tmp_path):
    job = write_edge_job(tmp_path, model={"type": "sage", "dropout": 0}, train=QUICK, predict={"threshold": "f1"})
    account = account_here(assignment := assign(job, 1))
    edges, predicted = edges_of(job), predictions_of(assignment)
    assert list(predicted.columns) == ["src", "dst", "prediction", "probabilities"]
    assert edges.label.isna().any()
    assert predicted[["src", "dst"]].equals(edges[["src", "dst"]])
    tested = (edges.split == "test") & edges.label.notna()
    area = sklearn.roc_auc_score(edges.label[tested] == "ok", probabilities(assignment)[tested, 1])
    assert account.test["roc_auc"] == pytest.approx(area, abs=1e-3)
    f1 = sklearn.f1_score(edges.label[tested], predicted.prediction[tested], pos_label="fraud")
    assert account.test["f1"] == pytest.approx(f1)
    # Only a head that takes the edge's amount can get this far: the ends alone do not decide the label.
    assert area > 0.95 > account.baselines["ends"]["test"]["roc_auc"] > 0.7
    assert account.baselines["constant"]["test"]["roc_auc"] == 0.5


def test_regression_is_in_the_users_units_and_embeddings_are_the_nodes(tmp_path):
    model = {"type": "sage", "dropout": 0}
    job = write_edge_job(tmp_path, labels="number", model=model, train=QUICK, predict={"embeddings": True})
    account = account_here(assignment := assign(job, 1, {"train.mode": "sampled"}))
    edges, predicted = edges_of(job), predictions_of(assignment)
    tested = (edges.split == "test") & edges.label.notna()
    error = sklearn.mean_absolute_error(edges.label[tested], predicted.prediction[tested])
    assert account.test["mae"] == pytest.approx(error)
    assert account.test["r2"] > 0.8 > account.baselines["ends"]["test"]["r2"] > 0.1
    assert list(predicted.columns) == ["src", "dst", "prediction"]
    parts = PartitionedGraph.open(assignment.partition)
    assert node_rows("embedding", np.arange(120), parts, assignment.scores).shape == (120, 8)


@pytest.mark.parametrize("undirected", [False, True])
def test_a_table_of_pairs_gets_its_own_rows_and_direction_matters_unless_undirected(tmp_path, undirected):
    sections = {"data": {"edges": {"undirected": undirected}}, "target": {"path": "pairs.parquet"}}
    job = write_edge_job(tmp_path, edge_features=False, model=LABEL_INPUTS, train={"epochs": 1}, **sections)
    edges = pq.read_table(tmp_path / "edges.parquet")
    asked = pa.table({"src": ["n1", "n70"], "dst": ["n70", "n1"]})
    pairs = pa.concat_tables([edges.select(["src", "dst", "label", "split"]), asked], promote_options="default")
    times = [*range(len(edges)), 9999, 9999]
    pq.write_table(pairs.append_column("time", pa.array(times)), tmp_path / "pairs.parquet")
    change_edges(job, label=None, split=None)
    account_here(assignment := assign(job, 1))
    predicted, (there, back) = predictions_of(assignment), probabilities(assignment)[-2:]
    assert [field.name for field in key_fields(StoredGraph.open(assignment.graph))] == ["src", "dst", "time"]
    assert (predicted.src.tolist(), predicted.time.tolist()) == (pairs["src"].to_pylist(), times)
    assert np.allclose(there, back, atol=1e-6) == undirected


def test_a_champion_is_rescored_and_a_warm_start_begins_as_it(tmp_path):
    job = write_edge_job(tmp_path, labels="list", model=LABEL_INPUTS, train={"epochs": 1, "steps_per_epoch": 2})
    first = account_here(champion := assign(job, 1))
    second = account_here(
        replace(assign(job, 1, {"train.lr": 1e-12}), champion=champion.model, warm_start=champion.model)
    )
    assert second.champion_val == pytest.approx(first.val)
    assert second.val["loss"] == pytest.approx(first.val["loss"])

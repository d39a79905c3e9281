"""Regression and multi-label classification on real ranks."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import write_predictions
from halograph.tasks.train.model_card import check_trainable
from halograph.trainer.objectives import objective_of
from halograph.trainer.work import carry_out
from support.jobs import assign, losses, write_job
from support.ranks import on_ranks

SAGE = {"type": "sage", "dropout": 0.2}


def accounts_of(assignments, workers):
    def each_in_turn(transport):
        accounts = []
        for assignment in assignments:
            transport.barrier()  # it may read the weights that rank 0 wrote for the one before
            accounts.append(carry_out(assignment, transport))
        return accounts

    return on_ranks(workers, each_in_turn)[0]


def predictions_of(assignment):
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    path = assignment.scores / "predictions.parquet"
    write_predictions(graph, parts, objective_of(assignment.card().target), assignment.scores, path)
    return pq.read_table(path).to_pandas()


def beside_labels(job, assignment, split):
    nodes = pq.read_table(job.parent / "nodes.parquet").to_pandas().merge(predictions_of(assignment), on="id")
    return nodes[(nodes.split == split) & nodes.label.notna()]


@pytest.mark.parametrize(("labels", "extra"), [("number", {"loss": "huber"}), ("list", {"class_weights": "balanced"})])
def test_one_two_and_three_workers_give_the_same_result_in_both_modes(tmp_path, labels, extra):
    train = {"epochs": 4, "fanouts": [4, 3], "precision": "float64", **extra}
    job = write_job(tmp_path, labels=labels, clustered_seeds=True, model=SAGE, train=train)
    by_workers = {n: [assign(job, n, {"train.mode": mode}) for mode in ("full", "sampled")] for n in (1, 2, 3)}
    accounts = {workers: accounts_of(assignments, workers) for workers, assignments in by_workers.items()}
    for workers in (2, 3):
        for alone, spread in zip(accounts[1], accounts[workers], strict=True):
            np.testing.assert_allclose(losses(spread), losses(alone), rtol=1e-9)
            assert spread.test == pytest.approx(alone.test, rel=1e-9)
            assert spread.baselines["constant"]["val"] == pytest.approx(alone.baselines["constant"]["val"], rel=1e-9)
        for alone, spread in zip(by_workers[1], by_workers[workers], strict=True):
            ours, theirs = (np.stack(predictions_of(each).iloc[:, -1]) for each in (alone, spread))
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_regression_learns_in_the_users_units_and_keeps_the_epoch_with_the_least_error(tmp_path):
    job = write_job(tmp_path, labels="number", model=SAGE, train={"epochs": 40, "lr": 0.03})
    squared, absolute = assignments = [assign(job, 1), assign(job, 1, {"train.loss": "l1"})]
    for assignment, account, metric in zip(assignments, accounts_of(assignments, 1), ("rmse", "mae"), strict=True):
        tested = beside_labels(job, assignment, "test")
        assert account.test["mae"] == pytest.approx(sklearn.mean_absolute_error(tested.label, tested.prediction))
        assert account.test["r2"] > 0.3 > account.baselines["constant"]["test"]["r2"]
        assert account.val[metric] == pytest.approx(min(record["val"][metric] for record in account.history))
    assert list(predictions_of(absolute).columns) == ["id", "prediction"]
    training, fitted = beside_labels(job, squared, "train").label, squared.card().target.fitted
    assert (fitted["mean"], fitted["deviation"]) == pytest.approx((training.mean(), training.std(ddof=0)), rel=1e-12)


def test_multilabel_predictions_are_the_lists_that_were_scored(tmp_path):
    job = write_job(tmp_path, labels="list", model=SAGE, train={"epochs": 40, "lr": 0.03})
    [account] = accounts_of([assignment := assign(job, 1)], 1)
    tested = beside_labels(job, assignment, "test")
    flags = MultiLabelBinarizer(classes=["ant", "bee", "cat", "dog"]).fit_transform
    assert (flags(tested.prediction) == (np.stack(tested.probabilities) > 0.5)).all()
    expected = sklearn.f1_score(flags(tested.label), flags(tested.prediction), average="micro")
    assert account.test["micro_f1"] == pytest.approx(expected)
    assert expected > 0.65 > account.baselines["constant"]["test"]["micro_f1"]


def test_balanced_multilabel_weights_make_a_class_and_its_absence_count_alike(tmp_path):
    job = write_job(tmp_path, labels="list", train={"class_weights": "balanced"})
    assignment = assign(job, 1)
    graph, objective = StoredGraph.open(assignment.graph), objective_of(assignment.card().target)
    truth = torch.from_numpy(objective.truth(graph.labels()[graph.splits() == 1]))
    logits = torch.zeros(truth.shape, dtype=torch.float64, requires_grad=True)
    objective.criterion(torch.device("cpu"), torch.float64)(logits, truth).backward()
    np.testing.assert_allclose(logits.grad.sum(0), 0, atol=1e-9)


def test_a_champion_of_another_task_is_not_compared(tmp_path):
    classifier = assign(write_job(tmp_path / "a", train={"epochs": 1}), 1)
    regressor = assign(write_job(tmp_path / "b", labels="number", train={"epochs": 1}), 1)
    _, account = accounts_of([classifier, replace(regressor, champion=classifier.model)], 1)
    assert account.champion_val is None
    assert "trained for node_classification" in account.champion_error


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ("5 5 9", "task: node_regression", "Every training label is 5"),
        ("5 6 9", "task: node_regression\ntrain: {loss: l2}", "one of mse, l1, huber"),
        ("5 6 9", "task: node_regression\ntrain: {class_weights: balanced}", "regression has no classes"),
        ("NA NA NA", "task: node_regression", "No node has a label"),
        ("a b a", "train: {loss: l1}", "train.loss is 'l1', but must be left out"),
        ("a b a", "task: regression", "one of edge_classification, .*, node_classification, node_regression"),
    ],
)
def test_what_cannot_be_learned_is_refused_before_training(tmp_path, labels, settings, message):
    rows = zip("abc", labels.split(), ("train", "train", "val"), strict=True)
    (tmp_path / "nodes.csv").write_text("id,label,split\n" + "".join(f"{','.join(row)}\n" for row in rows))
    (tmp_path / "edges.csv").write_text("src,dst\na,b\n")
    job = tmp_path / "job.yaml"
    job.write_text(f"data: {{edges: {{path: edges.csv}}, nodes: {{path: nodes.csv}}}}\n{settings}")
    with pytest.raises(InputError, match=message):
        check_trainable(load_job(job), StoredGraph.open(assign(job, 1).graph))

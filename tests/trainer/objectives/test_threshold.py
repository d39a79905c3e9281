"""A threshold for two classes: how it is chosen, stored, applied and refused."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as sklearn

from halograph.flows.config.job_file import load_job
from halograph.flows.pyfunc import Scorer
from halograph.flows.reports.plots import save_figures
from halograph.flows.reports.two_class_plots import two_class_figures
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.predict import PredictSettings
from halograph.tasks.predict import gather_predictions
from halograph.tasks.train.model_card import check_trainable
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives._two_classes import best_threshold, curves_of
from support.jobs import account_here, account_of, assign, change_nodes, write_job
from support.typed_jobs import predictions_of

SCORERS = {"f1": sklearn.f1_score, "balanced_accuracy": sklearn.balanced_accuracy_score}


@pytest.mark.parametrize("metric", SCORERS)
@pytest.mark.parametrize("seed", range(3))
def test_no_other_threshold_scores_higher(metric, seed):
    random = np.random.default_rng(seed)
    probability = random.random(80).round(1)  # with ties, and both ends
    positive = random.random(80) < probability / 2
    best = max(SCORERS[metric](positive, probability >= cut) for cut in np.unique(probability))
    chosen = best_threshold(positive, probability, metric)
    assert SCORERS[metric](positive, probability >= chosen) == pytest.approx(best)


def test_no_threshold_falls_between_probabilities_that_differ_by_rounding():
    assert best_threshold(np.array([True, False, False]), np.array([0.5 + 1e-8, 0.5, 0.1]), "f1") == pytest.approx(0.3)


def with_rare(job, rare):
    """The class `bee` is the rarer, and gets this name. The other is `m`."""
    nodes = pq.read_table(job.with_name("nodes.parquet")).to_pylist()
    change_nodes(job, label=[node["label"] and (rare if node["label"] == "bee" else "m") for node in nodes])
    return {node["id"]: node for node in pq.read_table(job.with_name("nodes.parquet")).to_pylist()}


@pytest.mark.parametrize(("rule", "rare"), [("f1", "a"), ("balanced_accuracy", "z"), (0.3, "a")])
def test_it_is_stored_and_decides_the_predictions_that_are_reported(tmp_path, rule, rare):
    job = write_job(tmp_path, classes=2, predict={"threshold": rule})
    nodes, assignment = with_rare(job, rare), assign(job, 1)
    account = account_here(assignment)
    threshold = objective_of(assignment.card().target).threshold
    assert (threshold.label, threshold.rule) == (rare, rule) and (rule != 0.3 or threshold.probability == 0.3)

    with ThreadPoolExecutor(1) as pool:
        gather_predictions(assignment, tmp_path / "predictions.parquet", pool)
    table = pq.read_table(tmp_path / "predictions.parquet")
    assert json.loads(table.schema.metadata[b"threshold"]) == vars(threshold)
    probability = np.array(table["probabilities"].to_pylist())[:, int(rare == "z")]
    predicted = np.array(table["prediction"].to_pylist()) == rare
    assert np.array_equal(predicted, probability >= threshold.probability)
    assert not np.array_equal(predicted, probability >= 0.5)

    in_order = [nodes[name] for name in table["id"].to_pylist()]
    positive = np.array([node["label"] == rare for node in in_order])
    for split, found in {"test": account.test, "val": account.val}.items():
        rows = np.array([node["split"] == split and node["label"] is not None for node in in_order])
        assert found["precision"] == pytest.approx(sklearn.precision_score(positive[rows], predicted[rows]))
        assert found["recall"] == pytest.approx(sklearn.recall_score(positive[rows], predicted[rows]))
    expected = sklearn.confusion_matrix(positive[rows], predicted[rows], labels=[True, False])
    assert (account.curves["classes"], account.curves["confusion"]) == ([rare, "m"], expected.tolist())
    assert account_here(assignment, train=None).val == pytest.approx(account.val, rel=1e-5)
    if rule == "f1":
        tables = {name: tmp_path / f"{name}.parquet" for name in ("edges", "nodes")}
        scorer = Scorer(assignment.model, PredictSettings())
        assert scorer.predict(tables)["prediction"].tolist() == table["prediction"].to_pylist()


@pytest.mark.slow
def test_neither_the_workers_nor_the_test_labels_change_it(tmp_path):
    job = write_job(tmp_path, classes=2, predict={"threshold": "f1"})
    account_here(alone := assign(job, 1))
    nodes = pq.read_table(job.with_name("nodes.parquet")).to_pylist()
    change_nodes(job, label=["bee" if node["split"] == "test" else node["label"] for node in nodes])  # now the commoner
    account_of(spread := assign(job, 3), 3)
    before, after = (objective_of(each.card().target).threshold for each in (alone, spread))
    assert (after.label, after.probability) == (before.label, pytest.approx(before.probability, rel=1e-4))


@pytest.mark.parametrize(
    ("tables", "overrides", "reason"),
    [
        ({"classes": 3}, {}, "the labels have 3"),
        ({"labels": "list", "classes": 1}, {}, "a number above 0 and below 1"),
        ({"labels": "number"}, {}, "one of two classes"),
        ({"classes": 2}, {"predict.threshold": 1.5}, "below 1"),
        ({"classes": 2}, {"data.nodes.split": None, "data.nodes.split_shares": [1, 0, 0]}, "both classes"),
    ],
)
def test_it_is_refused_before_training(tmp_path, tables, overrides, reason):
    job = write_job(tmp_path, **tables, predict={"threshold": "f1"})
    with pytest.raises(InputError, match=rf"predict\.threshold.*{reason}"):
        check_trainable(load_job(job, overrides), StoredGraph.open(assign(job, 1, overrides).graph))


@pytest.mark.filterwarnings("error")
def test_the_curves_are_true_and_are_drawn_whatever_the_classes_are_called(tmp_path):
    random = np.random.default_rng(0)
    probability = random.random(5000) ** 3
    positive = random.random(5000) < probability
    curves = curves_of(positive, probability, probability > 2, ["詐欺", "$x^$"])
    area = np.diff(curves["recall"], prepend=0) @ curves["precision"]
    assert area == pytest.approx(sklearn.average_precision_score(positive, probability), abs=0.01)
    np.testing.assert_allclose(curves["actual_share"], curves["predicted_share"], atol=0.05)
    save_figures(two_class_figures(curves, None), tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["calibration", "confusion", "precision-recall"]


def test_with_lists_of_classes_it_decides_the_predictions_and_their_metrics(tmp_path):
    job = write_job(tmp_path, labels="list", predict={"threshold": 0.2})
    assignment = assign(job, 1)
    account = account_here(assignment)
    rows = predictions_of(assignment).to_pandas().merge(pq.read_table(tmp_path / "nodes.parquet").to_pandas(), on="id")
    classes, probabilities = np.array(assignment.card().target.classes), np.stack(rows.probabilities)
    assert ((probabilities > 0.2) & (probabilities < 0.5)).any()
    assert [list(x) for x in rows.prediction] == [list(classes[row > 0.2]) for row in probabilities]
    test = rows[(rows.split == "test") & rows.label.notna()]
    right = sum(len({*given} & {*true}) for given, true in zip(test.prediction, test.label, strict=True))
    assert account.test["micro_f1"] == pytest.approx(2 * right / (test.prediction.map(len) + test.label.map(len)).sum())

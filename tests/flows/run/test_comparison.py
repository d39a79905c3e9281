"""What a run says of a model beside its baselines, and when that keeps it from being promoted."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from halograph.flows.reports.summary import print_summary, result_markdown, score_list
from halograph.flows.run.comparison import Comparison
from halograph.flows.run.result import Evaluation, GraphCounts, Outcome, Result, SplitMetrics
from halograph.flows.tracking.champion import Champion, decide
from halograph.storage.model import Target
from halograph.storage.settings.registry import RegistrySettings
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import Score, Threshold
from support.plans import plan_for

SHARE, ERROR = Score("x", "accuracy"), Score("x", "MAE", higher_is_better=False)
NAMES = ("constant", "trees", "trees_with_neighbours")


def compare(score, model, *baselines):
    return Comparison.of(score, {"x": model}, {name: {"x": x} for name, x in zip(NAMES, baselines, strict=False)}, 1000)


@pytest.mark.parametrize(
    ("score", "figures", "loses_to", "finding"),
    [
        (SHARE, (0.9, 0.5, 0.7, 0.8), None, "helped: the best validation accuracy with it is 0.9000 for the model"),
        (SHARE, (0.6, 0.5, 0.7, 0.8), "0.8000 for trees with neighbours", "helped"),
        (SHARE, (0.705, 0.5, 0.7, 0.7), None, "did not clearly help"),
        (SHARE, (0.6, 0.5, 0.7, 0.69), "0.7000 for trees", "did not help"),
        (SHARE, (1.0, 0.5, 1.0, 1.0), None, "did not help"),
        (SHARE, (0.5, 0.5, 0.4, 0.4), "0.5000 for a constant", "did not help"),
        (ERROR, (2.0, 9.0, 5.0, 3.0), None, "helped"),
        (ERROR, (6.0, 9.0, 5.0, 7.0), "5.0000 for trees", "did not help"),
    ],
)
def test_it_says_whether_the_model_lost_and_the_graph_helped(score, figures, loses_to, finding):
    found = compare(score, *figures)
    assert (found.loses and found.loses.partition("against ")[2]) == loses_to
    assert found.about_graph.startswith(f"The graph {finding}") and found.graph_helped == finding.startswith("helped")


def test_a_constant_alone_says_nothing_of_the_graph():
    assert compare(SHARE, 0.9, 0.5) == Comparison(None, None, "")


def sameness(kind, labels, outputs, **fitted):
    classes, task = ((), "node_regression") if kind == "numbers" else (("fraud", "ok"), "node_classification")
    objective = objective_of(Target(task, kind, classes, pa.string(), fitted))
    graph = SimpleNamespace(classes=classes, report={"labels": {"counts": [1, 9]}})
    return objective.sameness(objective.tally(outputs, labels, graph), graph)


def test_nearly_one_value_is_found_in_every_task():
    random = np.random.default_rng(0)
    numbers, noise = random.normal(size=1000), random.normal(size=(1000, 2)) / 100
    scale = {"mean": 0.0, "deviation": 1.0, "loss": "mse"}
    assert "give or take" in sameness("numbers", numbers, noise[:, :1], **scale)["finding"]
    assert sameness("numbers", numbers, numbers[:, None] / 3, **scale) is None
    flags = random.random((1000, 2)) < [0.2, 0.9]
    assert "the same list" in sameness("class_lists", np.packbits(flags, axis=1), np.add(noise, [-1, 1]))["finding"]
    assert sameness("class_lists", np.packbits(flags, axis=1), flags - 0.5) is None


def test_a_model_that_never_predicts_a_rare_class_is_weak_only_if_it_cannot_rank_either():
    labels, noise = (np.arange(2000) >= 40).astype(int), np.random.default_rng(0).normal(size=(2000, 2)) / 100
    timid = np.eye(2)[labels] + [0, 4]
    assert sameness("classes", labels, np.eye(2)[labels]) is None  # though 98% of the predictions are one class
    assert sameness("classes", labels, timid, threshold={"label": "fraud", "rule": 0.02, "probability": 0.02}) is None
    useless, ranker = (
        Evaluation(SplitMetrics({}, {}), {}, (), None, sameness=sameness("classes", labels, outputs))
        for outputs in (np.add(noise, [0, 4]), timid)
    )
    assert useless.weakness == "it predicts 'ok' for 2,000 of 2,000 validation nodes, though 40 have another class"
    assert ranker.weakness is None and "set predict.threshold to f1" in ranker.warnings()[0]


@pytest.mark.parametrize("champion", [None, Champion("1", {"x": 0.1}), Champion("1", {}, "it is damaged")])
def test_a_weak_model_is_withheld_only_on_request(champion):
    def promoted(weakness, **settings):
        return decide(
            {"x": 0.5}, SHARE, champion, RegistrySettings(unscorable_champion="replace", **settings), weakness
        )

    assert promoted("it is weak").promote and promoted(None, weak_model="withhold").promote
    verdict = promoted("it is weak", weak_model="withhold")
    assert not verdict.promote and verdict.reason.startswith("it is weak")


def test_every_report_has_the_baselines_the_finding_and_the_threshold(capsys, tmp_path):
    model = SplitMetrics({"x": 0.9, "precision": 0.25, "recall": 0.75}, {"x": 0.8})
    baselines = {name: SplitMetrics({"x": x}, {"x": x}) for name, x in zip(NAMES, (0.5, 0.6, 0.7), strict=True)}
    comparison, threshold = compare(SHARE, 0.9, 0.5, 0.6, 0.7), Threshold("fraud", 0.125, "f1")
    evaluation = Evaluation(model, baselines, (SHARE,), SHARE, threshold, comparison=comparison)
    chosen = {"model.type": "sage", "model.head": True, "model.residual": False, "train.lr": 0.003}
    outcome = Outcome(GraphCounts(4, 4, 1, 2), plan_for("a"), evaluation, chosen=chosen)
    result = Result(**vars(outcome), stages={}, warnings=[], tracking_uri="", mlflow_run_id=None)
    print_summary(result, tmp_path, {})
    terminal, prefect, mlflow = capsys.readouterr().out, result_markdown(result), score_list(evaluation)
    for text in (terminal, prefect, mlflow):
        assert "The graph helped" in text and "0.7000" in text and "precision 0.2500, recall 0.7500" in text
        assert "fraud" in text and "from a probability of 0.125" in text
    assert all("type sage, head, lr 0.003" in text for text in (terminal, prefect))
    stored = result.to_json()
    assert (stored["graph_helped"], stored["threshold"]) == (
        True,
        {"label": "fraud", "probability": 0.125, "rule": "f1"},
    )

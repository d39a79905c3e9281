"""Each objective's metrics against scikit-learn's, with the examples divided among ranks."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics as sklearn

from halograph.storage.model import Target
from halograph.trainer.objectives import objective_of


def metrics_of(task, kind, labels, outputs, graph_classes=(), model_classes=(), **fitted):
    objective = objective_of(Target(task, kind, tuple(model_classes), pa.string(), fitted))
    counts = np.bincount(labels, minlength=2).tolist() if kind == "classes" else []
    graph = SimpleNamespace(classes=tuple(graph_classes), report={"labels": {"counts": counts}})
    by_rank = np.split(np.arange(len(labels)), [0, 2])  # the first rank has no example
    tallies = [objective.tally(outputs[rows], labels[rows], graph) for rows in by_rank]
    return objective.metrics(np.concatenate(tallies), graph)


def class_metrics(labels, logits, graph_classes, model_classes):
    return metrics_of("node_classification", "classes", labels, logits, graph_classes, model_classes)


def multilabel_metrics(flags, logits, graph_classes, model_classes):
    bits = np.packbits(flags, axis=1)
    return metrics_of("node_classification", "class_lists", bits, logits, graph_classes, model_classes)


@pytest.mark.parametrize("seed", range(6))
def test_two_class_metrics_match_scikit_learn_with_ties_and_either_class_rare(seed):
    random = np.random.default_rng(seed)
    rare = seed % 2
    labels = np.where(random.random(300) < 0.15, rare, 1 - rare)
    margin = np.round(labels + random.normal(size=300))
    logits = np.stack([np.zeros(300), margin], 1)
    assert class_metrics(labels, logits, "ab", "ab") == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(labels, logits.argmax(1)),
            "macro_f1": sklearn.f1_score(labels, logits.argmax(1), average="macro"),
            "loss": sklearn.log_loss(labels, 1 / (1 + np.exp(-margin))),
            "roc_auc": sklearn.roc_auc_score(labels, margin),
            "pr_auc": sklearn.average_precision_score(labels == rare, margin if rare else -margin),
        }
    )


def test_an_older_models_classes_are_matched_by_name():
    # The model knows c, z and a. The graph has a, b and c, and its nodes are a, b, c, c.
    logits = np.eye(3)[[2, 2, 0, 1]]
    assert class_metrics(np.array([0, 1, 2, 2]), logits, "abc", "cza")["accuracy"] == 0.5


def test_what_is_undefined_is_left_out():
    one_class = class_metrics(np.ones(3, np.int32), np.eye(2)[[0, 1, 1]], "ab", "ab")
    assert set(one_class) == {"accuracy", "macro_f1", "loss"}
    scale = {"mean": 0.0, "deviation": 1.0, "loss": "mse"}
    assert set(metrics_of("node_regression", "numbers", np.ones(3), np.ones((3, 1)), **scale)) == {
        "mae",
        "rmse",
        "loss",
    }


@pytest.mark.parametrize("seed", range(3))
def test_multilabel_metrics_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    flags = random.random((200, 11)) < np.linspace(0.05, 0.6, 11)  # more classes than one byte holds
    logits = 2.0 * flags - 1 + random.normal(size=flags.shape)
    assert multilabel_metrics(flags, logits, range(11), range(11)) == pytest.approx(
        {
            "micro_f1": sklearn.f1_score(flags, logits > 0, average="micro"),
            "macro_f1": sklearn.f1_score(flags, logits > 0, average="macro"),
            "loss": sklearn.log_loss(flags.ravel(), 1 / (1 + np.exp(-logits.ravel()))),
        }
    )


def test_an_older_multilabel_model_misses_new_classes_and_is_wrong_about_gone_ones():
    # The graph has a and b, and every node has both. The model knows z and a, and gives every node both.
    found = multilabel_metrics(np.ones((4, 2), bool), np.ones((4, 2)), "ab", "za")
    assert (found["micro_f1"], found["macro_f1"]) == pytest.approx((1 / 2, 1 / 3))


@pytest.mark.parametrize(
    ("loss", "of_error"),
    [("mse", np.square), ("l1", np.abs), ("huber", lambda e: np.where(abs(e) < 1, e**2 / 2, abs(e) - 0.5))],
)
def test_regression_metrics_are_in_the_users_units_and_the_loss_is_not(loss, of_error):
    random = np.random.default_rng(0)
    labels = 5e6 + 300 * random.normal(size=100)
    predicted = labels + 400 * random.normal(size=100)
    outputs = (predicted[:, None] - 5e6) / 300
    found = metrics_of("node_regression", "numbers", labels, outputs, mean=5e6, deviation=300.0, loss=loss)
    assert found == pytest.approx(
        {
            "mae": sklearn.mean_absolute_error(labels, predicted),
            "rmse": sklearn.root_mean_squared_error(labels, predicted),
            "r2": sklearn.r2_score(labels, predicted),
            "loss": of_error((predicted - labels) / 300).mean(),
        }
    )

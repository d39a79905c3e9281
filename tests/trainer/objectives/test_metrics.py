from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn

from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.objectives.metrics import evaluate


def metrics_of(labels, logits, graph_classes, model_classes):
    transport = Transport(torch.device("cpu"), Events())
    part = SimpleNamespace(stored=SimpleNamespace(classes=graph_classes), labels=labels, transport=transport)
    return evaluate(part, np.arange(len(labels)), torch.tensor(logits), model_classes)


@pytest.mark.parametrize("seed", range(6))
def test_two_class_metrics_match_scikit_learn_with_ties_and_either_class_rare(seed):
    random = np.random.default_rng(seed)
    rare = seed % 2
    labels = np.where(random.random(300) < 0.15, rare, 1 - rare)
    margin = np.round(labels + random.normal(size=300))
    logits = np.stack([np.zeros(300), margin], 1)
    assert metrics_of(labels, logits, "ab", "ab") == pytest.approx(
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
    assert metrics_of(np.array([0, 1, 2, 2]), logits, "abc", "cza")["accuracy"] == 0.5


def test_what_is_undefined_is_left_out():
    assert metrics_of(np.empty(0, np.int32), np.empty((0, 2)), "ab", "ab") == {}
    assert set(metrics_of(np.ones(3, np.int32), np.eye(2)[[0, 1, 1]], "ab", "ab")) == {"accuracy", "macro_f1", "loss"}

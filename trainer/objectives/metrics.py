"""Classification metrics over all ranks' nodes together. An average of per-rank values would depend on the parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.distributed.part import Part


def evaluate(part: Part, nodes: NDArray[np.int32], logits: Tensor, classes: Sequence[Any]) -> dict[str, float]:
    """Metrics of `logits`, whose columns are `classes`: an older model's need not be the graph's. A collective.

    Empty if no rank has a node; without the areas under curves unless both of exactly two classes are present.
    """
    known = {value: index for index, value in enumerate(part.stored.classes)}
    class_of_column = torch.tensor([known.get(value, -1) for value in classes])
    labels = torch.from_numpy(part.labels[nodes]).long()
    logits = logits.detach().to("cpu", torch.float64)
    # Each of the graph's classes against all others, as a log-probability: minus infinity if the model lacks it.
    log_p = logits.new_full((len(nodes), len(known)), -torch.inf)
    log_p[:, class_of_column[class_of_column >= 0]] = logits.log_softmax(1)[:, class_of_column >= 0]
    margin = (log_p[:, -1] - log_p[:, 0]).nan_to_num(0.0)
    local = [labels, class_of_column[logits.argmax(1)], -log_p.gather(1, labels[:, None])[:, 0], margin]
    truth, predicted, losses, margins = part.transport.gather(torch.stack(local, 1)).numpy().T
    if len(truth) == 0:
        return {}
    truth, predicted = truth.astype(np.int64), predicted.astype(np.int64)
    metrics = {"accuracy": np.mean(truth == predicted), "macro_f1": macro_f1(truth, predicted), "loss": losses.mean()}
    if len(known) == 2 and 0 < truth.sum() < len(truth):
        metrics["roc_auc"] = roc_auc(truth == 1, margins)
        # Precision and recall are those of the rarer class, which is the one that people look for.
        rare = int(np.count_nonzero(part.labels == 1) <= np.count_nonzero(part.labels == 0))
        metrics["pr_auc"] = average_precision(truth == rare, margins if rare else -margins)
    return {name: float(value) for name, value in metrics.items()}


def macro_f1(truth: NDArray[np.int64], predicted: NDArray[np.int64]) -> float:
    """The mean F1 of the classes that are present or predicted. A prediction of -1 is wrong for every class."""
    size = max(truth.max(), predicted.max()) + 1
    right = np.bincount(truth[truth == predicted], minlength=size)
    mentions = np.bincount(truth, minlength=size) + np.bincount(predicted[predicted >= 0], minlength=size)
    return float(np.mean(2 * right[mentions > 0] / mentions[mentions > 0]))


def roc_auc(positive: NDArray[np.bool_], scores: NDArray[np.float64]) -> float:
    true, false = _counts_by_threshold(positive, scores)
    return float(np.trapezoid(np.append(0, true), np.append(0, false)) / true[-1] / false[-1])


def average_precision(positive: NDArray[np.bool_], scores: NDArray[np.float64]) -> float:
    true, false = _counts_by_threshold(positive, scores)
    return float(np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1])


def _counts_by_threshold(
    positive: NDArray[np.bool_], scores: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """True and false positives at each distinct score, from the highest down."""
    order = np.argsort(-scores)
    ranked = scores[order]
    last_of_tie = np.append(ranked[1:] != ranked[:-1], True)
    return np.cumsum(positive[order])[last_of_tie], np.cumsum(~positive[order])[last_of_tie]

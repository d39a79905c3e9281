"""Classification metrics. scikit-learn has them all, but importing it would cost every rank a second and 50 MB."""

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def macro_f1(truth: NDArray[np.int64], predicted: NDArray[np.int64]) -> float:
    """The mean F1 of the classes that are present or predicted. A prediction of -1 is wrong for every class."""
    size = max(truth.max(), predicted.max()) + 1
    right = np.bincount(truth[truth == predicted], minlength=size)
    mentions = np.bincount(truth, minlength=size) + np.bincount(predicted[predicted >= 0], minlength=size)
    return float(np.mean(2 * right[mentions > 0] / mentions[mentions > 0]))


def roc_auc(positive: NDArray[np.bool_], scores: NDArray[np.float64]) -> float:
    true, false = counts_by_threshold(positive, scores)
    return float(np.trapezoid(np.append(0, true), np.append(0, false)) / true[-1] / false[-1])


def average_precision(positive: NDArray[np.bool_], scores: NDArray[np.float64]) -> float:
    true, false = counts_by_threshold(positive, scores)
    return float(np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1])


def counts_by_threshold(
    positive: NDArray[np.bool_], scores: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """True and false positives at each distinct score, from the highest down."""
    order = np.argsort(-scores)
    ranked = scores[order]
    last_of_tie = np.append(ranked[1:] != ranked[:-1], True)
    return np.cumsum(positive[order])[last_of_tie], np.cumsum(~positive[order])[last_of_tie]

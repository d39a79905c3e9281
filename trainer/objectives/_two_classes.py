"""What only two classes allow: a threshold on the probability of one of them, and curves over all thresholds.

Throughout, `positive` says which examples have that class, and `probability` is what the model gives it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.assignment import Curves, Metrics
from halograph.trainer.objectives._metrics import counts_by_threshold

Flags = NDArray[np.bool_]
Probabilities = NDArray[np.float64]

# Probabilities closer than this share may change places on another cluster, so no threshold is put between them.
LEAST_GAP = 1e-5
CURVE_POINTS, CALIBRATION_BINS = 300, 10


def best_threshold(positive: Flags, probability: Probabilities, metric: str) -> float:
    """Halfway between two examples' probabilities, and the highest of those that are equally good."""
    true, false = counts_by_threshold(positive, probability)
    falling = np.unique(probability)[::-1]
    next_below = np.append(falling[1:], 0.0)
    apart = falling - next_below >= LEAST_GAP * falling
    merit = _scores(true, false, true[-1], false[-1])[metric]
    best = np.argmax(np.where(apart, merit, -1))
    return float(falling[best] + next_below[best]) / 2


def threshold_metrics(positive: Flags, predicted: Flags) -> Metrics:
    """Both classes must occur. Precision is 0 where nothing is predicted."""
    scores = _scores(np.sum(predicted & positive), np.sum(predicted & ~positive), positive.sum(), np.sum(~positive))
    return {name: float(value) for name, value in scores.items()}


def curves_of(positive: Flags, probability: Probabilities, predicted: Flags, classes: list[str]) -> Curves:
    """`classes` names the positive class and then the other. Both must occur."""
    true, false = counts_by_threshold(positive, probability)
    shown = np.unique(np.searchsorted(true, np.linspace(min(1, true[-1]), true[-1], CURVE_POINTS)))
    edges = np.quantile(probability, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
    bins = np.unique(np.searchsorted(edges, probability), return_inverse=True)[1]
    sizes = np.bincount(bins)
    return {
        "classes": classes,
        "recall": (true / true[-1])[shown].tolist(),
        "precision": (true / (true + false))[shown].tolist(),
        "predicted_share": (np.bincount(bins, probability) / sizes).tolist(),
        "actual_share": (np.bincount(bins, positive) / sizes).tolist(),
        "confusion": np.bincount(2 * ~positive + ~predicted, minlength=4).reshape(2, 2).tolist(),
    }


def _scores(true: Any, false: Any, positives: Any, negatives: Any) -> dict[str, Any]:
    """From the counts of true and false positives, at one threshold or at many."""
    return {
        "precision": true / np.maximum(true + false, 1),
        "recall": true / positives,
        "f1": 2 * true / (true + false + positives),
        "balanced_accuracy": (true / positives + 1 - false / negatives) / 2,
    }

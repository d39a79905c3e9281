"""Boosted trees for the baselines. scikit-learn is imported on use, as ranks and the driver never fit any."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Inputs = NDArray[np.float32]  # [examples, width]
Outputs = NDArray[np.float64]  # [examples, outputs]
# From inputs, and a guess at each class's probability for each example, which serves the classes that have no trees.
Predictor = Callable[[Inputs, Outputs], Outputs]

MOST_CLASSES = 50  # each takes a tree in every round, so rarer ones get none
FEWEST_ROUNDS, MOST_ROUNDS = 20, 500
ROUNDS_WITHOUT_VALIDATION = 100
PATIENCE = 15
LEAST_GUESS = 1e-6  # keeps every loss finite


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    labels: NDArray[Any]

    def labelled(self, labels: NDArray[Any]) -> "Examples":
        return Examples(self.inputs, labels)


def commonest(counts: NDArray[Any]) -> NDArray[np.int64]:
    """The classes that get trees, in rising order. One that no example has gets none."""
    return np.sort(np.argsort(-counts, kind="stable")[: min(MOST_CLASSES, np.count_nonzero(counts))])


def fit_classes(training: Examples, validation: Examples, classes: int, trees: int) -> Predictor:
    """To the log-probability of each class. The labels count from 0."""
    from scipy.special import log_softmax
    from sklearn.ensemble import HistGradientBoostingClassifier

    counts = np.bincount(training.labels, minlength=classes)
    own = commonest(counts)
    # The other classes that occur form one last group, and share its probability as the guesses do.
    group = np.where(counts > 0, len(own), -1)
    group[own] = np.arange(len(own))
    groups, seen = group.max() + 1, group >= 0
    if groups < 2:
        return lambda inputs, guesses: np.log(guesses.clip(LEAST_GUESS))
    known = seen[validation.labels]
    predict = _boost(
        HistGradientBoostingClassifier,
        training.labelled(group[training.labels]),
        Examples(validation.inputs[known], group[validation.labels[known]]),
        trees // (groups if groups > 2 else 1),
    )

    def log_probabilities(inputs: Inputs, guesses: Outputs) -> Outputs:
        logits = predict(inputs) if groups > 2 else np.pad(predict(inputs), ((0, 0), (1, 0)))
        by_group, rows = log_softmax(logits, axis=1), np.log(guesses.clip(LEAST_GUESS))
        rows[:, own] = by_group[:, : len(own)]
        if (others := group == len(own)).any():
            rows[:, others] = by_group[:, -1:] + log_softmax(rows[:, others], axis=1)
        return rows

    return log_probabilities


def fit_flags(training: Examples, validation: Examples, trees: int) -> Predictor:
    """To a logit for each column of the labels, which are 0 or 1."""
    from scipy.special import logit
    from sklearn.ensemble import HistGradientBoostingClassifier

    members = training.labels.sum(axis=0, dtype=np.int64)
    own = commonest(np.where(members < len(training.labels), members, 0))
    predictors = {
        column: _boost(
            HistGradientBoostingClassifier,
            training.labelled(training.labels[:, column]),
            validation.labelled(validation.labels[:, column]),
            trees // len(own),
        )
        for column in own
    }

    def logits(inputs: Inputs, guesses: Outputs) -> Outputs:
        rows: Outputs = logit(guesses.clip(LEAST_GUESS, 1 - LEAST_GUESS))
        for column, predict in predictors.items():
            rows[:, column] = predict(inputs)[:, 0]
        return rows

    return logits


def fit_numbers(training: Examples, validation: Examples, loss: str, trees: int) -> Predictor:
    """`loss` is as scikit-learn names it."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    predict = _boost(HistGradientBoostingRegressor, training, validation, trees, loss=loss)
    return lambda inputs, guesses: predict(inputs)


def _boost(
    kind: Any, training: Examples, validation: Examples, rounds: int, **options: Any
) -> Callable[[Inputs], Outputs]:
    """To the raw scores after the round with the least validation loss."""
    stops_early = len(validation.labels) > 0
    rounds = int(np.clip(rounds, FEWEST_ROUNDS, MOST_ROUNDS if stops_early else ROUNDS_WITHOUT_VALIDATION))
    model = kind(
        max_iter=rounds,
        learning_rate=float(np.clip(25 / rounds, 0.05, 0.3)),  # fewer rounds need longer steps
        min_samples_leaf=int(np.clip(len(training.labels) // 10, 1, 20)),
        max_features=0.3,
        max_bins=127,
        l2_regularization=1.0,
        early_stopping=stops_early,
        n_iter_no_change=PATIENCE,
        random_state=0,
        **options,
    )
    held_out = {"X_val": validation.inputs, "y_val": validation.labels} if stops_early else {}
    empty = np.isnan(training.inputs).all(axis=0)  # scikit-learn cannot put such an input into bins
    model.fit(np.where(empty, 0, training.inputs), training.labels, **held_out)
    best = int(np.argmax(model.validation_score_[1:])) if stops_early else rounds - 1  # the first score has no tree
    by_round = getattr(model, "staged_decision_function", model.staged_predict)
    return lambda inputs: next(itertools.islice(by_round(inputs), best, None)).reshape(len(inputs), -1)

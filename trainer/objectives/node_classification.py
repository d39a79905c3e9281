"""One class for each node."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.assignment import CONSTANT, Curves, Metrics, Sameness
from halograph.storage.errors import InputError
from halograph.storage.graph import VAL, StoredGraph
from halograph.storage.model import Target
from halograph.storage.predictions import list_column
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job
from halograph.trainer.boosting import Examples, Predictor, fit_classes
from halograph.trainer.objectives._classes import check_named_weights, named_weights, places_among
from halograph.trainer.objectives._metrics import average_precision, log_softmax, macro_f1, roc_auc
from halograph.trainer.objectives._two_classes import best_threshold, curves_of, threshold_metrics
from halograph.trainer.objectives.base import (
    LEAST_SHARE,
    NEARLY_CONSTANT,
    Floats,
    LabelObjective,
    Labels,
    Score,
    Threshold,
    labels_key,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from halograph.trainer.objectives.base import Criterion

ACCURACY, ROC_AUC = Score("accuracy", "accuracy"), Score("roc_auc", "ROC AUC")
USEFUL_ROC_AUC = 0.6  # from here on, probabilities are taken to rank the nodes even if one class is always the likelier


class NodeClassification(LabelObjective):
    """The outputs are logits, one for each class."""

    task = "node_classification"
    label_kind = "classes"
    shown = (ACCURACY, Score("macro_f1", "macro F1"), ROC_AUC, Score("pr_auc", "PR AUC"))

    @classmethod
    def check_trainable(cls, job: Job, graph: StoredGraph) -> None:
        if len(graph.classes) == 1:
            raise InputError(
                f"Every label is {graph.classes[0]!r}, and training needs two classes. Check {labels_key(job)}.label."
            )
        super().check_trainable(job, graph)
        check_named_weights(job.train, graph.classes)

    @classmethod
    def check_threshold(cls, job: Job, graph: StoredGraph) -> None:
        rule, count = job.predict.threshold, len(graph.classes)
        require(
            count == 2, "predict.threshold", rule, f"left out, as it is for two classes and the labels have {count}"
        )
        if isinstance(rule, int | float):
            require(0 < rule < 1, "predict.threshold", rule, "above 0 and below 1, or f1 or balanced_accuracy")
        elif len(np.unique(cls.labels(graph)[cls.members(graph, VAL)])) < 2:
            raise InputError(
                f"predict.threshold: {rule} needs validation {cls.noun}s of both classes. Give a number instead, or "
                f"check {labels_key(job)}.split."
            )

    @classmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        weights = named_weights(job.train, graph.classes)
        counts = np.array(graph.report["labels"]["splits"]["train"])
        if job.train.class_weights == "balanced" and counts.any():
            weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        fitted: dict[str, Any] = {"class_weights": weights.tolist()}
        if job.predict.threshold is not None and len(graph.classes) == 2:
            fitted["threshold"] = {"label": graph.classes[_rarer(counts)], "rule": job.predict.threshold}
        return fitted

    def fit_on_validation(self, tallies: Floats, graph: StoredGraph) -> dict[str, Any]:
        if not (wanted := self.target.fitted.get("threshold")):
            return self.target.fitted
        probability = wanted["rule"]
        if isinstance(probability, str):
            probability = best_threshold(*_about(graph.classes.index(wanted["label"]), tallies), wanted["rule"])
        return {**self.target.fitted, "threshold": {**wanted, "probability": probability}}

    def label_rows(self, labels: Labels, graph: StoredGraph) -> Floats:
        """One-hot. A class that the model lacks is all zeros."""
        column, rows = places_among(graph.classes, self.target.classes)[labels], np.zeros((len(labels), self.width))
        rows[column >= 0, column[column >= 0]] = 1
        return rows

    def outputs_for(self, means: Floats) -> Floats:
        return np.log(means.clip(LEAST_SHARE))

    @property
    def width(self) -> int:
        return max(len(self.target.classes), 2)  # a job without labels can still be planned

    def truth(self, labels: Labels) -> NDArray[np.int64]:
        return labels.astype(np.int64)

    def criterion(self, device: torch.device, dtype: torch.dtype) -> Criterion:
        import torch

        weights = torch.tensor(self.target.fitted["class_weights"], dtype=dtype).to(device)
        return lambda logits, truth: torch.nn.functional.cross_entropy(logits, truth, weights, reduction="sum")

    def weight(self, labels: Labels) -> float:
        return float(np.take(self.target.fitted["class_weights"], labels).sum())

    def tally(self, outputs: Floats, labels: Labels, graph: StoredGraph) -> Floats:
        """A row an example: its class, the predicted one, its loss, and the last class's lead over the first."""
        class_of_column = places_among(self.target.classes, graph.classes)
        known = class_of_column >= 0
        # The log-probability of each of the graph's classes: minus infinity where the model lacks it.
        log_p = np.full((len(labels), len(graph.classes)), -np.inf)
        log_p[:, class_of_column[known]] = log_softmax(outputs)[:, known]
        with np.errstate(invalid="ignore"):
            margin = np.nan_to_num(log_p[:, -1] - log_p[:, 0])
        predicted = class_of_column[outputs.argmax(axis=1)]
        return np.stack([labels, predicted, -log_p[np.arange(len(labels)), labels], margin], axis=1)

    def metrics(self, tallies: Floats, graph: StoredGraph) -> Metrics:
        """The areas under curves need both of exactly two classes."""
        (truth, predicted), (losses, margins) = tallies.T[:2].astype(np.int64), tallies.T[2:]
        found = {"accuracy": np.mean(truth == predicted), "macro_f1": macro_f1(truth, predicted), "loss": losses.mean()}
        if len(graph.classes) == 2 and 0 < truth.sum() < len(truth):
            found["roc_auc"] = roc_auc(truth == 1, margins)
            # Precision and recall are those of the rarer class, which is the one that people look for.
            rare = _rarer(graph.report["labels"]["counts"])
            found["pr_auc"] = average_precision(truth == rare, margins if rare else -margins)
            if (sought := self._thresholded(graph)) is not None:
                found |= threshold_metrics(truth == sought, self._predicted(tallies, graph) == sought)
        return {name: float(value) for name, value in found.items()}

    def selects_by(self, metrics: Metrics) -> Score:
        return ROC_AUC if ROC_AUC.name in metrics else ACCURACY

    def sameness(self, tallies: Floats, graph: StoredGraph) -> Sameness | None:
        truth, predicted = tallies[:, 0].astype(np.int64), self._predicted(tallies, graph)
        usual = np.bincount(predicted).argmax()
        # Against the labels' own commonest class, as the model's may be a rare one.
        if np.mean(predicted != usual) >= NEARLY_CONSTANT * np.mean(truth != np.bincount(truth).argmax()):
            return None
        finding = (
            f"it predicts {graph.classes[usual]!r} for {np.sum(predicted == usual):,} of {len(truth):,} validation "
            f"{self.noun}s, though {np.sum(truth != usual):,} have another class"
        )
        area = self.metrics(tallies, graph).get(ROC_AUC.name, 0.0)
        if area < USEFUL_ROC_AUC:
            return {"finding": finding, "advice": "", "still_ranks": False}
        remedy = "try another predict.threshold, such as f1" if self.threshold else "set predict.threshold to f1"
        advice = (
            f"Its probabilities do rank the {self.noun}s (ROC AUC {ROC_AUC.text(area)}), so use those, or {remedy}."
        )
        return {"finding": finding, "advice": advice, "still_ranks": True}

    def curves(self, tallies: Floats, graph: StoredGraph) -> Curves | None:
        if len(graph.classes) != 2:
            return None
        if (sought := self._thresholded(graph)) is None:
            sought = _rarer(graph.report["labels"]["counts"])
        names = [str(graph.classes[place]) for place in (sought, 1 - sought)]
        return curves_of(*_about(sought, tallies), self._predicted(tallies, graph) == sought, names)

    def baselines(self, training_labels: Labels) -> dict[str, Floats]:
        """The classes' frequencies. Half a count more keeps the loss finite for a class that no training node has."""
        return {CONSTANT: np.log(np.bincount(training_labels, minlength=self.width) + 0.5)}

    def fit_trees(self, training: Examples, validation: Examples, trees: int) -> Predictor:
        return fit_classes(training, validation, self.width, trees)

    @property
    def threshold(self) -> Threshold | None:
        stored = self.target.fitted.get("threshold", {})
        return Threshold(**stored) if "probability" in stored else None

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def columns(self, scores: NDArray[np.floating]) -> dict[str, pa.Array]:
        classes = pa.array(self.target.classes, self.target.label_type)
        chosen = scores.argmax(axis=1)
        if threshold := self.threshold:
            sought = self.target.classes.index(threshold.label)
            chosen = np.where(scores[:, sought].astype(np.float64) >= threshold.probability, sought, 1 - sought)
        return {"prediction": classes.take(chosen), "probabilities": list_column(scores)}

    def metadata(self) -> dict[str, str]:
        threshold = {"threshold": json.dumps(vars(self.threshold))} if self.threshold else {}
        return {"classes": json.dumps(list(self.target.classes)), **threshold}

    def _thresholded(self, graph: StoredGraph) -> int | None:
        """Which of the graph's classes the threshold applies to, if there is one and the graph has the model's two."""
        if self.threshold is None or len(graph.classes) != 2:
            return None
        places = places_among(self.target.classes, graph.classes)
        return int(places[self.target.classes.index(self.threshold.label)]) if places.min() >= 0 else None

    def _predicted(self, tallies: Floats, graph: StoredGraph) -> NDArray[np.int64]:
        """As the `prediction` column has it."""
        if self.threshold is None or (sought := self._thresholded(graph)) is None:
            return tallies[:, 1].astype(np.int64)
        return np.where(_about(sought, tallies)[1] >= self.threshold.probability, sought, 1 - sought)


def _rarer(counts: Any) -> int:
    """Of two classes; the second in a tie."""
    return int(counts[1] <= counts[0])


def _about(sought: int, tallies: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """Which examples have this one of two classes, and its probability in the predictions' float32."""
    lead = tallies[:, 3] if sought else -tallies[:, 3]
    return tallies[:, 0] == sought, np.exp(-np.logaddexp(0, -lead)).astype(np.float32).astype(np.float64)

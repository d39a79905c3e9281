"""One class for each node."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.assignment import Metrics
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import Target
from halograph.storage.predictions import list_column
from halograph.storage.settings.job import Job
from halograph.trainer.boosting import Examples, Predictor, fit_classes
from halograph.trainer.objectives._classes import check_named_weights, named_weights, places_among
from halograph.trainer.objectives._metrics import average_precision, log_softmax, macro_f1, roc_auc
from halograph.trainer.objectives.base import Floats, Labels, Objective, Score, labels_key

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from halograph.trainer.objectives.base import Criterion

ACCURACY, ROC_AUC = Score("accuracy", "accuracy"), Score("roc_auc", "ROC AUC")


class NodeClassification(Objective):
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
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        weights = named_weights(job.train, graph.classes)
        counts = np.array(graph.report["labels"]["splits"]["train"])
        if job.train.class_weights == "balanced" and counts.any():
            weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        return {"class_weights": weights.tolist()}

    def label_rows(self, labels: Labels, graph: StoredGraph) -> Floats:
        """One-hot. A class that the model lacks is all zeros."""
        column, rows = places_among(graph.classes, self.target.classes)[labels], np.zeros((len(labels), self.width))
        rows[column >= 0, column[column >= 0]] = 1
        return rows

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
            first, second = graph.report["labels"]["counts"]
            rare = int(second <= first)
            found["pr_auc"] = average_precision(truth == rare, margins if rare else -margins)
        return {name: float(value) for name, value in found.items()}

    def selects_by(self, metrics: Metrics) -> Score:
        return ROC_AUC if ROC_AUC.name in metrics else ACCURACY

    def baselines(self, training_labels: Labels) -> dict[str, Floats]:
        """The classes' frequencies. Half a count more keeps the loss finite for a class that no training node has."""
        return {"constant": np.log(np.bincount(training_labels, minlength=self.width) + 0.5)}

    def fit_trees(self, training: Examples, validation: Examples, trees: int) -> Predictor:
        return fit_classes(training, validation, np.exp(self.baselines(training.labels)["constant"]), trees)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def columns(self, scores: NDArray[np.floating]) -> dict[str, pa.Array]:
        classes = pa.array(self.target.classes, self.target.label_type)
        return {"prediction": classes.take(scores.argmax(axis=1)), "probabilities": list_column(scores)}

    def metadata(self) -> dict[str, str]:
        return {"classes": json.dumps(list(self.target.classes))}

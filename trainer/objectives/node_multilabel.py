"""Any number of classes for each node."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.assignment import CONSTANT, Metrics, Sameness
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import Target
from halograph.storage.predictions import list_column
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job
from halograph.trainer.boosting import Examples, Predictor, fit_flags
from halograph.trainer.objectives._classes import check_named_weights, named_weights, places_among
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

MICRO_F1 = Score("micro_f1", "micro F1")


class NodeMultilabel(LabelObjective):
    """The outputs are logits, one for each class. A class is predicted where its probability is above a threshold."""

    task = "node_classification"
    label_kind = "class_lists"
    shown = (MICRO_F1, Score("macro_f1", "macro F1"))
    # F1 is highest where the threshold is half of that F1 itself. This suits 0.7, and costs others little.
    usual_threshold = 0.35

    @classmethod
    def check_trainable(cls, job: Job, graph: StoredGraph) -> None:
        super().check_trainable(job, graph)
        if not any(graph.report["labels"]["splits"]["train"]):
            raise InputError(f"Every training {cls.noun}'s list of classes is empty. Check {labels_key(job)}.label.")
        check_named_weights(job.train, graph.classes)

    @classmethod
    def check_threshold(cls, job: Job, graph: StoredGraph) -> None:
        given = job.predict.threshold
        is_share = isinstance(given, float) and 0 < given < 1
        require(is_share, "predict.threshold", given, "a number above 0 and below 1, as the labels are lists")

    @classmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        """A class's weight is that of the nodes that have it, against 1 for those that do not."""
        weights, counted = named_weights(job.train, graph.classes), graph.report["labels"]
        if job.train.class_weights == "balanced":
            members = np.array(counted["splits"]["train"])
            weights = np.maximum(counted["split_sizes"]["train"] - members, 1) / np.maximum(members, 1)
        threshold = {} if job.predict.threshold is None else {"threshold": job.predict.threshold}
        return {"class_weights": weights.tolist(), **threshold}

    @property
    def threshold(self) -> Threshold | None:
        given = self.target.fitted.get("threshold")
        return given and Threshold(None, given, given)

    def judged_by(self) -> dict[str, Any]:
        return {"threshold": self._cut} if self.threshold else {}

    @property
    def _cut(self) -> float:
        return float(self.target.fitted.get("threshold", 0.5))

    def label_rows(self, labels: Labels, graph: StoredGraph) -> Floats:
        places, rows = places_among(self.target.classes, graph.classes), np.zeros((len(labels), self.width))
        rows[:, np.flatnonzero(places >= 0)] = np.unpackbits(labels, axis=1)[:, places[places >= 0]]
        return rows

    def outputs_for(self, means: Floats) -> Floats:
        return np.log(means.clip(LEAST_SHARE) / (1 - means).clip(LEAST_SHARE))

    @property
    def width(self) -> int:
        return max(len(self.target.classes), 1)

    def truth(self, labels: Labels) -> NDArray[np.uint8]:
        return np.unpackbits(labels, axis=1, count=self.width)

    def criterion(self, device: torch.device, dtype: torch.dtype) -> Criterion:
        import torch
        from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

        weights = torch.tensor(self.target.fitted["class_weights"], dtype=dtype).to(device)
        return lambda logits, truth: cross_entropy(logits, truth.to(dtype), pos_weight=weights, reduction="sum")

    def weight(self, labels: Labels) -> float:
        return float(len(labels) * self.width)

    def tally(self, outputs: Floats, labels: Labels, graph: StoredGraph) -> Floats:
        """A row for each class of the graph, then for each that only the model has.

        It holds how many examples have the class, are given it, and both; their summed loss; and their number.
        """
        rows = places_among(self.target.classes, graph.classes)
        gone = rows < 0
        rows[gone] = len(graph.classes) + np.arange(gone.sum())
        truth = np.unpackbits(labels, axis=1, count=len(graph.classes)).astype(bool)
        truth = np.pad(truth, ((0, 0), (0, gone.sum())))
        logits = np.full(truth.shape, -np.inf)  # the model never predicts a class that it lacks
        logits[:, rows] = outputs
        predicted = logits > np.log(self._cut / (1 - self._cut))
        losses = np.logaddexp(0, np.where(truth, -logits, logits))
        sums = [each.sum(axis=0) for each in (truth, predicted, truth & predicted, losses)]
        return np.stack([*sums, np.full(truth.shape[1], len(truth))], axis=1)

    def metrics(self, tallies: Floats, graph: StoredGraph) -> Metrics:
        true, predicted, right, losses, examples = self._totals(tallies, graph)
        mentions = true + predicted
        seen = mentions > 0
        return {
            "micro_f1": float(2 * right.sum() / mentions.sum()) if seen.any() else 0.0,
            "macro_f1": float(np.mean(2 * right[seen] / mentions[seen])) if seen.any() else 0.0,
            "loss": float(losses.sum() / examples.sum()),
        }

    def selects_by(self, metrics: Metrics) -> Score:
        return MICRO_F1

    def sameness(self, tallies: Floats, graph: StoredGraph) -> Sameness | None:
        true, predicted, _, _, examples = self._totals(tallies, graph)
        # How many pairs of a node and a class differ from what most nodes have for that class.
        in_labels, in_predictions = (np.minimum(members, examples - members).sum() for members in (true, predicted))
        if in_predictions >= NEARLY_CONSTANT * in_labels:
            return None
        finding = f"it predicts the same list of classes for nearly every validation {self.noun}"
        return {"finding": finding, "advice": "", "still_ranks": False}

    def baselines(self, training_labels: Labels) -> dict[str, Floats]:
        """Each class's frequency. Half a count on either side keeps the logits finite."""
        members = self.truth(training_labels).sum(axis=0)
        return {CONSTANT: np.log((members + 0.5) / (len(training_labels) - members + 0.5))}

    def fit_trees(self, training: Examples, validation: Examples, trees: int) -> Predictor:
        to_learn, to_stop = (examples.labelled(self.truth(examples.labels)) for examples in (training, validation))
        return fit_flags(to_learn, to_stop, trees)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def columns(self, scores: NDArray[np.floating]) -> dict[str, pa.Array]:
        chosen, classes = scores > self._cut, pa.array(self.target.classes, self.target.label_type)
        offsets = np.concatenate([[0], np.cumsum(chosen.sum(axis=1))]).astype(np.int32)
        prediction = pa.ListArray.from_arrays(offsets, classes.take(np.nonzero(chosen)[1]))
        return {"prediction": prediction, "probabilities": list_column(scores)}

    def metadata(self) -> dict[str, str]:
        threshold = {"threshold": json.dumps(vars(self.threshold))} if self.threshold else {}
        return {"classes": json.dumps(list(self.target.classes)), **threshold}

    def _totals(self, tallies: Floats, graph: StoredGraph) -> Floats:
        """[5, classes]: the sums of all ranks' tallies."""
        return tallies.reshape(-1, len({*graph.classes, *self.target.classes}), 5).sum(axis=0).T

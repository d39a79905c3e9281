"""A number for each node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.assignment import CONSTANT, Metrics, Sameness
from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.model import Target
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job
from halograph.trainer.boosting import Examples, Predictor, fit_numbers
from halograph.trainer.objectives.base import NEARLY_CONSTANT, Floats, LabelObjective, Labels, Score, labels_key

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from halograph.trainer.objectives.base import Criterion

MAE, RMSE = Score("mae", "MAE", higher_is_better=False), Score("rmse", "RMSE", higher_is_better=False)
HUBER_DELTA = 1.0  # in standard deviations of the training labels


class NodeRegression(LabelObjective):
    """The output is the label in standard deviations from the training nodes' mean, so that one learning rate suits
    any unit. The loss is in those terms too. Metrics and predictions are in the user's units.
    """

    task = "node_regression"
    label_kind = "numbers"
    shown = (MAE, RMSE, Score("r2", "R²"))
    losses = ("mse", "l1", "huber")

    @classmethod
    def check_trainable(cls, job: Job, graph: StoredGraph) -> None:
        super().check_trainable(job, graph)
        training = cls.labels(graph)[cls.members(graph, TRAIN)]
        if training.min() == training.max():
            raise InputError(
                f"Every training label is {training[0]:g}, so there is nothing to learn. Check {labels_key(job)}.label."
            )
        weights = job.train.class_weights
        require(weights == "none", "train.class_weights", weights, "left out, as regression has no classes")

    @classmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        loss = job.train.loss or cls.losses[0]
        if warm:  # its weights give numbers on its own scale
            return {**warm.fitted, "loss": loss}
        training = cls.labels(graph)[cls.members(graph, TRAIN)]
        mean, deviation = (training.mean(), training.std()) if len(training) else (0.0, 0.0)
        return {"mean": float(mean), "deviation": float(deviation) or 1.0, "loss": loss}

    def label_rows(self, labels: Labels, graph: StoredGraph) -> Floats:
        return self.truth(labels)[:, None]

    def outputs_for(self, means: Floats) -> Floats:
        return means

    @property
    def width(self) -> int:
        return 1

    def truth(self, labels: Labels) -> Floats:
        return (labels - self.target.fitted["mean"]) / self.target.fitted["deviation"]

    def criterion(self, device: torch.device, dtype: torch.dtype) -> Criterion:
        return lambda outputs, truth: self._losses(outputs[:, 0] - truth.to(dtype)).sum()

    def tally(self, outputs: Floats, labels: Labels, graph: StoredGraph) -> Floats:
        """A row an example: its label, the prediction, and its loss."""
        losses = self._losses(outputs[:, 0] - self.truth(labels))
        return np.stack([labels, self._in_user_units(outputs), losses], axis=1)

    def metrics(self, tallies: Floats, graph: StoredGraph) -> Metrics:
        """R² needs labels that differ."""
        truth, predicted, losses = tallies.T
        squared = np.mean(np.square(predicted - truth))
        found = {"mae": np.mean(np.abs(predicted - truth)), "rmse": np.sqrt(squared), "loss": losses.mean()}
        if truth.min() < truth.max():
            found["r2"] = 1 - squared / truth.var()
        return {name: float(value) for name, value in found.items()}

    def selects_by(self, metrics: Metrics) -> Score:
        return RMSE if self.target.fitted["loss"] == "mse" else MAE

    def sameness(self, tallies: Floats, graph: StoredGraph) -> Sameness | None:
        """By the mean distance from the median, as a long tail would inflate the labels' deviation."""
        truth, predicted = (np.mean(np.abs(values - np.median(values))) for values in tallies.T[:2])
        if predicted >= NEARLY_CONSTANT * truth:
            return None
        finding = (
            f"it predicts about {np.median(tallies[:, 1]):.6g} for every validation {self.noun}, give or take "
            f"{predicted:.2g}, where the labels vary by {truth:.2g}"
        )
        return {"finding": finding, "advice": "", "still_ranks": False}

    def baselines(self, training_labels: Labels) -> dict[str, Floats]:
        """The constant with the least error on the training nodes, by the metric that selects."""
        centre = np.mean if self.target.fitted["loss"] == "mse" else np.median
        return {CONSTANT: self.truth(np.array([centre(training_labels)]))}

    def fit_trees(self, training: Examples, validation: Examples, trees: int) -> Predictor:
        """They too aim at the metric that selects."""
        to_learn, to_stop = (examples.labelled(self.truth(examples.labels)) for examples in (training, validation))
        loss = "squared_error" if self.target.fitted["loss"] == "mse" else "absolute_error"
        return fit_numbers(to_learn, to_stop, loss, trees)

    def judged_by(self) -> dict[str, Any]:
        return self.target.fitted

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs

    def columns(self, scores: NDArray[np.floating]) -> dict[str, pa.Array]:
        return {"prediction": pa.array(self._in_user_units(scores))}

    def _in_user_units(self, outputs: NDArray[np.floating]) -> Floats:
        """In float64, as a large mean would leave float32 too few digits for the spread around it."""
        return outputs[:, 0].astype(np.float64) * self.target.fitted["deviation"] + self.target.fitted["mean"]

    def _losses(self, errors: Any) -> Any:
        """Of a tensor or an array."""
        match self.target.fitted["loss"]:
            case "l1":
                return abs(errors)
            case "huber":
                near = abs(errors).clip(max=HUBER_DELTA)
                return near * (abs(errors) - near / 2)
        return errors * errors

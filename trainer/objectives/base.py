"""The seam between the pipeline and a task. Nothing outside this folder asks which task it is running.

The driver and the planner use objectives too, and must start without torch. So the modules here import it only inside
the methods that a rank calls.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.assignment import Curves, Metrics, Sameness
from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, VAL, StoredGraph
from halograph.storage.model import Inputs, Target
from halograph.storage.pairs import NODES, Unit
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job, ModelSettings
from halograph.trainer.boosting import Examples, Predictor
from halograph.trainer.objectives._classes import places_among

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    Criterion = Callable[[Tensor, Tensor], Tensor]

Labels = NDArray[Any]  # a value or a row for each example, as the task's reader stored them
Floats = NDArray[np.float64]

LEAST_SHARE = 1e-9  # of a class, where a rule would give it none and so have an infinite loss
# Predictions are nearly one value where they vary by less than this share of what the labels do.
NEARLY_CONSTANT = 0.05


@dataclass(frozen=True)
class Score:
    """A metric that people are shown."""

    name: str
    title: str
    higher_is_better: bool = True

    def text(self, value: float) -> str:
        """Four decimals for a share, and as many digits as matter for an error in the user's units."""
        return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 100 else f"{value:.6g}"

    def merit(self, metrics: Metrics) -> float:
        """Its value among `metrics`, signed so that more is better."""
        return metrics[self.name] if self.higher_is_better else -metrics[self.name]

    def standard_error(self, value: float, examples: int) -> float:
        """Roughly: a score is taken for a share of the examples, and an error for the deviation of normal ones."""
        if self.higher_is_better:
            return math.sqrt(max(value * (1 - value), 0) / examples)
        return value / math.sqrt(2 * examples)


@dataclass(frozen=True)
class Threshold:
    """A model with two classes predicts `label` where its probability is `probability` or more.

    With lists of classes `label` is None, and each class is predicted whose probability is higher.
    """

    label: Any
    probability: float
    rule: str | float  # as `predict.threshold` gave it


class Objective(ABC):
    """All that differs between tasks. An encoder gives embeddings, and the objective's head makes them outputs."""

    known: ClassVar[list[type[Objective]]] = []

    task: ClassVar[str]  # as a job names it
    label_kind: ClassVar[str]  # its reader, a module of `tasks/ingest/labels/`
    unit: ClassVar[Unit] = NODES  # what one example is
    noun: ClassVar[str] = "node"  # and what messages call it
    shown: ClassVar[tuple[Score, ...]]  # in the order of reports
    losses: ClassVar[tuple[str, ...]] = ()  # what `train.loss` may choose from
    usual_threshold: ClassVar[float | None] = None  # what `model.type: auto` takes for `predict.threshold`

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "task"):
            Objective.known.append(cls)

    def __init__(self, target: Target) -> None:
        self.target = target

    # Examples

    @classmethod
    def members(cls, graph: StoredGraph, split: int) -> NDArray[np.bool_]:
        """For each example, whether it is in this split."""
        return graph.splits() == split

    @classmethod
    def seeds(cls, graph: StoredGraph, split: int) -> NDArray[np.bool_]:
        """For each node, whether an example of this split needs its embedding."""
        if graph.examples_are_nodes:
            return cls.members(graph, split)
        pairs, needed = graph.pairs()[cls.members(graph, split)], np.zeros(graph.num_nodes, bool)
        needed[pairs.src] = needed[pairs.dst] = True
        return needed

    @classmethod
    @abstractmethod
    def check_trainable(cls, job: Job, graph: StoredGraph) -> None:
        """Refuse examples and settings that this task cannot learn from."""

    @classmethod
    @abstractmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        """What the model keeps of the training labels, as JSON values. `warm` is that of a model to start from."""

    # The model

    @classmethod
    def inputs(cls, job: Job, graph: StoredGraph) -> Inputs:
        """What the nodes' rows consist of."""
        return Inputs(job.vector_width or 0)

    @property
    @abstractmethod
    def width(self) -> int:
        """Of one example's outputs."""

    @property
    def embedding_width(self) -> int:
        """Of the row that the encoder gives for each node."""
        return self.width

    def encoder(self, settings: ModelSettings) -> ModelSettings:
        """The settings that the encoder is built by: the model's, less what the objective sees to itself."""
        return settings

    def head(self) -> nn.Module:
        """From embeddings to outputs. Its parameters are trained and stored with the encoder's.

        Where examples are pairs, calling it finishes each node's embedding, and its other methods join two of them.
        """
        from torch import nn

        return nn.Identity()

    # Choosing among models

    def shown_among(self, metrics: Metrics) -> tuple[Score, ...]:
        """The scores that people are shown, of these metrics."""
        return tuple(score for score in self.shown if score.name in metrics)

    @abstractmethod
    def selects_by(self, metrics: Metrics) -> Score:
        """The one of these validation metrics that chooses the epoch to keep, and the champion."""

    @classmethod
    @abstractmethod
    def why_validation_cannot_tell(cls, graph: StoredGraph) -> str | None:
        """Why no validation score can tell a better model from a worse, if so. Then none chooses a model."""

    def unlike(self, other: Objective) -> str | None:
        """Why this model's scores on `other`'s labels would say nothing about it, if so."""
        ours, theirs = self.target, other.target
        if type(self) is not type(other):
            return f"it was trained for {ours.task}, with {ours.label_kind.replace('_', ' ')} as labels"
        if ours.classes and (places_among(ours.classes, theirs.classes) < 0).all():
            return f"its classes, such as {ours.classes[0]!r}, are all gone from the labels"
        return None

    # Predictions

    @property
    def threshold(self) -> Threshold | None:
        """Where a trained model has one, and two classes, its metrics include `precision` and `recall`."""
        return None

    def metadata(self) -> dict[str, str]:
        """For the schema of the predictions' file."""
        return {}


class LabelObjective(Objective):
    """A task in which each example, a node or an edge, has a label and gets a row of outputs."""

    # Labels

    @classmethod
    def labels(cls, graph: StoredGraph) -> Labels:
        return graph.labels()

    @classmethod
    def check_trainable(cls, job: Job, graph: StoredGraph) -> None:
        key = labels_key(job)
        if not graph.num_labelled:
            raise InputError(f"No {cls.noun} has a label. Set {key}.path and {key}.label.")
        if not cls.members(graph, TRAIN).any():
            raise InputError(f"No labelled {cls.noun} is in the split `train`. Check {key}.split.")
        choices = f"one of {', '.join(cls.losses)}" if cls.losses else f"left out, as {cls.task} has only one"
        require(job.train.loss in (None, *cls.losses), "train.loss", job.train.loss, choices)
        if job.predict.threshold is not None:
            cls.check_threshold(job, graph)

    @classmethod
    def check_threshold(cls, job: Job, graph: StoredGraph) -> None:
        """Refuse a `predict.threshold` that cannot be applied."""
        expected = f"left out, as it is only for jobs in which each {cls.noun} has one of two classes, or a list"
        require(False, "predict.threshold", job.predict.threshold, expected)

    @classmethod
    def why_validation_cannot_tell(cls, graph: StoredGraph) -> str | None:
        """Where all examples have one label, a model that always gives that answer scores best."""
        labels = cls.labels(graph)[cls.members(graph, VAL)]
        if not len(labels):
            return f"there are no validation {cls.noun}s to compare on"
        return f"every validation {cls.noun} has the same label" if (labels == labels[0]).all() else None

    @abstractmethod
    def label_rows(self, labels: Labels, graph: StoredGraph) -> Floats:
        """`graph`'s labels as inputs: `width` numbers for each, of about unit size, whose means say something."""

    @abstractmethod
    def outputs_for(self, means: Floats) -> Floats:
        """The outputs that predict these means of `label_rows`."""

    def fit_on_validation(self, tallies: Floats, graph: StoredGraph) -> dict[str, Any]:
        """`target.fitted` again, with what the trained model takes from its validation tallies. There may be none."""
        return self.target.fitted

    # The loss

    @abstractmethod
    def truth(self, labels: Labels) -> NDArray[Any]:
        """Labels as the criterion takes them."""

    @abstractmethod
    def criterion(self, device: torch.device, dtype: torch.dtype) -> Criterion:
        """The function from outputs and their `truth` to the sum of the examples' losses."""

    def weight(self, labels: Labels) -> float:
        """What the summed loss of a batch with these labels is divided by."""
        return float(len(labels))

    # Metrics and baselines

    @abstractmethod
    def tally(self, outputs: Floats, labels: Labels, graph: StoredGraph) -> Floats:
        """Rows that say how one rank's examples fared. It needs no torch, as the baselines are tallied too.

        The labels are `graph`'s, whose classes need not be those that an older model was trained on.
        """

    @abstractmethod
    def metrics(self, tallies: Floats, graph: StoredGraph) -> Metrics:
        """From all ranks' rows together, of at least one example. It has `loss`, and leaves out what is undefined."""

    @abstractmethod
    def sameness(self, tallies: Floats, graph: StoredGraph) -> Sameness | None:
        """Whether the predictions are nearly one value, from the tallies of examples whose labels differ."""

    def curves(self, tallies: Floats, graph: StoredGraph) -> Curves | None:
        """For the plots, from the tallies of examples whose labels differ."""
        return None

    @abstractmethod
    def baselines(self, training_labels: Labels) -> dict[str, Floats]:
        """By name, the output that a simple rule would give every example."""

    @abstractmethod
    def fit_trees(self, training: Examples, validation: Examples, trees: int) -> Predictor:
        """From a table's rows to outputs like the model's, by about so many boosted trees at most."""

    def judged_by(self) -> dict[str, Any]:
        """What the trees and their metrics take from `target.fitted`. They are reused for as long as it stands."""
        return {}

    # Predictions

    @abstractmethod
    def scores(self, outputs: Tensor) -> Tensor:
        """The rows that a rank leaves for `columns`."""

    @abstractmethod
    def columns(self, scores: NDArray[np.floating]) -> dict[str, pa.Array]:
        """The predictions' columns that follow the id."""


def with_labels(objective: Objective) -> LabelObjective:
    """For code that only tasks with labels reach."""
    assert isinstance(objective, LabelObjective), f"{objective.task} has no labels"
    return objective


def labels_key(job: Job) -> str:
    """The section of the job that says where its labels are, for messages."""
    if job.target and job.target.path:
        return "target"
    on_nodes = all(kind.unit == NODES for kind in Objective.known if kind.task == job.task)
    if job.data.is_typed:
        return f"data.{'node' if on_nodes else 'edge'}_types.{job.target.type if job.target else 'NAME'}"
    return "data.nodes" if on_nodes else "data.edges"

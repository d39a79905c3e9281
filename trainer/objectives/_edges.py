"""What makes a task on nodes one on edges. Losses, metrics, thresholds and columns stay as they are."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.model import Target
from halograph.storage.pairs import EDGES
from halograph.storage.settings.job import Job, ModelSettings
from halograph.trainer.objectives.base import Floats, LabelObjective

if TYPE_CHECKING:
    from torch import nn

RECIPE = "edges"  # its key in `Target.fitted`
LEAST_HIDDEN = 64  # of the head
# A mean of few labels is drawn towards the mean of all, as if so many average labels had joined them.
PRIOR_COUNTS = (1, 8)
# Training edges x outputs, beyond which the labels around the ends are summed only where a job asks for label inputs.
MOST_LABEL_VALUES = 20_000_000
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class EdgeRecipe:
    """How an edge model's head is built, as its card keeps it. The planner reads this too, so it needs no torch."""

    width: int  # of a node's embedding
    undirected: bool
    label_inputs: bool
    label_mean: list[float]  # of the training labels, as `label_rows` gives them; empty without label inputs
    label_deviation: list[float]
    features: int = 0  # the coded width of an edge's own

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(**target.fitted[RECIPE])

    def stored_in(self, target: Target) -> Target:
        return replace(target, fitted={**target.fitted, RECIPE: asdict(self)})

    @property
    def hidden(self) -> int:
        return max(self.width, LEAST_HIDDEN)

    @property
    def label_width(self) -> int:
        """Of one end's label inputs: for each direction, its means and two codes of its count."""
        directions = 1 if self.undirected else 2
        return self.label_inputs * directions * (len(PRIOR_COUNTS) * len(self.label_mean) + 2)


class OnEdges(LabelObjective):
    """Comes before a task on nodes among a class's bases."""

    unit = EDGES
    noun = "edge"

    @classmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        """A model to start from keeps its recipe, as its weights expect."""
        fitted = super().fit(job, graph, warm)
        target = Target(cls.task, cls.label_kind, graph.classes, graph.label_type, fitted)
        if warm:
            return EdgeRecipe.of(warm).stored_in(target).fitted
        mean, deviation = cls(target)._label_moments(graph) if job.model.label_inputs else np.zeros((2, 0))
        recipe = EdgeRecipe(
            job.model.width, graph.undirected, job.model.label_inputs, mean.tolist(), deviation.tolist()
        )
        return recipe.stored_in(target).fitted

    @property
    def embedding_width(self) -> int:
        return EdgeRecipe.of(self.target).width

    def encoder(self, settings: ModelSettings) -> ModelSettings:
        """Label inputs belong to an edge, and not to a node, as they leave out the edge's own pair."""
        return replace(settings, label_inputs=False)

    def head(self) -> nn.Module:
        from halograph.trainer.edges.head import EdgeHead

        recipe = EdgeRecipe.of(self.target)
        end = recipe.width + recipe.label_width
        return EdgeHead(end, recipe.features, recipe.hidden, self.width, undirected=recipe.undirected)

    def judged_by(self) -> dict[str, Any]:
        return {key: value for key, value in super().judged_by().items() if key != RECIPE}

    def _label_moments(self, graph: StoredGraph) -> Floats:
        """[2, width]: the training labels' mean and deviation."""
        labels, sums = self.labels(graph)[self.members(graph, TRAIN)], np.zeros((2, self.width))
        for start in range(0, len(labels), step := max(1, _VALUES_AT_ONCE // self.width)):
            rows = self.label_rows(labels[start : start + step], graph)
            sums += rows.sum(axis=0), np.square(rows).sum(axis=0)
        mean, squares = sums / max(len(labels), 1)
        deviation = np.sqrt(np.maximum(squares - mean * mean, 0))
        return np.stack([mean, np.where(deviation > 0, deviation, 1)])

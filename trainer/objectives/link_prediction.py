"""Which links are missing."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from halograph.storage.assignment import Metrics
from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, VAL, StoredGraph
from halograph.storage.model import Inputs, Target
from halograph.storage.pairs import LINKS
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job, ModelSettings, TrainSettings
from halograph.trainer.objectives._classes import places_among
from halograph.trainer.objectives._link_ends import exists_since
from halograph.trainer.objectives._links import LISTWISE, LOSSES, LinkRecipe, has_features
from halograph.trainer.objectives._ranks import AVERAGE_PRECISION, NDCG, RECALL
from halograph.trainer.objectives.base import Objective, Score

if TYPE_CHECKING:
    from torch import nn

MRR = Score("mrr", "MRR")


class LinkPrediction(Objective):
    task = "link_prediction"
    label_kind = "links"
    unit = LINKS
    shown = (MRR, Score("hits_at_10", "hits at 10"))
    losses = LOSSES

    @classmethod
    def check_trainable(cls, job: Job, graph: StoredGraph) -> None:
        if not cls.members(graph, TRAIN).any():
            raise InputError("No link is left to train on. Check data.edges.split and data.edges.split_shares.")
        require(job.train.loss in (None, *LOSSES), "train.loss", job.train.loss, f"one of {', '.join(LOSSES)}")
        weights = job.train.class_weights
        unused: dict[str, object] = {"train.class_weights": weights != "none" and weights}
        unused |= {"predict.threshold": job.predict.threshold, "model.label_inputs": job.model.label_inputs}
        for key, value in unused.items():
            require(not value, key, value, "left out, as links have no labels")
        if graph.timed:
            _check_suits_time(job.train, graph)

    @classmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> dict[str, Any]:
        # Among a few given or drawn negatives nearly every link is in the top K, whatever the model.
        recommends = graph.two_sided and not graph.timed and not (job.target and job.target.negatives)
        return LinkRecipe.fit(job, graph, warm).to_json() | {"selects_by_recall": recommends}

    @classmethod
    def inputs(cls, job: Job, graph: StoredGraph) -> Inputs:
        """Degrees alone cannot tell nodes apart, so nodes without features get vectors in their place."""
        if has_features(graph) or job.vector_width == 0:
            return super().inputs(job, graph)
        return Inputs(job.vector_width or job.model.width, features=False)

    @property
    def width(self) -> int:
        return LinkRecipe.of(self.target).width

    def encoder(self, settings: ModelSettings) -> ModelSettings:
        return settings if settings.width == self.width else replace(settings, hidden=self.width, heads=1)

    def head(self) -> nn.Module:
        from halograph.trainer.links.heads import HistoryScore, make_head

        recipe = LinkRecipe.of(self.target)
        head = make_head(recipe.head, recipe.width, recipe.num_relation_rows, recipe.temperature, recipe.length_power)
        if recipe.in_time:
            head.history = HistoryScore()
        return head

    def shown_among(self, metrics: Metrics) -> tuple[Score, ...]:
        at_k = *_at_k(RECALL, "recall", metrics), *_at_k(NDCG, "NDCG", metrics)
        in_time = [Score(AVERAGE_PRECISION, "average precision")] * (AVERAGE_PRECISION in metrics)
        return (*super().shown_among(metrics), *at_k, *in_time)

    def selects_by(self, metrics: Metrics) -> Score:
        """Between two kinds of node, such as users and items, what people see is each source's top K."""
        recall = _at_k(RECALL, "recall", metrics)
        return recall[0] if recall and self.target.fitted["selects_by_recall"] else MRR

    def unlike(self, other: Objective) -> str | None:
        if reason := super().unlike(other):
            return reason
        ours, theirs = (LinkRecipe.of(each.target).relations for each in (self, other))
        if bool(ours) != bool(theirs):
            return f"it was trained on links {'with' if ours else 'without'} relations"
        if ours and (places_among(ours, theirs) < 0).all():
            return f"its relations, such as {ours[0]!r}, are all gone from the links"
        return None

    @classmethod
    def why_validation_cannot_tell(cls, graph: StoredGraph) -> str | None:
        return None if cls.members(graph, VAL).any() else "there are no validation links to compare on"


def _check_suits_time(train: TrainSettings, graph: StoredGraph) -> None:
    require(train.loss != LISTWISE, "train.loss", train.loss, "another loss, as an event has one answer")
    by = train.negatives_by
    require(by == "uniform", "train.negatives_by", by, "uniform, where links have times")
    require(train.mask_batch, "train.mask_batch", False, "left out, as an event never sees its own message")
    require(not train.delay, "train.delay", train.delay, "left out, as a link's score takes its pair's latest events")
    training = graph.splits() == TRAIN
    if not (exists_since(graph)[graph.pairs().dst[training]] < graph.example_moments()[training]).any():
        raise InputError(
            "No training link leads to a node that existed before it, by a time of its own or else by an earlier edge. "
            "Check the times. If they are only to split the links, name them as split_time instead of time."
        )


def _at_k(prefix: str, title: str, metrics: Metrics) -> list[Score]:
    """K is the run's `predict.top_k`, so only the metrics' names tell it."""
    return [Score(name, f"{title} at {name.removeprefix(prefix)}") for name in metrics if name.startswith(prefix)]

"""Examples that are links in time. The owner of an event's source embeds it and its negatives, as of its moment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.base import Batch, Embeddings, Examples, Schedule
from halograph.trainer.examples.pairs import ShuffledPairs
from halograph.trainer.examples.timed_link_scoring import TimedLinkScoring
from halograph.trainer.links.events import Events, History, TimedNegatives
from halograph.trainer.links.heads import Dot
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.losses import loss_of_rows
from halograph.trainer.model.in_time import distinct_seeds
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._links import LinkRecipe
from halograph.trainer.streams import stream


@dataclass(frozen=True, eq=False)
class EventBatch(Batch):
    """This rank's queries. Nodes go by their place in `seeds`."""

    sources: NDArray[np.intp]  # [queries]
    answers: NDArray[np.intp]  # [queries, 1 + negatives]: the true one comes first
    relations: NDArray[np.int32]
    history: NDArray[np.float32]  # `History.inputs` of the flat answers
    left_out: NDArray[np.int64]  # places in the flat [queries, negatives] of the draws that are no wrong answer
    queries: int  # of all ranks, and at least 1


class _EventSchedule:
    def __init__(self, part: Part, train: TrainSettings) -> None:
        assert part.card.types and part.card.types.timing
        self._part, self._seed, self._span = part, train.seed, part.card.types.timing.span
        self._links, self._pairs = LinkSet(part), ShuffledPairs(part, train, whole=False)
        self._history = History(part, self._links)
        self._negatives = TimedNegatives(part, self._links, self._history)
        self._count = LinkRecipe.of(part.objective.target).negatives
        self.steps_per_epoch = self._pairs.steps_per_epoch

    def batch(self, step: int) -> EventBatch:
        part, examples = self._part, self._pairs.examples(step)
        queries = Events.of(part, examples).as_queries(self._links)
        # No negative is ever without a past, so an answer without one would teach that such nodes are always right.
        queries = queries[self._negatives.has_existing_answer(queries)]
        mine = queries[part.owns(queries.pairs.src)]
        drawn, is_wrong = self._negatives.spread(mine, self._count, stream(self._seed, "negatives", step))
        scored = mine.answered_by(np.column_stack([mine.pairs.dst, drawn]))
        nodes, moments = np.append(mine.pairs.src, scored.pairs.dst), np.append(mine.moments, scored.moments)
        seeds, seen_from, places = distinct_seeds(nodes, moments)
        return EventBatch(
            examples,
            seeds,
            None,
            sources=places[: len(mine)],
            answers=places[len(mine) :].reshape(len(mine), 1 + self._count),
            relations=mine.pairs.relation,
            history=self._history.inputs(scored.pairs, scored.moments, self._span),
            left_out=np.flatnonzero(~is_wrong),
            queries=max(len(queries), 1),
            moments=seen_from,
        )


class TimedLinkExamples(Examples):
    def __init__(self, model: Model, part: Part) -> None:
        super().__init__(model, part)
        self._recipe, self._head = LinkRecipe.of(model.objective.target), cast(Dot, model.task_head)
        self._relation_rows = self._recipe.relation_rows(part.stored)
        self._scoring = TimedLinkScoring(model, part)

    @classmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        return _EventSchedule(part, train)

    def loss(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, float]:
        assert isinstance(batch, EventBatch)
        head, recipe, tensor = self._head, self._recipe, self.part.tensor
        rows, relations = self.model.head.train()(embeddings), tensor(self._relation_rows[batch.relations])
        sources = rows.index_select(0, tensor(batch.sources))
        answers = rows.index_select(0, tensor(batch.answers.ravel())).view(*batch.answers.shape, rows.shape[1])
        scores = head.pairs(head.queries(sources, relations).unsqueeze(1), answers)
        scores = scores + head.history(tensor(batch.history)).view_as(scores)
        loss = loss_of_rows(recipe.loss, scores, tensor(batch.left_out))
        if recipe.penalty:
            cubes = head.cubes(sources) + head.cubes(answers[:, 0]) + head.relation_cubes(relations)
            loss = loss + recipe.penalty * cubes.sum()
        return loss / batch.queries, float(batch.queries)

    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        return self._scoring.validate(source, quick=quick)

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        return self._scoring.baselines(splits)

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        return self._scoring.score(assignment, source)

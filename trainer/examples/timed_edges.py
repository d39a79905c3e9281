"""Examples that are edges at a time. The rank that takes one embeds both its ends, as they were at its moment."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.storage.graph import VAL
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.evaluation import evaluate
from halograph.trainer.examples.base import Embeddings, Schedule
from halograph.trainer.examples.edges import EdgeBatch, EdgeExamples, Places
from halograph.trainer.examples.pairs import ShuffledPairs, even_share, table_as_of
from halograph.trainer.model.in_time import InferenceInTime, distinct_seeds
from halograph.trainer.model.model import Model
from halograph.trainer.scoring import save_embeddings


class _TimedEdgeSchedule:
    """An edge's own message is not yet visible at its moment, so none need be hidden."""

    def __init__(self, part: Part, train: TrainSettings) -> None:
        self._part, self._seed, self._pairs = part, train.seed, ShuffledPairs(part, train, whole=False)
        self.steps_per_epoch = self._pairs.steps_per_epoch

    def batch(self, step: int) -> EdgeBatch:
        part, examples = self._part, self._pairs.examples(step)
        mine = examples[part.owns(part.pairs.dst[examples])]
        edges, moments = part.pairs[mine], np.tile(part.example_moments[mine], 2)
        seeds, seen_from, ends = distinct_seeds(np.concatenate([edges.src, edges.dst]), moments)
        return EdgeBatch(examples, seeds, None, seeds, mine, ends, self._seed, step, moments=seen_from)


class TimedEdgeExamples(EdgeExamples):
    def __init__(self, model: Model, part: Part) -> None:
        super().__init__(model, part)
        self._inference, self._known_in_learning = InferenceInTime(model, part), self._known

    @classmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        return _TimedEdgeSchedule(part, train)

    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        if not len(self.part.seeds[VAL]):
            return {}
        # Shared out anew, as in a table that is in the order of time they would all fall to one rank.
        mine = even_share(self.part, np.flatnonzero(self.part.stored.splits() == VAL))
        outputs = (rows for _, rows in self._as_then(mine, source, again=quick))
        return evaluate(self.model.labelled, self.part, VAL, outputs, mine)

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        if assignment.embeddings:
            save_embeddings(assignment, self.model, self.part, table_as_of(self.model, self.part, source))
        return self._save_scores(assignment, self._as_then(self._run, source))

    @torch.no_grad()
    def _as_then(self, examples: Places, source: Embeddings, again: bool = False) -> Iterator[tuple[Places, Tensor]]:
        """Runs of `examples` with their outputs. Each is a collective, so there are as many on every rank."""
        for batch in self._inference.batches(len(examples)):
            chunk = examples[batch]
            edges, moments = self.part.pairs[chunk], np.tile(self.part.example_moments[chunk], 2)
            ends, _ = self._inference.embed(source.features, np.concatenate([edges.src, edges.dst]), moments, again)
            yield chunk, self._outputs(chunk, self.model.outputs(ends), self._known)

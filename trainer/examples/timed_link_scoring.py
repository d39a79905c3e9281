"""Ranks the held-out events, and predicts links: given pairs as of their own times, or the best new ones as of now."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from halograph.storage.assignment import HELD_OUT, POPULARITY, REPEATS, Account, Assignment, Metrics
from halograph.storage.graph import VAL
from halograph.storage.link_predictions import save_asked_scores
from halograph.storage.pairs import Pairs
from halograph.storage.schema import Moments
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.base import Embeddings
from halograph.trainer.examples.link_scoring import NewLinkFinder
from halograph.trainer.examples.pairs import even_share, table_as_of
from halograph.trainer.links.candidates import Candidates
from halograph.trainer.links.events import History, TimedNegatives
from halograph.trainer.links.heads import Dot
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.ranking import Budget
from halograph.trainer.links.scorers import ModelScorer
from halograph.trainer.links.timed_ranking import CANDIDATES, EventRanking, TimedScorer, popularity
from halograph.trainer.model.in_time import InferenceInTime
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._links import LinkRecipe
from halograph.trainer.scoring import NOT_FINITE, save_embeddings

# For each split, after an epoch and at the end: the most sampled neighbours, and the fewest events.
QUICK, FULL = Budget(2e6, 100), Budget(1e7, 500)
LEAST_REACH = 20  # a node without neighbours costs about as much as so many of them


class TimedLinkScoring:
    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part, self._links = model, part, LinkSet(part)
        self._inference, self._head = InferenceInTime(model, part), cast(Dot, model.task_head)
        self._recipe = LinkRecipe.of(model.objective.target)
        self._relation_rows = self._recipe.relation_rows(part.stored)
        self._rankings: dict[tuple[int, bool], EventRanking | None] = {}

    def validate(self, source: Embeddings, *, quick: bool) -> Metrics:
        return self._metrics(partial(self._scores, source, again=quick), VAL, quick=quick)

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        rules: dict[str, TimedScorer] = {
            POPULARITY: popularity(self._part, self._links),
            REPEATS: lambda pairs, moments: (self._history.repeats(pairs, moments) > 0).astype(np.float32),
        }
        return {name: {x: self._metrics(rule, split) for x, split in splits.items()} for name, rule in rules.items()}

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        rankings = {} if assignment.only else {title: self._ranking(split) for title, split in HELD_OUT.items()}
        counts = {title: ranking.counts for title, ranking in rankings.items() if ranking}
        metrics = {title: self._metrics(partial(self._scores, source), HELD_OUT[title]) for title in counts}
        return Account(
            val=metrics.get("val", {}),
            test=metrics.get("test", {}),
            ranking=self._protocol() | counts if counts else None,
            search=self._predict(assignment, source),
        )

    @cached_property
    def _history(self) -> History:
        return History(self._part, self._links)

    @cached_property
    def _negatives(self) -> TimedNegatives:
        return TimedNegatives(self._part, self._links, self._history)

    @torch.no_grad()
    def _scores(self, source: Embeddings, pairs: Pairs, moments: Moments, again: bool = False) -> NDArray[np.float32]:
        """The model as a `TimedScorer`. A run of pairs has at most as many ends as a step of its training had."""
        part, head, scores = self._part, self._head, []
        size = self._inference.network.timing.batch_size * (2 + self._recipe.negatives) // 2
        for run in np.array_split(np.arange(len(pairs)), part.transport.max(max(math.ceil(len(pairs) / size), 1))):
            some, then = pairs[run], moments[run]
            ends, _ = self._inference.embed(source.features, np.append(some.src, some.dst), np.tile(then, 2), again)
            rows = self._model.outputs(ends)
            queries = head.queries(rows[: len(run)], part.tensor(self._relation_rows[some.relation]))
            scores.append((head.pairs(queries, rows[len(run) :]) + self._of_history(some, then)).float())
        return torch.cat(scores).cpu().numpy()

    @torch.no_grad()
    def _of_history(self, pairs: Pairs, moments: Moments) -> torch.Tensor:
        span = self._inference.network.timing.span
        return self._head.history(self._part.tensor(self._history.inputs(pairs, moments, span)))

    # Ranking

    def _metrics(self, scorer: TimedScorer, split: int, *, quick: bool = False) -> Metrics:
        ranking = self._ranking(split, quick=quick)
        return ranking.metrics(scorer) if ranking else {}

    def _ranking(self, split: int, *, quick: bool = False) -> EventRanking | None:
        """None for a split without events. A collective."""
        if (split, quick) not in self._rankings:
            part, ranking = self._part, None
            if len(part.seeds[split]):
                ranking = EventRanking(part, self._links, self._negatives, split, self._budget(quick=quick))
            self._rankings[split, quick] = ranking
        return self._rankings[split, quick]

    def _budget(self, *, quick: bool) -> Budget:
        """In embedded nodes. It is the run's and not this model's, so that the champion gets the same events."""
        types, budget = self._part.assignment.card().types, QUICK if quick else FULL
        assert types and types.timing
        degree = self._part.topology.num_edges / self._part.topology.num_nodes
        reach = np.cumprod([2 * fanout if fanout >= 0 else degree for fanout in types.timing.fanouts]).sum()
        return Budget(budget.scores / max(reach, LEAST_REACH), budget.least_queries)

    def _protocol(self) -> dict[str, Any]:
        against = f"up to {CANDIDATES} random destinations that existed by then"
        if self._part.stored.given_negatives(VAL):
            against = "given negatives"
        return {"against": against, "ties": "mean rank", "top_k": self._part.assignment.top_k, "in_time": True}

    # Predictions

    def _predict(self, assignment: Assignment, source: Embeddings) -> dict[str, Any] | None:
        """Leave this rank's files, and say how new links were searched for, if they were."""
        model, part, asked = self._model, self._part, self._part.stored.asked_pairs()
        if asked is not None:
            mine = even_share(part, np.arange(len(asked)))
            scores = self._scores(source, asked[mine].renumbered(part.positions), part.stored.asked_moments()[mine])
            scores = part.transport.gather(torch.from_numpy(scores)).numpy()
            if not np.isfinite(scores).all():
                raise FloatingPointError(NOT_FINITE)
            if part.transport.rank == 0:
                save_asked_scores(assignment.scores, scores)
            if not assignment.embeddings:
                return None
        finished = table_as_of(model, part, source)
        if assignment.embeddings:
            save_embeddings(assignment, model, part, finished)
        if asked is not None:
            return None
        candidates, now = Candidates(part, self._links), self._links.as_of
        scorer = ModelScorer(model, part, self._links, candidates, finished)
        finder = NewLinkFinder(model, part, self._links, candidates, scorer)
        return finder.find(assignment, lambda pairs: self._of_history(pairs, np.full(len(pairs), now)))

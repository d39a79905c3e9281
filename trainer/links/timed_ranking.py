"""Where one split's events stand among the destinations of their time. The model and the baselines share it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from halograph.storage.assignment import Metrics
from halograph.storage.pairs import GivenNegatives, Pairs
from halograph.storage.schema import Moments
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.pairs import even_share
from halograph.trainer.links.events import Events, TimedNegatives, Timeline
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.ranking import Budget, counts_of, has_new_end, nan_last
from halograph.trainer.objectives._metrics import average_precision
from halograph.trainer.objectives._ranks import AVERAGE_PRECISION, Ranks, Standing, rank_metrics
from halograph.trainer.streams import stream

# The scores of links, each as of its moment. A collective, in which each rank passes links of its own.
TimedScorer = Callable[[Pairs, Moments], NDArray[np.float32]]

CANDIDATES = 100  # drawn for each event, whatever the budget, so that all its metrics mean the same in any run
TRIES = 4  # at the one wrong answer that average precision takes


@dataclass(frozen=True, eq=False)
class _Trial:
    """This rank's events, and the wrong answers that each is held against."""

    events: Events
    wrong: Pairs
    of_event: NDArray[np.int64]  # for each of `wrong`, ascending

    def scores(self, scorer: TimedScorer) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Of the events and of `wrong`. An event is scored beside its own, as they share the source's embedding."""
        events = self.events
        owners = np.concatenate([np.arange(len(events)), self.of_event])
        order, scores = np.argsort(owners, kind="stable"), np.empty(len(owners), np.float32)
        pairs = Pairs(*map(np.append, vars(events.pairs).values(), vars(self.wrong).values()))
        scores[order] = nan_last(scorer(pairs[order], events.moments[owners[order]]))
        return scores[: len(events)], scores[len(events) :]


class EventRanking:
    """Each event is a query of its own. The ranks take even runs of a sample, whose size `budget` counts in nodes."""

    def __init__(self, part: Part, links: LinkSet, negatives: TimedNegatives, split: int, budget: Budget) -> None:
        self._part, self._budget = part, budget
        places, given = links.in_split(split), part.stored.given_negatives(split)
        held_out = Events.of(part, places)
        queries = held_out.as_queries(links)

        if given:
            each = len(given.pairs) if given.link is None else round(len(given.pairs) / len(places))
            mine, ranked = self._sample(held_out, 2 * each + 2)
            self._ranked = _against_given(part, held_out[mine], places[mine], given)
        else:
            each, (mine, ranked) = CANDIDATES, self._sample(queries, CANDIDATES + 2)
            self._ranked = _trial(queries[mine], *negatives.spread(queries[mine], each, stream(0, "ranking", 1)))
            each = part.transport.max(int(np.bincount(self._ranked.of_event).max(initial=0)))

        mine, paired = self._sample(queries, 3)
        nodes, is_wrong = negatives.independent(queries[mine], TRIES, stream(0, "ranking", 2))
        has_one = is_wrong.any(axis=1)
        is_first = is_wrong & (is_wrong.cumsum(axis=1) == 1)
        self._paired = _trial(queries[mine[has_one]], nodes[has_one], is_first[has_one])
        self.counts = counts_of(part, held_out.pairs, len(held_out if given else queries), ranked, each + 1)
        self.counts["paired_queries"] = paired

    def metrics(self, scorer: TimedScorer) -> Metrics:
        """The same on all ranks. A collective."""
        part, trial = self._part, self._ranked
        true, wrong = trial.scores(scorer)
        own, pairs = true[trial.of_event], trial.events.pairs
        around = [np.bincount(trial.of_event[x], minlength=len(true)) for x in (wrong > own, wrong == own)]
        higher, tied, is_new = self._gathered(*around, has_new_end(part, pairs.src, pairs.dst))
        standing = Standing(higher, tied)
        metrics = rank_metrics(Ranks(np.arange(len(higher)), is_new > 0, standing, standing), part.assignment.top_k)
        scores = self._gathered(*self._paired.scores(scorer))
        if scores.size:
            is_event = np.arange(scores.size) < scores.shape[1]
            metrics[AVERAGE_PRECISION] = average_precision(is_event, scores.ravel().astype(np.float64))
        return metrics

    def _sample(self, events: Events, nodes_each: int) -> tuple[NDArray[np.intp], int]:
        """This rank's places among `events`, and how many all ranks have."""
        sample = self._budget.sample(events.keys, nodes_each)
        return even_share(self._part, sample), len(sample)

    def _gathered(self, *columns: NDArray[np.generic]) -> NDArray[np.generic]:
        return self._part.transport.gather(torch.from_numpy(np.column_stack(columns))).numpy().T


def _trial(events: Events, nodes: NDArray[np.int32], is_wrong: NDArray[np.bool_]) -> _Trial:
    return _Trial(events, events.answered_by(nodes).pairs[is_wrong.ravel()], np.nonzero(is_wrong)[0])


def _against_given(part: Part, events: Events, places: NDArray[np.intp], given: GivenNegatives) -> _Trial:
    """`places` are the events' own among the graph's pairs, ascending."""
    if given.link is None:
        of_event, rows = np.divmod(np.arange(len(events) * len(given.pairs)), len(given.pairs))
    else:
        rows = np.flatnonzero(np.isin(given.link, places))
        rows = rows[np.argsort(given.link[rows], kind="stable")]
        of_event = np.searchsorted(places, given.link[rows])
    return _Trial(events, given.pairs[rows].renumbered(part.positions), of_event)


def popularity(part: Part, links: LinkSet) -> TimedScorer:
    """A destination scores by how many earlier events of the same relation it answered."""

    def codes(pairs: Pairs) -> NDArray[np.int64]:
        return pairs.dst.astype(np.int64) * links.num_relations + pairs.relation

    answered = Timeline(codes(links.as_queries(part.pairs)), np.tile(part.example_moments, 1 + links.both_ways))
    return lambda pairs, moments: answered.before(codes(pairs), moments)[0].astype(np.float32)

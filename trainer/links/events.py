"""Links in time: each is an *event* at its own moment. What had happened before one, and who existed by then."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.keys import GOLDEN, mix
from halograph.storage.pairs import DESTINATION, Pairs
from halograph.storage.schema import ALWAYS, Moments
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.model.ages import log_ages
from halograph.trainer.objectives._link_ends import exists_since, on_side
from halograph.trainer.streams import uniform

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Events:
    """As queries with their answers. Nodes go by position."""

    pairs: Pairs
    moments: Moments
    keys: Integers

    @classmethod
    def of(cls, part: Part, places: NDArray[np.integer]) -> Self:
        return cls(part.pairs[places], part.example_moments[places], part.stored.pair_keys()[places])

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, pairs=self.pairs[rows], moments=self.moments[rows], keys=self.keys[rows])

    def as_queries(self, links: LinkSet) -> Self:
        """As `LinkSet.as_queries`."""
        if not links.both_ways:
            return self
        keys = np.concatenate([self.keys, mix(self.keys.view(np.uint64)).view(np.int64)])
        return replace(self, pairs=links.as_queries(self.pairs), moments=np.tile(self.moments, 2), keys=keys)

    def answered_by(self, nodes: NDArray[np.int32]) -> Self:
        """Each query once for each node in its row of `nodes`, flat."""
        repeated = self[np.repeat(np.arange(len(self)), nodes.shape[1])]
        return replace(repeated, pairs=replace(repeated.pairs, dst=nodes.ravel()))


class Timeline:
    """When each of many things has happened. A thing goes by a number of the caller's choice."""

    def __init__(self, things: Integers, moments: Moments) -> None:
        self._things, groups = np.unique(things, return_inverse=True)
        self._moments, ticks = np.unique(moments, return_inverse=True)
        self._stride = len(self._moments) + 1
        self._entries = np.sort(groups * self._stride + ticks)

    def before(self, things: Integers, moments: Moments) -> tuple[Integers, Moments]:
        """How often each had happened strictly before its moment, and when it last had, or else ALWAYS."""
        found, first, stop = self._runs(things, moments, "left")
        counts, last = np.zeros(len(things), np.int64), np.full(len(things), ALWAYS)
        counts[found] = stop - first
        last[found[stop > first]] = self._moments[self._entries[stop[stop > first] - 1] % self._stride]
        return counts, last

    def happens_at(self, things: Integers, moments: Moments) -> NDArray[np.bool_]:
        found, _, stop = self._runs(things, moments, "right")
        happens = np.zeros(len(things), bool)
        happens[found] = stop > self._runs(things[found], moments[found], "left")[2]
        return happens

    def _runs(self, things: Integers, moments: Moments, side: Any) -> tuple[Integers, Integers, Integers]:
        """The places of the things that ever happen, and the span of each one's entries up to its moment."""
        groups = np.searchsorted(self._things, things)
        found = np.flatnonzero(groups < len(self._things))
        found = found[self._things[groups[found]] == things[found]]
        starts, ticks = groups[found] * self._stride, np.searchsorted(self._moments, moments[found], side)
        return found, np.searchsorted(self._entries, starts), np.searchsorted(self._entries, starts + ticks)


class History:
    """What has passed between two nodes. Events of every split count, as each is known once it has happened."""

    def __init__(self, part: Part, links: LinkSet) -> None:
        self._links, self._nodes, graph = links, len(part.keys), part.stored
        queries, moments = links.as_queries(part.pairs), np.tile(part.example_moments, 1 + links.both_ways)
        self._of_links = self._of_pairs = Timeline(self._link_codes(queries), moments)
        if graph.relations:
            as_told = slice(None if graph.undirected else len(part.pairs))
            self._of_pairs = Timeline(self._pair_codes(queries.src, queries.dst)[as_told], moments[as_told])

    def is_true(self, pairs: Pairs, moments: Moments) -> NDArray[np.bool_]:
        """Whether each link is an event at just that moment."""
        return self._of_links.happens_at(self._link_codes(pairs), moments)

    def repeats(self, pairs: Pairs, moments: Moments) -> Integers:
        """How often each link had occurred."""
        return self._of_links.before(self._link_codes(pairs), moments)[0]

    def inputs(self, pairs: Pairs, moments: Moments, span: float) -> NDArray[np.float32]:
        """[pairs, 3, 2], for `HistoryScore`: a count of earlier events, and the logarithm of the latest one's age.

        The three are the link itself, events of any relation from its source to its destination, and those back.
        """
        own = forth = self._of_links.before(self._link_codes(pairs), moments)
        if self._of_pairs is not self._of_links:
            forth = self._of_pairs.before(self._pair_codes(pairs.src, pairs.dst), moments)
        back = self._of_pairs.before(self._pair_codes(pairs.dst, pairs.src), moments)
        ways = [np.column_stack([counts, log_ages(moments, last, span)]) for counts, last in (own, forth, back)]
        return np.stack(ways, axis=1, dtype=np.float32)

    def _link_codes(self, pairs: Pairs) -> Integers:
        return self._links.codes(pairs) * self._nodes + pairs.dst

    def _pair_codes(self, first: NDArray[np.int32], second: NDArray[np.int32]) -> Integers:
        """Without relations these are the links' own codes."""
        return first.astype(np.int64) * self._nodes + second


class TimedNegatives:
    """Wrong answers among the destinations that exist by an event's moment. A draw follows from the event's key."""

    def __init__(self, part: Part, links: LinkSet, history: History) -> None:
        self._links, self._history = links, history
        self._since = exists_since(part.stored)[part.nodes]
        pool = np.flatnonzero(on_side(part.stored, DESTINATION)[part.nodes]).astype(np.int32)
        self._pool = pool[np.lexsort((part.keys[pool], self._since[pool]))]  # those of any moment are at its start
        self._rising = self._since[self._pool]

    def has_existing_answer(self, events: Events) -> NDArray[np.bool_]:
        return self._since[events.pairs.dst] < events.moments

    def spread(self, events: Events, count: int, stream: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """[events, count] distinct nodes, and whether each is a wrong answer. With few nodes, each gets them all.

        They are evenly spaced from a random start, in the order in which they came to exist. So all are as likely.
        """
        existing, slots = np.searchsorted(self._rising, events.moments)[:, None], np.arange(count)
        spaced = ((slots + uniform(events.keys, stream)[:, None]) * existing / count).astype(np.int64)
        return self._at(events, np.where(existing > count, spaced, slots), existing)

    def independent(self, events: Events, count: int, stream: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The same, drawn with replacement."""
        existing = np.searchsorted(self._rising, events.moments)[:, None]
        keys = events.keys.view(np.uint64)[:, None] + GOLDEN * np.arange(count, dtype=np.uint64)
        return self._at(events, (uniform(keys.view(np.int64), stream) * existing).astype(np.int64), existing)

    def _at(self, events: Events, places: Integers, existing: Integers) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """A place beyond the existing nodes gives the event's own answer, which is embedded anyway."""
        nodes = np.where(places < existing, self._pool.take(places, mode="clip"), events.pairs.dst[:, None])
        drawn = events.answered_by(nodes)
        is_wrong = ~self._history.is_true(drawn.pairs, drawn.moments)
        if not self._links.may_answer_itself:
            is_wrong &= drawn.pairs.src != drawn.pairs.dst
        return nodes, is_wrong.reshape(nodes.shape)

"""Each source's best new links. Every rank finds the best among its own candidates, and the source's owner merges."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.pairs import Pairs
from halograph.trainer.device import HOST
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.candidates import Candidates, Codes, KnownAnswers, blocks
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.scorers import ModelScorer

GROUP = 64  # columns whose maximum is taken first, since a maximum is far cheaper than a selection
SCORES_PER_OFFER = 12  # the memory that making an offer takes, in float32 scores
QUERIES_AT_ONCE, OFFERS_AT_ONCE = 1 << 14, 1 << 21
_PLACE_BITS, _SIZE_BITS = 0xFFFFFFFF, 0x7FFFFFFF


def as_offers(scores: Tensor, places: Tensor) -> Tensor:
    """An *offer* is a score and a place as one integer. It is larger for a higher score and then an earlier place."""
    bits = (scores + 0.0).view(torch.int32).long()  # the sum turns -0 into 0
    return torch.where(bits < 0, bits ^ _SIZE_BITS, bits) * (_PLACE_BITS + 1) + (_PLACE_BITS - places)


def from_offers(offers: Tensor) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Their scores and places. A score of -inf is no offer."""
    bits = (offers.numpy() >> 32).astype(np.int32)
    return np.where(bits < 0, bits ^ _SIZE_BITS, bits).view(np.float32), _PLACE_BITS - (offers.numpy() & _PLACE_BITS)


def no_offers(queries: int, count: int) -> Tensor:
    nothing = torch.full((queries, count), -torch.inf, dtype=torch.float32, device=HOST)
    return as_offers(nothing, torch.zeros(1, dtype=torch.int64, device=HOST))


def best_offers(scores: Tensor, places: Tensor, count: int) -> Tensor:
    """Each row's best, descending, on the host."""
    best, found = no_offers(len(scores), count), min(count, scores.shape[1])
    best[:, :found] = as_offers(scores, places).topk(found).values.cpu()
    return best


class Search(Protocol):
    def best(self, codes: Codes, queries: Tensor) -> Tensor:
        """For each query, the best offers of owned candidates that are new to it. Places are among all candidates."""


class ExactSearch:
    def __init__(
        self, part: Part, scorer: ModelScorer, candidates: Candidates, known: KnownAnswers, count: int
    ) -> None:
        self.part, self.scorer, self.known, self.count = part, scorer, known, count
        self.places = part.tensor(candidates.places)

    def best(self, codes: Codes, queries: Tensor) -> Tensor:
        best = no_offers(len(codes), self.count)
        shortlisted = min(len(self.places), (self.count + 1) * GROUP)
        for block in blocks(len(codes), len(self.places) + SCORES_PER_OFFER * shortlisted, self.part.chunk_bytes):
            scores = self.scorer.against_all(queries[block])
            self.known.strike_out(scores, codes[block])
            best[block] = best_offers(*self._shortlist(scores), self.count)
            self.part.transport.events.advance()
        return best

    def _shortlist(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Scores and their places. The best K lie in the K groups with the best maxima, or after the last group."""
        rows, groups = len(scores), scores.shape[1] // GROUP
        if groups <= self.count:
            return scores, self.places
        maxima = scores[:, : groups * GROUP].unflatten(1, (groups, GROUP)).amax(2)
        chosen = as_offers(maxima, torch.arange(groups, device=scores.device)).topk(self.count).indices
        inside = chosen.unsqueeze(2) * GROUP + torch.arange(GROUP, device=scores.device)
        after = torch.arange(groups * GROUP, scores.shape[1], device=scores.device)
        columns = torch.cat([inside.flatten(1), after.expand(rows, -1)], dim=1)
        return scores.gather(1, columns), self.places[columns]


@dataclass(frozen=True, eq=False)
class SearchWithHistory:
    """In time, the score of two nodes that have met has a term for their history, which no index can search.

    So `strangers` leaves all such pairs out. The few of them that are still new links are scored here, one by one.
    """

    strangers: Search
    exact: ExactSearch  # whose `known` are all that have met
    known: KnownAnswers
    links: LinkSet
    candidates: Candidates
    of_history: Callable[[Pairs], Tensor]

    def best(self, codes: Codes, queries: Tensor) -> Tensor:
        exact, best, width = self.exact, self.strangers.best(codes, queries), max(len(self.candidates.owned), 1)
        met, known = (rows * width + columns for rows, columns in (x.among(codes) for x in (exact.known, self.known)))
        cells = np.setdiff1d(met, known)
        for start in range(0, len(cells), QUERIES_AT_ONCE):
            rows, columns = np.divmod(cells[start : start + QUERIES_AT_ONCE], width)
            sources, relations = self.links.decoded(codes[rows])
            pairs = Pairs(sources, self.candidates.owned[columns], relations.astype(np.int32))
            scores = exact.scorer.against(queries.index_select(0, exact.part.tensor(rows)), columns[:, None])[:, 0]
            scores = (scores + self.of_history(pairs)).float().cpu()
            _add_offers(best, rows, as_offers(scores, torch.from_numpy(self.candidates.places[columns])).numpy())
        return best


def _add_offers(best: Tensor, rows: NDArray[np.int64], offers: NDArray[np.int64]) -> None:
    """Each row of `best` keeps the best of its own and of the `offers` for it."""
    table, changed, count = best.numpy(), np.unique(rows), best.shape[1]
    rows, offers = np.append(rows, changed.repeat(count)), np.append(offers, table[changed])
    order = np.lexsort((~offers, rows))
    table[changed] = offers[order][np.searchsorted(rows[order], changed)[:, None] + np.arange(count)]


@dataclass(frozen=True, eq=False)
class NewLinks:
    """A row for each source, best first. A source with too few has scores of -inf."""

    scores: NDArray[np.float32]
    answers: NDArray[np.int64]  # a destination's stored index times the relations, plus the relation


class Recommender:
    """Joins a search's offers over the ranks and the relations. Its methods are collectives."""

    def __init__(self, part: Part, links: LinkSet, candidates: Candidates, scorer: ModelScorer, count: int) -> None:
        self._part, self._links, self._candidates, self._scorer = part, links, candidates, scorer
        self._relations, self._count = max(len(part.stored.relations), 1), count
        self._sources_at_once = max(1, min(QUERIES_AT_ONCE, OFFERS_AT_ONCE // count) // self._relations)

    def codes(self, sources: NDArray[np.int32]) -> Codes:
        """Each source's query in every relation."""
        return (sources.astype(np.int64)[:, None] * self._links.num_relations + np.arange(self._relations)).ravel()

    def for_owned_nodes(self, search: Search, sources: NDArray[np.int32]) -> Iterator[NewLinks]:
        """In chunks. `sources` are all ranks', ascending, and other nodes get no links."""
        part = self._part
        for start in range(0, len(part.keys), self._sources_at_once):
            stop = start + self._sources_at_once
            some = sources[slice(*np.searchsorted(sources, [start, stop]))]
            first, last = np.clip([start, stop], part.start, part.stop)
            shape = last - first, self._count
            chunk = NewLinks(np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64))
            if len(some):
                found, rows = self._for_owned_among(search, some), some[part.owns(some)] - first
                chunk.scores[rows], chunk.answers[rows] = found.scores, found.answers
            yield chunk

    def recall(self, search: Search, exact: Search, sources: NDArray[np.int32]) -> float:
        """The share of these sources' best links for which `search` finds that link, or one as good."""
        totals = np.zeros(2, np.int64)
        for start in range(0, len(sources), self._sources_at_once):
            some = sources[start : start + self._sources_at_once]
            totals += count_found(self._for_owned_among(search, some), self._for_owned_among(exact, some))
        found, wanted = self._part.transport.sum(torch.from_numpy(totals)).tolist()
        return found / wanted if wanted else 1.0

    def _for_owned_among(self, search: Search, sources: NDArray[np.int32]) -> NewLinks:
        part, codes, ranks = self._part, self.codes(sources), self._part.transport.size
        offers = search.best(codes, self._scorer.queries(codes)).view(len(sources), self._relations * self._count)
        by_owner = part.count_by_owner(sources)
        owned = by_owner[part.transport.rank]
        offers = part.transport.exchange(offers, by_owner, [owned] * ranks)
        offers = offers.view(ranks, owned, self._relations, self._count).permute(1, 2, 0, 3).flatten(1)
        best, slots = (x[:, : self._count] for x in offers.sort(descending=True, stable=True))
        scores, places = from_offers(best)
        if not (scores < np.inf).all():
            raise FloatingPointError("the model gives scores that are not finite. Lower train.lr")
        destinations = part.nodes[self._candidates.everyone[places]].astype(np.int64)
        return NewLinks(scores, destinations * self._relations + slots.numpy() // (ranks * self._count))


def count_found(found: NewLinks, best: NewLinks) -> tuple[int, int]:
    """How many of the links `found` are among the `best` or as good, and how many of the best there are."""
    exists = best.scores > -np.inf
    worst = np.where(exists, best.scores, np.inf).min(1, keepdims=True, initial=np.inf)
    rows = np.arange(len(exists))[:, None]
    is_among = np.isin(found.answers * len(rows) + rows, (best.answers * len(rows) + rows)[exists])
    hits = (found.scores > -np.inf) & (is_among | (found.scores >= worst))
    return int(np.count_nonzero(hits)), int(np.count_nonzero(exists))

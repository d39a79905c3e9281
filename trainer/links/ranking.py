"""Where one split's links stand among all candidates, or among given negatives. The model and baselines share it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.graph import TRAIN
from halograph.storage.keys import GOLDEN
from halograph.storage.pairs import GivenNegatives, Pairs
from halograph.storage.topology import distinct
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.candidates import Candidates, KnownAnswers, blocks, flat_places
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.scorers import Scorer, scores_of_pairs
from halograph.trainer.objectives._ranks import Ranks, Standing
from halograph.trainer.streams import shuffled, stream

SORTED_FROM = 24  # answers to one query: sorting its scores takes about as long as counting for so many
SCORES_PER_PAIR = 32  # a pair that is scored alone costs about as much as so many scores of a table
LINKS_PER_SCORE = 32  # the baseline's three hops cost a pass over the links for each query, at this rate


@dataclass(frozen=True)
class Budget:
    """Beyond it a sample of the queries is ranked. The sample depends on keys alone, and a larger one contains it."""

    scores: float
    least_queries: int  # however many scores those take

    def sample(self, keys: NDArray[np.int64], scores_each: float) -> NDArray[np.intp]:
        """Ascending places among the queries' keys."""
        count = max(int(self.scores / max(scores_each, 1)), self.least_queries)
        return np.sort(shuffled(keys, stream(0, "ranking", 0), count))


class Ranking(Protocol):
    counts: dict[str, int]  # for the account
    nodes: NDArray[np.int32] | None  # ascending: the only ones whose embeddings it reads, or None for all

    def ranks(self, scorer: Scorer) -> Ranks:
        """The same on all ranks. A collective."""


class AgainstAll:
    """Each distinct query is scored once. Every rank counts among its own candidates, and the counts are summed."""

    def __init__(self, part: Part, links: LinkSet, candidates: Candidates, split: int, budget: Budget) -> None:
        self._part, self._candidates = part, candidates
        held_out = part.pairs[links.in_split(split)]
        codes = distinct(links.codes(links.as_queries(held_out)))
        nodes, relations = links.decoded(codes)
        keys = (part.keys[nodes].view(np.uint64) + GOLDEN * relations.astype(np.uint64)).view(np.int64)
        scores_each = max(len(candidates.everyone), part.stored.two_sided * len(part.pairs) / LINKS_PER_SCORE)
        sample = budget.sample(keys, scores_each)
        self._codes = codes[sample]
        self._known = KnownAnswers(part, links, candidates, nodes[sample], itself=not links.may_answer_itself)
        self.counts = counts_of(part, held_out, len(codes), len(sample), len(candidates.everyone))
        self.nodes: NDArray[np.int32] | None = None

        # The split's answers compete for the top K with each other, and with those that are not yet known at its time.
        size = len(part.keys)
        own = self._answers(links, held_out)
        later = self._answers(links, part.pairs[np.flatnonzero(part.stored.splits() > split)])
        rivals = np.concatenate([own, later])
        order = np.argsort(rivals)
        self._query, self._answer = np.divmod(rivals[order], size)
        self._is_own = order < len(own)
        self._is_new = has_new_end(part, nodes[sample][own // size], own % size)

    def _answers(self, links: LinkSet, pairs: Pairs) -> NDArray[np.int64]:
        """Ascending, for each answer to a sampled query: the query's number times the nodes, plus the answer."""
        queries = links.as_queries(pairs)
        codes = links.codes(queries)
        numbers = np.minimum(np.searchsorted(self._codes, codes), len(self._codes) - 1)
        return distinct((numbers * len(self._part.keys) + queries.dst)[self._codes[numbers] == codes])

    def ranks(self, scorer: Scorer) -> Ranks:
        transport, values, counts = self._part.transport, [], []
        least_chunk = -transport.max(-self._part.chunk_bytes)
        for block in blocks(len(self._codes), self._candidates.most_owned, least_chunk):
            scores = scorer.table(self._codes[block])
            rivals = slice(*np.searchsorted(self._query, [block.start, block.stop]))
            rows, is_own = self._query[rivals] - block.start, self._is_own[rivals]
            values.append(self._scores_at(scores, rows, self._candidates.column_of[self._answer[rivals]]))
            self._known.strike_out(scores, self._codes[block])
            counts.append(count_around(scores, rows[is_own], values[-1][is_own]))
            transport.events.advance()
        higher, lower = transport.sum(torch.from_numpy(np.concatenate(counts).ravel())).view(-1, 2).numpy().T
        filtered = Standing(higher, len(self._candidates.everyone) - higher - lower)
        among_rivals = _standing(self._query, np.concatenate(values), self._is_own)
        return Ranks(self._query[self._is_own], self._is_new, filtered, filtered + among_rivals)

    def _scores_at(self, scores: Tensor, rows: NDArray[np.int64], columns: NDArray[np.int32]) -> NDArray[np.float32]:
        """From their owners' tables. Computed apart, an answer's score could round past the candidates that it ties."""
        owned, values = columns >= 0, np.zeros(len(rows), np.float32)
        values[owned] = scores.view(-1).index_select(0, flat_places(scores, (rows[owned], columns[owned]))).cpu()
        return nan_last(self._part.transport.sum(torch.from_numpy(values)).numpy())


class AgainstGiven:
    """Each link is a query of its own, and is ranked once, as it is stored."""

    def __init__(self, part: Part, links: LinkSet, given: GivenNegatives, split: int, budget: Budget) -> None:
        places, negatives = links.in_split(split), given.pairs.renumbered(part.positions)
        held_out, each = part.pairs[places], len(negatives)
        self._query_of: NDArray[np.int64] | None = None  # by negative, unless all links share them
        if given.link is not None:
            each = round(len(negatives) / len(places))
            places = places[budget.sample(part.stored.pair_keys()[places], each * SCORES_PER_PAIR)]
            numbers = np.minimum(np.searchsorted(places, given.link), len(places) - 1)
            sampled = places[numbers] == given.link
            negatives, self._query_of = negatives[sampled], numbers[sampled]
        self._part, self._links, self._negatives = part, part.pairs[places], negatives
        self.counts = counts_of(part, held_out, len(held_out), len(places), each + 1)
        self.nodes: NDArray[np.int32] | None = distinct(self._links.src, self._links.dst, negatives.src, negatives.dst)

    def ranks(self, scorer: Scorer) -> Ranks:
        links = self._links
        true, wrong = (nan_last(scores_of_pairs(scorer, self._part, pairs)) for pairs in (links, self._negatives))
        if self._query_of is None:
            higher, lower = _around_in_sorted(np.sort(wrong), true)
            standing = Standing(higher, len(wrong) - higher - lower)
        else:
            query, own = self._query_of, true[self._query_of]
            standing = Standing(*(np.bincount(query[x], minlength=len(true)) for x in (wrong > own, wrong == own)))
        return Ranks(np.arange(len(true)), has_new_end(self._part, links.src, links.dst), standing, standing)


def count_around(scores: Tensor, rows: NDArray[np.int64], values: NDArray[np.float32]) -> NDArray[np.int64]:
    """[values, 2]: how many scores in each value's row are higher, and how many lower. `rows` ascend."""
    if not scores.is_cpu:
        return count_on_device(scores, rows, values)
    table, flags = scores.numpy(), np.empty(scores.shape[1], bool)
    counts: list[tuple[int | np.integer, int | np.integer]] = []
    bounds = np.searchsorted(rows, np.arange(len(table) + 1)).tolist()
    # Row by row, as a row stays in the cache for all its answers. That is several times faster than whole blocks.
    for row, first, last in zip(table, bounds, bounds[1:], strict=False):
        if last - first >= SORTED_FROM:
            counts += zip(*_around_in_sorted(np.sort(row), values[first:last]), strict=True)
            continue
        for value in values[first:last]:
            higher = np.count_nonzero(np.greater(row, value, out=flags))
            counts.append((higher, np.count_nonzero(np.less(row, value, out=flags))))
    return np.array(counts, np.int64).reshape(-1, 2)


def count_on_device(scores: Tensor, rows: NDArray[np.int64], values: NDArray[np.float32]) -> NDArray[np.int64]:
    """`count_around` in a few large operations."""
    counts = []
    indices, limits = (torch.from_numpy(x).to(scores.device).split(len(scores)) for x in (rows, values[:, None]))
    for some, limit in zip(indices, limits, strict=True):
        taken = scores.index_select(0, some)
        counts.append(torch.stack([(taken > limit).sum(1), (taken < limit).sum(1)], dim=1))
    return torch.cat(counts).cpu().numpy()


def _around_in_sorted(
    ascending: NDArray[np.float32], values: NDArray[np.float32]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return len(ascending) - np.searchsorted(ascending, values, "right"), np.searchsorted(ascending, values)


def _standing(query: NDArray[np.int64], scores: NDArray[np.float32], chosen: NDArray[np.bool_]) -> Standing:
    """Of the chosen entries, each among the other entries of its query."""
    levels, level = np.unique(-scores, return_inverse=True)
    entries = query * len(levels) + level
    ascending, own = np.sort(entries), entries[chosen]
    start, first = np.searchsorted(ascending, query[chosen] * len(levels)), np.searchsorted(ascending, own)
    return Standing(first - start, np.searchsorted(ascending, own, "right") - first - 1)


def nan_last(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """A product can overflow although the embeddings are finite, and nothing would compare as higher than NaN."""
    return np.where(np.isnan(scores), np.float32(-np.inf), scores)


def has_new_end(part: Part, first: NDArray[np.integer], second: NDArray[np.integer]) -> NDArray[np.bool_]:
    is_known = np.zeros(len(part.keys), bool)
    is_known[part.seeds[TRAIN]] = True
    return ~(is_known[first] & is_known[second])


def counts_of(part: Part, held_out: Pairs, queries: int, ranked: int, candidates: int) -> dict[str, int]:
    new = int(np.count_nonzero(has_new_end(part, held_out.src, held_out.dst)))
    by_kind = {"held_out": len(held_out), "known": len(held_out) - new, "new": new}
    return by_kind | {"queries": queries, "ranked_queries": ranked, "candidates": candidates}

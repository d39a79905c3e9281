"""Wrong answers to learn from. They are keyed draws, and take nothing from any held-out link."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.graph import TRAIN
from halograph.storage.keys import GOLDEN
from halograph.storage.pairs import Pairs
from halograph.storage.settings.job import TrainSettings
from halograph.storage.topology import spans
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.objectives._links import POPULARITY_POWER
from halograph.trainer.streams import stream, uniform

LINKS_AT_ONCE = 1 << 21
MOST_LINKS_PER_QUERY = 16  # of the drawn nodes, beyond which it is worth counting the queries' own


class Negatives:
    def __init__(self, part: Part, links: LinkSet, train: TrainSettings, wanted: int) -> None:
        self._links, self._seed, graph = links, train.seed, part.stored
        known = links.as_queries(part.pairs[links.in_split(TRAIN)])
        self._known = _TrueAnswers(links, known, graph.num_nodes)

        answers = np.bincount(known.dst, minlength=graph.num_nodes)
        can_be_drawn = links.is_candidate
        if graph.two_sided:
            can_be_drawn = answers > 0
        elif graph.split_by_time:  # the others may not exist yet
            can_be_drawn = np.zeros(graph.num_nodes, bool)
            can_be_drawn[part.seeds[TRAIN]] = True
        pool = np.flatnonzero(can_be_drawn).astype(np.int32)
        self._pool = pool[np.argsort(part.keys[pool])]
        self.count = min(wanted, len(pool))  # for each chunk

        self._cumulative: NDArray[np.float64] | None = None
        self.log_odds: NDArray[np.float64] | None = None  # by node: how much more often than by chance it is drawn
        if train.negatives_by == "popularity" and self.count < len(pool):
            weights = (1.0 + answers) ** POPULARITY_POWER
            self._cumulative = np.cumsum(weights[self._pool])
            self.log_odds = np.log(weights * len(pool) / self._cumulative[-1])

    def draw(self, step: int, chunks: int) -> NDArray[np.int32]:
        """[chunks, count], with replacement. Where that many are asked for, each chunk gets every node once."""
        if self.count == len(self._pool):
            return np.tile(self._pool, (chunks, 1))
        numbers = (GOLDEN * np.arange(chunks * self.count, dtype=np.uint64)).view(np.int64)
        draws = uniform(numbers, stream(self._seed, "negatives", step)).reshape(chunks, self.count)
        if self._cumulative is None:
            return self._pool[(draws * len(self._pool)).astype(np.int64)]
        return self._pool[np.searchsorted(self._cumulative, draws * self._cumulative[-1])]

    def true_among(self, queries: Pairs, drawn: NDArray[np.int32]) -> NDArray[np.int64]:
        """Ascending places in the flat [chunks, queries of a chunk, count] of the draws that are no wrong answer."""
        return self._known.among(self._links.codes(queries).reshape(len(drawn), len(queries) // len(drawn)), drawn)


class _TrueAnswers:
    """The training links, and each node as its own answer where it cannot be one."""

    def __init__(self, links: LinkSet, known: Pairs, nodes: int) -> None:
        shape = nodes, nodes * links.num_relations
        codes, answers = links.codes(known).astype(np.int32 if shape[1] < 2**31 else np.int64), known.dst
        if not links.may_answer_itself:  # then a query's code is its node
            everyone = np.arange(nodes, dtype=np.int32)
            codes, answers = np.concatenate([codes, everyone]), np.concatenate([answers, everyone])
        by_answer = sparse.csr_array((np.ones(len(codes), bool), (answers, codes)), shape)
        self._offsets, self._queries = by_answer.indptr, by_answer.indices  # those that each node answers

    def among(self, codes: NDArray[np.int64], drawn: NDArray[np.int32]) -> NDArray[np.int64]:
        """As `Negatives.true_among`, from [chunks, queries] and [chunks, count].

        It follows the links of the drawn nodes, as those are far fewer than the queries. But where a few products have
        all the links, or hubs are drawn, every chunk would go through most of the graph. Then it follows the queries'.
        """
        starts = self._offsets[drawn]
        counts = self._offsets[drawn + 1] - starts
        if counts.sum() > MOST_LINKS_PER_QUERY * codes.size:
            by_query, answers = self._by_query
            first, last = (np.searchsorted(by_query, codes.astype(by_query.dtype), side) for side in ("left", "right"))
            if (last - first).sum() < counts.sum():
                found = _matches(answers, first, last - first, drawn)
                return np.concatenate([np.sort(q * drawn.shape[1] + d % drawn.shape[1]) for q, d in found])
        found = _matches(self._queries, starts, counts, codes)
        return np.concatenate([np.sort(q * drawn.shape[1] + d % drawn.shape[1]) for d, q in found])

    @cached_property
    def _by_query(self) -> tuple[NDArray[np.integer], NDArray[np.int32]]:
        """Every link's query, ascending, and its answer."""
        answers = np.repeat(np.arange(len(self._offsets) - 1, dtype=np.int32), np.diff(self._offsets))
        order = np.argsort(self._queries)
        return self._queries[order], answers[order]


def _matches(
    entries: NDArray[np.integer], starts: NDArray[np.integer], counts: NDArray[np.integer], others: NDArray[np.integer]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """The flat places of each list and each of the same chunk's `others` that it holds, a run of chunks at a time.

    List [chunk, i] is `counts[chunk, i]` of the `entries`, from `starts[chunk, i]`.
    """
    breaks = np.flatnonzero(np.diff(np.cumsum(counts.sum(1)) // LINKS_AT_ONCE)) + 1
    for low, high in pairwise([0, *breaks.tolist(), len(counts)]):
        chunks, lengths = high - low, counts[low:high].ravel()
        lists = np.repeat(np.arange(len(lengths)), lengths)
        sought = entries[spans(starts[low:high].ravel(), lengths)].astype(np.int64) * chunks + lists // counts.shape[1]
        present = (others[low:high].astype(np.int64) * chunks + np.arange(chunks)[:, None]).ravel()
        order = np.argsort(present)
        present = present[order]
        first = np.searchsorted(present, sought)
        found = np.flatnonzero(first < len(present))
        found = found[present[first[found]] == sought[found]]
        matches = np.searchsorted(present, sought[found], "right") - first[found]
        yield (
            np.repeat(lists[found], matches) + low * counts.shape[1],
            order[spans(first[found], matches)] + low * others.shape[1],
        )

"""Wrong answers to learn from. They are keyed draws, and take nothing from any held-out link."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.graph import TRAIN
from halograph.storage.keys import GOLDEN
from halograph.storage.pairs import Pairs
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.objectives._links import POPULARITY_POWER
from halograph.trainer.sampled.hidden_edges import spans
from halograph.trainer.streams import stream, uniform


class Negatives:
    def __init__(self, part: Part, links: LinkSet, train: TrainSettings, wanted: int) -> None:
        self._links, self._seed, graph = links, train.seed, part.stored
        known = links.as_queries(part.pairs[links.in_split(TRAIN)])
        shape = graph.num_nodes, graph.num_nodes * links.num_relations
        codes = links.codes(known).astype(np.int32 if shape[1] < 2**31 else np.int64)
        by_answer = sparse.csr_array((np.ones(len(known), bool), (known.dst, codes)), shape)
        self._offsets, self._queries = by_answer.indptr, by_answer.indices  # those that each node answers

        answers = np.diff(self._offsets)
        can_be_drawn = np.ones(graph.num_nodes, bool)
        if graph.two_sided:
            can_be_drawn = answers > 0
        elif graph.split_by_time:  # the others may not exist yet
            can_be_drawn[:] = False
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
        """Ascending places in the flat [chunks, queries of a chunk, count] of the draws that are no wrong answer.

        It starts from the drawn nodes, which are far fewer than the queries, and have fewer links.
        """
        chunks, count = drawn.shape
        nodes, draws = drawn.ravel(), np.arange(drawn.size)
        degrees = self._offsets[nodes + 1] - self._offsets[nodes]
        answered, draws = self._queries[spans(self._offsets[nodes], degrees)], np.repeat(draws, degrees)
        if not self._links.may_answer_itself:  # then a query's code is its node
            answered, draws = np.concatenate([answered, nodes]), np.concatenate([draws, np.arange(drawn.size)])

        asked = self._links.codes(queries) * chunks + np.repeat(np.arange(chunks), len(queries) // chunks)
        order = np.argsort(asked)
        asked, sought = asked[order], answered.astype(np.int64) * chunks + draws // count
        first = np.searchsorted(asked, sought)
        found = np.flatnonzero(first < len(asked))
        found = found[asked[first[found]] == sought[found]]
        matches = np.searchsorted(asked, sought[found], "right") - first[found]
        return np.sort(order[spans(first[found], matches)] * count + np.repeat(draws[found] % count, matches))

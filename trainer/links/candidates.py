"""The nodes that may answer a query. Each rank scores those that it owns, as the columns of a table of scores."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.pairs import Pairs
from halograph.storage.topology import distinct, spans
from halograph.trainer.cost.scoring import BLOCK_SCORES, LEAST_BLOCK_ROWS
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.link_set import LinkSet

Codes = NDArray[np.int64]  # queries, as `LinkSet.codes` numbers them
Cells = tuple[NDArray[np.integer], NDArray[np.integer]]  # the rows and columns of some entries of a table

LINKS_AT_ONCE = 1 << 20


class Candidates:
    def __init__(self, part: Part, links: LinkSet) -> None:
        nodes = np.flatnonzero(links.is_candidate).astype(np.int32)
        self.most_owned = max(part.count_by_owner(nodes))  # by any rank
        self.everyone = nodes[np.argsort(part.keys[nodes])]  # in the order of their keys, which breaks ties
        self.places = np.flatnonzero(part.owns(self.everyone))  # by column, in `everyone`
        self.owned = self.everyone[self.places]
        self.column_of = np.full(len(part.keys), -1, np.int32)  # by node
        self.column_of[self.owned] = np.arange(len(self.owned))


class KnownAnswers:
    """The owned candidates that a link of any split makes true answers."""

    def __init__(
        self, part: Part, links: LinkSet, candidates: Candidates, sources: NDArray[np.int32], *, itself: bool
    ) -> None:
        """For the queries of `sources`. With `itself`, a query's own node counts among them."""
        self._links, self._column_of, self._itself = links, candidates.column_of, itself
        self._width = max(len(candidates.owned), 1)
        asks = np.zeros(len(part.keys), bool)
        asks[sources] = True
        pieces = []
        for start in range(0, max(len(links.known), 1), LINKS_AT_ONCE):
            queries = self._as_queries(links.known[start : start + LINKS_AT_ONCE])
            queries = queries[asks[queries.src] & (self._column_of[queries.dst] >= 0)]
            pieces.append(links.codes(queries) * self._width + self._column_of[queries.dst])
        self._cells = distinct(*pieces)

    def counts(self, codes: Codes) -> NDArray[np.int64]:
        """At most how many each query has."""
        return self._runs(codes)[1] + self._itself

    def among(self, codes: Codes) -> Cells:
        """In a table with a row for each of these queries."""
        first, counts = self._runs(codes)
        rows, columns = np.repeat(np.arange(len(codes)), counts), self._cells[spans(first, counts)] % self._width
        if not self._itself:
            return rows, columns
        own = self._column_of[self._links.decoded(codes)[0]]
        return np.concatenate([rows, np.flatnonzero(own >= 0)]), np.concatenate([columns, own[own >= 0]])

    def strike_out(self, scores: Tensor, codes: Codes) -> None:
        """Give them the lowest score."""
        scores.view(-1).index_fill_(0, flat_places(scores, self.among(codes)), -torch.inf)

    def _as_queries(self, links: Pairs) -> Pairs:
        return self._links.as_queries(links)

    def _runs(self, codes: Codes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        first = np.searchsorted(self._cells, codes * self._width)
        return first, np.searchsorted(self._cells, (codes + 1) * self._width) - first


class MetNodes(KnownAnswers):
    """The owned candidates that a query's node has a link with, either way and of any relation."""

    def _as_queries(self, links: Pairs) -> Pairs:
        return Pairs(
            np.append(links.src, links.dst), np.append(links.dst, links.src), np.zeros(2 * len(links), np.int32)
        )

    def _runs(self, codes: Codes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return super()._runs(codes - self._links.decoded(codes)[1])


def flat_places(table: Tensor, cells: Cells) -> Tensor:
    return torch.from_numpy(cells[0].astype(np.int64) * table.shape[1] + cells[1]).to(table.device)


def blocks(rows: int, columns: int, most_bytes: int) -> list[slice]:
    """Runs of the rows of a table of float32 scores, each to be worked on at once."""
    columns = max(columns, 1)
    step = max(1, min(max(BLOCK_SCORES // columns, LEAST_BLOCK_ROWS), most_bytes // (4 * columns)))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]

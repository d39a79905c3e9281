"""Simple rules that score links from the training links alone.

They number nodes by stored index, so that their sums have one order on any number of workers.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from halograph.kernels import Graph
from halograph.kernels.functional import aggregate
from halograph.storage.graph import TRAIN
from halograph.storage.pairs import Pairs
from halograph.storage.topology import spans
from halograph.trainer.cost.scoring import BLOCK_SCORES
from halograph.trainer.distributed.part import Part
from halograph.trainer.links.candidates import Candidates, Codes
from halograph.trainer.links.link_set import LinkSet

Floats = NDArray[np.float64]
PATHS_AT_ONCE = 1 << 21
MOST_DENSE_COLUMNS = 64  # of the last hop's operand, whose rows are read at random and should stay in the cache


class Popularity:
    """A candidate scores by how many training queries of the same relation it answers."""

    def __init__(self, part: Part, links: LinkSet, candidates: Candidates) -> None:
        self._part, self._links, self._owned = part, links, candidates.owned

    def table(self, codes: Codes) -> Tensor:
        relations, rows = np.unique(self._links.decoded(codes)[1], return_inverse=True)
        return torch.from_numpy(self._by_column[relations].toarray()[rows])

    def pairs(self, pairs: Pairs) -> NDArray[np.float32]:
        """Given negatives may differ from their link at either end, so both ends count."""
        if not len(pairs):
            return np.zeros(0, np.float32)
        return (1 + self._asked[pairs.relation, pairs.src]) * (1 + self._answered[pairs.relation, pairs.dst])

    @cached_property
    def _by_column(self) -> sparse.csr_array:
        return self._answered[:, self._owned]

    @cached_property
    def _answered(self) -> sparse.csr_array:
        return self._counts(lambda queries: queries.dst)

    @cached_property
    def _asked(self) -> sparse.csr_array:
        return self._counts(lambda queries: queries.src)

    def _counts(self, end: Callable[[Pairs], NDArray[np.int32]]) -> sparse.csr_array:
        """[relations, nodes]"""
        links, size = self._links, len(self._part.keys)
        queries = links.as_queries(self._part.pairs[links.in_split(TRAIN)])
        cells, counts = np.unique(queries.relation.astype(np.int64) * size + end(queries), return_counts=True)
        return sparse.csr_array((counts.astype(np.float32), np.divmod(cells, size)), (links.num_relations, size))


def adamic_adar(degrees: NDArray[np.integer]) -> Floats:
    """A node with one neighbour lies between no two nodes."""
    return np.where(degrees > 1, 1 / np.log(np.maximum(degrees, 2)), 0)


class Paths:
    """Sums over the paths of two edges between two nodes, or of three in a two-sided graph, where there are no shorter.

    A path counts as the product of its inner nodes' weights. Directions, relations and edge weights are ignored.
    """

    def __init__(
        self, part: Part, links: LinkSet, candidates: Candidates, weigh: Callable[[NDArray[np.integer]], Floats]
    ) -> None:
        self._part, self._links, self._candidates = part, links, candidates
        topology, self._three_hops = part.stored.topology(), part.stored.two_sided
        index = np.int32 if topology.num_edges < 2**31 else np.int64
        entries = np.ones(topology.num_edges), topology.sources.astype(index), topology.offsets.astype(index)
        self._edges = sparse.csr_array(entries, (topology.num_nodes, topology.num_nodes))
        if schema := part.stored.schema:  # other types' edges are no links
            is_link = np.array([each.edge_type == schema.target for each in schema.messages])
            self._edges.data[:] = is_link[topology.types]
            self._edges.eliminate_zeros()
        self._edges.sum_duplicates()
        self._edges.data[:] = 1
        self._degrees = np.diff(self._edges.indptr)
        self._weights = weigh(self._degrees)

    def table(self, codes: Codes) -> Tensor:
        part = self._part
        sources = part.nodes[self._links.decoded(codes)[0]]
        scores = torch.from_numpy(np.zeros((len(codes), len(self._candidates.owned)), np.float32))
        step = max(1, BLOCK_SCORES // len(self._degrees))
        step = min(step, MOST_DENSE_COLUMNS) if self._three_hops else step
        for start in range(0, len(codes), step):
            reached, rows = self._last_inner_nodes(sources[start : start + step]), scores[start : start + step]
            if self._three_hops:  # they reach so much of the graph that a dense product is the faster
                dense = torch.from_numpy(_dense_transpose(reached))
                rows.copy_(aggregate(self._into_candidates, dense, "sum").T)
            else:
                found = (reached @ self._edges).tocoo()
                columns = self._candidates.column_of[part.positions[found.col]]
                rows.numpy()[found.row[columns >= 0], columns[columns >= 0]] = found.data[columns >= 0]
            part.transport.events.advance()
        return scores

    def pairs(self, pairs: Pairs) -> NDArray[np.float32]:
        order = np.argsort(pairs.src, kind="stable")
        src, dst = self._part.nodes[pairs.src[order]], self._part.nodes[pairs.dst[order]]
        reach = self._edges @ self._degrees if self._three_hops else self._degrees
        work = np.cumsum(self._degrees[dst] + reach[src] * (np.diff(src, prepend=-1) != 0))
        scores = np.zeros(len(pairs), np.float32)
        for some in np.split(np.arange(len(pairs)), np.flatnonzero(np.diff(work // PATHS_AT_ONCE)) + 1):
            sources, rows = np.unique(src[some], return_inverse=True)
            counts = self._degrees[dst[some]]
            neighbours = self._edges.indices[spans(self._edges.indptr[dst[some]], counts)]
            if len(neighbours):
                pair = np.repeat(np.arange(len(some)), counts)
                reached = self._last_inner_nodes(sources).sorted_indices()
                scores[order[some]] = np.bincount(pair, reached[rows[pair], neighbours], len(some))
            self._part.transport.events.advance()
        return scores

    def _last_inner_nodes(self, sources: NDArray[np.integer]) -> sparse.csr_array:
        """[sources, nodes]: the weight of the paths that are one edge short."""
        reached = self._edges[sources]
        reached.data *= self._weights[reached.indices]
        if self._three_hops:
            reached = reached @ self._edges
            reached.data *= self._weights[reached.indices]
        return reached

    @cached_property
    def _into_candidates(self) -> Graph:
        rows = self._edges[self._part.nodes[self._candidates.owned]]
        graph = Graph.from_csr(torch.from_numpy(rows.indptr), torch.from_numpy(rows.indices), len(self._degrees))
        return graph.with_backend(self._part.backend)


def _dense_transpose(matrix: sparse.csr_array) -> NDArray[np.float32]:
    """SciPy's own conversions would first sort each row."""
    dense, entries = np.zeros(matrix.shape[::-1], np.float32), matrix.tocoo()
    dense[entries.col, entries.row] = entries.data
    return dense

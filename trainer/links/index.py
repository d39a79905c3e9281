"""An approximate search for new links: a FAISS index proposes candidates, and the model scores those exactly."""

import math

import faiss
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, pad

from halograph.trainer.links.candidates import Codes
from halograph.trainer.links.top_k import ExactSearch, NewLinks, best_offers, count_found, from_offers, no_offers

LEAST_CANDIDATES = 256  # fewer cannot train the codes, and take no time to search exactly
LIST_SIZE, TRAINING_ROWS = 512, 1 << 16
WANTED_RECALL = 0.97
# Each effort is the share of the lists that a query reads, and how many proposals it takes for each link wanted.
EFFORTS = ((1 / 256, 4), (1 / 64, 6), (1 / 32, 8), (1 / 16, 8), (1 / 8, 12), (1 / 4, 16), (1 / 2, 16), (1, 16))
MOST_READ = 125_000  # candidates for one query, which keeps the time in proportion to the sources
LEAST_PROBES, LEAST_PROPOSALS = 4, 32
MOST_PROPOSED_SHARE = 1 / 4  # of the candidates. A query that needs more is quicker searched exactly
PROPOSALS_AT_ONCE, PROPOSAL_BYTES = 1 << 20, 96


class _ByProduct:
    """Rows clustered into lists, and coded in 2 bits a channel. It suits rows whose lengths differ widely."""

    METRIC = faiss.METRIC_INNER_PRODUCT

    def __init__(self, rows: Tensor) -> None:
        # Any channel may carry most of the variance, and a rotation spreads it over all the codes.
        width = rows.shape[1] + -rows.shape[1] % 2
        self._rotation = torch.from_numpy(np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0])
        self._mean = rows.mean(0)
        centred = self._rotated(rows - self._mean)  # a shift changes no query's order
        lists = max(1, min(len(rows) // LIST_SIZE, 2 * math.isqrt(len(rows))))
        centres = faiss.IndexFlat(width, faiss.METRIC_L2)
        index = self._index = faiss.IndexIVFPQFastScan(centres, width, lists, width // 2, 4, self.METRIC)
        index.by_residual, index.cp.spherical = True, False
        index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1  # or it prints warnings
        index.train(centred[: max(TRAINING_ROWS, 32 * lists)])  # a random sample, as they are in their keys' order
        index.add(centred)
        # A row joins the nearest centre, so that little is left to code. A query reads those that it scores best.
        centres.metric_type = self.METRIC

    def read_share(self, share: float) -> None:
        """Of the lists, for each query."""
        index = self._index
        probes = math.ceil(min(share, MOST_READ / index.ntotal) * index.nlist)
        # Asked for more lists than it has, FAISS scores all candidates alike.
        index.nprobe = min(max(probes, LEAST_PROBES), index.nlist)

    def propose(self, queries: Tensor, count: int) -> NDArray[np.int64]:
        """For each query, the places of so many rows, with -1 where there are too few."""
        return self._index.search(self._rotated(queries), count)[1]

    def _rotated(self, rows: Tensor) -> NDArray[np.float32]:
        return (rows.float() @ self._rotation[: rows.shape[1]].float()).numpy()


class _ByDistance(_ByProduct):
    """One more channel makes all rows equally long, so that the nearest has the best product (Bachrach et al. 2014).

    It suits rows that lie close together. Their products differ by less than the codes' error, but not their distances.
    """

    METRIC = faiss.METRIC_L2

    def __init__(self, rows: Tensor) -> None:
        squares = rows.square().sum(1, keepdim=True)
        self._length = squares.max().sqrt()
        super().__init__(torch.cat([rows, (squares.max() - squares).sqrt()], dim=1))

    def propose(self, queries: Tensor, count: int) -> NDArray[np.int64]:
        as_long = pad(normalize(queries, dim=1) * self._length, (0, 1))
        return super().propose(as_long - self._mean, count)


class IndexSearch:
    """Over one rank's candidates."""

    NAME = "FAISS IVF-PQ"

    def __init__(self, exact: ExactSearch, codes: Codes, queries: Tensor) -> None:
        """It takes the index and the least effort that reach `WANTED_RECALL` on these queries, or else the most."""
        self._exact, self._places = exact, exact.places.cpu()
        self._index: _ByProduct | None = None
        if len(self._places) < LEAST_CANDIDATES:
            return
        faiss.omp_set_num_threads(torch.get_num_threads())
        rows, indexes = exact.scorer.rows.cpu(), []
        for kind in (_ByProduct, _ByDistance):
            indexes.append(kind(rows))
            exact.part.transport.events.advance()
        best = NewLinks(*from_offers(exact.best(codes, queries)))
        for share, factor in EFFORTS:
            self._proposals, recalls = max(factor * exact.count, LEAST_PROPOSALS), []
            for index in indexes:
                index.read_share(share)
                self._index = index
                found, wanted = count_found(NewLinks(*from_offers(self.best(codes, queries))), best)
                recalls.append(found / wanted if wanted else 1.0)
            self._index = indexes[int(np.argmax(recalls))]
            if max(recalls) >= WANTED_RECALL:
                break

    def best(self, codes: Codes, queries: Tensor) -> Tensor:
        exact = self._exact
        best = no_offers(len(codes), exact.count)
        if self._index is not None:
            at_once = min(PROPOSALS_AT_ONCE, exact.part.chunk_bytes // PROPOSAL_BYTES)
            # A query's known answers are likely to score best, so it takes that many more proposals, rounded up.
            needed = self._proposals + 2 ** np.ceil(np.log2(np.maximum(exact.known.counts(codes), 16))).astype(int)
            for count in np.unique(needed[needed <= MOST_PROPOSED_SHARE * len(self._places)]).tolist():
                rows = np.flatnonzero(needed == count)
                for some in np.array_split(rows, min(len(rows) * count // at_once + 1, len(rows))):
                    best[some] = self._best_proposed(codes[some], _rows(exact, queries, some), count)
                    exact.part.transport.events.advance()
        short = np.flatnonzero(from_offers(best[:, -1])[0] == -np.inf)
        best[short] = exact.best(codes[short], _rows(exact, queries, short))
        return best

    def _best_proposed(self, codes: Codes, queries: Tensor, count: int) -> Tensor:
        assert self._index is not None
        exact, width = self._exact, len(self._places)
        proposed = np.sort(self._index.propose(queries.cpu(), count))
        columns = np.maximum(proposed, 0)
        scores = exact.scorer.against(queries, columns).cpu()
        cells = (proposed + (width + 1) * np.arange(len(codes))[:, None]).ravel()  # ascending
        known_rows, known_columns = exact.known.among(codes)
        known = known_columns + (width + 1) * known_rows
        at = np.minimum(np.searchsorted(cells, known), len(cells) - 1)
        scores.numpy().ravel()[at[cells[at] == known]] = scores.numpy()[proposed < 0] = -np.inf
        return best_offers(scores, self._places[columns], exact.count)


def _rows(exact: ExactSearch, queries: Tensor, rows: NDArray[np.intp]) -> Tensor:
    return queries.index_select(0, exact.part.tensor(rows))

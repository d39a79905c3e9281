"""What gives links their scores: the interface that the model and the baselines share, and the model's."""

from typing import Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.kernels.dense import linear
from halograph.storage.pairs import Pairs
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.links.candidates import Candidates, Codes
from halograph.trainer.links.heads import Dot
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._links import LinkRecipe

TILE_ELEMENTS = 1 << 20  # that a head works on at once on a CPU, so that they stay in its cache
FETCHED_ELEMENTS = 1 << 23


class Scorer(Protocol):
    """Scores are float32 in any precision, so that sums which differ only by their order in float64 still tie."""

    def table(self, codes: Codes) -> Tensor:
        """A new [queries, owned candidates]. A collective, in which all ranks pass the same queries."""

    def pairs(self, pairs: Pairs) -> NDArray[np.float32]:
        """A collective, in which each rank passes pairs of its own."""


class ModelScorer:
    def __init__(self, model: Model, part: Part, links: LinkSet, candidates: Candidates, finished: RowTable) -> None:
        self._part, self._links, self._finished = part, links, finished
        self._head = cast(Dot, model.task_head).eval()
        self._relation_rows = LinkRecipe.of(model.objective.target).relation_rows(part.stored)
        offsets = torch.from_numpy(candidates.owned - part.start).to(finished.owned.device)
        self.rows = finished.owned.index_select(0, offsets)  # by column; in host memory if the GPU lacks room
        elements = part.chunk_bytes // self.rows.element_size() if is_gpu(part.device) else TILE_ELEMENTS
        self._pairs_at_once = max(1, elements // max(self._head.elements_per_score(), finished.width))

    def table(self, codes: Codes) -> Tensor:
        return self.against_all(self.queries(codes))

    def queries(self, codes: Codes) -> Tensor:
        """A collective."""
        return self._queries(*self._links.decoded(codes))

    @torch.no_grad()
    def against_all(self, queries: Tensor) -> Tensor:
        """[queries, owned candidates]"""
        if self._head.is_inner_product and self.rows.device == queries.device:
            return linear(queries, self.rows).float()
        scores = queries.new_empty((len(queries), len(self.rows)), dtype=torch.float32)
        for start in range(0, len(self.rows), self._pairs_at_once):
            tile = self.rows[start : start + self._pairs_at_once].to(queries.device)
            step = len(queries) if self._head.is_inner_product else self._pairs_at_once // len(tile)
            for first in range(0, len(queries), max(step, 1)):
                some = slice(first, first + step)
                scores[some, start : start + len(tile)] = self._head.table(queries[some], tile)
            self._part.transport.events.advance()
        return scores

    @torch.no_grad()
    def against(self, queries: Tensor, columns: NDArray[np.int64]) -> Tensor:
        """Each query's scores of the candidates in its row of `columns`."""
        step, scores = max(1, self._pairs_at_once // columns.shape[1]), []
        for some, chosen in zip(queries.split(step), torch.from_numpy(columns).split(step), strict=True):
            rows = self.rows.index_select(0, chosen.flatten().to(self.rows.device)).to(queries.device)
            scores.append(self._head.pairs(some.unsqueeze(1), rows.view(*chosen.shape, -1)).float())
        return torch.cat(scores)

    @torch.no_grad()
    def pairs(self, pairs: Pairs) -> NDArray[np.float32]:
        part, scores = self._part, []
        rounds = part.transport.max(len(pairs) * self._finished.width // FETCHED_ELEMENTS + 1)
        for places in np.array_split(np.arange(len(pairs)), rounds):
            some = pairs[places]
            nodes, ends = np.unique(np.concatenate([some.src, some.dst]), return_inverse=True)
            rows = self._finished.fetch(nodes)
            indices = np.stack([*ends.reshape(2, -1), self._relation_rows[some.relation]])
            for src, dst, relations in part.tensor(indices).split(self._pairs_at_once, dim=1):
                queries = self._head.queries(rows.index_select(0, src), relations)
                scores.append(self._head.pairs(queries, rows.index_select(0, dst)).float())
            part.transport.events.advance()
        return torch.cat(scores).cpu().numpy()

    @torch.no_grad()
    def _queries(self, sources: NDArray[np.int32], relations: NDArray[np.int64]) -> Tensor:
        nodes, places = np.unique(sources, return_inverse=True)
        rows = self._finished.fetch(nodes).index_select(0, self._part.tensor(places))
        return self._head.queries(rows, self._part.tensor(self._relation_rows[relations]))


def scores_of_pairs(scorer: Scorer, part: Part, pairs: Pairs) -> NDArray[np.float32]:
    """All ranks pass the same pairs, share the work, and get every score. A collective."""
    transport = part.transport
    first, last = (len(pairs) * rank // transport.size for rank in (transport.rank, transport.rank + 1))
    return transport.gather(torch.from_numpy(scorer.pairs(pairs[first:last]))).numpy()

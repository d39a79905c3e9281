"""Examples that are links. A chunk of them shares its negatives, so that all its scores are one matrix product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.storage.settings.job import TrainSettings
from halograph.storage.topology import distinct
from halograph.trainer.cost.memory import PIECE_ELEMENTS
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.base import Batch, Embeddings, Examples, Schedule
from halograph.trainer.examples.link_scoring import LinkScoring
from halograph.trainer.examples.pairs import PairBatch, ShuffledPairs, owned_among, wanted_rows
from halograph.trainer.links.heads import Dot
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.losses import Piece, chunked_loss
from halograph.trainer.links.negatives import Negatives
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._links import LISTWISE, LinkRecipe, chunk_size
from halograph.trainer.objectives.base import Objective
from halograph.trainer.sampled.hidden_edges import HiddenEdges


@dataclass(frozen=True, eq=False)
class LinkBatch(PairBatch):
    """Each rank takes some queries of every chunk. Nodes go by their place in `wanted`."""

    sources: NDArray[np.int64]  # [chunks, queries]
    answers: NDArray[np.int64]
    relations: NDArray[np.int32]
    weights: NDArray[np.float64]  # 1 over the number of all ranks' queries, or 0 for one that only fills its chunk
    negatives: NDArray[np.int64]  # [chunks, count]
    left_out: NDArray[np.int64]  # ascending places in the flat [chunks, queries, count] of those that are true
    log_odds: NDArray[np.float64] | None  # of `wanted`, where they are drawn by popularity

    def is_own_source(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For these places like `left_out`, whether the draw is the node that asks."""
        chunks, queries, draws = np.unravel_index(places, (*self.sources.shape, self.negatives.shape[1]))
        return self.negatives[chunks, draws] == self.sources[chunks, queries]


class _LinkSchedule:
    def __init__(self, part: Part, train: TrainSettings, whole: bool) -> None:
        self._part, self._links, self._pairs = part, LinkSet(part), ShuffledPairs(part, train, whole)
        self.steps_per_epoch = self._pairs.steps_per_epoch
        self._negatives = Negatives(part, self._links, train, _recipe(part.objective).negatives)
        self._masks = train.mask_batch and part.card.settings.layers > 0
        self._place_of = np.empty(part.topology.num_nodes, np.int64)

    def batch(self, step: int) -> LinkBatch:
        part, examples = self._part, self._pairs.examples(step)
        links = part.pairs[examples]
        hidden = HiddenEdges.between(part.topology, part.keys, links.src, links.dst) if self._masks else None
        queries = self._links.as_queries(links)
        chunks = math.ceil(len(queries) / chunk_size(self._negatives.count))
        size = math.ceil(len(queries) / chunks)
        first, last = np.array([part.start, part.stop]) * size // part.topology.num_nodes
        slots = np.arange(chunks * size).reshape(chunks, size)[:, first:last]
        mine, drawn = queries[slots.ravel() % len(queries)], self._negatives.draw(step, chunks)

        wanted = distinct(mine.src, mine.dst, drawn.ravel())
        needed = wanted if part.transport.size == 1 else distinct(links.src, links.dst, drawn.ravel())
        self._place_of[wanted] = np.arange(len(wanted))
        log_odds = self._negatives.log_odds
        return LinkBatch(
            examples,
            owned_among(part, needed),
            hidden,
            wanted,
            sources=self._place_of[mine.src].reshape(slots.shape),
            answers=self._place_of[mine.dst].reshape(slots.shape),
            relations=mine.relation.reshape(slots.shape),
            weights=(slots < len(queries)) / len(queries),
            negatives=self._place_of[drawn],
            left_out=self._negatives.true_among(mine, drawn),
            log_odds=None if log_odds is None else log_odds[wanted],
            all_seeds=needed,
        )


class LinkExamples(Examples):
    def __init__(self, model: Model, part: Part) -> None:
        super().__init__(model, part)
        self._recipe, self._head = _recipe(model.objective), cast(Dot, model.task_head)
        self._relation_rows = self._recipe.relation_rows(part.stored)
        self._scoring = LinkScoring(model, part)

    @classmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        return _LinkSchedule(part, train, whole)

    def loss(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, float]:
        assert isinstance(batch, LinkBatch)
        part, head, recipe = self.part, self._head, self._recipe
        rows = wanted_rows(self.model, part, batch, embeddings)
        places = batch.sources, batch.answers, batch.negatives
        taken = rows.index_select(0, part.tensor(np.concatenate([x.ravel() for x in places])))
        sources, answers, negatives = taken.split([x.size for x in places])
        relations = part.tensor(self._relation_rows[batch.relations.ravel()])
        weights = part.tensor(batch.weights).to(rows.dtype)
        by_link, by_draw = (*batch.sources.shape, rows.shape[1]), (*batch.negatives.shape, rows.shape[1])
        queries, pieces = head.queries(sources, relations).view(by_link), self._pieces(batch, weights)
        loss = chunked_loss(head, recipe.loss, queries, answers.view(by_link), negatives.view(by_draw), pieces)
        if recipe.penalty:
            cubes = head.cubes(sources) + head.cubes(answers) + head.relation_cubes(relations)
            loss = loss + recipe.penalty * (cubes * weights.flatten()).sum()
        return loss, float(len(batch.examples))

    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        return self._scoring.validate(source, quick=quick)

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        return self._scoring.baselines(splits)

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        return self._scoring.score(assignment, source)

    def _pieces(self, batch: LinkBatch, weights: Tensor) -> list[Piece]:
        part = self.part
        chunks, scores_a_chunk = len(batch.sources), batch.sources.shape[1] * batch.negatives.shape[1]
        elements = part.chunk_bytes // weights.element_size() if is_gpu(part.device) else PIECE_ELEMENTS
        step = max(1, elements // max(scores_a_chunk * self._head.elements_per_score(), 1))
        shifts = None
        if batch.log_odds is not None and self._recipe.loss in ("softmax", LISTWISE):
            # Without this correction, the softmax would learn to hold a node's popularity against it.
            shifts = [part.tensor(-batch.log_odds[x]).to(weights.dtype) for x in (batch.answers, batch.negatives)]
        left_out, right = batch.left_out, None
        if self._recipe.loss == LISTWISE:
            is_answer = np.ones(len(left_out), bool) if part.stored.relations else ~batch.is_own_source(left_out)
            left_out, right = left_out[~is_answer], left_out[is_answer]
        pieces = []
        for start in range(0, chunks, step):
            span, base = slice(start, start + step), start * scores_a_chunk
            among = partial(self._places_among, base, base + step * scores_a_chunk)
            own_shifts = (shifts[0][span], shifts[1][span, None]) if shifts else None
            pieces.append(
                Piece(span, weights[span], among(left_out), None if right is None else among(right), own_shifts)
            )
        return pieces

    def _places_among(self, start: int, stop: int, places: NDArray[np.int64]) -> Tensor:
        first, last = np.searchsorted(places, [start, stop])
        return self.part.tensor(places[first:last] - start)


def _recipe(objective: Objective) -> LinkRecipe:
    return LinkRecipe.of(objective.target)

"""Ranks the held-out links, and finds each source's best new ones."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import ADAMIC_ADAR, HELD_OUT, POPULARITY, Account, Assignment, Metrics
from halograph.storage.errors import InputError
from halograph.storage.graph import VAL
from halograph.storage.link_predictions import save_asked_scores, save_new_links
from halograph.storage.model import ModelCard
from halograph.storage.pairs import Pairs
from halograph.storage.predictions import save_scores
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.examples.base import Embeddings
from halograph.trainer.examples.pairs import finished_table
from halograph.trainer.links.baselines import Paths, Popularity, adamic_adar
from halograph.trainer.links.candidates import Candidates, KnownAnswers, MetNodes
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.links.ranking import AgainstAll, AgainstGiven, Budget, Ranking
from halograph.trainer.links.scorers import ModelScorer, Scorer, scores_of_pairs
from halograph.trainer.links.top_k import ExactSearch, Recommender, Search, SearchWithHistory
from halograph.trainer.model.inference import Inference
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._links import LinkRecipe
from halograph.trainer.objectives._ranks import rank_metrics
from halograph.trainer.streams import shuffled, stream

# For each split: after an epoch, and at the end. A network that runs for every score gets a share of the scores.
QUICK, FULL, SHARE_FOR_NETWORKS = Budget(1e8, 200), Budget(2e9, 1000), 1 / 32
MOST_EXACT_SCORES = 2e10  # in the search for new links, divided by the width for a network
TUNING_QUERIES, RECALL_SOURCES, LOW_RECALL = 256, 1000, 0.9


class LinkScoring:
    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part, self._links = model, part, LinkSet(part)
        self._rankings: dict[tuple[int, bool], Ranking | None] = {}

    def validate(self, source: Embeddings, *, quick: bool) -> Metrics:
        if (ranking := self._ranking(VAL, quick=quick)) is None:
            return {}
        finished = finished_table(self._model, self._part, source, ranking.nodes)
        return self._metrics(self._scorer(finished), VAL, quick=quick)

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        def of(scorer: Scorer) -> dict[str, Metrics]:
            return {title: self._metrics(scorer, split) for title, split in splits.items()}

        graph = self._part, self._links, self._candidates
        return {POPULARITY: of(Popularity(*graph)), ADAMIC_ADAR: of(Paths(*graph, adamic_adar))}

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        model, part = self._model, self._part
        rankings = {} if assignment.only else {title: self._ranking(split) for title, split in HELD_OUT.items()}
        counts = {title: ranking.counts for title, ranking in rankings.items() if ranking}
        finished, metrics = None, {}
        if counts:
            finished = finished_table(model, part, source)
            metrics = {title: self._metrics(self._scorer(finished), HELD_OUT[title]) for title in counts}
        if finished is None or (part.stored.holds_out_edges and model.settings.layers):
            finished, whole = None, part.with_all_edges()  # the first table goes before the second is made
            finished = finished_table(model, whole, Inference(model, whole, source.features, kept_bytes=0))
        return Account(
            val=metrics.get("val", {}),
            test=metrics.get("test", {}),
            ranking=self._protocol(rankings) | counts if counts else None,
            search=self._predict(assignment, finished),
        )

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self._part, self._links)

    def _scorer(self, finished: RowTable) -> ModelScorer:
        return ModelScorer(self._model, self._part, self._links, self._candidates, finished)

    # Ranking

    def _metrics(self, scorer: Scorer, split: int, *, quick: bool = False) -> Metrics:
        ranking = self._ranking(split, quick=quick)
        return rank_metrics(ranking.ranks(scorer), self._part.assignment.top_k) if ranking else {}

    def _ranking(self, split: int, *, quick: bool = False) -> Ranking | None:
        """None for a split without links. A collective."""
        if (split, quick) not in self._rankings:
            part, links, ranking = self._part, self._links, None
            if len(part.seeds[split]):
                given, budget = part.stored.given_negatives(split), self._budget(quick=quick)
                ranking = (
                    AgainstGiven(part, links, given, split, budget)
                    if given
                    else AgainstAll(part, links, self._candidates, split, budget)
                )
            self._rankings[split, quick] = ranking
        return self._rankings[split, quick]

    def _budget(self, *, quick: bool) -> Budget:
        """It is the run's and not this model's, so that champion and challenger are ranked on the same queries."""
        assignment, budget = self._part.assignment, QUICK if quick else FULL
        slow = _has_network(assignment.card())
        if assignment.champion and not quick:
            with suppress(Exception):  # a champion that cannot be read is reported where it is scored
                slow = slow or _has_network(ModelCard.open(assignment.champion))
        slow = bool(self._part.transport.max(slow))
        return Budget(budget.scores * SHARE_FOR_NETWORKS, budget.least_queries) if slow else budget

    def _protocol(self, rankings: Mapping[str, Ranking | None]) -> dict[str, Any]:
        against = "all destinations" if self._part.stored.two_sided else "all nodes"
        if (ends := self._part.stored.end_types) and self._part.stored.num_nodes > ends[1].count:
            against = f"all nodes of the type {ends[1].name}"
        if any(isinstance(ranking, AgainstGiven) for ranking in rankings.values()):
            against = "given negatives"
        return {"against": against, "ties": "mean rank", "top_k": self._part.assignment.top_k}

    # Predictions

    def _predict(self, assignment: Assignment, finished: RowTable) -> dict[str, Any] | None:
        """Leave this rank's files, and say how new links were searched for, if they were."""
        part, scorer, rank = self._part, self._scorer(finished), self._part.transport.rank
        if assignment.embeddings:
            rows = (finished.owned[chunk].cpu().numpy() for chunk in part.chunks(len(part.owned), finished.row_bytes))
            save_scores(assignment.scores, "embedding", rank, len(part.owned), rows)
        if (asked := part.stored.asked_pairs()) is None:
            return NewLinkFinder(self._model, part, self._links, self._candidates, scorer).find(assignment)
        scores = scores_of_pairs(scorer, part, asked.renumbered(part.positions))
        if rank == 0:
            save_asked_scores(assignment.scores, scores)
        return None


class NewLinkFinder:
    def __init__(self, model: Model, part: Part, links: LinkSet, candidates: Candidates, scorer: ModelScorer) -> None:
        self._model, self._part, self._links, self._candidates, self._scorer = model, part, links, candidates, scorer

    def find(self, assignment: Assignment, of_history: Callable[[Pairs], Tensor] | None = None) -> dict[str, Any]:
        """Leave this rank's new links, and say how they were searched for. In time, `of_history` adds to each score."""
        part, links, candidates, scorer = self._part, self._links, self._candidates, self._scorer
        if not len(candidates.everyone):
            raise InputError(
                "No destination exists before predict.as_of, so no link can be offered. Name a later time."
            )
        sources, relations = self._sources(assignment), max(len(part.stored.relations), 1)
        count = min(assignment.top_k, len(candidates.everyone) * relations)
        recommender = Recommender(part, links, candidates, scorer, count)
        known = KnownAnswers(part, links, candidates, sources, itself=True)
        left_out = MetNodes(part, links, candidates, sources, itself=True) if of_history else known
        exact = ExactSearch(part, scorer, candidates, left_out, count)
        report = {"method": "exact", "sources": len(sources), "candidates": len(candidates.everyone), "top_k": count}

        def whole(search: Search) -> Search:
            return SearchWithHistory(search, exact, known, links, candidates, of_history) if of_history else search

        search = whole(exact)
        limit = MOST_EXACT_SCORES / (self._model.objective.width if _has_network(self._model.card) else 1)
        is_large = len(sources) * relations * len(candidates.everyone) > limit
        if len(sources) and (assignment.search == "approximate" or (assignment.search == "auto" and is_large)):
            search, measured = self._index(recommender, exact, sources, whole)
            report |= {"method": "approximate", **measured}
        chunks = ((found.scores, found.answers) for found in recommender.for_owned_nodes(search, sources))
        save_new_links(assignment.scores, part.transport.rank, len(part.owned), chunks)
        return report

    def _sources(self, assignment: Assignment) -> NDArray[np.int32]:
        sources = np.flatnonzero(self._links.is_source).astype(np.int32)
        return sources[np.isin(self._part.nodes[sources], assignment.only)] if assignment.only else sources

    def _index(
        self,
        recommender: Recommender,
        exact: ExactSearch,
        sources: NDArray[np.int32],
        whole: Callable[[Search], Search],
    ) -> tuple[Search, dict[str, Any]]:
        """It is tuned on one sample of the queries, and its recall is measured on another."""
        from halograph.trainer.links.index import IndexSearch  # here, as FAISS brings an OpenMP runtime of its own

        part = self._part
        tuning, measuring = (
            np.sort(sources[shuffled(part.keys[sources], stream(0, "ranking", draw), count)])
            for draw, count in ((1, TUNING_QUERIES), (2, RECALL_SOURCES))
        )
        codes = recommender.codes(tuning)
        search = whole(IndexSearch(exact, codes, exact.scorer.queries(codes)))
        recall = recommender.recall(search, whole(exact), measuring)
        if recall < LOW_RECALL and part.transport.rank == 0:
            message = (
                f"The approximate search finds {recall:.0%} of each source's best new links, and others in place of "
                "the rest. To find them all, which takes longer, set predict.search to exact."
            )
            part.transport.events.send("warning", message=message)
        return search, {"index": IndexSearch.NAME, "recall": recall, "recall_sources": len(measuring)}


def _has_network(card: ModelCard) -> bool:
    return LinkRecipe.of(card.target).head == "mlp"

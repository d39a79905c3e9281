"""Counts a sampled step's load on a typed graph, where fanouts go by message type and each row has its type's width."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from halograph.storage.schema import Moments
from halograph.storage.topology import distinct
from halograph.tasks.map.loads import Sampling, scoring_load, spaced_edges
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.timed_draws import TimedDraws
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.trainer.cost.load import Fetches, LayerLoad, Load, PairLoad, Scoring
from halograph.trainer.full.routing import Router

Nodes = NDArray[np.integer]
Seeds = Callable[[int, np.random.Generator], tuple[Nodes, Moments | None]]  # a step's, for a rank


class TypedBatches:
    """As `sampled_load`, it estimates from two batches on each rank."""

    def __init__(
        self, graph: TypedGraph, sampling: Sampling, draws: PairDraws | None, timed: TimedDraws | None, latest: bool
    ) -> None:
        self._graph, self._sampling, self._draws, self._timed, self._latest = graph, sampling, draws, timed, latest
        self._scored: dict[int, Load] = {}  # by the number of ranks
        self.drawn_edges = 0  # for the last mapping

    def load(self, router: Router, ranks: int) -> Load:
        owner, timed, draws, self.drawn_edges = router.owner, self._timed, self._draws, 0
        if timed is None:
            seeds = np.flatnonzero(self._sampling.seeds)
            steps = draws.work.steps if draws else max(1, math.ceil(len(seeds) / self._sampling.batch_size))
            chance = draws.chance() if draws else None
            load = self._sampled(owner, ranks, partial(_owned_seeds, owner, seeds, steps, chance), steps)
            scoring = scoring_load(router, load.nodes) if any(self._sampling.fanouts) else load.scoring
            return replace(load, scoring=scoring, pairs=draws.load(owner, load.nodes) if draws else None)

        takers = owner[timed.pairs.src]
        load = self._sampled(owner, ranks, lambda rank, random: timed.seeds(takers == rank, random), timed.steps)
        if ranks not in self._scored:  # its size hardly depends on the mapping
            scored, everyone = timed.for_scoring(self._sampling.batch_size), np.ones(len(takers), bool)
            self._scored[ranks] = self._sampled(owner, ranks, lambda _, random: scored.seeds(everyone, random))
        examples = np.bincount(takers, minlength=ranks) * timed.in_step / timed.ways
        pairs = PairLoad(examples, np.diag(load.seeds)) if timed.are_pairs else None
        return replace(load, pairs=pairs, scored_batch=self._scored[ranks])

    def _sampled(self, owner: NDArray[np.int32], ranks: int, seeds: Seeds, steps: int = 1) -> Load:
        graph, random = self._graph, np.random.default_rng(0)
        owned = graph.owned(owner, ranks)
        sizes = np.zeros((len(self._sampling.fanouts), 4, ranks))
        inputs, reach, remote = np.zeros(owned.shape), np.zeros(owned.shape), np.zeros((*owned.shape, ranks))
        for rank in range(ranks):
            far = []
            for _ in range(2):
                nodes, by_hop = self._expand(*seeds(rank, random), random)
                far.append(nodes[owner[nodes] != rank])
                sizes[:, :, rank] += by_hop / 2
                inputs[:, rank] += graph.count(nodes) / 2
                remote += graph.traffic(far[-1], owner[far[-1]], rank, ranks) / 2
            # The more of one batch's rows return in another, the fewer there are to draw from.
            again = np.maximum(graph.count(np.intersect1d(far[0], far[1], assume_unique=True)), 1)
            others = owned.sum(axis=1) - owned[:, rank]
            reach[:, rank] = np.minimum(graph.count(far[0]) * graph.count(far[1]) / again, others)

        types = replace(graph.load(owned, inputs, remote), reach=reach, cache_bytes=self._sampling.cache_rows)
        layers = tuple(LayerLoad(sources, targets, edges, runs=runs) for sources, targets, edges, runs in sizes[::-1])
        fetches = Fetches(remote[graph.widths > 0].sum(axis=0), reach[graph.widths > 0].sum(axis=0), 0)
        count, weighted = owned.sum(axis=0), graph.runs.topology.weights is not None
        load = Load(count, layers[-1].targets, layers, Scoring(count, 0 * count, 0), steps, fetches, weighted)
        return replace(load, vectors=types.remote_vectors, types=types)

    def _expand(
        self, nodes: Nodes, moments: Moments | None, random: np.random.Generator
    ) -> tuple[Nodes, NDArray[np.float64]]:
        """A batch's distinct input nodes, and the sources, targets, edges and runs of each hop."""
        runs, sizes = self._graph.runs, []
        topology = runs.topology
        times, when = (None, np.zeros(len(nodes), np.int64)) if moments is None else np.unique(moments, False, True)
        copies = distinct(when << 32 | nodes)  # a node comes once for each moment that it is seen from
        for fanout in self._sampling.fanouts:
            when, nodes = copies >> 32, copies & 0xFFFFFFFF
            rows, starts, lengths = runs.seen(nodes, None if times is None else times[when])
            if self._latest and topology.moments is not None and fanout >= 0:
                cut = np.where(np.isfinite(topology.moments[starts + lengths - 1]), np.maximum(lengths - fanout, 0), 0)
                starts, lengths = starts + cut, lengths - cut
            edges, run = spaced_edges(starts, lengths, fanout, random)
            copies = distinct(copies, when[rows[run]] << 32 | topology.sources[edges])
            sizes.append([len(copies), len(nodes), len(edges), len(rows) * bool(fanout)])
            self.drawn_edges += len(edges)
        return distinct(copies & 0xFFFFFFFF), np.array(sizes, np.float64)


def _owned_seeds(
    owner: NDArray[np.int32],
    seeds: Nodes,
    steps: int,
    chance: NDArray[np.float64] | None,
    rank: int,
    random: np.random.Generator,
) -> tuple[Nodes, None]:
    """Nodes take turns, and the ends of pairs come by their `chance`."""
    if chance is not None:
        return np.flatnonzero((owner == rank) & (random.random(len(owner)) < chance)), None
    mine = seeds[owner[seeds] == rank]
    return random.choice(mine, math.ceil(len(mine) / steps), replace=False), None

"""Counts the load that a mapping puts on ranks and links, for the cost model to price."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.routes import LayerRoutes, Routes
from halograph.storage.topology import Topology
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.trainer.cost.load import Counts, Fetches, LayerLoad, Load, Scoring, Traffic
from halograph.trainer.full.routing import NO_COPIES, Copies, Router

COUNTED_EDGES = 20_000_000  # on a larger graph, validation is taken to fill its chunks


@dataclass(frozen=True)
class Sampling:
    seeds: NDArray[np.bool_]  # [nodes]
    fanouts: tuple[int, ...]
    batch_size: int
    cache_rows: int  # in a typed graph, bytes


class FullLoads:
    """Exact counts for one mapping under any routes. Routes that are tried in turn share most of their layers."""

    def __init__(
        self,
        router: Router,
        ranks: int,
        seeds: NDArray[np.bool_] | None = None,
        draws: PairDraws | None = None,
        has_vectors: bool = False,
        typed: TypedGraph | None = None,
    ) -> None:
        """Without `seeds` or `draws`, any node may be a seed."""
        self._router, self._ranks, self._has_vectors = router, ranks, has_vectors
        self._degrees = router.topology.in_degrees()
        self._nodes = self._by_rank(router.owner)
        self._seeds = self._nodes if seeds is None else self._by_rank(router.owner[seeds])
        self._steps, self._pairs = 1, None
        if draws:
            self._steps, self._pairs = draws.work.steps, draws.load(router.owner, self._nodes)
            self._seeds = self._by_rank(router.owner, draws.chance())
        self._scoring = scoring_load(router, self._nodes)
        self._edges = self._scoring.edges
        self._typed, self._runs = typed, None if typed is None else self._by_rank(router.owner, typed.runs.counts())
        self._owned = None if typed is None else typed.owned(router.owner, ranks)
        self._copies: dict[Any, tuple[Copies, Copies]] = {}
        self._layers: dict[Any, LayerLoad] = {}

    def __call__(self, routes: Routes) -> Load:
        if self._ranks == 1:
            layers = [LayerLoad(self._nodes, self._nodes, self._edges, runs=self._runs)] * len(routes.layers)
        else:
            layers = [self._layer(routes, index) for index in range(len(routes.layers))]
        weighted = self._router.topology.weights is not None
        load = Load(self._nodes, self._seeds, tuple(layers), self._scoring, self._steps, weighted=weighted)
        if self._typed is not None and self._owned is not None:
            held = self._copies_of(routes)[0] if self._ranks > 1 else NO_COPIES
            remote = self._typed.traffic(held.nodes, self._router.owner[held.nodes], held.ranks, self._ranks)
            types = self._typed.load(self._owned, self._owned + remote.sum(axis=1), remote)
            return replace(load, pairs=self._pairs, vectors=types.remote_vectors, types=types)
        return replace(load, pairs=self._pairs, vectors=self._held(routes) if self._has_vectors else None)

    def _held(self, routes: Routes) -> Traffic:
        """The remote nodes whose inputs each rank takes, by [owner, holder]."""
        held, ranks = self._copies_of(routes)[0] if self._ranks > 1 else NO_COPIES, self._ranks
        links = self._router.owner[held.nodes].astype(np.int64) * ranks + held.ranks
        return np.bincount(links, minlength=ranks * ranks).reshape(ranks, ranks).astype(np.float64)

    def _layer(self, routes: Routes, index: int) -> LayerLoad:
        choice, groups = routes.layers[index], routes.groups
        # What decides the layer's copies: nothing, from the third layer on.
        inputs = (routes.recompute, routes.project) if index == 0 else routes.recompute if index == 1 else frozenset()
        key = groups, inputs, choice
        if key not in self._layers:
            if choice.overlap:
                apart = (*routes.layers[:index], replace(choice, overlap=False), *routes.layers[index + 1 :])
                self._layers[key] = self._overlapped(self._layer(replace(routes, layers=apart), index))
            else:
                held, recomputed = self._copies_of(routes) if inputs else (NO_COPIES, NO_COPIES)
                local, targets = (held, recomputed) if index == 0 else (recomputed, NO_COPIES)
                everything_held = index == 0 and not routes.project
                self._layers[key] = self._count(groups, None if everything_held else choice, local, targets)
        return self._layers[key]

    def _copies_of(self, routes: Routes) -> tuple[Copies, Copies]:
        key = routes.groups, routes.recompute, routes.project
        if key not in self._copies:
            self._copies[key] = self._router.copies(routes)
        return self._copies[key]

    def _count(self, groups: tuple[int, ...], choice: LayerRoutes | None, local: Copies, again: Copies) -> LayerLoad:
        sources, targets = self._nodes + self._by_rank(local.ranks), self._nodes + self._by_rank(again.ranks)
        edges = self._edges + self._by_rank(again.ranks, self._degrees[again.nodes])
        runs = self._runs
        if self._typed is not None and runs is not None:
            runs = runs + self._by_rank(again.ranks, self._typed.runs.counts(again.nodes))
        crossing = None if choice is None else self._router.crossing(groups, choice, local)
        if crossing is None or not len(crossing.cross.items):
            return LayerLoad(sources, targets, edges, runs=runs)
        owner = self._router.owner
        collect, cross, spread = (hop.counts(self._ranks).astype(np.float64) for hop in crossing.hops)
        sums = self._by_rank(crossing.cross.receivers[crossing.cross.items >= len(owner)])
        edges = edges - self._by_rank(owner[crossing.summed_targets]) + sums
        summed = self._by_rank(owner[self._router.topology.sources[crossing.summed_edges]])
        hops = collect, cross, spread
        return LayerLoad(sources, targets, edges, hops, summed, far_edges=crossing.far_edges + sums, runs=runs)

    @staticmethod
    def _overlapped(load: LayerLoad) -> LayerLoad:
        return load if load.hops is None else replace(load, overlap=True)

    def _by_rank(self, ranks: NDArray[np.int32], weights: NDArray[np.number] | None = None) -> Counts:
        return np.bincount(ranks, weights, self._ranks).astype(np.float64)


def sampled_load(
    router: Router, ranks: int, sampling: Sampling, draws: PairDraws | None = None, has_vectors: bool = False
) -> Load:
    """Estimated from two batches on each rank, so its cost follows the batch and not the graph."""
    topology, owner = router.topology, router.owner
    seeds = np.flatnonzero(sampling.seeds)
    steps = draws.work.steps if draws else max(1, math.ceil(len(seeds) / sampling.batch_size))
    chance = draws.chance() if draws else None
    random = np.random.default_rng(0)
    sizes = np.zeros((len(sampling.fanouts), 3, ranks))  # sources, targets and edges of each hop
    rows, reach = np.zeros((ranks, ranks)), np.zeros(ranks)
    for rank in range(ranks):
        mine, remote = seeds[owner[seeds] == rank], []
        for _ in range(2):
            if chance is None:
                nodes = random.choice(mine, math.ceil(len(mine) / steps), replace=False)
            else:
                nodes = np.flatnonzero((owner == rank) & (random.random(len(owner)) < chance))
            for hop, fanout in enumerate(sampling.fanouts):
                targets, drawn = len(nodes), _neighbours(topology, nodes, fanout, random)
                nodes = _distinct(np.concatenate([nodes, drawn]))
                sizes[hop, :, rank] += np.array([len(nodes), targets, len(drawn)]) / 2
            remote.append(nodes[owner[nodes] != rank])
            rows[:, rank] += np.bincount(owner[remote[-1]], minlength=ranks) / 2
        # The more of one batch's rows return in another, the fewer there are to draw from.
        again = len(np.intersect1d(remote[0], remote[1], assume_unique=True))
        reach[rank] = min(len(remote[0]) * len(remote[1]) / max(again, 1), len(owner))

    owned = np.bincount(owner, minlength=ranks).astype(np.float64)
    layers = tuple(LayerLoad(*counts) for counts in sizes[::-1])
    fetches, weighted = Fetches(rows, reach, sampling.cache_rows), topology.weights is not None
    scoring = scoring_load(router, owned) if any(sampling.fanouts) else Scoring(owned, 0 * owned, 0)
    load = Load(owned, layers[-1].targets, layers, scoring, steps, fetches, weighted)
    return replace(load, pairs=draws.load(owner, owned) if draws else None, vectors=rows if has_vectors else None)


def scoring_load(router: Router, owned: Counts) -> Scoring:
    ranks, degrees = len(owned), router.topology.in_degrees()
    sources = np.full(ranks, owned.sum())
    if ranks > 1 and router.topology.num_edges <= COUNTED_EDGES:
        sources = owned + np.bincount(router.copies(Routes.direct(ranks, 1))[0].ranks, minlength=ranks)
    return Scoring(sources, np.bincount(router.owner, degrees, ranks).astype(np.float64), int(degrees.max(initial=0)))


def _neighbours(
    topology: Topology, nodes: NDArray[np.int64], fanout: int, random: np.random.Generator
) -> NDArray[np.int32]:
    starts = topology.offsets[nodes]
    return topology.sources[spaced_edges(starts, topology.offsets[nodes + 1] - starts, fanout, random)[0]]


def spaced_edges(
    starts: NDArray[np.int64], degrees: NDArray[np.int64], fanout: int, random: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Evenly spaced in each row from a random start: as many as the sampler takes, each as likely. Also their rows."""
    counts = degrees if fanout < 0 else np.minimum(degrees, fanout)
    row = np.repeat(np.arange(len(starts)), counts)
    place = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    return starts[row] + (place * degrees[row] + random.integers(degrees + (degrees == 0))[row]) // counts[row], row


def _distinct(values: NDArray[np.int64]) -> NDArray[np.int64]:
    values = np.sort(values)  # several times as fast as the hashing of `np.unique`
    return values[np.diff(values, prepend=-1) > 0]

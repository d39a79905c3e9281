"""Counts the load that a mapping puts on ranks and links, for the cost model to price."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.routes import LayerRoutes, Routes
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.trainer.cost.load import Counts, LayerLoad, Load, Scoring, Traffic
from halograph.trainer.full.routing import NO_COPIES, Copies, Router

COUNTED_EDGES = 20_000_000  # on a larger graph, validation is taken to fill its chunks


@dataclass(frozen=True)
class Sampling:
    seeds: NDArray[np.bool_]  # [nodes]
    fanouts: tuple[int, ...]
    batch_size: int
    cache_rows: int  # in a typed graph, bytes
    latest: bool = True  # in time: whether the latest neighbours are taken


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


def scoring_load(router: Router, owned: Counts) -> Scoring:
    ranks, degrees = len(owned), router.topology.in_degrees()
    sources = np.full(ranks, owned.sum())
    if ranks > 1 and router.topology.num_edges <= COUNTED_EDGES:
        sources = owned + np.bincount(router.copies(Routes.direct(ranks, 1))[0].ranks, minlength=ranks)
    return Scoring(sources, np.bincount(router.owner, degrees, ranks).astype(np.float64), int(degrees.max(initial=0)))

"""Prices a mapping: the workers that it uses, their best routes, and the cost model's estimate."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.profile import ClusterProfile
from halograph.storage.routes import Routes
from halograph.storage.topology import Topology
from halograph.tasks.map.loads import FullLoads, Sampling
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.route_search import TECHNIQUES, RouteSearch
from halograph.tasks.map.sampled_loads import SampledLoads
from halograph.tasks.map.timed_draws import TimedDraws
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.trainer.cost.costs import CostModel, Estimate
from halograph.trainer.cost.load import Load
from halograph.trainer.cost.resource_tree import resource_tree
from halograph.trainer.cost.workload import Workload
from halograph.trainer.full.routing import Router

# Each route that is tried takes a pass over the edges. On larger graphs, links are decided by kind only; and on the
# largest, which would also need gigabytes to find partial sums, only what takes no further pass is decided.
THOROUGH_EDGES = 8_000_000
ROUTED_EDGES = 30_000_000
SAMPLED_EDGE_EFFORT = 10
WITHOUT_A_PASS = ("reduction", "overlap")
THOROUGH_DRAWN_EDGES = 300_000  # likewise in sampled mode, where a route takes a pass over the trial steps' edges


@dataclass(frozen=True, eq=False)
class Candidate:
    owner: NDArray[np.int32]  # [nodes], by the whole cluster's ranks
    ranks: tuple[int, ...]  # those that take part; the routes and the estimate number them from 0
    routes: Routes
    estimate: Estimate


class Estimator:
    def __init__(
        self,
        topology: Topology,
        keys: NDArray[np.int64],
        workload: Workload,
        cluster: ClusterProfile,
        sampling: Sampling | None = None,
        techniques: Collection[str] = TECHNIQUES,
        seeds: NDArray[np.bool_] | None = None,
        draws: PairDraws | None = None,
        typed: TypedGraph | None = None,
        timed: TimedDraws | None = None,
    ) -> None:
        """`seeds` are those of a full-graph step, if its memory depends on them.

        Pairs have `draws` in either mode, and examples with times have `timed` instead.
        """
        self.topology, self.sampling, self.typed = topology, sampling, typed
        self._keys, self._seeds, self._draws = keys, seeds, draws
        self.model, self._has_vectors = CostModel(workload, cluster), workload.inputs.vector_width > 0
        self._sampled = SampledLoads(topology, sampling, draws, self._has_vectors, typed, timed) if sampling else None
        self._techniques = set(techniques)
        if sampling:
            self._techniques &= {"reduction"} if timed else {"reduction", "project"}
        elif topology.num_edges > ROUTED_EDGES:
            self._techniques &= set(WITHOUT_A_PASS)
        recomputes = "recompute" in self._techniques
        self._degrees = np.array([np.median(topology.in_degrees()) + 1] if recomputes else [], np.int64)
        self._last: tuple[NDArray[np.int32], int, Callable[[Routes], Load]] | None = None
        self._subsets: dict[tuple[int, ...], tuple[CostModel, list[tuple[int, ...]]]] = {}

    def __call__(
        self,
        owner: NDArray[np.int32],
        ranks: tuple[int, ...] | None = None,
        routes: Routes | None = None,
        *,
        thorough: bool = False,
    ) -> Candidate:
        """By default the workers that own a node take part, on the best routes that a quick search finds."""
        ranks = ranks or tuple(np.flatnonzero(np.bincount(owner)).tolist())
        model, sites = self._subset(ranks)
        load_of = self._loads(renumbered(owner, ranks), len(ranks))
        if routes is not None:
            return Candidate(owner, ranks, routes, model.estimate(load_of(routes), routes.reduction))
        search = RouteSearch(model, load_of, sites, self._degrees, self._techniques)
        if self._sampled:
            is_small = self._sampled.drawn_edges <= THOROUGH_DRAWN_EDGES
            return Candidate(owner, ranks, *search.best_sampled(thorough=thorough, single_links=thorough and is_small))
        return Candidate(owner, ranks, *search.best(thorough=thorough and self.topology.num_edges <= THOROUGH_EDGES))

    def direct(self, owner: NDArray[np.int32], ranks: tuple[int, ...]) -> Candidate:
        """Without migration."""
        return self(owner, ranks, Routes.direct(len(ranks), len(self.model.workload.layers)))

    def alone(self) -> Candidate:
        """The fastest single worker that the graph fits on, or else the one that comes nearest."""
        owner = np.zeros(self.topology.num_nodes, np.int32)
        routes = Routes.direct(1, len(self.model.workload.layers))
        load, cluster = self._loads(owner, 1)(routes), self.model.cluster
        by_rank = [CostModel(self.model.workload, ClusterProfile((w,), ())).estimate(load) for w in cluster.workers]
        rank = min(range(len(by_rank)), key=lambda rank: by_rank[rank].badness)
        return Candidate(owner + rank, (rank,), routes, by_rank[rank])

    @property
    def pricing_edges(self) -> int:
        """How long pricing a mapping takes, in the edges of a plain graph that take as long. Ask after `alone`."""
        return self.topology.num_edges + (SAMPLED_EDGE_EFFORT * self._sampled.drawn_edges if self._sampled else 0)

    def _subset(self, ranks: tuple[int, ...]) -> tuple[CostModel, list[tuple[int, ...]]]:
        if ranks not in self._subsets:
            cluster = self.model.cluster.subset(ranks)
            self._subsets[ranks] = CostModel(self.model.workload, cluster), resource_tree(cluster).sites()
        return self._subsets[ranks]

    def _loads(self, owner: NDArray[np.int32], ranks: int) -> Callable[[Routes], Load]:
        """A mapping is often priced twice running, with and without migration."""
        if self._last is None or self._last[1] != ranks or not np.array_equal(self._last[0], owner):
            self._last = None  # or the counts of two mappings would be in memory at once
            router, of_graph = Router(self.topology, owner, self._keys), (self._draws, self._has_vectors, self.typed)
            loads = (
                self._sampled.of(router, ranks) if self._sampled else FullLoads(router, ranks, self._seeds, *of_graph)
            )
            self._last = owner, ranks, loads
        return self._last[2]


def renumbered(owner: NDArray[np.int32], ranks: tuple[int, ...]) -> NDArray[np.int32]:
    """Owners as places in `ranks`, which is ascending."""
    place = np.zeros(ranks[-1] + 1, np.int32)
    place[list(ranks)] = np.arange(len(ranks))
    return place[owner]

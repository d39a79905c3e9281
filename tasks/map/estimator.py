"""Prices a mapping: the workers that it uses, their best routes, and the cost model's estimate."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.profile import ClusterProfile
from halograph.storage.routes import Routes
from halograph.storage.topology import Topology
from halograph.tasks.map.loads import FullLoads, Sampling, sampled_load
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.route_search import TECHNIQUES, RouteSearch
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.tasks.map.typed_loads import TypedBatches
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
        batches: TypedBatches | None = None,
    ) -> None:
        """`seeds` are those of a full-graph step, if its memory depends on them. Pairs have `draws` in either mode.

        A typed graph has `batches` in sampled mode.
        """
        self.typed, self._batches = typed, batches
        self.topology, self.sampling, self._seeds, self._draws = topology, sampling, seeds, draws
        self.model = CostModel(workload, cluster)
        self._keys = keys
        self._techniques = set(techniques)
        if sampling or topology.num_edges > ROUTED_EDGES:
            self._techniques &= {"reduction"} if sampling else set(WITHOUT_A_PASS)
        self._degrees = np.array([np.median(topology.in_degrees()) + 1], np.int64)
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
        rank = min(range(len(by_rank)), key=lambda rank: (by_rank[rank].overflow, by_rank[rank].seconds))
        return Candidate(owner + rank, (rank,), routes, by_rank[rank])

    @property
    def pricing_edges(self) -> int:
        """How long pricing a mapping takes, in the edges of a plain graph that take as long. Ask after `alone`."""
        return self.topology.num_edges + (SAMPLED_EDGE_EFFORT * self._batches.drawn_edges if self._batches else 0)

    def _subset(self, ranks: tuple[int, ...]) -> tuple[CostModel, list[tuple[int, ...]]]:
        if ranks not in self._subsets:
            cluster = self.model.cluster.subset(ranks)
            self._subsets[ranks] = CostModel(self.model.workload, cluster), resource_tree(cluster).sites()
        return self._subsets[ranks]

    def _loads(self, owner: NDArray[np.int32], ranks: int) -> Callable[[Routes], Load]:
        router, has_vectors = Router(self.topology, owner, self._keys), self.model.workload.inputs.vector_width > 0
        if self.sampling is None:
            return FullLoads(router, ranks, self._seeds, self._draws, has_vectors, self.typed)
        if self._batches:
            load = self._batches.load(router, ranks)
        else:
            load = sampled_load(router, ranks, self.sampling, self._draws, has_vectors)
        return lambda routes: load


def renumbered(owner: NDArray[np.int32], ranks: tuple[int, ...]) -> NDArray[np.int32]:
    """Owners as places in `ranks`, which is ascending."""
    place = np.zeros(ranks[-1] + 1, np.int32)
    place[list(ranks)] = np.arange(len(ranks))
    return place[owner]

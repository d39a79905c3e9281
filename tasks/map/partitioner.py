"""Cuts a graph to given shares down the resource tree, quickly enough to try many."""

from pathlib import Path

import numpy as np
import pymetis
import scipy.sparse
from numpy.typing import NDArray

from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.map.adjacency import Adjacency
from halograph.tasks.map.coarsen import Level
from halograph.tasks.map.quotas import NON_SEED_TOLERANCE, Quotas, apportion
from halograph.trainer.cost.resource_tree import Branch

# METIS runs in this process and holds the GIL, so it gets only a graph of about this many entries, which takes it
# milliseconds. A node counts as four.
METIS_SIZE = 150_000
CLUSTERS_PER_RANK = 256
REFINE_ROUNDS = 4
TOLERANCE = 0.01
RESOLUTION = 16  # the weight of a mean node


class Partitioner:
    def __init__(
        self,
        graph: Adjacency,
        costs: NDArray[np.float64],
        seeds: NDArray[np.bool_] | None,
        tree: Branch,
        scratch: Path,
        sizes: NDArray[np.int64] | None = None,
    ) -> None:
        """Shares are of the nodes' `costs`; or, given `seeds`, of those and of the other nodes' `sizes` alike."""
        if seeds is None:
            loads = np.maximum(np.rint(costs / costs.mean() * RESOLUTION), 1)[:, None]
        else:
            loads = np.stack([seeds, ~seeds if sizes is None else sizes - seeds], axis=1)
        self._fine, self._tree = Level(graph, loads.astype(np.int64)), tree
        self._totals = self._fine.loads.sum(axis=0)
        self._tolerances = (TOLERANCE, NON_SEED_TOLERANCE)[: loads.shape[1]]

        level, self._cluster = self._fine, np.arange(graph.num_nodes, dtype=np.int32)
        limits = np.maximum(self._totals // (CLUSTERS_PER_RANK * len(tree.ranks)), 1)
        while level.graph.num_entries + 4 * level.graph.num_nodes > METIS_SIZE and (limits < self._totals).any():
            cluster = level.clusters(limits)
            if cluster.max() + 1 > 0.75 * level.graph.num_nodes:
                limits = 2 * limits
                continue
            level = level.contract(cluster, scratch / f"level-{level.graph.num_nodes}")
            self._cluster = cluster[self._cluster]
        self._coarse = _matrix(level.graph).astype(np.int64)
        self._coarse = self._coarse - scipy.sparse.diags_array(self._coarse.diagonal(), dtype=np.int64)
        self._coarse.eliminate_zeros()  # self loops corrupt METIS's heap
        self._weights = level.loads @ (self._totals.sum() // np.maximum(self._totals, 1))

    def cut(self, shares: NDArray[np.float64], seed: int = 0) -> NDArray[np.int32]:
        """The slowest links get the first cut, which is the one with the most freedom."""
        owner = np.empty(len(self._weights), np.int32)

        def divide(branch: Branch, nodes: NDArray[np.intp]) -> None:
            children = [child for child in branch.children if shares[list(child.ranks)].any()]
            if not children:
                owner[nodes] = branch.ranks[0]
                return
            part = self._metis(nodes, np.array([shares[list(child.ranks)].sum() for child in children]), seed)
            for index, child in enumerate(children):
                divide(child, nodes[part == index])

        divide(self._tree, np.arange(len(owner)))
        return self.rebalanced(owner[self._cluster], shares)

    def rebalanced(self, owner: NDArray[np.int32], shares: NDArray[np.float64]) -> NDArray[np.int32]:
        """Move boundary nodes until the parts have these shares, and further while that cuts fewer edges."""
        used = np.flatnonzero(shares).astype(np.int32)
        part = np.minimum(np.searchsorted(used, owner), len(used) - 1).astype(np.int32)
        targets = np.stack([apportion(total, shares[used]) for total in self._totals], axis=1)
        graph, bounds = self._fine.graph, Quotas(targets, self._tolerances).bounds()
        _graph.refine(graph.offsets, graph.neighbours, graph.weights, self._fine.loads, *bounds, REFINE_ROUNDS, part)
        return used[part]

    def shares_of(self, owner: NDArray[np.int32]) -> NDArray[np.float64]:
        sizes = np.bincount(owner, self._fine.loads[:, 0], len(self._tree.ranks)).astype(np.float64)
        sizes += 1e-6 * np.bincount(owner, minlength=len(sizes))  # a part without seeds is still a part
        return sizes / sizes.sum()

    def boundary(self, owner: NDArray[np.int32], giver: int, taker: int) -> NDArray[np.intp]:
        """The giver's nodes, those with most neighbours at the taker and fewest at home first."""
        pull = _matrix(self._fine.graph) @ ((owner == taker).astype(np.int32) - (owner == giver))
        nodes = np.flatnonzero(owner == giver)
        return nodes[np.argsort(-pull[nodes], kind="stable")]

    def _metis(self, nodes: NDArray[np.intp], shares: NDArray[np.float64], seed: int) -> NDArray[np.integer]:
        weights, shares = self._weights[nodes], shares / shares.sum()
        graph = self._coarse[nodes][:, nodes] if len(shares) > 1 else None
        # METIS complains on standard output when a part is to be smaller than a few nodes.
        if graph is None or not graph.nnz or weights.sum() * shares.min() < 2 * weights.max():
            middles = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1)
            return np.minimum(np.searchsorted(np.cumsum(shares), middles), len(shares) - 1)
        result = pymetis.part_graph(
            len(shares),
            pymetis.CSRAdjacency(graph.indptr.astype(np.int64), graph.indices.astype(np.int64)),
            vweights=weights,
            eweights=graph.data,
            tpwgts=shares.tolist(),
            recursive=False,
            options=pymetis.Options(seed=seed, ncuts=2),
        )
        return np.asarray(result.vertex_part)


def _matrix(graph: Adjacency) -> scipy.sparse.csr_array:
    weights = np.ones(graph.num_entries, np.int32) if graph.weights is None else graph.weights
    return scipy.sparse.csr_array((weights, graph.neighbours, graph.offsets), shape=(graph.num_nodes,) * 2)

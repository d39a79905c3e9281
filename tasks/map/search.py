"""Searches for the mapping with the least modelled time that fits: which workers, which shares, which nodes.

Time is not convex in a share, since a larger part also talks more and an absent worker not at all. So the search tries
a few sizes for each branch of the resource tree, none among them, and only then makes small moves.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halograph.tasks.map.adjacency import Adjacency
from halograph.tasks.map.estimator import Candidate, Estimator
from halograph.tasks.map.partitioner import Partitioner
from halograph.tasks.map.quotas import row_weights
from halograph.tasks.map.route_search import better
from halograph.trainer.cost.costs import Estimate
from halograph.trainer.cost.load import Counts
from halograph.trainer.cost.memory import VECTOR_COPIES, fixed_bytes
from halograph.trainer.cost.resource_tree import Branch, resource_tree

Shares = NDArray[np.float64]  # [ranks]; 0 leaves a worker out

FACTORS = (0.0, 0.4, 2.0)  # what a branch's share is multiplied by
# Effort is counted and not timed, so that the same inputs give the same plan. Pricing a mapping on known routes is
# one unit, and finding its routes as well is `FRESH` units.
EFFORT_EDGES = 70_000_000  # times the root of the number of workers
LEAST_EFFORT, MOST_EFFORT = 16, 200
FRESH = 4
LEAST_GAIN = 0.003
RIVAL_GAIN = 0.03  # a plain partition stays unless the search beats it by more than the error of the counts


def search(
    estimator: Estimator, graph: Adjacency, rivals: Sequence[Candidate], scratch: Path, *, keep_all: bool
) -> Candidate:
    """Never worse than any of `rivals`, under the model. With `keep_all`, no worker is left out."""
    plain = min(rivals, key=lambda rival: rival.estimate.badness)
    found = _Search(estimator, graph, scratch, keep_all).run(plain)
    return found if better(found.estimate, plain.estimate, RIVAL_GAIN) else plain


class _Search:
    def __init__(self, estimator: Estimator, graph: Adjacency, scratch: Path, keep_all: bool) -> None:
        self._estimator, self._keep_all = estimator, keep_all
        model, topology = estimator.model, estimator.topology
        self._size = len(model.dense)
        self._speeds = model.speeds(topology.num_nodes, topology.num_edges)
        self._tree = resource_tree(model.cluster, self._speeds.tolist())
        per_node, per_edge = (np.average(cost, weights=self._speeds) for cost in model.unit_seconds())
        seeds = estimator.sampling.seeds if estimator.sampling else None
        costs, sizes = per_node + per_edge * topology.in_degrees(), None
        if typed := estimator.typed:
            costs += np.average(model.type_seconds(), axis=1, weights=self._speeds)[typed.types]
            sizes = row_weights(typed.widths + typed.has_vectors * VECTOR_COPIES * model.workload.inputs.vector_width)
            sizes = sizes[typed.types]
        self._partitioner = Partitioner(graph, costs, seeds, self._tree, scratch, sizes)
        self._alone = estimator.alone()
        self._fixed_bytes = fixed_bytes(model.workload)
        self._room = np.maximum(model.memory - self._fixed_bytes, 0)
        # The largest share of each worker if it had no halo. A sampled rank's batch does not shrink with its share.
        alone = self._alone.estimate
        self._avoids_files = self._room.sum() >= alone.memory_bytes[0] + alone.mapped_bytes[0] - self._fixed_bytes
        self._limits = self._room / (self._needs(alone)[0] - self._fixed_bytes)
        effort = EFFORT_EDGES * self._size**0.5 / (estimator.pricing_edges + 1)
        self._effort = float(np.clip(effort, LEAST_EFFORT, MOST_EFFORT))
        self._tried: set[bytes] = set()
        self._best: Candidate = self._alone

    def run(self, rival: Candidate) -> Candidate:
        self._best, for_moves = rival, 0.35 * self._effort
        if not self._keep_all:
            self._offer(self._alone)
        for shares in self._starts():
            if self._effort > 2 * for_moves or not self._tried:
                self._try(shares)
        shares = self._speeds if len(self._best.ranks) == 1 else self._partitioner.shares_of(self._best.owner)
        while self._effort > for_moves and (changed := self._resize_branches(shares, for_moves)) is not None:
            shares = changed
        for seed in (1, 2):
            if self._effort > for_moves / 2 and len(self._best.ranks) > 1:
                self._try(self._partitioner.shares_of(self._best.owner), seed)
        self._even_out()
        self._swap_parts()
        self._relieve()
        self._offer(self._estimator(self._best.owner, self._best.ranks))
        return self._best

    def _starts(self) -> Iterator[Shares]:
        """In proportion to speed: all workers, the strongest sites alone, and ever fewer of the fastest."""
        yield self._speeds
        if self._keep_all:
            return
        sites = [branch.ranks for branch in self._tree.children if len(branch.ranks) > 1]
        sites.sort(key=lambda ranks: -self._speeds[list(ranks)].sum())
        # Site by site, so that the fewer workers are also close together.
        order = [rank for ranks in sites for rank in sorted(ranks, key=lambda rank: -self._speeds[rank])]
        order += [rank for rank in np.argsort(-self._speeds, kind="stable").tolist() if rank not in order]
        halves = [order[: self._size >> power] for power in range(1, self._size.bit_length() - 1)]
        for ranks in [*sites[:2], *halves]:
            yield self._speeds * np.isin(np.arange(self._size), ranks)

    def _resize_branches(self, shares: Shares, reserve: float) -> Shares | None:
        """One pass down the tree. Returns the new shares, or None if no change paid."""
        improved = False
        for parent in self._tree.walk():
            fruitless = set()
            for branch in reversed(parent.children):
                ranks = list(branch.ranks)
                kind = _kind(branch, self._speeds, self._room, shares)
                if kind in fruitless or shares[ranks].sum() in (0, shares.sum()):
                    continue
                fruitless.add(kind)
                before = shares
                for factor in FACTORS[self._keep_all :]:
                    resized = before.copy()
                    resized[ranks] *= factor
                    if self._effort > reserve and self._try(resized):
                        shares, improved = self._partitioner.shares_of(self._best.owner), True
                        fruitless.clear()
        return shares if improved else None

    def _try(self, shares: Shares, seed: int = 0) -> bool:
        """Cut the graph afresh, and shrink the parts that do not fit."""
        limits = self._limits.copy()
        fitted = _within(shares, limits)
        if fitted is None or (key := np.round(fitted, 2 + self._size // 16).tobytes() + bytes(seed)) in self._tried:
            return False
        self._tried.add(key)
        candidate = self._priced(self._partitioner.cut(fitted, seed))
        improved = self._offer(candidate)
        for _ in range(3):
            if not self._is_too_full(candidate.estimate):
                break
            fitted = _within(self._partitioner.shares_of(candidate.owner), self._limits_after(candidate))
            if fitted is None:
                break
            candidate = self._priced(self._partitioner.rebalanced(candidate.owner, fitted))
            improved |= self._offer(candidate)
        return improved

    def _needs(self, estimate: Estimate) -> Counts:
        """Mapped rows count as long as the workers together might have room for them."""
        return estimate.memory_bytes + self._avoids_files * estimate.mapped_bytes

    def _is_too_full(self, estimate: Estimate) -> bool:
        return bool(estimate.overflow or (self._avoids_files and estimate.maps))

    def _limits_after(self, candidate: Candidate) -> Shares:
        """The shares at which each worker's memory would be nearly full, if it grew with the share."""
        limits, ranks = np.zeros(self._size), list(candidate.ranks)
        used = np.maximum(self._needs(candidate.estimate) - self._fixed_bytes, 1)
        limits[ranks] = 0.97 * self._partitioner.shares_of(candidate.owner)[ranks] * self._room[ranks] / used
        return limits

    def _even_out(self) -> None:
        """Shift load from the busier workers to the idler ones, halo and all."""
        for strength in (1.0, 1.0, 0.5, 0.5):
            best = self._best
            if len(best.ranks) == 1 or self._effort <= 0:
                return
            shares, busy = self._partitioner.shares_of(best.owner), best.estimate.busy_seconds
            now = shares.copy()
            shares[list(best.ranks)] *= (busy.mean() / busy) ** strength
            limits = self._limits_after(best)
            fitted = _within(shares, limits if self._is_too_full(best.estimate) else np.maximum(limits, now))
            if fitted is not None:
                self._offer(self._priced(self._partitioner.rebalanced(best.owner, fitted), like=best))

    def _swap_parts(self) -> None:
        """The busiest worker, and the one with the slowest traffic, may do better with another's part."""
        for first, second in itertools.islice(self._pairs(), 6):
            if self._effort > 0:
                names = np.arange(self._size, dtype=np.int32)
                names[[first, second]] = second, first
                self._offer(self._priced(names[self._best.owner], like=self._best))

    def _relieve(self) -> None:
        """Move boundary nodes off the bottleneck, in ever smaller batches."""
        batch = max(1, len(self._best.owner) // (8 * len(self._best.ranks)))
        while batch and self._effort > 0:
            for giver, taker in itertools.islice(self._pairs(), 6):
                nodes = self._partitioner.boundary(self._best.owner, giver, taker)
                # Once a batch is a single node, the first in line need not be the best.
                batches = [nodes[:batch]] if batch > 1 else list(nodes[:4, None])
                if any(self._move(moved, taker) for moved in batches):
                    break
            else:
                batch //= 3 if batch > 2 else 2

    def _move(self, nodes: NDArray[np.intp], taker: int) -> bool:
        owner = self._best.owner.copy()
        owner[nodes] = taker
        return self._effort > 0 and self._offer(self._priced(owner, like=self._best))

    def _pairs(self) -> Iterator[tuple[int, int]]:
        """(giver, taker): from the workers that are fullest or slowest to those that are idlest."""
        best, model = self._best, self._estimator.model
        ranks, estimate = np.array(best.ranks), best.estimate
        traffic = np.zeros((self._size,) * 2)
        traffic[np.ix_(ranks, ranks)] = estimate.row_bytes
        strain = estimate.busy_seconds + model.wire_seconds(traffic)[ranks]
        fullness = self._needs(estimate) / model.memory[ranks]
        order = ranks[np.argsort(fullness if self._is_too_full(estimate) else strain)].tolist()
        return ((giver, taker) for giver in order[::-1] for taker in order[:3] if giver != taker)

    def _priced(self, owner: NDArray[np.int32], like: Candidate | None = None) -> Candidate:
        """On the routes of `like`, if it has the same workers."""
        ranks = tuple(range(self._size) if self._keep_all else np.flatnonzero(np.bincount(owner)).tolist())
        routes = like.routes if like and like.ranks == ranks else None
        self._effort -= 1 if routes else FRESH
        return self._estimator(owner, ranks, routes)

    def _offer(self, candidate: Candidate) -> bool:
        improves = better(candidate.estimate, self._best.estimate, LEAST_GAIN)
        self._best = candidate if improves else self._best
        return improves


def _kind(branch: Branch, *by_rank: NDArray[np.float64]) -> tuple[str, ...]:
    """Equal for siblings so alike that what fails for one would fail for the other."""
    return str(len(branch.ranks)), *(f"{values[list(branch.ranks)].sum():.1g}" for values in by_rank)


def _within(shares: Shares, limits: Shares) -> Shares | None:
    """Scaled to add up to 1, with what a worker has no room for spread over the others. None if there is no room."""
    shares = np.where(limits > 0, shares, 0)
    if limits[shares > 0].sum() < 1:
        return None
    full = np.zeros(len(shares), bool)
    while True:
        scaled = np.where(full, limits, shares * (1 - limits[full].sum()) / (shares[~full].sum() or 1))
        if not (scaled > limits).any():
            return scaled
        full |= scaled > limits

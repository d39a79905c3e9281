"""Counts the load of a sampled step from two trial steps, so that its cost follows the batch and not the graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from halograph.storage.routes import Routes
from halograph.storage.schema import Moments
from halograph.storage.topology import Topology
from halograph.tasks.map.loads import Sampling, scoring_load
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.timed_draws import TimedDraws
from halograph.tasks.map.trial_steps import NODE_BITS, Ints, Links, TrialStep
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.trainer.cost.load import Fetches, LayerLoad, Load, PairLoad, Scoring
from halograph.trainer.full.routing import Router, links_at_owner

Nodes = NDArray[np.integer]
Seeds = Callable[[int, np.random.Generator], tuple[Nodes, Moments | None]]  # a step's, for a rank

TRIAL_STEPS = 2


class SampledLoads:
    def __init__(
        self,
        topology: Topology,
        sampling: Sampling,
        draws: PairDraws | None = None,
        has_vectors: bool = False,
        typed: TypedGraph | None = None,
        timed: TimedDraws | None = None,
    ) -> None:
        self._topology, self._sampling, self._draws, self._has_vectors = topology, sampling, draws, has_vectors
        self._typed, self._timed = typed, timed
        self._seeds, self._chance = np.flatnonzero(sampling.seeds), draws.chance() if draws else None
        self._steps = max(1, math.ceil(len(self._seeds) / sampling.batch_size))
        self._steps = timed.steps if timed else draws.work.steps if draws else self._steps
        self._scored: dict[int, Load] = {}  # by the number of ranks
        self.drawn_edges = 0  # for the last mapping

    def of(self, router: Router, ranks: int) -> Callable[[Routes], Load]:
        """For one mapping under any routes."""
        owner, timed, self.drawn_edges = router.owner, self._timed, 0
        owned = self._typed.owned(owner, ranks) if self._typed else np.bincount(owner, None, ranks)[None].astype(float)
        if timed:
            load = self._in_time(timed, owner, owned)
            return lambda routes: load
        nodes, trials = owned.sum(axis=0), self._trials(owner, ranks, partial(self._owned_seeds, owner))
        scoring = scoring_load(router, nodes) if any(self._sampling.fanouts) else Scoring(nodes, 0 * nodes, 0)
        pairs = self._draws.load(owner, nodes) if self._draws else None
        loads: dict[bytes, Load] = {}

        def load_of(routes: Routes) -> Load:
            links = links_at_owner(routes)
            if (key := links.tobytes()) not in loads:
                loads[key] = replace(self._count(trials, list(links), owner, owned), scoring=scoring, pairs=pairs)
            return loads[key]

        return load_of

    def _in_time(self, timed: TimedDraws, owner: NDArray[np.int32], owned: NDArray[np.float64]) -> Load:
        """No hidden row serves two moments, so none is shared between ranks."""
        ranks, takers = owned.shape[1], owner[timed.pairs.src]
        apart = [np.zeros((ranks, ranks), bool)] * len(self._sampling.fanouts)
        trials = self._trials(owner, ranks, lambda rank, random: timed.seeds(takers == rank, random))
        load = self._count(trials, apart, owner, owned)
        if ranks not in self._scored:  # its size hardly depends on the mapping
            scored, everyone = timed.for_scoring(self._sampling.batch_size), np.ones(len(takers), bool)
            trials = self._trials(owner, ranks, lambda _, random: scored.seeds(everyone, random))
            self._scored[ranks] = self._count(trials, apart, owner, owned)
        examples = np.bincount(takers, minlength=ranks) * timed.in_step / timed.ways
        pairs = PairLoad(examples, np.diag(load.seeds)) if timed.are_pairs else None
        # No layer runs over all of a rank's in-edges, but their number sets how much validation may keep.
        edges = np.bincount(owner, self._topology.in_degrees(), ranks).astype(np.float64)
        scoring = replace(load.scoring, edges=edges)
        return replace(load, scoring=scoring, pairs=pairs, scored_batch=self._scored[ranks])

    def _owned_seeds(self, owner: NDArray[np.int32], rank: int, random: np.random.Generator) -> tuple[Nodes, None]:
        """Nodes take turns, and the ends of pairs come by their chance."""
        if self._chance is not None:
            mine = np.flatnonzero(owner == rank)
            return mine[random.random(len(mine)) < self._chance[mine]], None
        mine = self._seeds[owner[self._seeds] == rank]
        return random.choice(mine, math.ceil(len(mine) / self._steps), replace=False), None

    def _trials(self, owner: NDArray[np.int32], ranks: int, seeds: Seeds) -> list[TrialStep]:
        random, trials = np.random.default_rng(0), []
        for _ in range(TRIAL_STEPS):
            drawn = [seeds(rank, random) for rank in range(ranks)]
            copies, times = [nodes.astype(np.int64) for nodes, _ in drawn], None
            if moments := [each for _, each in drawn if each is not None]:
                times = np.unique(np.concatenate(moments))
                copies = [np.searchsorted(times, when) << 32 | x for x, when in zip(copies, moments, strict=True)]
            trials.append(TrialStep(copies, owner, self._sampling.fanouts, partial(self._draw, times, random)))
            self.drawn_edges += trials[-1].num_edges
        return trials

    def _draw(
        self, times: Moments | None, random: np.random.Generator, copies: Ints, fanout: int
    ) -> tuple[Nodes, Ints, Ints]:
        topology, when, nodes = self._topology, copies >> 32, copies & NODE_BITS
        if self._typed is None:
            starts = topology.offsets[nodes]
            edges, counts = _spaced_edges(starts, topology.offsets[nodes + 1] - starts, fanout, random)
            return topology.sources[edges], counts, 0 * counts
        rows, starts, lengths = self._typed.runs.seen(nodes, None if times is None else times[when])
        if self._sampling.latest and topology.moments is not None and fanout >= 0:
            cut = np.where(np.isfinite(topology.moments[starts + lengths - 1]), np.maximum(lengths - fanout, 0), 0)
            starts, lengths = starts + cut, lengths - cut
        edges, counts = _spaced_edges(starts, lengths, fanout, random)
        sources = np.repeat(when[rows], counts) << 32 | topology.sources[edges]
        by_row = np.bincount(rows, counts, len(nodes)).astype(np.int64)
        return sources, by_row, np.bincount(rows, minlength=len(nodes)) * bool(fanout)

    def _count(
        self, trials: list[TrialStep], at_owner: Sequence[Links], owner: NDArray[np.int32], owned: NDArray[np.float64]
    ) -> Load:
        typed, (kinds, ranks) = self._typed, owned.shape
        steps = [trial.count(at_owner) for trial in trials]

        def by_type_and_owner(nodes: Nodes) -> NDArray[np.float64]:
            cells = owner[nodes] + typed.types[nodes].astype(np.int64) * ranks if typed else owner[nodes]
            return np.bincount(cells, minlength=owned.size).reshape(owned.shape).astype(np.float64)

        wanted, reach = np.zeros((kinds, ranks, ranks)), np.zeros(owned.shape)
        for rank in range(ranks):
            first, second = (step.inputs[rank] for step in steps)
            both = first[np.isin(first, second, assume_unique=True)]
            counts = np.array([by_type_and_owner(nodes) for nodes in (first, second, both)])
            wanted[:, :, rank] = counts[:2].mean(axis=0)
            # The more of one step's remote rows return in another, the fewer there are to draw from.
            one, other, again = counts.sum(axis=2) - counts[:, :, rank]
            reach[:, rank] = np.minimum(one * other / np.maximum(again, 1), owned.sum(axis=1) - owned[:, rank])

        sizes, shared = np.mean([x.sizes for x in steps], axis=0), np.mean([x.shared for x in steps], axis=0)
        layers = tuple(
            LayerLoad(sources, targets, edges, runs=runs if typed else None, shared=crossing if links.any() else None)
            for (sources, targets, edges, runs), crossing, links in zip(sizes, shared, at_owner, strict=True)
        )
        nodes, remote = owned.sum(axis=0), wanted * (1 - np.eye(ranks))
        has_features = typed.widths > 0 if typed else [True]
        fetches = Fetches(remote[has_features].sum(axis=0), reach[has_features].sum(axis=0), self._sampling.cache_rows)
        weighted = self._topology.weights is not None
        load = Load(nodes, layers[-1].targets, layers, Scoring(nodes, 0 * nodes, 0), self._steps, fetches, weighted)
        if typed is None:
            return replace(load, vectors=fetches.rows if self._has_vectors else None)
        types = typed.load(owned, wanted.sum(axis=1), remote)
        types = replace(types, reach=reach, cache_bytes=self._sampling.cache_rows)
        return replace(load, vectors=types.remote_vectors, types=types)


def _spaced_edges(starts: Ints, degrees: Ints, fanout: int, random: np.random.Generator) -> tuple[Ints, Ints]:
    """Evenly spaced in each row from a random start: as many as the sampler takes, each as likely. Also how many."""
    counts = degrees if fanout < 0 else np.minimum(degrees, fanout)
    row = np.repeat(np.arange(len(starts)), counts)
    place = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    return starts[row] + (place * degrees[row] + random.integers(degrees + (degrees == 0))[row]) // counts[row], counts

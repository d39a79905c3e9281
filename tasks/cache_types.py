"""Plans one rank's cache in a typed graph, where its bytes are divided among node types of unlike widths.

A hit saves a row's bytes and a slot takes them, so a row's value for each byte is about its chance times its link's
cost, whatever its width. The most valuable rows that fit decide how many slots each type gets.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halograph.storage.cache_plan import Expected, RankCache, TypeCache, embedded_path, hottest_path, value_path
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.tasks.cache_needs import first_layer_chances, steps_and_seed_chance
from halograph.tasks.map.timed_draws import TimedDraws
from halograph.trainer.cost.workload import PairWork
from halograph.trainer.distributed.type_index import TypeIndex, places_by_type
from halograph.trainer.objectives.base import Objective
from halograph.trainer.sampled.affinity import most_valuable, sum_over_out_edges, sum_over_taken_edges, typed_affinity
from halograph.trainer.sampled.cache.forecast import EMBEDDING_SHARE, ID_BYTES, SHARES, Hits, Simulation, reuse_value
from halograph.trainer.sampled.cache.policy import first_rule

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class TypedTask:
    graph: StoredGraph
    objective: type[Objective]
    partition: Path
    policy: str
    fanouts: tuple[int, ...]
    batch_size: int
    max_age: int
    hidden: int  # the width of a kept embedding
    pairs: PairWork | None
    widths: tuple[int, ...]  # as `Workload.stored_widths`
    at_owner: NDArray[np.bool_]  # [layers, owner, needer]


class Ranking:
    """The rows that are worth anything, the best first."""

    def __init__(self, value: Floats, types: NDArray[np.int16], widths: NDArray[np.int64]) -> None:
        rows = np.flatnonzero((value > 0) & (widths > 0)[types])
        self._rows = rows[np.argsort(-value[rows], kind="stable")]
        self._sizes = widths[types[self._rows]]

    def best(self, elements: int) -> NDArray[np.intp]:
        """Those that fit. Where a wide row does not, narrower ones take the room that is left."""
        rows, sizes, taken = self._rows, self._sizes, [self._rows[:0]]
        while len(rows):
            count = int(np.searchsorted(np.cumsum(sizes), elements, "right"))
            taken.append(rows[:count])
            elements -= int(sizes[:count].sum())
            fitting = count + np.flatnonzero(sizes[count:] <= elements)
            rows, sizes = rows[fitting], sizes[fitting]
        return np.concatenate(taken)


def plan_typed_rank(
    task: TypedTask, rank: int, most: RankCache, folder: Path
) -> tuple[RankCache, Expected, list[tuple[float, float]]]:
    """`most` counts elements where it says rows. Also returns a step's hits and an epoch's bytes for `SHARES`."""
    assert task.graph.schema is not None
    parts, widths = PartitionedGraph.open(task.partition), np.array(task.widths)
    topology, bounds, types = parts.topology(), np.asarray(parts.bounds), task.graph.schema.types_of(parts.nodes())
    owned = slice(*bounds[rank : rank + 2])
    steps, (destination, need) = 1, np.zeros((2, len(types)))
    if widths.any() and (parts.num_parts > 1 or most.hot_rows is not None):
        steps, destination, need = _chances(task, parts, rank)
    need *= (widths > 0)[types]
    own_need = need[owned].copy()
    destination[owned] = need[owned] = 0

    def count(rows: NDArray[np.integer]) -> NDArray[np.int64]:
        return np.bincount(types[rows], minlength=len(widths))

    # What an element of each node's row costs to fetch, with its share of the id that asks for it.
    costs, element = most.row_seconds(), max(most.row_bytes)
    cost = np.repeat(costs, np.diff(bounds)) * (1 + ID_BYTES / (element * np.maximum(widths, 1)))[types]
    ranking, embedded = Ranking(need * cost, types, widths), np.empty(0, np.int32)
    if task.max_age:
        uncached = cost * widths[types]
        uncached[ranking.best(most.rows)] = 0
        saved = uncached + sum_over_taken_edges(topology, uncached, task.fanouts[-1])
        limit = int(min(EMBEDDING_SHARE * most.rows, most.device_rows) / task.hidden)
        embedded = most_valuable(reuse_value(destination, task.max_age) * saved, limit)
    taken = len(embedded) * task.hidden
    rows = count(ranking.best(max(most.rows - taken, 0)))
    near, hot = ranking.best(max(most.device_rows - taken, 0)), np.empty(0, np.intp)
    if most.hot_rows is not None:  # a GPU's room goes to the likeliest rows, whoever owns them
        contest = np.zeros(len(need))
        contest[owned], contest[near] = own_need, need[near]
        best = Ranking(contest, types, widths).best(max(most.hot_rows - taken, 0))
        is_owned = (owned.start <= best) & (best < owned.stop)
        near, hot = best[~is_owned], np.sort(best[is_owned])
        np.save(hottest_path(folder, rank), hot.astype(np.int32))
    on_device = np.minimum(count(near), rows)
    plan = replace(
        most,
        rows=int(rows.sum()),
        device_rows=int(on_device.sum()),
        embedding_rows=len(embedded),
        row_bytes=tuple(size * max(task.widths) for size in most.row_bytes),
        hot_rows=None if most.hot_rows is None else len(hot),
        types=tuple(TypeCache(*each) for each in np.stack([widths, rows, on_device, count(hot)], axis=1).tolist()),
    )

    value = sum_over_out_edges(topology, np.ones(len(need))) * (need > 0) if task.policy == "degree" else need
    np.save(value_path(folder, rank), value.astype(np.float32))
    np.save(embedded_path(folder, rank), embedded)

    index, rule = TypeIndex(types, len(widths), bounds), first_rule(task.policy)
    simulations = {
        kind: Simulation(need[nodes].astype(np.float32), value[nodes].astype(np.float32), index.bounds[kind])
        for kind, nodes in enumerate(places_by_type(types, len(widths)))
        if need[nodes].any()
    }
    nothing = Hits(np.zeros(len(costs)), 0.0)
    hits = sum((each.hits(rule, costs, rows[kind], on_device[kind]) for kind, each in simulations.items()), nothing)
    by_size = []
    for share in SHARES:
        slots, found, size = count(ranking.best(int(share * (index.bounds[:, -1] @ widths)))), 0.0, 0.0
        for kind, simulation in simulations.items():
            by_owner = simulation.hits(rule, costs, slots[kind], 0).by_owner
            found += by_owner.sum()
            size += steps * (simulation.needed - by_owner) @ (np.multiply(most.row_bytes, widths[kind]) + ID_BYTES)
        by_size.append((found, size))
    needed = sum((each.needed for each in simulations.values()), nothing.by_owner)
    return plan, Expected(tuple(needed.tolist()), tuple(hits.by_owner.tolist()), hits.on_device), by_size


def _chances(task: TypedTask, parts: PartitionedGraph, rank: int) -> tuple[int, Floats, Floats]:
    """An epoch's steps, and by position the chance in one of being a destination of the first layer, and a source."""
    graph, topology, stored = task.graph, parts.topology(), parts.nodes()
    if graph.timed:
        is_owned = np.zeros(len(stored), bool)
        is_owned[stored[slice(*parts.bounds[rank : rank + 2])]] = True
        # A node is expanded once for each moment that it is seen from, so the chances are first those at one moment.
        draws = TimedDraws.of(graph, task.objective, task.batch_size, task.pairs)
        moments = np.sort(draws.moments)
        repeats = 1 + int(np.count_nonzero(np.diff(moments)))
        destination = typed_affinity(topology, draws.rates(is_owned)[stored] / repeats, task.fanouts[:-1], moments)
        source = typed_affinity(topology, destination, task.fanouts[-1:], moments)
        return draws.steps, destination, -np.expm1(repeats * np.log1p(-source))
    steps, chance = steps_and_seed_chance(graph, task.objective, task.batch_size, task.pairs)
    spread = partial(typed_affinity, topology)
    return steps, *first_layer_chances(spread, chance[stored], task.fanouts, parts.bounds, rank, task.at_owner)

"""Predicts a cache's hits, by running its own directory on steps drawn from the rows' chances."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.trainer.sampled.cache.directory import Directory, Rule

MOST_ROWS = 8192  # every n-th row with 1/n of the slots behaves like the whole
EXACTLY_SORTED = 1 << 18
STEPS, WINDOW = 24, 24
SHARES = (0.0, 0.05, 0.1, 0.2, 0.4)  # the sizes that the plan shows
EMBEDDING_SHARE = 0.25  # the most of a cache's bytes that embeddings take
ID_BYTES = 4


def reuse_value(chance: NDArray[np.float64], max_age: int) -> NDArray[np.float64]:
    """How often in a step a node's kept embedding would stand in for it, given its chance of being needed."""
    return chance * (chance * max_age / (1 + chance * max_age))


@dataclass(frozen=True, eq=False)
class Hits:
    """In a step, once the cache is full."""

    by_owner: NDArray[np.float64]
    on_device: float

    def __add__(self, other: "Hits") -> "Hits":
        return Hits(self.by_owner + other.by_owner, self.on_device + other.on_device)


def _by_need(need: NDArray[np.float32]) -> NDArray[np.intp]:
    """Ascending. Many are ordered only by their first 16 bits, to within 1%, which a radix sort does in two passes."""
    return np.argsort(
        need if len(need) <= EXACTLY_SORTED else (need.view(np.uint32) >> 16).astype(np.uint16), kind="stable"
    )


class Simulation:
    def __init__(self, need: NDArray[np.float32], value: NDArray[np.float32], bounds: NDArray[np.int64]) -> None:
        """`need` is each remote row's chance in a step, and `value` what the directory ranks by."""
        rows = np.flatnonzero(need)
        self._stride = max(1, -(-len(rows) // MOST_ROWS))
        rows = np.sort(rows[_by_need(need[rows])][:: -self._stride])
        self._value, self._bounds = value[rows], np.searchsorted(rows, bounds)
        random = np.random.default_rng(0)
        draws = (np.flatnonzero(random.random(len(rows)) < need[rows]) for _ in range(2 * STEPS + WINDOW))
        self._steps = [step.astype(np.int32) for step in (np.arange(len(rows)), *draws)]  # the first fills the cache
        self.needed = np.diff(np.concatenate([[0], np.cumsum(need, dtype=np.float64)])[bounds])

    def hits(self, rule: Rule, costs: NDArray[np.float64], capacity: int, near: int) -> Hits:
        capacity, near = (min(-(-rows // self._stride), len(self._value)) for rows in (capacity, near))
        directory = Directory(self._value, self._bounds, capacity, near)
        drawn, missed, on_device = np.zeros(len(costs)), np.zeros(len(costs)), 0
        for rows in self._steps[:WINDOW]:
            directory.announce(rows)
        for number, rows in enumerate(self._steps[:-WINDOW]):
            directory.announce(self._steps[number + WINDOW])
            counted = number > STEPS
            on_device += counted and np.isin(directory.rows[:near], rows).sum()
            change = directory.step(rows, rule, costs)
            if counted:
                drawn += np.diff(np.searchsorted(rows, self._bounds))
                missed += np.diff(np.searchsorted(rows[change.missed], self._bounds))
        by_owner = self.needed * (drawn - missed) / np.maximum(drawn, 1)
        return Hits(by_owner, float(by_owner.sum() * on_device / max((drawn - missed).sum(), 1)))

"""Decides which remote rows a rank holds. It sees ids only, so it can run steps ahead of the rows themselves.

Every rule is a score. After a step, the cache keeps the best-scoring rows among those that it held and those that the
step fetched. So no row is ever fetched for the cache's sake, and a change of rule or of link costs moves no extra byte.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from halograph.storage.cache_plan import TypeCache
from halograph.trainer.distributed.type_index import TypeIndex, places_by_type

Rule = Literal["degree", "lru", "affinity", "lookahead"]
Ids = NDArray[np.int32]

MOST_AHEAD = 31  # steps; a row's coming uses are the bits of a 32-bit word
NEVER = 1e-12  # the chance that stands for "not in this job"
TIE = 1e-15  # a few steps of rounding


@dataclass(frozen=True, eq=False)
class Change:
    """What one step does to the cache."""

    missed: NDArray[np.intp]  # places among the step's rows of those that must be fetched
    kept: NDArray[np.intp]  # places among the missed of those that stay
    slots: NDArray[np.intp]  # where these go; whatever was there leaves


class Directory:
    def __init__(self, value: NDArray[np.float32], bounds: NDArray[np.int64], capacity: int, near: int) -> None:
        """`value` is each node's chance of being needed in a step, or its degree under that rule.

        `bounds` gives each owner's range of nodes. The first `near` slots are the faster tier.
        """
        self.rows = np.full(capacity, -1, np.int32)  # by slot
        self._value = value
        self._owner = np.repeat(np.arange(len(bounds) - 1, dtype=np.int16), np.diff(bounds))
        self._held = np.zeros(len(value), bool)
        self._uses = np.zeros(len(value), np.uint32)  # bit t % 32 is set if the announced step t needs the row
        self._last_use: NDArray[np.int32] | None = None
        self._step = self._announced = 0
        self._hot = np.partition(value, -near)[-near] if 0 < near < capacity else -np.inf

    def announce(self, rows: Ids) -> None:
        """Tell of the next step that it does not know yet. Each step is announced before it is taken."""
        if self._announced - self._step > MOST_AHEAD:
            raise ValueError(f"the directory can look no more than {MOST_AHEAD} steps ahead")
        self._uses[rows] = self._uses.take(rows) | np.uint32(1 << self._announced % 32)
        self._announced += 1

    def step(self, rows: Ids, rule: Rule, costs: NDArray[np.float64]) -> Change:
        """Take the next step, which needs these distinct remote rows. `costs` is that of a row from each owner."""
        self._uses[rows] = self._uses.take(rows) & ~np.uint32(1 << self._step % 32)
        self._step += 1
        if rule == "lru":
            self._last_use = np.zeros(len(self._value), np.int32) if self._last_use is None else self._last_use
            self._last_use[rows] = self._step
        missed = np.flatnonzero(~self._held.take(rows))
        if not len(missed) or not len(self.rows):
            return Change(missed, missed[:0], missed[:0])

        capacity, filled = len(self.rows), self.rows >= 0
        scores = self._scores(np.concatenate([np.maximum(self.rows, 0), rows[missed]], dtype=np.intp), rule, costs)
        # In a tie the row that is there stays, which saves a copy.
        scores[:capacity] = np.where(filled, scores[:capacity] * (1 + TIE) + TIE**2, -1)
        stays = np.zeros(len(scores), bool)
        stays[np.argpartition(scores, len(missed))[len(missed) :]] = True
        kept, free = np.flatnonzero(stays[capacity:]), np.flatnonzero(~stays[:capacity] | ~filled)
        # The likeliest rows take the first free slots, and the others the last.
        hot = self._value[rows[missed[kept]]] >= self._hot
        kept = np.concatenate([kept[hot], kept[~hot]])
        slots = np.concatenate([free[: hot.sum()], free[len(free) - (~hot).sum() :]])

        self._held[self.rows[slots[filled[slots]]]] = False
        self.rows[slots] = rows[missed[kept]]
        self._held[self.rows[slots]] = True
        return Change(missed, kept, slots)

    def _scores(self, rows: NDArray[np.intp], rule: Rule, costs: NDArray[np.float64]) -> NDArray[np.float64]:
        if rule == "lru":
            assert self._last_use is not None
            return self._last_use[rows].astype(np.float64)
        value = self._value[rows].astype(np.float64)
        if rule == "degree":
            return value
        cost = costs.take(self._owner[rows])
        if rule == "affinity":
            return cost * value
        # A row earns its cost at its next use, and takes a slot until then. Beyond the known steps that is a guess.
        uses, turn = self._uses[rows], self._step % 32
        uses = uses >> np.uint32(turn) | uses << np.uint32(-turn % 32)
        next_use = np.bitwise_count(uses ^ (uses - np.uint32(1)))
        return cost / np.where(uses > 0, next_use, self._announced - self._step + 1 / np.maximum(value, NEVER))


class TypedDirectory:
    """A directory for each node type, as a slot fits rows of one width. Their slots follow one another."""

    def __init__(self, value: NDArray[np.float32], index: TypeIndex, shares: Sequence[TypeCache]) -> None:
        self._index, self._first_slots = index, np.cumsum([0, *(share.rows for share in shares)])
        by_type = enumerate(zip(shares, places_by_type(index.types, index.count), strict=True))
        self._directories = {
            kind: Directory(value[positions], index.bounds[kind], share.rows, share.device_rows)
            for kind, (share, positions) in by_type
            if share.rows
        }

    def announce(self, rows: Ids) -> None:
        by_type = self._index.split(rows)
        for kind, directory in self._directories.items():
            directory.announce(self._index.numbers[rows[by_type[kind]]])

    def step(self, rows: Ids, rule: Rule, costs: NDArray[np.float64]) -> Change:
        """`costs` may be for a row of any width, since a type's rows compete only with each other."""
        by_type, is_missed = self._index.split(rows), np.ones(len(rows), bool)
        kept, slots = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        for kind, directory in self._directories.items():
            places = by_type[kind]
            change = directory.step(self._index.numbers[rows[places]], rule, costs)
            is_missed[places] = False
            is_missed[places[change.missed]] = True
            kept.append(places[change.missed[change.kept]])
            slots.append(change.slots + self._first_slots[kind])
        missed = np.flatnonzero(is_missed)
        return Change(missed, np.searchsorted(missed, np.concatenate(kept)), np.concatenate(slots))

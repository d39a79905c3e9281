"""How `cache.policy: auto` adapts while it trains: to links that change, and to where its time really goes."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.cache_plan import RankCache
from halograph.trainer.distributed.type_index import places_by_type
from halograph.trainer.sampled.affinity import most_valuable
from halograph.trainer.sampled.cache.directory import Rule

RECENT_TRANSFERS = 4  # a link is as fast as the best of these, since disturbances only ever slow a transfer
TELLING_SECONDS = 0.02  # a shorter transfer may show that a link is fast, but not that it is slow
NOTICED_FACTOR = 2.0
LEAST_SAVING = 0.05

ROUND_STEPS = 8
DISCOUNT = 0.995  # a step; a rule that has not been tried for some 400 steps is as good as unknown again
LEAST_GAIN = 0.03  # of a step's time


@dataclass(frozen=True)
class Stall:
    """What one step lost to remote rows, in seconds."""

    rule: Rule
    waiting: float
    upkeep: float  # choosing which rows to keep, and copying them in
    whole_step: float


class LinkWatch:
    """Keeps the costs that divide the cache among owners in line with the transfers that really happen."""

    def __init__(
        self,
        plan: RankCache,
        need: NDArray[np.float32],
        bounds: NDArray[np.int64],
        types: NDArray[np.int16] | None = None,
    ) -> None:
        """With each node's type, costs and counts of rows are in units of the widest row."""
        self.costs = plan.row_seconds()
        self._plan, self._need, self._bounds, self._types = plan, need, bounds, types
        self._believed = self.costs
        self._tended: NDArray[np.integer] | None = None  # the rows that `costs` lead to, once they have been needed
        self._recent = [deque([cost], RECENT_TRANSFERS) for cost in self.costs]

    def transferred(self, rows: Sequence[float], seconds: dict[int, float], steps_left: int) -> str | None:
        """Learn how long each owner took over its rows. Returns what was decided, if anything was."""
        for owner, taken in seconds.items():
            cost = max(taken - self._plan.latency_seconds[owner], taken / 2) / rows[owner]
            self._recent[owner].append(cost if taken >= TELLING_SECONDS else min(cost, self._believed[owner]))
        now = np.array([min(recent) for recent in self._recent])
        moved = np.flatnonzero((now > self._believed * NOTICED_FACTOR) | (now < self._believed / NOTICED_FACTOR))
        if not len(moved):
            return None
        news = ", ".join(f"rank {owner} {now[owner] / self._believed[owner]:.2g}x" for owner in moved)
        self._believed = np.where(np.isin(np.arange(len(now)), moved), now, self._believed)

        costs = np.repeat(self._believed, np.diff(self._bounds))
        if self._types is not None:
            widths = np.array([share.width for share in self._plan.types])
            costs *= (widths / widths.max())[self._types]
        value = self._need * costs
        old = self._tended = self._held(self.costs) if self._tended is None else self._tended
        new = self._held(self._believed)
        saving, before = value[new].sum() - value[old].sum(), value.sum() - value[old].sum()
        # Each newcomer has to be fetched once more before it saves anything.
        refill = costs[new[~np.isin(new, old, kind="table")]].sum()
        worthwhile = saving > LEAST_SAVING * before and saving * steps_left > refill
        if worthwhile:
            self.costs, self._tended = self._believed, new
        return (
            f"{'Re-divided' if worthwhile else 'Kept'} the cache after the cost of rows changed ({news}): "
            f"a new division saves {saving:.3g} s in each of {steps_left} steps, for a refill of {refill:.3g} s."
        )

    def _held(self, by_owner: NDArray[np.float64]) -> NDArray[np.integer]:
        """The rows that the cache tends to under these costs. Each node type keeps its share of it."""
        value = self._need * np.repeat(by_owner, np.diff(self._bounds))
        if self._types is None:
            return most_valuable(value, self._plan.rows)
        by_type = zip(self._plan.types, places_by_type(self._types, len(self._plan.types)), strict=True)
        return np.concatenate([nodes[most_valuable(value[nodes], share.rows)] for share, nodes in by_type])


class Bandit:
    """Chooses between `lookahead`, which fetches least, and `affinity`, which hardly ever has a row to copy in.

    It is discounted UCB on the seconds stalled. The optimistic estimate of the other rule is capped by what that rule
    could save at most: `affinity` only the time spent on upkeep, and `lookahead` only the time spent waiting for rows.
    So where the network is the bottleneck, it never tries `affinity`.
    """

    def __init__(self) -> None:
        self.rule: Rule = "lookahead"
        self._sums = {rule: np.zeros(2) for rule in ("lookahead", "affinity")}  # steps, and seconds stalled
        self._round: list[Stall] = []
        self._warm = False

    def stalled(self, stall: Stall) -> str | None:
        """Returns what was decided, if the rule changes."""
        if stall.rule == self.rule:  # steps that were under way at a change still come under the old rule
            self._round.append(stall)
        if len(self._round) < ROUND_STEPS:
            return None
        waiting, upkeep, whole_step = np.median([(x.waiting, x.upkeep, x.whole_step) for x in self._round], axis=0)
        self._round.clear()
        if not self._warm:  # the cache was still filling, or changing over
            self._warm = True
            return None
        for sums in self._sums.values():
            sums *= DISCOUNT**ROUND_STEPS
        self._sums[self.rule] += ROUND_STEPS * np.array([1, waiting + upkeep])

        other: Rule = "affinity" if self.rule == "lookahead" else "lookahead"
        (steps, seconds), (other_steps, other_seconds) = self._sums[self.rule], self._sums[other]
        stall_now, at_most = seconds / steps, upkeep if other == "affinity" else waiting
        hope = stall_now - at_most
        if other_steps >= 1:
            doubt = at_most * math.sqrt(math.log(steps + other_steps) / other_steps) / 2
            hope = max(hope, other_seconds / other_steps - doubt)
        if stall_now - hope <= LEAST_GAIN * whole_step:
            return None
        decision = (
            f"Changed from {self.rule}, which stalls {stall_now:.3g} s a step, to {other} ({hope:.3g} s at best)."
        )
        self.rule, self._warm = other, False
        return decision

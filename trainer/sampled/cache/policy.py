"""A cache policy at work on one rank: the directory, and for `auto` the two things that steer it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from halograph.storage.cache_plan import RankCache
from halograph.trainer.distributed.type_index import TypeIndex
from halograph.trainer.sampled.cache.directory import Change, Directory, Ids, Rule, TypedDirectory
from halograph.trainer.sampled.cache.tuning import Bandit, LinkWatch, Stall


def first_rule(policy: str) -> Rule:
    """The rule that a policy starts with. `none` has no slots, so any will do."""
    rules: dict[str, Rule] = {"degree": "degree", "lru": "lru", "affinity": "affinity"}
    return rules.get(policy, "lookahead")


class CachePolicy:
    def __init__(
        self,
        policy: str,
        plan: RankCache,
        value: NDArray[np.float32],
        bounds: NDArray[np.int64],
        index: TypeIndex | None = None,
    ) -> None:
        self.looks_ahead = policy in ("auto", "lookahead") and plan.rows > 0
        self._directory: Directory | TypedDirectory
        if index and plan.types:
            self._directory = TypedDirectory(value, index, plan.types)
        else:
            self._directory = Directory(value, bounds, plan.rows, plan.device_rows)
        self._rule, self._costs = first_rule(policy), plan.row_seconds()
        adapts = policy == "auto" and plan.rows > 0
        self._links = LinkWatch(plan, value, bounds, index.types if index else None) if adapts else None
        self._bandit = Bandit() if adapts else None
        self._decisions: list[str | None] = []

    @property
    def rule(self) -> Rule:
        return self._bandit.rule if self._bandit else self._rule

    def announce(self, rows: Ids) -> None:
        self._directory.announce(rows)

    def step(self, rows: Ids) -> Change:
        return self._directory.step(rows, self.rule, self._links.costs if self._links else self._costs)

    def transferred(self, rows: Sequence[float], seconds: dict[int, float], steps_left: int) -> None:
        if self._links:
            self._decisions.append(self._links.transferred(rows, seconds, steps_left))

    def stalled(self, stall: Stall) -> None:
        if self._bandit:
            self._decisions.append(self._bandit.stalled(stall))

    def decisions(self) -> list[str]:
        """Those made since the last call."""
        made, self._decisions = self._decisions, []
        return [decision for decision in made if decision]

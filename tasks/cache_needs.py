"""How likely a rank is to need each node's features in a step, where owners may compute nodes for other ranks."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.tasks.map.pair_draws import PairDraws
from halograph.trainer.cost.workload import PairWork
from halograph.trainer.objectives.base import Objective

Chances = NDArray[np.float64]  # by position
Spread = Callable[[Chances, Sequence[int]], Chances]  # over hops of these fanouts, as `affinity` does


def steps_and_seed_chance(
    graph: StoredGraph, objective: type[Objective], batch_size: int, pairs: PairWork | None
) -> tuple[int, NDArray[np.float64]]:
    """Of an epoch, and by stored index of being a seed in one of them."""
    if pairs:
        return pairs.steps, PairDraws.of(graph, objective, pairs).chance()
    training = objective.seeds(graph, TRAIN)
    steps = max(1, math.ceil(training.sum() / batch_size))
    return steps, training / steps


def first_layer_chances(
    spread: Spread,
    seed_chance: Chances,
    fanouts: Sequence[int],
    bounds: NDArray[np.int64],
    rank: int,
    at_owner: NDArray[np.bool_],
) -> tuple[Chances, Chances]:
    """Of being a destination of this rank's first layer, and a source. `at_owner` is [layers, owner, needer].

    `seed_chance` is for any rank. Where only some ranks ask an owner, they are taken to need their share of its nodes.
    """
    owned, anyone = slice(*bounds[rank : rank + 2]), seed_chance
    mine = np.zeros(len(anyone))
    mine[owned] = anyone[owned]
    for layer, fanout in zip(reversed(range(len(fanouts) - 1)), fanouts, strict=False):
        mine, links = spread(mine, (fanout,)), at_owner[layer]
        if at_owner[: layer + 1, rank].any():
            anyone = spread(anyone, (fanout,))
            mine[owned] += links[rank].sum() / (len(links) - 1) * np.maximum(anyone[owned] - mine[owned], 0)
        for owner in np.flatnonzero(links[:, rank]):
            mine[bounds[owner] : bounds[owner + 1]] = 0
    return mine, spread(mine, fanouts[-1:])

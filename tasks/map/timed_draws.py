"""Which nodes a rank embeds in a step, and as of when, where the examples have times."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.pairs import EDGES, LINKS, NODES, Pairs
from halograph.storage.schema import Moments
from halograph.tasks.workload import query_ways
from halograph.trainer.cost.workload import PairWork
from halograph.trainer.objectives.base import Objective

Nodes = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class TimedDraws:
    """The owner of a node, of a link's source or of an edge's destination embeds all that its example names."""

    pairs: Pairs  # the training examples by stored index, each turned so that its source's owner takes it
    moments: Moments
    ways: int  # that each example is among `pairs`
    are_pairs: bool  # and not nodes
    steps: int  # in an epoch
    in_step: float  # an example's chance of being in a step
    candidates: range  # the nodes that negatives are drawn from
    negatives: int  # for each of `pairs`
    latest_moment: float  # of any example

    @classmethod
    def of(cls, graph: StoredGraph, objective: type[Objective], batch_size: int, work: PairWork | None) -> Self:
        assert graph.end_types is not None
        training, moments = objective.members(graph, TRAIN), graph.example_moments()
        training = training if training.any() else ~training  # a graph that is only scored
        pairs, answering = graph.pairs()[training], graph.end_types[1]
        steps = work.steps if work else max(1, math.ceil(len(pairs) / batch_size))
        in_step = min(work.examples / max(len(pairs), 1), 1.0) if work else 1 / steps
        ways = query_ways(graph) if objective.unit == LINKS else 1
        if ways == 2:
            pairs = Pairs(np.append(pairs.src, pairs.dst), np.append(pairs.dst, pairs.src), np.tile(pairs.relation, 2))
        return cls(
            replace(pairs, src=pairs.dst, dst=pairs.src) if objective.unit == EDGES else pairs,
            np.tile(moments[training], ways),
            ways,
            objective.unit != NODES,
            steps,
            in_step,
            candidates=range(answering.start, answering.stop),
            negatives=work.own_negatives if work else 0,
            latest_moment=float(moments.max(initial=-np.inf)),
        )

    def for_scoring(self, batch_size: int) -> Self:
        """Each rank scores whole batches of any nodes. The latest examples have the most to see."""
        moments = self.moments + (self.latest_moment - self.moments.max()) if len(self.moments) else self.moments
        return replace(self, moments=moments, in_step=min(batch_size / max(len(self.pairs), 1), 1.0))

    def seeds(self, taken: NDArray[np.bool_], random: np.random.Generator) -> tuple[Nodes, Moments]:
        """Of one step on a rank that takes these of `pairs`. They may repeat."""
        mine = np.flatnonzero(taken)
        chosen = random.choice(mine, math.ceil(len(mine) * self.in_step), replace=False)
        negatives = random.integers(self.candidates.start, self.candidates.stop, self.negatives * len(chosen))
        nodes = np.concatenate([self.pairs.src[chosen], self.pairs.dst[chosen], negatives])
        return nodes, np.tile(self.moments[chosen], 2 + self.negatives)

    def rates(self, owned: NDArray[np.bool_]) -> NDArray[np.float64]:
        """By stored index: how often in a step a node is a seed on the rank that has the `owned` nodes."""
        mine = self.pairs[owned[self.pairs.src]]
        named = np.append(mine.src, mine.dst) if self.are_pairs else mine.src
        counts = np.bincount(named, minlength=len(owned)).astype(np.float64)
        counts[self.candidates.start : self.candidates.stop] += (
            self.negatives * len(mine) / max(len(self.candidates), 1)
        )
        return counts * self.in_step

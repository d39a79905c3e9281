"""Which nodes a step needs where the examples are pairs: both ends of each, and the negatives that links draw."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.pairs import EDGES, Pairs
from halograph.trainer.cost.load import Counts, PairLoad
from halograph.trainer.cost.workload import PairWork
from halograph.trainer.objectives._links import POPULARITY_POWER
from halograph.trainer.objectives.base import Objective


@dataclass(frozen=True, eq=False)
class PairDraws:
    """The arrays go by stored index."""

    work: PairWork
    named: NDArray[np.int64]  # by how many training examples
    in_step: float  # an example's chance of being in a step
    drawn: NDArray[np.float64]  # the chance of being among a step's negatives
    by_destination: Pairs | None  # the training examples, if each goes to its destination's owner, as an edge does

    @classmethod
    def of(cls, graph: StoredGraph, objective: type[Objective], work: PairWork) -> Self:
        training = graph.pairs()[objective.members(graph, TRAIN)]
        sources, answers = _count_ends(training, graph.num_nodes)
        named = sources + answers
        pool = answers > 0 if graph.two_sided else named > 0 if graph.split_by_time else np.ones(len(named), bool)
        if graph.end_types:  # only nodes of the destinations' type are negatives
            answering = graph.end_types[1]
            pool[: answering.start] = pool[answering.stop :] = False
        answered = named if graph.undirected or graph.relations else answers
        weights = pool * (1.0 + answered) ** (POPULARITY_POWER * work.by_popularity)
        drawn = -np.expm1(-work.draws * weights / max(weights.sum(), 1))
        if work.draws >= work.chunks * pool.sum():  # each chunk then takes every node
            drawn = pool.astype(np.float64)
        in_step = min(work.examples / max(len(training), 1), 1.0)
        return cls(work, named, in_step, drawn, training if objective.unit == EDGES else None)

    def chance(self, share: float = 1.0) -> NDArray[np.float64]:
        """That a node is needed for this share of a step's examples. Every share needs all the negatives."""
        return 1 - (1 - share * self.in_step) ** self.named * (1 - self.drawn)

    def load(self, owner: NDArray[np.int32], nodes: Counts) -> PairLoad:
        """A rank's share of the links is its share of the `nodes`."""
        ranks, shares, edges = len(nodes), nodes / nodes.sum(), self.by_destination
        if edges is None:
            chances: Iterable[NDArray[np.float64]] = map(self.chance, shares)
        else:
            taker = owner[edges.dst]
            shares = np.bincount(taker, minlength=ranks) / max(len(edges), 1)
            taken = (edges[taker == rank] for rank in range(ranks))
            chances = (1 - (1 - self.in_step) ** np.add(*_count_ends(mine, len(owner))) for mine in taken)
        wanted = [np.bincount(owner, chance, ranks) for chance in chances]
        return PairLoad(self.work.examples * shares, np.stack(wanted, axis=1))


def _count_ends(pairs: Pairs, nodes: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """How often each node is a source, and a destination."""
    return np.bincount(pairs.src, minlength=nodes), np.bincount(pairs.dst, minlength=nodes)

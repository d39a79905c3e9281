"""A graph's links as queries and their answers. Nodes go by position."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from halograph.storage.pairs import DESTINATION, SOURCE, Pairs
from halograph.storage.schema import NEVER
from halograph.trainer.distributed.part import Part
from halograph.trainer.objectives._link_ends import exists_since, on_side


class LinkSet:
    """A link (a, r, b) answers the query (a, r) with b. Some links also answer a query from their other end.

    In an undirected graph that is (b, r). With relations it is (b, the reverse of r), numbered `r + len(relations)`.
    In a two-sided graph only the sources ask.
    """

    def __init__(self, part: Part) -> None:
        self._part, graph = part, part.stored
        self.both_ways = not graph.two_sided and (graph.undirected or bool(graph.relations))
        self._reverse_shift = len(graph.relations) * (self.both_ways and not graph.undirected)
        self.num_relations = max(len(graph.relations), 1) + self._reverse_shift
        self.may_answer_itself = bool(graph.relations)  # otherwise a node is no candidate for its own query
        times = graph.schema and graph.schema.times
        self.as_of = times.as_of if times else NEVER  # new links are sought as of this moment

    def in_split(self, split: int) -> NDArray[np.intp]:
        """Places among `part.pairs`."""
        return np.flatnonzero(self._part.stored.splits() == split)

    def as_queries(self, links: Pairs) -> Pairs:
        """`src` and `relation` ask, and `dst` answers. The links themselves come first, and then any reverses."""
        if not self.both_ways:
            return links
        relations = np.concatenate([links.relation, links.relation + self._reverse_shift])
        return Pairs(np.concatenate([links.src, links.dst]), np.concatenate([links.dst, links.src]), relations)

    def codes(self, queries: Pairs) -> NDArray[np.int64]:
        """One number for each distinct query."""
        return queries.src.astype(np.int64) * self.num_relations + queries.relation

    def decoded(self, codes: NDArray[np.int64]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Each query's node and relation."""
        return (codes // self.num_relations).astype(np.int32), codes % self.num_relations

    @cached_property
    def is_source(self) -> NDArray[np.bool_]:
        """For each node, whether new links are found for it."""
        part = self._part
        is_source = on_side(part.stored, SOURCE)[part.nodes]
        return is_source & (part.node_moments < self.as_of) if part.stored.timed else is_source

    @cached_property
    def is_candidate(self) -> NDArray[np.bool_]:
        """For each node, whether it may be an answer."""
        graph = self._part.stored
        is_candidate = on_side(graph, DESTINATION)
        return (is_candidate & (exists_since(graph) < self.as_of) if graph.timed else is_candidate)[self._part.nodes]

    @cached_property
    def known(self) -> Pairs:
        """The links that are no longer new: those of any split, and in time those before `as_of`."""
        part = self._part
        return part.pairs[part.example_moments < self.as_of] if part.stored.timed else part.pairs

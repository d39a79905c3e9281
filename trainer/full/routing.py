"""Turns owners and routes into the rows that cross each link. The planner counts them, and the ranks send them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halograph.storage.routes import GroupLink, LayerRoutes, Routes
from halograph.storage.topology import Topology
from halograph.trainer import _routing  # type: ignore[attr-defined]

Ints = NDArray[np.int32]


class Copies(NamedTuple):
    """Nodes that a rank has without owning them, listed by rank."""

    nodes: Ints
    ranks: Ints

    def of(self, rank: int) -> Ints:
        return np.sort(self.nodes[self.ranks == rank])


NO_COPIES = Copies(np.empty(0, np.int32), np.empty(0, np.int32))


class Transfers(NamedTuple):
    """One entry for each row that travels. Its item is a node's number, or that plus `num_nodes` for a partial sum."""

    senders: Ints
    receivers: Ints
    items: NDArray[np.int64]

    def counts(self, ranks: int) -> NDArray[np.int64]:
        """Rows by [sender, receiver]."""
        return np.bincount(self.senders * ranks + self.receivers, minlength=ranks**2).reshape(ranks, ranks)


@dataclass(frozen=True)
class Crossing:
    """One layer's forward traffic, in three hops. The backward pass takes them in reverse."""

    collect: Transfers  # partial sums, to the one rank of their group that sends the total
    cross: Transfers
    spread: Transfers  # relayed rows, from the rank that received them to the others of its group
    summed_edges: NDArray[np.int64]  # the edges that their source's owner aggregates
    summed_targets: Ints
    far_edges: NDArray[np.int64]  # [ranks]: how many of its edges come from whole rows that it receives

    @property
    def hops(self) -> tuple[Transfers, Transfers, Transfers]:
        return self.collect, self.cross, self.spread


@dataclass(frozen=True)
class Router:
    topology: Topology
    owner: Ints  # [nodes]
    keys: NDArray[np.int64]  # [nodes]; they settle ties, so that every numbering of the nodes gives the same routes

    def copies(self, routes: Routes) -> tuple[Copies, Copies]:
        """The remote nodes that each rank has as inputs of the first layer, and as inputs of the second."""
        groups = np.array(routes.groups)
        limits = np.zeros((groups.max() + 1,) * 2, np.int64)
        for link, limit in routes.recompute if len(routes.layers) > 1 else ():
            limits[link] = limit
        hold = ~_by_rank(routes.project, groups)
        recomputed, held = _routing.copies(*self._graph(), limits[np.ix_(groups, groups)], hold.astype(np.int64))
        nodes, ranks = (np.concatenate(pair) for pair in zip(recomputed, held, strict=True))
        order = np.argsort(ranks, kind="stable")
        return Copies(nodes[order], ranks[order]), Copies(*recomputed)

    def crossing(self, groups: tuple[int, ...], layer: LayerRoutes, local: Copies) -> Crossing:
        group, size = np.array(groups), len(groups)
        relayed = _by_rank(layer.relay, group) & (group[:, None] != group)
        link = np.where(relayed, size**2 + group[:, None] * size + group, np.arange(size**2).reshape(size, size))
        summing = _by_rank(layer.sums, group)
        covers = np.full((size, size), -1)
        distinct, covers[summing] = np.unique(link[summing], return_inverse=True)
        (nodes, consumers), (targets, contributors), *summed = _routing.crossings(
            *self._graph(), *local, covers, len(distinct)
        )
        gateways = self._gateways(nodes, consumers, group, relayed[self.owner[nodes], consumers])
        collectors = self._gateways(targets, contributors, group, relayed[contributors, self.owner[targets]])
        sums = targets.astype(np.int64) + len(self.owner)
        first, last = gateways == consumers, collectors == contributors
        cross = Transfers(
            np.concatenate([self.owner[nodes[first]], collectors[last]]),
            np.concatenate([consumers[first], self.owner[targets[last]]]),
            np.concatenate([nodes[first], sums[last]]),
        )
        collect = Transfers(contributors[~last], collectors[~last], sums[~last])
        return Crossing(collect, cross, Transfers(gateways[~first], consumers[~first], nodes[~first]), *summed)

    def _graph(self) -> tuple[NDArray[np.int64], Ints, Ints]:
        return self.topology.offsets, self.topology.sources, self.owner

    def _gateways(self, nodes: Ints, ranks: Ints, group: NDArray[np.int64], relayed: NDArray[np.bool_]) -> Ints:
        """For each (node, rank), the rank that uses the slow link for all of its group that deal with that node."""
        chosen, at = ranks.copy(), np.flatnonzero(relayed)
        if len(at):
            party = nodes[at].astype(np.int64) * len(group) + group[ranks[at]]
            order = np.argsort(party * len(group) + ranks[at])
            at, party = at[order], party[order]
            starts = np.flatnonzero(np.diff(party, prepend=-1))
            sizes = np.diff(starts, append=len(at))
            # Each run of equal `party` lists one group's ranks that need one node. The node's key picks one of them,
            # and as a key is a hash, the members of a group share the work evenly.
            node_of_run = nodes[at[starts]]
            picked = starts + self.keys[node_of_run] % sizes
            chosen[at] = np.repeat(ranks[at[picked]], sizes)
        return chosen


def links_at_owner(routes: Routes) -> NDArray[np.bool_]:
    """[layers, owner, needer], by rank: whether a sampled layer's outputs come from their owners."""
    groups = np.array(routes.groups)
    return np.array([_by_rank(layer.at_owner, groups) for layer in routes.layers]) & ~np.eye(len(groups), dtype=bool)


def _by_rank(links: Iterable[GroupLink], groups: NDArray[np.int64]) -> NDArray[np.bool_]:
    chosen = np.zeros((groups.max() + 1,) * 2, bool)
    for link in links:
        chosen[link] = True
    return chosen[np.ix_(groups, groups)]

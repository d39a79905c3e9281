"""Groups the workers into a tree: first by how well they are linked, and then by how fast they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.profile import ClusterProfile

TYPICAL_BYTES = 4 << 20
LINK_STEP = 2.5  # links closer than this factor count as one level, so that noise makes no structure
SPEED_STEP = 1.5


@dataclass(frozen=True)
class Branch:
    ranks: tuple[int, ...]
    children: tuple["Branch", ...] = ()
    # The slowest link between the children. None for a worker, and for a group of workers of like speed.
    bytes_per_second: float | None = None

    def walk(self) -> Iterator["Branch"]:
        """Level by level, from this branch down."""
        level = [self]
        while level:
            yield from level
            level = [child for branch in level for child in branch.children]

    def sites(self) -> list[tuple[int, ...]]:
        """Each way of cutting the tree at a level of slow links, coarsest first, as the group of every rank."""
        cuts, level = [], [self]
        while any(branch._joins_sites() for branch in level):
            level = [part for branch in level for part in (branch._linked() if branch._joins_sites() else [branch])]
            group_of = {rank: group for group, branch in enumerate(level) for rank in branch.ranks}
            cuts.append(tuple(group_of[rank] for rank in sorted(group_of)))
        return cuts

    def _joins_sites(self) -> bool:
        return any(child.bytes_per_second for child in self.children)

    def _linked(self) -> list["Branch"]:
        return [part for child in self.children for part in ([child] if child.bytes_per_second else child._workers())]

    def _workers(self) -> list["Branch"]:
        return [Branch((rank,)) for rank in self.ranks]


def resource_tree(cluster: ClusterProfile, speeds: Sequence[float] | None = None) -> Branch:
    """Without `speeds`, by links alone."""
    distance = cluster.latency + cluster.byte_seconds * TYPICAL_BYTES

    def branch(ranks: list[int]) -> Branch:
        if len(ranks) == 1:
            return Branch((ranks[0],))
        inside = np.ix_(ranks, ranks)
        groups = [[ranks[index] for index in group] for group in _near_groups(distance[inside])]
        children = [branch(group) for group in groups if len(group) > 1]
        children += _by_speed([group[0] for group in groups if len(group) == 1], speeds)
        rate = 1 / cluster.byte_seconds[inside].max()
        return Branch(tuple(sorted(ranks)), tuple(sorted(children, key=lambda child: child.ranks)), float(rate))

    return branch(list(range(len(cluster.workers))))


def _near_groups(distance: NDArray[np.float64]) -> list[list[int]]:
    """Complete linkage, stopped where a group would hold a link nearly as slow as the slowest of all."""
    limit, groups = distance.max() / LINK_STEP, [[index] for index in range(len(distance))]
    distance = distance + np.diag(np.full(len(distance), np.inf))
    while distance.min() < limit:
        first, second = divmod(int(distance.argmin()), len(distance))
        groups[first], groups[second] = groups[first] + groups[second], []
        distance[first] = distance[:, first] = np.maximum(distance[first], distance[second])
        distance[second] = distance[:, second] = np.inf
    return [group for group in groups if group]


def _by_speed(ranks: list[int], speeds: Sequence[float] | None) -> list[Branch]:
    classes: list[list[int]] = []
    for rank in sorted(ranks, key=lambda rank: -speeds[rank]) if speeds else ():
        if not classes or (speeds and speeds[rank] * SPEED_STEP < speeds[classes[-1][0]]):
            classes.append([])
        classes[-1].append(rank)
    if len(classes) < 2:
        return [Branch((rank,)) for rank in ranks]
    leaves = [tuple(Branch((rank,)) for rank in sorted(members)) for members in classes]
    return [Branch(tuple(leaf.ranks[0] for leaf in like), like) if len(like) > 1 else like[0] for like in leaves]

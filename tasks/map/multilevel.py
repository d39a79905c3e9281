"""Cut a graph into parts of given sizes: coarsen until METIS can afford it, then repair and refine on the way back."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.map.coarsen import Level, sum_by
from halograph.tasks.map.metis import metis
from halograph.tasks.map.quotas import Quotas

# The largest graph that METIS gets whole, in adjacency entries (two an edge), with a node counted as four.
DIRECT_SIZE = 2_000_000
CLUSTERS_PER_PART = 32  # a cluster then weighs no more than the balance tolerance
PIECES_PER_PART = 16
REFINE_ROUNDS = 8


def cut(level: Level, quotas: Quotas, scratch: Path, direct_size: int = DIRECT_SIZE) -> NDArray[np.int32]:
    """Each node's part. If each node weighs 1 in one kind, all loads end within the quotas' bounds."""
    limits = np.maximum(quotas.targets.sum(axis=0) // (CLUSTERS_PER_PART * len(quotas.targets)), 1)
    finer: list[tuple[Level, NDArray[np.int32]]] = []
    while _size(level) > direct_size and level.graph.num_nodes > len(quotas.targets):
        cluster = level.clusters(limits)
        if cluster.max() + 1 > 0.75 * level.graph.num_nodes:
            limits = 2 * limits  # the clusters are full; refining splits them again where balance needs it
            continue
        finer.append((level, cluster))
        level = level.contract(cluster, scratch / f"level-{len(finer)}")
    owner = _refine(level, quotas, _first_cut(level, quotas, scratch))
    while finer:
        level, cluster = finer.pop()
        owner = _refine(level, quotas, owner[cluster])
    return owner


def _size(level: Level) -> int:
    return level.graph.num_entries + 4 * level.graph.num_nodes


def _refine(level: Level, quotas: Quotas, owner: NDArray[np.int32]) -> NDArray[np.int32]:
    graph = level.graph
    _graph.refine(graph.offsets, graph.neighbours, graph.weights, level.loads, *quotas.bounds(), REFINE_ROUNDS, owner)
    return owner


def _first_cut(level: Level, quotas: Quotas, scratch: Path) -> NDArray[np.int32]:
    sizes = quotas.targets.sum(axis=1)
    used = np.flatnonzero(sizes).astype(np.int32)  # METIS refuses a share of 0
    owner = used[metis(level.graph, level.loads.sum(axis=1), sizes[used].astype(np.float64), scratch)]
    totals = quotas.targets.sum(axis=0)
    misplaced = np.abs(level.loads_by(owner, len(sizes)) - quotas.targets).sum(axis=0) / 2
    lopsided = len(totals) > 1 and (misplaced > 0.1 * totals).any()
    return _repack(level, quotas, owner, scratch) if lopsided else owner


def _repack(level: Level, quotas: Quotas, owner: NDArray[np.int32], scratch: Path) -> NDArray[np.int32]:
    """Balance all kinds at once, which pymetis cannot: cut small pieces, and move as few of them as will do.

    Moving clustered seeds one by one would balance them too, but leave each far from the neighbours it samples.
    """
    parts = len(quotas.targets)
    totals = np.maximum(quotas.targets.sum(axis=0), 1)
    blended = level.loads @ (totals.sum() // totals)
    piece = metis(level.graph, blended, np.ones(PIECES_PER_PART * parts), scratch)
    pieces = level.contract(piece, scratch / "pieces")
    votes = sum_by(piece * parts + owner, blended, pieces.graph.num_nodes * parts)
    owner = votes.reshape(-1, parts).argmax(axis=1).astype(np.int32)
    # The first kind alone comes first, since no move may put another kind further out of its bounds.
    first_kind = Level(pieces.graph, pieces.loads[:, :1].copy())
    owner = _refine(first_kind, Quotas(quotas.targets[:, :1], quotas.tolerances[:1]), owner)
    return _refine(pieces, quotas, owner)[piece]

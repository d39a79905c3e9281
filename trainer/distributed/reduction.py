"""The steps of a sum over ranks that crosses between groups only once."""

import functools
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    sender: int
    receiver: int
    start: int
    stop: int


class Round(NamedTuple):
    pieces: tuple[Piece, ...]
    adds: bool  # whether the receiver adds a piece to its own, or replaces its own


@functools.lru_cache(maxsize=64)
def reduction_rounds(groups: tuple[int, ...], length: int) -> tuple[Round, ...]:
    """Rounds after which every rank has the same bits.

    Each element has one keeper in each group. The keeper sums its group's values, settles the total with the other
    groups' keepers, and hands it back.
    """
    members = [np.flatnonzero(np.array(groups) == group).tolist() for group in sorted(set(groups))]
    slices = [np.arange(len(ranks) + 1) * length // len(ranks) for ranks in members]
    inward = [
        Piece(rank, keeper, int(start), int(stop))
        for ranks, bounds in zip(members, slices, strict=True)
        for keeper, (start, stop) in zip(ranks, pairwise(bounds), strict=True)
        for rank in ranks
        if rank != keeper and start < stop
    ]
    roots = np.arange(len(members) + 1) * length // len(members)  # the elements whose total each group settles
    across = []
    for start, stop in pairwise(np.unique(np.concatenate([*slices, roots])).tolist()):
        keepers = [ranks[np.searchsorted(b, start, "right") - 1] for ranks, b in zip(members, slices, strict=True)]
        root = keepers[np.searchsorted(roots, start, "right") - 1]
        across += [Piece(keeper, root, start, stop) for keeper in keepers if keeper != root]
    # Two keepers can swap in one round, as a + b and b + a round alike.
    between = [(across + _back(across), True)] if len(members) == 2 else [(across, True), (_back(across), False)]
    rounds = [(inward, True), *between, (_back(inward), False)]
    return tuple(Round(_joined(pieces), adds) for pieces, adds in rounds if pieces)


def _back(pieces: list[Piece]) -> list[Piece]:
    return [Piece(receiver, sender, start, stop) for sender, receiver, start, stop in pieces]


def _joined(pieces: list[Piece]) -> tuple[Piece, ...]:
    """One message for each pair of ranks. Keepers hold ranges, so the pieces of a pair always adjoin."""
    joined: dict[tuple[int, int], Piece] = {}
    for piece in sorted(pieces):
        joined[piece[:2]] = joined.get(piece[:2], piece)._replace(stop=piece.stop)
    return tuple(joined.values())

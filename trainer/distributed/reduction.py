"""The steps of a sum over ranks: around a ring, or so that it crosses between groups only once."""

import functools
import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A cell goes on to its next round while later ones are still in this. In float32 it just fits the 64 KB that TCP
# handles at once. With less the system calls add up, and with more a slow link stands idle at the start and the end.
CELL = 16_000
SEND, ADD, REPLACE = range(3)  # as in mesh.cpp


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


def _ring_rounds(size: int, rank: int, length: int) -> tuple[Round, ...]:
    """One rank's pieces. Each slice goes round once to be summed, and once more to be handed out."""
    slices = list(pairwise(index * length // size for index in range(size + 1)))
    senders = rank, (rank - 1) % size
    return tuple(
        Round(tuple(Piece(r, (r + 1) % size, *slices[(r - turn) % size]) for r in senders), turn < size - 1)
        for turn in range(2 * (size - 1))
    )


@functools.lru_cache(maxsize=64)
def sum_steps(groups: tuple[int, ...] | None, size: int, rank: int, length: int) -> NDArray[np.int64]:
    """One rank's part in the rounds, cell by cell, as rows of (action, peer, cell, start, stop).

    All ranks order them by round, with each round's sends first. So the earliest that is not done can always be done.
    """
    rounds = reduction_rounds(groups, length) if groups else _ring_rounds(size, rank, length)
    ends = sorted({end for pieces, _ in rounds for piece in pieces for end in (piece.start, piece.stop)})
    bounds = [bound for start, stop in pairwise(ends) for bound in range(start, stop, CELL)] + [length]
    cell_at = {bound: cell for cell, bound in enumerate(bounds)}
    steps = []
    for pieces, adds in rounds:
        mine = [(SEND, p.receiver, p) for p in pieces if p.sender == rank]
        mine += [(ADD if adds else REPLACE, p.sender, p) for p in pieces if p.receiver == rank]
        for action, peer, piece in mine:
            cells = range(cell_at[piece.start], cell_at[piece.stop])
            steps += [(action, peer, cell, bounds[cell], bounds[cell + 1]) for cell in cells]
    return np.array(steps, np.int64).reshape(-1, 5)


def is_packed(groups: tuple[int, ...] | None) -> bool:
    """Whether float32 values on the host travel in an exact, shorter code. Groups mean that some link is slow."""
    return groups is not None and len(set(groups)) > 1


def even_unit(groups: tuple[int, ...] | None, size: int) -> int:
    """A multiple of so many elements can be summed apart, and each pair of ranks still sends what it would have."""
    members = Counter(groups or (0,) * size)
    return math.lcm(len(members), *members.values())


def _back(pieces: list[Piece]) -> list[Piece]:
    return [Piece(receiver, sender, start, stop) for sender, receiver, start, stop in pieces]


def _joined(pieces: list[Piece]) -> tuple[Piece, ...]:
    """One message for each pair of ranks. Keepers hold ranges, so the pieces of a pair always adjoin."""
    joined: dict[tuple[int, int], Piece] = {}
    for piece in sorted(pieces):
        joined[piece[:2]] = joined.get(piece[:2], piece)._replace(stop=piece.stop)
    return tuple(joined.values())

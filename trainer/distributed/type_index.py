"""Numbers the nodes of each type by themselves, so that whatever serves rows of one width can serve one type."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Ownership:
    """Rank r owns the rows from `bounds[r]` up to `bounds[r + 1]`."""

    bounds: NDArray[np.int64]
    rank: int

    @property
    def mine(self) -> slice:
        return slice(int(self.bounds[self.rank]), int(self.bounds[self.rank + 1]))

    @property
    def count(self) -> int:
        """Of this rank's rows."""
        return self.mine.stop - self.mine.start

    def count_by_owner(self, ascending: NDArray[np.int32]) -> list[int]:
        return np.diff(np.searchsorted(ascending, self.bounds)).tolist()


class TypeIndex:
    """Within a type the nodes keep the order of their positions, so each rank again owns one range, or none."""

    def __init__(self, types: NDArray[np.int16], count: int, bounds: NDArray[np.int64]) -> None:
        """`types` goes by position, and `bounds` has each rank's range of positions."""
        self.types, self.count = np.asarray(types), count
        self.numbers = np.empty(len(types), np.int32)  # by position: the node's number within its type
        self.bounds = np.empty((count, len(bounds)), np.int64)  # for each type, each rank's range of those numbers
        for kind, positions in enumerate(places_by_type(self.types, count)):
            self.numbers[positions] = np.arange(len(positions))
            self.bounds[kind] = np.searchsorted(positions, bounds)

    def split(self, nodes: NDArray[np.integer]) -> list[NDArray[np.intp]]:
        """For each type, the ascending places among `nodes` of those that have it."""
        return places_by_type(self.types[nodes], self.count)


def places_by_type(types: NDArray[np.int16], count: int) -> list[NDArray[np.intp]]:
    order = np.argsort(types, kind="stable")  # a radix sort, for 16 bits
    ends = np.cumsum(np.bincount(types, minlength=count)).tolist()
    return [order[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]

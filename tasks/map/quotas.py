"""How much of each kind of node a part should get, and how far from that it may end up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 0.03  # METIS's own
# In sampled mode work follows the seeds. The other nodes only take memory, so they give way to a smaller cut.
NON_SEED_TOLERANCE = 0.1
BARE_WIDTH = 64  # beside its own features, a node takes about as much as so many more: its edges and hidden rows


@dataclass(frozen=True)
class Quotas:
    targets: NDArray[np.int64]  # [parts, kinds]; each column adds up to that kind's total load
    tolerances: tuple[float, ...]  # [kinds]

    @classmethod
    def of(cls, shares: NDArray[np.float64], nodes: int, seeds: int = 0) -> Self:
        """One kind without seeds. With them, two that do not overlap: seeds, then other nodes."""
        sizes = apportion(nodes, shares)
        for part in np.argsort(-shares, kind="stable"):
            if sizes[part] == 0 and sizes.max() > 1:
                sizes[sizes.argmax()] -= 1
                sizes[part] = 1
        if seeds == 0:
            return cls(sizes[:, None], (TOLERANCE,))
        seed_sizes = apportion(seeds, sizes)
        return cls(np.stack([seed_sizes, sizes - seed_sizes], axis=1), (TOLERANCE, NON_SEED_TOLERANCE))

    def bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The least and the most [parts, kinds]. The least is 0 only where the target is."""
        slack = (self.targets * np.array(self.tolerances)).astype(np.int64)
        return self.targets - slack, self.targets + slack


def row_weights(widths: Sequence[int] | NDArray[np.integer]) -> NDArray[np.int64]:
    """How many of the lightest type's nodes one node of each type counts as, if their rows are so wide."""
    sizes = np.add(widths, BARE_WIDTH)
    return np.rint(sizes / sizes.min()).astype(np.int64)


def apportion(total: int, weights: NDArray[np.number]) -> NDArray[np.int64]:
    """Whole numbers that add up to `total`, each less than 1 from its exact proportion."""
    exact = weights.astype(np.float64) * total / weights.sum()
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts

"""Pairs of nodes: the examples of the tasks on edges and links."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

# What one example is: a node, a row of a table of edges, or a distinct link whose existence is to be learned.
Unit = Literal["nodes", "edges", "links"]
NODES: Unit = "nodes"
EDGES: Unit = "edges"
LINKS: Unit = "links"

# A node's side, where links only ever run from one kind of node to another. `EITHER` is every node of any other graph,
# and a node that no link names.
EITHER, SOURCE, DESTINATION = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Pairs:
    src: NDArray[np.int32]
    dst: NDArray[np.int32]
    relation: NDArray[np.int32]  # places in the graph's `relations`; all 0 where it has none

    def __len__(self) -> int:
        return len(self.src)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, src=self.src[rows], dst=self.dst[rows], relation=self.relation[rows])

    def renumbered(self, number_of: NDArray[np.int32]) -> Self:
        return replace(self, src=number_of[self.src], dst=number_of[self.dst])


@dataclass(frozen=True, eq=False)
class GivenNegatives:
    """The pairs of `target.negatives` that one split's links are ranked against."""

    pairs: Pairs
    # For each, the place among the graph's `pairs()` of the link that it is for. None if all are for every link.
    link: NDArray[np.int64] | None


def unordered_codes(first: NDArray[np.integer], second: NDArray[np.integer]) -> NDArray[np.int64]:
    """One number for each pair of nodes, whichever way round it is."""
    return (np.minimum(first, second).astype(np.int64) << 32) | np.maximum(first, second)

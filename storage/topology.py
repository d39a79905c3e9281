"""A graph's edges as plain arrays."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Index = TypeVar("Index", bound=np.signedinteger)
OPTIONAL_ARRAYS = ("weights", "ids", "types", "moments")  # each with an entry for each edge


@dataclass(frozen=True)
class Topology:
    """In-edges in CSR form: node v hears from `sources[offsets[v]:offsets[v + 1]]`.

    A source comes once, unless the edges have an identity: then parallel edges stand side by side.
    In a typed graph each node's edges are in the order of (type, moment, source's key), and a source may repeat.
    """

    offsets: NDArray[np.int64]  # [nodes + 1]; 64 bits, as edges may pass 2^31 where nodes do not
    sources: NDArray[np.int32]  # [edges]
    weights: NDArray[np.float32] | None = None  # [edges]
    # [edges] each edge's identity: twice its row of the edge table, plus 1 if it runs against the row's direction.
    # None where the rows have nothing of their own to pass on, so that repeats have merged.
    # In a typed graph it is -1 for the edges of a type without features.
    ids: NDArray[np.int64] | None = None
    types: NDArray[np.int16] | None = None  # [edges] places among a schema's `messages`
    # [edges] where examples have times: the later of the edge's own and its source's. Only later examples see it.
    moments: NDArray[np.float64] | None = None

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_edges(self) -> int:
        return len(self.sources)

    def in_degrees(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def gcn_terms(self, first: int = 0) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each row's degree as GCN counts it, and its loop's weight. The rows are those of the nodes from `first`."""
        row = np.repeat(np.arange(self.num_nodes, dtype=np.int32), self.in_degrees())
        is_loop = self.sources == row + first
        loops = np.ones(self.num_nodes)
        if self.weights is None:
            others = self.in_degrees() - np.bincount(row[is_loop], minlength=self.num_nodes)
        else:
            loops[row[is_loop]] = self.weights[is_loop]
            others = np.bincount(row, np.where(is_loop, 0, self.weights), self.num_nodes)
        return others + loops, loops

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "offsets.npy", self.offsets)
        np.save(folder / "sources.npy", self.sources)
        for name in OPTIONAL_ARRAYS:
            if (values := getattr(self, name)) is not None:
                np.save(folder / f"{name}.npy", values)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Map the arrays read-only, so that all processes on a machine share one copy."""
        optional = {name: folder / f"{name}.npy" for name in OPTIONAL_ARRAYS}
        return cls(
            np.load(folder / "offsets.npy", mmap_mode="r"),
            np.load(folder / "sources.npy", mmap_mode="r"),
            **{name: np.load(path, mmap_mode="r") for name, path in optional.items() if path.exists()},
        )


def spans(starts: NDArray[np.integer], counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """`counts[i]` consecutive numbers from each `starts[i]`, end to end: the places of some rows' entries."""
    ends = np.cumsum(counts, dtype=np.int64)
    return np.repeat(starts - (ends - counts), counts) + np.arange(ends[-1] if len(ends) else 0)


def distinct(*indices: NDArray[Index]) -> NDArray[Index]:
    """Ascending. Sorting is several times quicker than the hash table in `np.unique`."""
    rising = np.concatenate(indices)
    rising.sort()
    is_first = np.ones(len(rising), bool)
    is_first[1:] = rising[1:] != rising[:-1]
    return rising[is_first]

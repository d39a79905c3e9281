"""Which remote feature rows each rank holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.stages import read_manifest


@dataclass(frozen=True)
class RankCache:
    rows: int
    remote_rows_per_step: float  # expected, before caching
    hits_per_step: float  # expected


@dataclass(frozen=True)
class CachePlan:
    folder: Path
    policy: str
    ranks: tuple[RankCache, ...]

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        return cls(folder, manifest["policy"], tuple(RankCache(**rank) for rank in manifest["ranks"]))

    @property
    def predicted_hit_rate(self) -> float | None:
        """None where no rank samples a remote row."""
        remote = sum(rank.remote_rows_per_step for rank in self.ranks)
        return sum(rank.hits_per_step for rank in self.ranks) / remote if remote else None

    def cached(self, rank: int) -> NDArray[np.int32]:
        """Positions in the partitioned graph, ascending."""
        return np.load(cached_path(self.folder, rank))


def cached_path(folder: Path, rank: int) -> Path:
    return folder / f"rows-{rank}.npy"

"""How each rank caches remote rows: how many, in which tier, what each is worth, and what is expected of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.settings.fields import setting
from halograph.storage.stages import read_manifest


@dataclass(frozen=True)
class TypeCache:
    """One node type's share of a rank's cache."""

    width: int  # a compact row counts as the numbers that take as many bytes
    rows: int = 0
    device_rows: int = 0
    hot_rows: int = 0


@dataclass(frozen=True)
class RankCache:
    """The tuples go by owner. In a typed graph the counts are sums over `types`, and `row_bytes` is of the widest."""

    rows: int
    device_rows: int  # the others are in host memory
    embedding_rows: int
    row_bytes: tuple[int, ...]  # on the wire
    byte_seconds: tuple[float, ...]
    latency_seconds: tuple[float, ...]
    rounded: tuple[bool, ...]  # whether rows travel as bfloat16
    hot_rows: int | None = setting(None, doc="Owned rows on a GPU that has no room for all of them.", added=True)
    types: tuple[TypeCache, ...] = setting((), doc="In a typed graph, one for each node type.", added=True)
    mapped: bool = setting(False, doc="Whether a CPU rank maps its own rows from a file, for want of room.", added=True)

    @classmethod
    def none(cls, ranks: int) -> Self:
        return cls(0, 0, 0, (0,) * ranks, (0.0,) * ranks, (0.0,) * ranks, (False,) * ranks)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**_with_tuples(stored), "types": tuple(TypeCache(**each) for each in stored.get("types", ()))})

    def of_type(self, kind: int) -> Self:
        """With the counts of one node type."""
        if not self.types:
            return self
        return replace(self, rows=self.types[kind].rows, device_rows=self.types[kind].device_rows, types=())

    def device_elements(self, features: int, hidden: int) -> int:
        """How many numbers it puts on the device, given the widths of those two kinds of row."""
        if self.types:
            return sum((x.device_rows + x.hot_rows) * x.width for x in self.types) + self.embedding_rows * hidden
        return (self.device_rows + (self.hot_rows or 0)) * features + self.embedding_rows * hidden

    def row_seconds(self) -> NDArray[np.float64]:
        return np.multiply(self.row_bytes, self.byte_seconds)


@dataclass(frozen=True)
class Expected:
    """Of one rank's remote rows in a step, with a full cache."""

    needed: tuple[float, ...]  # by owner
    hits: tuple[float, ...]  # by owner
    device_hits: float


@dataclass(frozen=True)
class SizeForecast:
    """Of all ranks together, if each cache held this share of all nodes."""

    share: float
    hit_rate: float
    epoch_bytes: float


@dataclass(frozen=True)
class CachePlan:
    folder: Path
    policy: str
    embedding_max_age: int
    ranks: tuple[RankCache, ...]
    expected: tuple[Expected, ...]
    by_size: tuple[SizeForecast, ...]

    @classmethod
    def open(cls, folder: Path) -> Self:
        stored = read_manifest(folder)
        return cls(
            folder,
            stored["policy"],
            stored["embedding_max_age"],
            tuple(RankCache.from_json(rank) for rank in stored["ranks"]),
            tuple(Expected(**_with_tuples(rank)) for rank in stored["expected"]),
            tuple(SizeForecast(**size) for size in stored["by_size"]),
        )

    @property
    def predicted_hit_rate(self) -> float | None:
        """None where no rank samples a remote row."""
        needed = sum(sum(rank.needed) for rank in self.expected)
        return sum(sum(rank.hits) for rank in self.expected) / needed if needed else None

    def value(self, rank: int) -> NDArray[np.float32]:
        """What the policy ranks by, for each position in the partitioned graph; 0 for the rank's own."""
        return np.load(value_path(self.folder, rank))

    def spills(self, rank: int) -> bool:
        """Whether the rank's features and hidden rows stay in host memory."""
        return bool(self.ranks) and self.ranks[rank].hot_rows is not None

    def maps(self, rank: int) -> bool:
        """Whether the rank maps its own features from a file. Its cache is in memory all the same."""
        return bool(self.ranks) and self.ranks[rank].mapped

    def hottest(self, rank: int) -> NDArray[np.int32]:
        """The owned positions whose features a rank that spills has on its GPU too."""
        return np.load(hottest_path(self.folder, rank))

    def embedded(self, rank: int) -> NDArray[np.int32]:
        """The positions whose first-layer outputs the rank keeps."""
        return np.load(embedded_path(self.folder, rank))


def value_path(folder: Path, rank: int) -> Path:
    return folder / f"value-{rank}.npy"


def hottest_path(folder: Path, rank: int) -> Path:
    return folder / f"hottest-{rank}.npy"


def embedded_path(folder: Path, rank: int) -> Path:
    return folder / f"embedded-{rank}.npy"


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}

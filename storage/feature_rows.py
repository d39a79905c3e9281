"""Stored rows of raw features: a graph's nodes, or the rows of its edge table."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.derived import derived, mapped, start_npy

EDGE_ROWS_FILE = "rows.parquet"
RELATION_COLUMN = "(relation)"  # the category that `data.edges.relation` adds to the edges' features
_BLOCK_VALUES = 1 << 17  # read at a time, so that they stay in the processor's cache


class FeatureRows(ABC):
    """What a `FeatureTransform` is fitted on, and applied to."""

    noun: ClassVar[str]  # what a row is, for messages
    folder: Path
    columns: list[dict[str, Any]]
    feature_pieces: tuple[tuple[int, int], ...]

    @property
    def raw_width(self) -> int:
        return sum(column["width"] for column in self.columns)

    @property
    def section(self) -> str:
        """Of the job file."""
        return f"data.{self.noun}s"

    @abstractmethod
    def keys(self) -> NDArray[np.int64]:
        """Of each row."""

    @abstractmethod
    def feature_splits(self) -> NDArray[np.int8]:
        """For each row, the split that its features count as part of. Transforms are fitted on TRAIN."""

    def read_features(self, piece: int, rows: NDArray[np.integer] | None = None) -> NDArray[np.float32]:
        """Raw values [rows of the piece, raw_width]: NaN for a gap, a category as its index, terms as hashes.

        Given distinct `rows` of the piece, it has only those, in that order, and the whole piece is never in memory.
        """
        start, stop = self.feature_pieces[piece]
        values = np.empty((stop - start if rows is None else len(rows), self.raw_width), np.float32)
        if rows is None:
            for first, block in self._blocks(piece):
                values[first : first + len(block)] = block
        elif len(rows):
            places = np.full(stop - start, -1)
            places[rows] = np.arange(len(rows))
            for first, block in self._blocks(piece):
                into = places[first : first + len(block)]
                wanted = slice(None) if len(rows) == len(places) else into >= 0
                values[into[wanted]] = block[wanted]
        return values

    def _blocks(self, piece: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Some whole rows at a time, with the place of the first."""
        width, first = self.raw_width, 0
        left = np.empty(0, np.float32)  # the start of a row, as a batch may end where a group of the file does
        with pq.ParquetFile(feature_file(self.folder, piece), pre_buffer=False) as file:
            for batch in file.iter_batches(max(_BLOCK_VALUES // width, 1) * width, use_threads=False):
                values = batch.column(0).to_numpy()
                values = np.concatenate([left, values]) if len(left) else values
                count = len(values) // width
                yield first, values[: count * width].reshape(count, width)
                first, left = first + count, values[count * width :]


@dataclass(frozen=True)
class EdgeTable(FeatureRows):
    """The kept rows of the user's edge table, in its order. `Topology.ids` names them."""

    noun: ClassVar[str] = "edge"
    folder: Path
    columns: list[dict[str, Any]] = field(repr=False)  # as those of `StoredGraph`; a relation comes last
    feature_pieces: tuple[tuple[int, int], ...] = field(repr=False)
    key: str = "data.edges"  # its section of the job file

    @property
    def section(self) -> str:
        return self.key

    @property
    def num_rows(self) -> int:
        return self.feature_pieces[-1][1]

    def rows(self) -> NDArray[np.float32]:
        """Raw values [rows, raw_width], memory-mapped."""
        return mapped(self._arrays, "rows")

    def keys(self) -> NDArray[np.int64]:
        """Distinct, and the same in any order of the rows. Memory-mapped."""
        return mapped(self._arrays, "keys")

    def feature_splits(self) -> NDArray[np.int8]:
        return np.array(read_column(self.folder / EDGE_ROWS_FILE, "split"))

    @cached_property
    def _arrays(self) -> Path:
        return derived(self.folder / "arrays", self._write_arrays)

    def _write_arrays(self, draft: Path) -> None:
        np.save(draft / "keys.npy", read_column(self.folder / EDGE_ROWS_FILE, "key").to_numpy())
        with start_npy(draft / "rows.npy", np.float32, self.num_rows, self.raw_width) as file:
            for piece in range(len(self.feature_pieces)):
                file.write(self.read_features(piece).data)


def as_ranges(pieces: Iterable[Iterable[int]]) -> tuple[tuple[int, int], ...]:
    return tuple((start, stop) for start, stop in pieces)


def feature_file(folder: Path, piece: int) -> Path:
    return folder / "features" / f"{piece:05}.parquet"


def read_column(path: Path, name: str) -> pa.Array:
    with pq.ParquetFile(path) as file:
        return file.read([name], use_threads=False).column(0).combine_chunks()

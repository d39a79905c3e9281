"""What every table format provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.files import InputFile, reading
from halograph.tasks.ingest.values import Origin, is_text

BATCH_VALUES = 1 << 20
_BATCH_BYTES = 32 << 20  # of text, once a column that was stored as a dictionary is written out


@dataclass(frozen=True)
class RangeIndex:
    """An index of pandas that counts, which a file describes in its metadata in place of a column."""

    name: str
    values: range

    @classmethod
    def of(cls, schema: pa.Schema) -> Self | None:
        try:
            (index,) = schema.pandas_metadata["index_columns"]
            values = range(index["start"], index["stop"], index["step"])
            return cls(str(index["name"]), values) if index["name"] else None
        except (TypeError, ValueError, KeyError):
            return None

    @classmethod
    def holding_ids(cls, schema: pa.Schema, rows: int, key: str, expected: frozenset[str]) -> Self | None:
        """The index, if the job names it or it seems to hold ids. Any other must not become a feature."""
        index, present = cls.of(schema), set(map(names.plain, schema.names))
        if index is None or names.plain(index.name) in present:
            return None
        if len(index.values) != rows:  # another tool took some of the rows, and left the metadata as it was
            return None
        if key == "data.edges":
            holds_ids = names.plain(index.name) in names.SOURCES + names.TARGETS
        else:
            named_so = names.plain(index.name) in names.IDS or names.is_identifier(index.name)
            holds_ids = named_so and not present & set(names.IDS)
        return index if holds_ids or names.plain(index.name) in expected else None


@dataclass(frozen=True, kw_only=True)
class FilePart(ABC):
    """A file or some of its rows, which one worker reads in bounded batches."""

    typed: ClassVar[bool] = True  # false where every value is text, so that `7` may mean the integer

    file: InputFile
    key: str  # `data.edges` or `data.nodes`, for messages
    columns: tuple[str, ...]
    rows: int  # an estimate, for text
    size: int  # roughly the bytes it decodes to
    decimal: str | None = None  # ".", ",", or ";" where a semicolon file has yet to show which
    index: RangeIndex | None = None  # starting at this part's first row

    @property
    def all_columns(self) -> tuple[str, ...]:
        return self.columns + self._folder_columns + ((self.index.name,) if self.index else ())

    @property
    def _folder_columns(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.file.partition if name not in self.columns)

    def is_typed(self, column: str) -> bool:
        return self.typed and column not in self._folder_columns

    def origin(self, column: str) -> Origin:
        return Origin(self.file.name, column, self.key, self.decimal)

    def batches(self, wanted: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """The wanted columns, under the wanted names even where this file spells them otherwise."""
        available = self.all_columns
        exact = {name: at for at, name in enumerate(available)} if len(set(available)) == len(available) else {}
        places = {name: exact[name] if name in exact else self.locate(name) for name in wanted}
        stored = sorted({at for at in places.values() if at is not None and at < len(self.columns)}) or [0]
        done = 0
        with reading(self.file.name):
            for table in chain.from_iterable(map(_bounded, self.read(stored))):
                found, rows = dict(zip(stored, table.columns, strict=True)), range(done, done + table.num_rows)
                yield {name: self._column(found, at, rows) for name, at in places.items()}
                done = rows.stop

    def locate(self, name: str) -> int | None:
        return names.locate(self.all_columns, name, self.file.name, "All files of a table need the same columns.")

    @abstractmethod
    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        """The columns at these rising positions."""

    def _column(self, found: dict[int, pa.ChunkedArray], at: int | None, rows: range) -> pa.Array:
        if at is None:
            return pa.nulls(len(rows))
        if self.index and at == len(self.all_columns) - 1:
            return pa.array(self.index.values.start + self.index.values.step * np.arange(rows.start, rows.stop))
        if at not in found:
            return pa.repeat(pa.scalar(dict(self.file.partition)[self.all_columns[at]], pa.string()), len(rows))
        column = found[at].chunk(0) if found[at].num_chunks == 1 else found[at].combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.type == pa.uuid():
            return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        if isinstance(column.type, pa.BaseExtensionType):
            column = column.storage
        return column.cast(pa.string()) if pa.types.is_string_view(column.type) else column


def _bounded(table: pa.Table) -> Iterator[pa.Table]:
    """Slices that stay small when written out, as one long text may stand in a million rows."""
    row_bytes = 0
    for column in table.columns:
        if pa.types.is_dictionary(column.type) and is_text(column.type.value_type):
            longest = (pc.max(pc.binary_length(chunk.dictionary)).as_py() or 0 for chunk in column.chunks)
            row_bytes += max(longest, default=0)
    step = max(_BATCH_BYTES // max(row_bytes, 1), 1)
    for start in range(0, table.num_rows, step):
        yield table.slice(start, step)

"""What every table format provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.files import InputFile, reading
from halograph.tasks.ingest.values import Origin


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

    @property
    def all_columns(self) -> tuple[str, ...]:
        return self.columns + tuple(name for name, _ in self.file.partition if name not in self.columns)

    def is_typed(self, column: str) -> bool:
        return self.typed and column not in self.all_columns[len(self.columns) :]

    def origin(self, column: str) -> Origin:
        return Origin(self.file.name, column, self.key, self.decimal)

    def batches(self, wanted: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """The wanted columns, under the wanted names even where this file spells them otherwise."""
        available = self.all_columns
        exact = {name: at for at, name in enumerate(available)} if len(set(available)) == len(available) else {}
        places = {name: exact[name] if name in exact else self.locate(name) for name in wanted}
        stored = sorted({at for at in places.values() if at is not None and at < len(self.columns)}) or [0]
        with reading(self.file.name):
            for table in self.read(stored):
                found = dict(zip(stored, table.columns, strict=True))
                if table.num_rows:
                    yield {name: self._column(found, at, table.num_rows) for name, at in places.items()}

    def locate(self, name: str) -> int | None:
        return names.locate(self.all_columns, name, self.file.name, "All files of a table need the same columns.")

    @abstractmethod
    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        """The columns at these rising positions."""

    def _column(self, found: dict[int, pa.ChunkedArray], at: int | None, rows: int) -> pa.Array:
        if at is None:
            return pa.nulls(rows)
        if at not in found:
            return pa.repeat(pa.scalar(dict(self.file.partition)[self.all_columns[at]], pa.string()), rows)
        column = found[at].chunk(0) if found[at].num_chunks == 1 else found[at].combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.type == pa.uuid():
            return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        if isinstance(column.type, pa.BaseExtensionType):
            column = column.storage
        return column.cast(pa.string()) if pa.types.is_string_view(column.type) else column

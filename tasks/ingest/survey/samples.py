"""Some rows of a table, by which guesses about its columns are checked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import is_bookkeeping
from halograph.tasks.ingest.ids import TEXT, as_whole_numbers, clean_ids, join_ids
from halograph.tasks.ingest.labels.column import Piece
from halograph.tasks.ingest.readers.tables import Table

_ROWS = 100_000
_CELLS = 2_000_000
_PARTS = 50
_ID_ROWS = 10_000_000


@dataclass
class Sample:
    path: str  # as the user gave it
    table: Table
    guessed_header: bool = False
    _all_ids: dict[str, tuple[pa.Array, bool]] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[str, pa.Array]:
        """The first rows of several parts, as a folder may be divided by class or by date."""
        table = self.table
        wanted = [name for name in table.columns if table.columns.count(name) == 1]
        parts = table.parts[:: -(-len(table.parts) // _PARTS)]
        rows = max(min(_ROWS, _CELLS * table.rows // max(sum(part.size for part in table.parts) // 8, 1)), 1000)
        pieces: dict[str, list[pa.Array]] = {name: [] for name in wanted}
        for part in parts:
            left = rows // len(parts) if table.rows > rows else rows
            for batch in part.batches(wanted):
                for name, values in batch.items():
                    pieces[name].append(values.slice(0, left))
                left -= len(batch[wanted[0]])
                if left <= 0:
                    break
        return {name: _joined(some) for name, some in pieces.items()}

    @property
    def is_whole(self) -> bool:
        return max(map(len, self.values.values()), default=0) >= 0.9 * self.table.rows  # text's count is an estimate

    @property
    def free(self) -> list[str]:
        """The columns that hold data, rather than row numbers."""
        return [name for name in self.values if not is_bookkeeping(self.table, name)]

    def without(self, taken: Collection[str | None]) -> Self:
        """The same rows, less the columns that have their role already."""
        rest = replace(self)
        rest.values = {name: values for name, values in self.values.items() if name not in taken}
        return rest

    def piece(self, name: str) -> Piece:
        part = self.table.parts[0]
        return Piece(self.values[name], part.origin(name), part.is_typed(name))

    def reference(self, name: str) -> str | int:
        """The column as a job names it."""
        return name if self.table.named else self.table.columns.index(name)

    def named(self, known: Sequence[str]) -> list[str]:
        return [name for name in self.values if names.plain(name) in known]

    def ids(self, name: str) -> pa.Array | None:
        """The sampled values as ids, or None if they cannot be."""
        try:
            return _as_ids(clean_ids(self.values[name], self.piece(name).origin))
        except InputError:
            return None

    def all_ids(self, name: str) -> tuple[pa.Array, bool]:
        """A column of ids as far as is quick to read, and whether that is all of it."""
        if name not in self._all_ids:
            chunks, rows = [], 0
            batches = ((part.origin(name), batch) for part in self.table.parts for batch in part.batches([name]))
            for origin, batch in batches:
                chunks.append(clean_ids(batch[name], origin))
                rows += len(chunks[-1])
                if rows > _ID_ROWS:
                    break
            self._all_ids[name] = _as_ids(join_ids(chunks)), rows <= _ID_ROWS
        return self._all_ids[name]


def found_in(values: pa.Array, ids: pa.Array) -> pa.Array:
    """For each value, whether it is one of the ids."""
    if values.type != ids.type:
        values = values.cast(TEXT) if ids.type == TEXT else as_whole_numbers(values)
    return pc.is_in(values, ids, skip_nulls=True)


def share(flags: pa.Array) -> float:
    return float(pc.mean(flags).as_py()) if len(flags) else 1.0


def is_unique(values: pa.Array) -> bool:
    return bool(not values.null_count and len(values.unique()) == len(values))


def _as_ids(ids: pa.Array) -> pa.Array:
    numbers = as_whole_numbers(ids) if ids.type == TEXT else ids
    return numbers if numbers.null_count == ids.null_count else ids


def _joined(pieces: list[pa.Array]) -> pa.Array:
    """Where files disagree on a column's type, the type that most rows have stands for all."""
    kinds = {piece.type for piece in pieces} - {pa.null()} or {pa.null()}
    kind = max(kinds, key=lambda kind: (sum(len(piece) for piece in pieces if piece.type == kind), str(kind)))
    alike = [piece if piece.type == kind else _cast(piece, kind) for piece in pieces]
    return pa.concat_arrays(alike or [pa.nulls(0)])


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return values.cast(kind)
    except pa.ArrowException:
        return pa.nulls(len(values), kind)

"""JSON Lines: one object a line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.json

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.files import InputFile
from halograph.tasks.ingest.readers.lines import text_blocks, text_head


@dataclass(frozen=True, kw_only=True)
class JsonLinesPart(FilePart):
    encoding: str | None

    def locate(self, name: str) -> int | None:
        """Writers leave out null values, so a file may lack a key altogether."""
        return super().locate(name) if names.matches(self.all_columns, name) else None

    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        wanted, line = [self.columns[at] for at in positions], 1
        for block in text_blocks(self.file, self.encoding, self.key):
            table = _parse_in_arrow(block, wanted)
            if table is None:
                rows = _parse_in_python(block.decode(), self.file.name, line)
                table = pa.table([as_column([row.get(name) for row in rows]) for name in wanted], wanted)
            line += block.count(b"\n")
            yield table


def _parse_in_arrow(block: bytes, wanted: list[str]) -> pa.Table | None:
    """None where Arrow fails, or may have changed a value: it reads dates into timestamps, huge integers as floats."""
    table = _read(block)
    if table is None:
        return None
    columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in wanted]
    for column in columns:
        huge = pa.types.is_floating(column.type) and (abs(column.to_numpy()) >= 2**53).any()
        if huge or pa.types.is_temporal(column.type):
            return None
    return pa.table(columns, wanted)


def _parse_in_python(text: str, name: str, first_line: int) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(text.split("\n"), first_line):
        if line.strip():
            try:
                rows.append(json.loads(line))
            except (ValueError, RecursionError):
                rows.append(None)
            if not isinstance(rows[-1], dict):
                raise InputError(
                    f"{name}, line {number:,}: {line[:80]!r} is not a whole JSON object. Write one object a line; "
                    "if the file is cut short, export it again."
                )
    return rows


def as_column(values: list[Any]) -> pa.Array:
    """Typed where the values agree, and their text where they do not."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([value if value is None or isinstance(value, str) else json.dumps(value) for value in values])


def open_json_lines(file: InputFile, key: str, encoding: str | None) -> list[FilePart]:
    head, scale = text_head(file, encoding, key)
    rows = _parse_in_python(head, file.name, 1)
    columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    if scale > 1 and key == "data.nodes":  # an optional key may first appear anywhere, as null values are left out
        line = 1
        for block in text_blocks(file, encoding, key):
            columns |= dict.fromkeys(_keys(block, file.name, line))
            line += block.count(b"\n")
    size = int(len(head) * scale)
    return [
        JsonLinesPart(
            file=file, key=key, columns=tuple(columns), rows=int(len(rows) * scale), size=size, encoding=encoding
        )
    ]


def _keys(block: bytes, name: str, line: int) -> list[str]:
    table = _read(block)
    if table is not None:
        return list(table.column_names)
    return list(dict.fromkeys(key for row in _parse_in_python(block.decode(), name, line) for key in row))


def _read(block: bytes) -> pa.Table | None:
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        return pyarrow.json.read_json(pa.BufferReader(block), options)
    except pa.ArrowException:
        return None

"""Delimited text. Every value is read as text, so that no guessed type can change an id.

Arrow parses each block. One that it refuses, or whose quotes and padding it would confuse, is split in Python instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from halograph.storage.errors import InputError
from halograph.storage.settings.data import TableSettings
from halograph.storage.transform import MAX_WIDTH
from halograph.tasks.ingest.limits import MAX_LINE_BYTES
from halograph.tasks.ingest.names import positional
from halograph.tasks.ingest.readers.dialect import Dialect, detect_dialect
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.files import InputFile
from halograph.tasks.ingest.readers.lines import text_blocks, text_head
from halograph.tasks.ingest.readers.records import BLANKS, SPACE, is_plain_comment, split_records

_ADJACENCY_HINT = " If each line lists a node's neighbours, export one edge a line instead."
_MOST_FIELDS = 2 * MAX_WIDTH


@dataclass(frozen=True, kw_only=True)
class DelimitedPart(FilePart):
    typed: ClassVar[bool] = False

    dialect: Dialect
    encoding: str | None

    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        line, open_record = 1, b""
        for block in text_blocks(self.file, self.encoding, self.key):
            if line <= self.dialect.skip_lines:
                *skipped, block = block.split(b"\n", self.dialect.skip_lines - line + 1)
                line += len(skipped)
            block, open_record = open_record + block, b""
            table = self._parse_in_arrow(block, positions)
            if table is None:
                table, open_record = self._parse_in_python(block, positions, line)
            line += block.count(b"\n") - open_record.count(b"\n")
            if len(open_record) > MAX_LINE_BYTES:
                break
            yield table
        if open_record:
            raise InputError(
                f"{self.file.name}, line {line:,}: a quote is never closed. If the file is cut short, export it again."
            )

    def _parse_in_arrow(self, block: bytes, positions: list[int]) -> pa.Table | None:
        dialect, quoted = self.dialect, b'"' in block
        separator = dialect.separator
        if _contains(block, self._odd_line_pattern()) or (quoted and not _contains(block, _tidy_pattern(separator))):
            return None
        if separator == SPACE and not quoted and _contains(block, r"\t|  |(?m:^ | $)"):
            text = pc.replace_substring_regex(pa.array([block], pa.large_binary()), r"[ \t]+", " ")
            block = pc.replace_substring_regex(text, r"(?m:^ | $)", "")[0].as_py()
        labels = [str(at) for at in range(len(self.columns))]
        wanted = [labels[at] for at in positions]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=labels),
                pyarrow.csv.ParseOptions(delimiter=separator),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted, check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not quoted and any(blank.encode() in block for blank in BLANKS if blank != separator):
            return pa.table([pc.utf8_trim(column, BLANKS) for column in table.columns], wanted)
        return table

    def _odd_line_pattern(self) -> str:
        """Comments, rows of nothing but separators, and the header again."""
        dialect = self.dialect
        forms = [rf"[ \t\x{{a0}}\"{_escape(dialect.separator)}]+$"]
        forms += [rf"[ \t\x{{a0}}]*{_escape(mark)}" for mark in dialect.marks]
        if dialect.header_line is not None:
            start = dialect.header_line[:100]
            forms.append(_escape(start) + ("$" if start == dialect.header_line else ""))
        return f"(?m)^(?:{'|'.join(forms)})"

    def _parse_in_python(self, block: bytes, positions: list[int], first_line: int) -> tuple[pa.Table, bytes]:
        """The rows, and the start of a last record whose quotes go on into the next block."""
        dialect, width = self.dialect, len(self.columns)
        needed = width
        while dialect.named and needed and self.columns[needed - 1] == positional(needed - 1):
            needed -= 1  # a trailing separator makes a nameless column, which a row may lack
        rows, open_record = [], ""
        for line, text, fields in split_records(block.decode(), dialect.separator, dialect.marks):
            if fields is None:
                open_record = text
                continue
            if not any(fields) or text == dialect.header_line:
                continue
            if text.lstrip(BLANKS).startswith(dialect.marks):
                if dialect.marks_are_sure or is_plain_comment(text, dialect.marks) or len(fields) != width:
                    continue
                raise InputError(
                    f"{self.file.name}, line {first_line + line:,}: {text[:80]!r} could be a comment or a row. "
                    f'Set {self.key}.comment to "{text.lstrip(BLANKS)[0]}" to skip such lines, or to "" to read them.'
                )
            if len(fields) < needed or any(fields[width:]):
                hint = _ADJACENCY_HINT if self.key == "data.edges" and not dialect.named else ""
                raise InputError(
                    f"{self.file.name}, line {first_line + line:,}: expected {width} fields separated by "
                    f"{dialect.separator!r}, but found {len(fields)} in {text[:80]!r}. Correct or remove the line, "
                    f"export the file again if it is cut short, or set {self.key}.separator.{hint}"
                )
            rows.append(fields)
        columns = [pa.array([row[at] if at < len(row) else "" for row in rows], pa.string()) for at in positions]
        return pa.table(columns, [str(at) for at in positions]), open_record.encode()


def _escape(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _contains(block: bytes, pattern: str) -> bool:
    """By Arrow's regular expressions, which run in linear time and many times faster than Python's."""
    text = pa.array([block], pa.large_binary()).view(pa.large_string())
    return bool(pc.match_substring_regex(text, pattern)[0].as_py())


def _tidy_pattern(separator: str) -> str:
    """A whole block in which no field needs trimming, and each quoted one is closed on its own line."""
    stop = _escape(separator)
    edge = rf'[^"\n \t\x{{a0}}{stop}]'
    field = rf'(?:"(?:[^"\n]|"")*"|{edge}(?:[^"\n{stop}]*{edge})?){"" if separator == SPACE else "?"}'
    return rf"\A(?:{field}(?:{stop}|\n))*\z"


def open_delimited(
    file: InputFile, key: str, settings: TableSettings, expected: frozenset[str], first: Dialect | None
) -> list[FilePart]:
    head, scale = text_head(file, settings.encoding, key)
    longest = max(head.split("\n"), key=len)
    if (fields := max(map(longest.count, ",;|\t\x01"))) > _MOST_FIELDS:  # splitting such lines takes gigabytes
        raise InputError(
            f"{file.name} has a line of {fields + 1:,} values, and a node may have {MAX_WIDTH:,} features."
        )
    dialect = detect_dialect(head, settings, file.name, key, expected, first)
    if dialect is None:
        if scale > 1:
            raise InputError(f"{file.name} starts with over a megabyte of comments or blank lines. Remove them.")
        return []
    return [
        DelimitedPart(
            file=file,
            key=key,
            columns=dialect.columns,
            rows=int(max(head.count("\n") - dialect.skip_lines, 0) * scale),
            size=int(len(head) * scale),
            decimal=dialect.decimal,
            dialect=dialect,
            encoding=settings.encoding,
        )
    ]

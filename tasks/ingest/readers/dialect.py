"""Working out how a delimited file is written from its first lines, and refusing to guess where that is unclear."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from halograph.storage.errors import InputError
from halograph.storage.settings.data import TableSettings
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.records import (
    BLANKS,
    COMMENT_MARKS,
    SPACE,
    Record,
    is_plain_comment,
    split_records,
)
from halograph.tasks.ingest.values import COMMA_DECIMAL, DOT_DECIMAL, GROUPED, MISSING, NUMBER

_SEPARATORS = ("\t", ";", "|", ",", "\x01")  # a tie goes to the earlier, as commas also occur in numbers and lists
_SAMPLE_RECORDS = 200
_SAMPLE_CELLS = 20_000
_TITLE_RECORDS = 30
_ENOUGH_ROWS = 3
_NUMERIC = re.compile(NUMBER, re.IGNORECASE)


class UnclearHeader(InputError):
    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Dialect:
    separator: str
    columns: tuple[str, ...]
    named: bool  # whether the columns' names come from a header, in this file or the table's first
    header_line: str | None  # as written, so that its repeats can be dropped
    skip_lines: int  # all that precedes the first row of data
    titles: tuple[str, ...]  # skipped lines that were neither comments nor the header
    marks: tuple[str, ...]  # what starts a comment
    marks_are_sure: bool  # the job named them
    decimal: str | None


def detect_dialect(
    head: str, settings: TableSettings, name: str, key: str, expected: frozenset[str], first: Dialect | None
) -> Dialect | None:
    """None for a file with no rows. `expected` has the column names in the job; `first` is the table's first file."""
    lines = head.split("\n", settings.skip_rows or 0)
    offset, text = len(lines) - 1, lines[-1]
    separator = {"tab": "\t", "space": SPACE}.get(settings.separator or "", settings.separator)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text):  # Excel's way to say it
        offset, text, separator = offset + 1, text[declared.end() :], separator or declared[1]
    marks = COMMENT_MARKS if settings.comment is None else (settings.comment,) if settings.comment else ()
    reader = _Sample(text, marks, settings.comment is not None, names.KNOWN | expected)
    separator = separator or reader.choose_separator(first.separator if first else None)
    rows = reader.rows(separator)
    if not rows:
        return None
    width = _usual_width(rows)
    start = 0 if settings.skip_rows is not None else reader.table_start(rows, width)
    top, body = rows[start], [row.fields for row in rows[start + 1 :] if row.fields != rows[start].fields]

    commented = reader.commented_header(separator, top, width)
    header = settings.header
    if header is None:
        header = reader.is_header(top.fields, body)
        if first is not None:
            shared = set(map(names.plain, top.fields)) & set(map(names.plain, first.columns))
            header = bool(header) or (first.named and len(shared) > len(first.columns) / 2)
        elif header is None and (commented or (width == 1 and key == "data.edges")):
            header = not commented  # edges in one column are refused later, for the better reason
    if header is None:
        advice = f"Set {key}.header to true or false."
        if top.text.lstrip(BLANKS).startswith(marks):
            advice += f" If it is a comment, set {key}.comment."
        raise UnclearHeader(f"{name} starts with {top.text[:80]!r}, which could be column names or data. {advice}", key)
    titles = tuple(row.text for row in rows[:start])
    if titles and not header and not all(_is_title(row.fields, top.fields) for row in rows[:start]):
        raise InputError(
            f"{name} starts with {titles[0][:80]!r}, which does not fit the {width} columns below it. "
            f"Correct the line, or set {key}.skip_rows to the number of lines above the table."
        )

    cells = top.fields if header else commented
    if cells:
        columns = _column_names(cells, body, width, marks)
    elif first is None:
        columns = tuple(names.positional(at) for at in range(width))
    elif _is_laid_out_alike(separator, [top.fields, *body], width, first):
        columns = first.columns
    else:
        raise InputError(
            f"{name} has no header, and is not laid out like the table's other files: it starts with "
            f"{top.text[:80]!r}, and they have the columns {names.listing(first.columns)}. If it is a table of its "
            f"own, narrow {key}.path to one file or a pattern."
        )
    header_lines = 1 + sum(cell.count("\n") for cell in top.fields) if header else 0
    return Dialect(
        separator=separator,
        columns=columns,
        named=bool(cells) or (first is not None and first.named),
        header_line=top.text if header else None,
        skip_lines=offset + top.line + header_lines,
        titles=titles,
        marks=marks,
        marks_are_sure=settings.comment is not None,
        decimal=settings.decimal or _decimal_mark(body if header else [top.fields, *body], separator),
    )


def _is_laid_out_alike(separator: str, rows: list[list[str]], width: int, first: Dialect) -> bool:
    if separator != first.separator and {separator, first.separator} != {SPACE, "\t"}:
        return False
    count = len(first.columns)
    nameless_last = first.named and first.columns[-1] == names.positional(count - 1)  # after a trailing separator
    return width >= count - nameless_last and not all(any(row[count:]) for row in rows)


def _column_names(cells: list[str], body: list[list[str]], width: int, marks: tuple[str, ...]) -> tuple[str, ...]:
    if cells[0][:1] in marks:
        cells = [cells[0][1:].strip(BLANKS) or cells[0], *cells[1:]]
    while len(cells) > width and not cells[-1]:
        cells = cells[:-1]
    if len(cells) == width - 1 and all(row[-1] for row in body) and _counts_up([row[0] for row in body]):
        cells = ["", *cells]  # R writes row numbers without a name of their own
    elif not any(cell for row in body for cell in row[len(cells) :]):
        cells = cells + [""] * (width - len(cells))
    return tuple(cell or names.positional(at) for at, cell in enumerate(cells))


@dataclass(frozen=True)
class _Row:
    line: int
    text: str
    fields: list[str]


@dataclass(frozen=True)
class _Sample:
    text: str
    marks: tuple[str, ...]
    marks_are_sure: bool
    known: frozenset[str]

    def rows(self, separator: str) -> list[_Row]:
        """The first records that are neither blank nor comments."""
        records = (record for record in split_records(self.text, separator, self.marks) if self._may_be_row(record))
        rows, cells = [], 0
        for record in islice(records, _SAMPLE_RECORDS):
            rows.append(_Row(record.line, record.text[:1_000_000], record.fields or [record.text.partition("\n")[0]]))
            cells += len(rows[-1].fields)
            if cells > _SAMPLE_CELLS and len(rows) > _TITLE_RECORDS:
                break
        unmarked = [row for row in rows if not row.text.lstrip(BLANKS).startswith(self.marks)]
        if not unmarked:
            return rows
        # `#word` is a comment if it has the wrong width, or if it is all words above a table that starts with numbers.
        width, numbered = _usual_width(unmarked), all(_is_number(row.fields[0]) for row in unmarked[1:])
        return [
            row
            for row in rows
            if not row.text.lstrip(BLANKS).startswith(self.marks)
            or (len(row.fields) == width and not (numbered and row.line < unmarked[0].line and _is_prose(row)))
        ]

    def _may_be_row(self, record: Record) -> bool:
        if self.marks_are_sure and record.text.lstrip(BLANKS).startswith(self.marks):
            return False
        return not is_plain_comment(record.text, self.marks) and (record.fields is None or any(record.fields))

    def known_names(self, cells: list[str]) -> int:
        return sum(names.plain(cell) in self.known for cell in cells[:50] + cells[50:][-10:])

    def choose_separator(self, usual: str | None) -> str:
        scores: dict[str, tuple[bool, bool, float, bool, int, int]] = {}
        for rank, separator in enumerate((*_SEPARATORS, SPACE)):
            rows = self.rows(separator) if separator in self.text else []
            width = _usual_width(rows) if rows else 0
            if width > 1:
                start = self.table_start(rows, width)
                data = [row for at, row in enumerate(rows) if at >= start or row.text.lstrip(BLANKS)[:1].isdigit()]
                fitting = sum(len(row.fields) == width for row in data) / len(data)
                named = self.known_names(rows[start].fields) > 0
                if separator == SPACE and set(scores) - {"\t"} and (not named or any(s[0] for s in scores.values())):
                    continue  # these blanks are padding around another separator, or within its values
                scores[separator] = (named, separator == usual, fitting, separator != SPACE, -rows[start].line, -rank)
        best = max(scores, key=lambda separator: scores[separator], default=",")
        whole_lines = self.rows("\x01")
        if best == SPACE and not scores[best][0] and self.known_names(whole_lines[0].fields):
            return ","  # a single column, of values with blanks in them
        return best

    def table_start(self, rows: list[_Row], width: int) -> int:
        """Which row is the header or the first data, below any title."""

        def is_full(row: _Row) -> bool:  # spreadsheets pad a title with separators
            return len(row.fields) >= width and (sum(map(bool, row.fields)) >= min(width, 2) or not _is_prose(row))

        start = next((at for at, row in enumerate(rows) if is_full(row)), 0)
        best, most = start, 0
        for at, row in enumerate(rows[:_TITLE_RECORDS]):
            after_break = at <= start or not is_full(rows[at - 1]) or row.line > rows[at - 1].line + 1
            known = self.known_names(row.fields)
            may_be_header = (after_break or (at == 1 and known > 1)) and sum(map(bool, row.fields)) >= min(width, 2)
            if may_be_header and known > most and not any(_is_number(above.fields[0]) for above in rows[:at]):
                best, most = at, known
        return best

    def is_header(self, top: list[str], body: list[list[str]]) -> bool | None:
        below = {cell for row in body for cell in row}
        if known := self.known_names([cell for cell in top if cell not in below]):
            recurs = any(cell in below and not _is_number(cell) for cell in top if cell)
            return None if recurs and known == 1 else True  # `u,v` above `v,w`
        votes = set()
        for at, cell in enumerate(top):
            column = [row[at] for row in body if at < len(row) and row[at].casefold() not in MISSING]
            if cell.casefold() not in MISSING and all(map(_is_number, column)) and (column or _is_number(cell)):
                votes.add(not _is_number(cell) and cell not in below)
            elif len(column) >= _ENOUGH_ROWS and all(re.search(r"[\d@]", value) for value in column):
                votes.add(not re.search(r"[\d@]", cell))  # `buyer` above `u17`, `u4` and more of their kind
        if not top[0] and top[1:] == [str(at) for at in range(len(top) - 1)]:
            return True  # pandas, for a frame whose columns have no names
        if votes == {False} or (not votes and below.intersection(filter(None, top))):
            return False
        # A name over numbers proves a header, unless it is alone and could be an id: `root,1` above `1,2`.
        return True if votes == {True} else None

    def commented_header(self, separator: str, top: _Row, width: int) -> list[str] | None:
        """Names in the comment just above the data, as in SNAP's files."""
        above = self.text.split("\n", top.line)[top.line - 1].lstrip(BLANKS) if top.line else ""
        if not above.startswith(self.marks):
            return None
        cells = next(split_records(above[1:].lstrip(" ") + "\n", separator)).fields or []
        enough = min(width, 2) if separator == SPACE else 1  # any sentence has blanks, and many have `to` or `from`
        return cells if len(cells) == width and self.known_names(cells) >= enough else None


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.fields) for row in rows)
    # In a short file, titles may outnumber the rows of the table.
    if len(rows[-1].fields) > 1 and all(len(row.fields) == 1 for row in rows[: counts[1]]):
        counts.pop(1, None)
    return max(counts, key=lambda width: (counts[width], width))


def _is_number(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


def _counts_up(numbers: list[str]) -> bool:
    return numbers in ([str(at + first) for at in range(len(numbers))] for first in (0, 1))


def _is_prose(row: _Row) -> bool:
    return not any(map(_is_number, row.fields[1:]))


def _is_title(line: list[str], first_row: list[str]) -> bool:
    return _is_number(first_row[0]) and not _is_number(line[0]) and line[0][:1].isalpha()


def _decimal_mark(rows: list[list[str]], separator: str) -> str | None:
    cells = {cell for row in rows for cell in row if not re.fullmatch(GROUPED, cell)}
    shown = [
        mark
        for mark, form in ((".", DOT_DECIMAL), (",", COMMA_DECIMAL))
        if any(re.fullmatch(form, cell) for cell in cells)
    ]
    return shown[0] if len(shown) == 1 else ";" if separator == ";" else None

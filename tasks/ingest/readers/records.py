"""Splitting delimited text in Python: slow, but it knows which fields were quoted, and which line is which."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

BLANKS = " \t\u00a0"
SPACE = " "  # as a separator: any run of blanks
COMMENT_MARKS = ("#", "%")
_UNCLOSED = re.compile(r'[ \t]*+"(?:[^"]|"")*+\Z')


class Record(NamedTuple):
    line: int  # from 0, within the text that was split
    text: str  # its first line
    fields: list[str] | None  # None where a quote is still open at the end; `text` is then all that is left


@cache
def _field_pattern(separator: str) -> re.Pattern[str]:
    stops = " \t" if separator == SPACE else re.escape(separator)
    pad = f"[{BLANKS.replace(separator, '')}]*+"
    end = r"[ \t]*+\n|[ \t]++" if separator == SPACE else rf"\n|{stops}"
    if separator == SPACE:
        pad = ""
    # A quote inside quotes is doubled, or follows a backslash as Spark writes it.
    return re.compile(rf'(?:{pad}"((?:[^"]|"")*+)"{pad}|{pad}"((?:[^"\\\n]|\\.)*+)"{pad}|([^{stops}\n]*+))({end})')


def split_records(text: str, separator: str, marks: tuple[str, ...] = ()) -> Iterator[Record]:
    """The records of `text`, which ends with a line end. Quotes mean nothing in a line that starts with a mark."""
    position = line = 0
    while position < len(text):
        end = text.index("\n", position)
        first = text[position:end]
        if '"' not in first or first.lstrip(BLANKS).startswith(marks):
            cells = re.split("[ \t]+", first.strip(BLANKS)) if separator == SPACE else first.split(separator)
            yield Record(line, first, [cell.strip(BLANKS) for cell in cells])
            position, line = end + 1, line + 1
            continue
        fields, stop = _split_quoted(text, position, separator)
        yield Record(line, text[position:] if fields is None else first, fields)
        position, line = stop, line + text.count("\n", position, stop)


def _split_quoted(text: str, position: int, separator: str) -> tuple[list[str] | None, int]:
    pattern, fields = _field_pattern(separator), []
    while separator == SPACE and text[position] in " \t":
        position += 1
    while match := pattern.match(text, position):
        doubled, escaped, bare, end = match.groups()
        if doubled is not None:
            fields.append(doubled.replace('""', '"'))
        elif escaped is not None:
            fields.append(re.sub(r'\\(["\\])', r"\1", escaped))
        elif bare.lstrip(BLANKS).startswith('"') and _UNCLOSED.match(text, position):
            break
        else:
            fields.append(bare.strip(BLANKS))
        position = match.end()
        if end.endswith("\n"):
            return fields, position
    return None, len(text)


def is_plain_comment(text: str, marks: tuple[str, ...]) -> bool:
    """`# like this`, or `####`. A mark that runs on into a word may be an id instead, such as a hashtag."""
    text = text.lstrip(BLANKS)
    return text.startswith(marks) and text[1:2] in ("", " ", text[0])

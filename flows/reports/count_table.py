"""The tables of the data report."""

from collections.abc import Iterable, Sequence
from typing import Any

from halograph.flows.reports import markdown

_MOST_ROWS = 20


def count_table(header: Sequence[str], rows: Iterable[Sequence[Any]], most: int | None = _MOST_ROWS) -> str:
    """Markdown, with commas in whole numbers, and only the first rows of a long one."""
    cells = [[f"{cell:,}" if type(cell) is int else cell for cell in row] for row in rows]
    shown = markdown.table(header, cells[:most])
    return shown + (f"\n\nAnd {len(cells) - most:,} more." if most and len(cells) > most else "")

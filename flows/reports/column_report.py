"""What the data report says of a table's feature columns."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from halograph.flows.reports.count_table import count_table
from halograph.storage.feature_rows import RELATION_COLUMN, EdgeTable, FeatureRows
from halograph.tasks.ingest.limits import MAX_CATEGORIES, MAX_TERMS
from halograph.tasks.ingest.names import is_identifier, listing

_HOLDS = {
    "hashed category": f"one of over {MAX_CATEGORIES:,} categories",
    "date": "a date",
    "text": "text, of up to {width:,} terms",
    "tags": "up to {width:,} tags",
    "embedding": "text, as {width:,} numbers from {model}",
}


def named_columns(rows: FeatureRows) -> list[dict[str, Any]]:
    return [column for column in rows.columns if column["name"] != RELATION_COLUMN]


def column_table(columns: list[dict[str, Any]], noun: str) -> str:
    def describe(column: dict[str, Any]) -> Sequence[Any]:
        if column["kind"] == "category":
            values = f"one of {listing(column['categories'], 3)}"
        elif column["kind"] in _HOLDS:
            values = _HOLDS[column["kind"]].format(**column)
        else:
            numbers = f"{column['width']:,} numbers" if column["kind"] == "list" else "a number"
            values = f"{numbers}, up to {column['largest']:g} in size"
        example = _place(column["gap_example"], noun) if column["gaps"] else ""
        return column["name"], values, column["gaps"], example

    columns = sorted(columns, key=lambda column: -column["gaps"])
    return count_table(("Column", "Holds", "Missing or infinite", "Example"), map(describe, columns))


def _place(name: Any, noun: str) -> str:
    """An edge is named by both of its ends."""
    return f"at {noun} {' to '.join(map(repr, name if isinstance(name, list) else [name]))}"


def column_warnings(rows: FeatureRows, report: dict[str, Any], *, with_gaps: bool = True) -> Iterator[str]:
    columns, key = named_columns(rows), rows.section
    if with_gaps and (gappy := [column["name"] for column in columns if column["gaps"]]):
        total = sum(column["gaps"] for column in columns)
        yield f"Missing or infinite feature values: {total:,}, in {listing(gappy)}. data.fill decides what they become."
    for column in columns:
        if alike := spelt_alike(column.get("categories", ())):
            yield f"In {column['name']!r}, {listing(alike)} are spelt almost alike, and count as different categories."
    if many := [column["name"] for column in columns if column["kind"] == "hashed category"]:
        as_text = "" if isinstance(rows, EdgeTable) else f"If that is free text, list it under {key}.text. "
        yield (
            f"Over {MAX_CATEGORIES:,} different values, so that the rare ones share their inputs: {listing(many)}. "
            f"{as_text}If it only names the {rows.noun}s, leave it out."
        )
    if cut := [column["name"] for column in columns if column["kind"] == "tags" and column["width"] == MAX_TERMS]:
        yield f"Some nodes have {MAX_TERMS} tags or more in {listing(cut)}, and keep the first {MAX_TERMS} by name."
    numbers = [column["name"] for column in columns if column["kind"] == "number" and column["largest"] > 1]
    if identifiers := [name for name in numbers if is_identifier(name)]:
        yield (
            f"Named like an identifier, but used as an amount: {listing(identifiers)}. Leave it out of "
            f"{key}.features, or list it under {key}.categories."
        )
    if constant := [name for name in report["constant"] if name != RELATION_COLUMN]:
        yield f"The same at every {rows.noun}, and so of no use as a feature: {listing(constant)}."


def spelt_alike(values: Iterable[Any]) -> list[Any]:
    """The first values that differ only in case, outer spaces, a full stop or Unicode form."""
    spellings: dict[str, list[Any]] = {}
    for value in values:
        spellings.setdefault(unicodedata.normalize("NFKC", str(value)).strip(" \t.").casefold(), []).append(value)
    return next((alike for alike in spellings.values() if len(alike) > 1), [])

"""One class a row, stored as its index among the sorted classes (int32), or -1."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest.ids import UNTYPED, type_name
from halograph.tasks.ingest.labels.column import LabelColumn, Labels, Piece, longest_list, unwrapped
from halograph.tasks.ingest.limits import MAX_CLASSES
from halograph.tasks.ingest.values import (
    MISSING,
    Origin,
    recode,
    to_text,
)

_FLOAT = re.compile(r"-?(0|[1-9]\d*)?([.,]\d+)?(?<=\d)([eE][-+]\d{1,2})?")


@dataclass(frozen=True)
class Classes:
    values: tuple[Any, ...]
    type: str  # an Arrow alias
    codes: dict[str, int]  # for each label's text; those that mean unlabelled are absent


def fits(column: LabelColumn) -> bool:
    return column.separator is None and all(longest_list(piece.values) <= 1 for piece in column.pieces)


def read(column: LabelColumn) -> Labels:
    pieces = [Piece(unwrapped(piece.values), piece.origin, piece.typed) for piece in column.pieces]
    classes, by_piece = encode(pieces, column)
    codes, size = np.concatenate(by_piece), len(classes.values)

    def count(some: NDArray[np.int32]) -> list[int]:
        return np.bincount(some, minlength=size).tolist()

    return Labels(codes, codes >= 0, -1, classes.values, classes.type, count)


def restore(graph: StoredGraph) -> pa.Array:
    codes = graph.labels()
    return pa.array(graph.classes, graph.label_type).take(pa.array(codes, mask=codes < 0))


def encode(pieces: Sequence[Piece], column: LabelColumn) -> tuple[Classes, list[NDArray[np.int32]]]:
    """The classes among flat values, and each piece as indices into them, with -1 for no class."""
    encoded = [_as_text(piece) for piece in pieces]
    texts = [each.dictionary.to_pylist() for each in encoded]
    types = set().union(*(type_name(piece.values, piece.typed) for piece in pieces))
    classes = _find_classes([text for some in texts for text in some], types, column.unlabelled, column.origin)
    pairs = zip(encoded, texts, strict=True)
    return classes, [recode(each, [classes.codes.get(text, -1) for text in some], -1) for each, some in pairs]


def _as_text(piece: Piece) -> pa.DictionaryArray:
    if pa.types.is_nested(piece.values.type):
        raise InputError(
            f"{piece.origin} holds {piece.values.type} values, but a label is a class or a list of classes. "
            f"Name another column in {piece.origin.key}.label."
        )
    encoded = to_text(piece.values, piece.origin).dictionary_encode()
    if len(encoded.dictionary) > MAX_CLASSES:  # refuse before reading on, naming fractions or else the count
        _find_classes(encoded.dictionary.to_pylist(), {UNTYPED}, (), piece.origin)
    return encoded


def _find_classes(texts: Sequence[str], types: set[str], unlabelled: Sequence[str | int], origin: Origin) -> Classes:
    """The classes, from the distinct texts of a column and the types that its files gave it."""
    skipped = {"", *map(str, unlabelled)}
    words = set(texts) - skipped
    present = {text for text in words if text.casefold() not in MISSING}
    values: dict[str, Any] = {text: text for text in words}
    kind = "string"
    if "string" not in types and all(_FLOAT.fullmatch(text) for text in present):
        numbers = {text: Decimal(text.replace(",", ".")) for text in present}
        fractions = sorted(text for text, number in numbers.items() if number != int(number))
        if fractions:
            raise InputError(
                f"{origin} holds fractional labels such as {fractions[0]}, but this job predicts classes. "
                f"To predict numbers, set task to node_regression. Or name another column in {origin.key}.label."
            )
        if all(abs(number) < 2**63 for number in numbers.values()):
            kind = min(types) if len(types) == 1 and types != {UNTYPED} else "int64"
            values = {text: int(number) for text, number in numbers.items() if str(int(number)) not in skipped}
            values = {text: float(value) if kind == "double" else value for text, value in values.items()}
    elif "double" in types and types <= {"double", "int64"}:
        raise InputError(f"{origin} holds an infinite label. Correct it, or make it null.")
    elif "string" not in types and {text.casefold() for text in present} <= {"true", "false"}:
        kind, values = "bool", {text: text.casefold() == "true" for text in present}
    classes = sorted(set(values.values()))
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{origin} has at least {len(classes):,} different labels, and the limit is {MAX_CLASSES:,}. "
            f"Name a column of classes in {origin.key}.label, or to predict numbers, set task to node_regression."
        )
    index = {value: code for code, value in enumerate(classes)}
    return Classes(tuple(classes), kind, {text: index[value] for text, value in values.items()})

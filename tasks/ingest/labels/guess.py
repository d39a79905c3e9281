"""Which readers a column's values suit, and with what settings. `halograph init` chooses the task by this."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names
from halograph.tasks.ingest.labels import read_labels
from halograph.tasks.ingest.labels.class_lists import list_separator
from halograph.tasks.ingest.labels.column import LabelColumn, Labels, Piece, unwrapped
from halograph.tasks.ingest.values import is_list, is_text

_NO_LABEL = ("unknown", "unlabelled", "unlabeled", "?", "\\n", "n/a", "#n/a", "<na>", "nan", "null")
_CLASS_NAME = re.compile(r".*(class|classes|category|type|code|group|cluster|community|segment)(id)?")
_FEW_CLASSES = 20


@dataclass(frozen=True)
class LabelGuess:
    kind: str  # the reader
    holds: str  # for people
    classes: int  # 0 for numbers
    settings: dict[str, Any] = field(default_factory=dict)  # of the table that has the column


def guess_labels(piece: Piece) -> list[LabelGuess]:
    """The ways to read the column that leave something to learn, the likeliest first."""
    values = unwrapped(piece.values)
    if is_list(values.type):
        return _as_lists(piece, {})
    texts = values.drop_null().unique().to_pylist() if is_text(values.type) else []
    blanks = sorted(text for text in texts if text.casefold() in _NO_LABEL)
    settings: dict[str, Any] = {"unlabelled": blanks} if blanks else {}
    numbers = _read(piece, "numbers", settings)
    if numbers is None:
        separator = list_separator(texts)
        lists = _as_lists(piece, settings | {"label_separator": separator}) if separator else []
        return lists + _as_classes(piece, settings)

    distinct = np.unique(numbers.values[numbers.labelled])
    if len(distinct) < 2:
        return []
    least, most = (f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}" for number in distinct[[0, -1]])
    amounts = [LabelGuess("numbers", f"numbers from {least} to {most}", 0, settings)]
    if distinct[:4].tolist() == [-1, 0, 1, 2]:  # -1, 0 and 1 alone may be three classes
        settings = {"unlabelled": [*blanks, -1]}
    classes = _as_classes(piece, settings)
    named_as_class = _CLASS_NAME.fullmatch(names.plain(piece.origin.column))
    return classes + amounts if named_as_class or not _look_like_amounts(distinct) else amounts + classes


def doubt_about_classes(classes: Sequence[Any], counts: Sequence[int], key: str, noun: str = "node") -> str | None:
    """A warning, if what a job reads as classes seems to be amounts or names. `key` is the labels' section."""
    if len(classes) <= _FEW_CLASSES // 2:
        return None
    if all(type(value) in (int, float) for value in classes) and _look_like_amounts(np.array(classes)):
        return (
            f"The labels are {len(classes):,} different numbers from {classes[0]:,} to {classes[-1]:,}, and each "
            f"counts as a class. If they are amounts, set task to {noun}_regression."
        )
    if are_too_many(len(classes), sum(counts)):
        return (
            f"Nearly every {noun} has a class of its own, such as {names.listing(classes[:2])}, so there is nothing to "
            f"learn. Name a column of classes in {key}.label."
        )
    return None


def _look_like_amounts(distinct: NDArray[Any]) -> bool:
    """Whether these rising whole numbers measure something. Codes for many classes count up from 0 or 1."""
    count_up = -1 <= distinct[0] <= 1 and distinct[-1] <= len(distinct)
    return len(distinct) > _FEW_CLASSES and not count_up


def are_too_many(classes: int, examples: int) -> bool:
    """Classes of fewer than two examples each, on average, are names or amounts."""
    return classes > max(examples // 2, 2)


def _as_classes(piece: Piece, settings: dict[str, Any]) -> list[LabelGuess]:
    labels = _read(piece, "classes", settings)
    if labels is None or len(labels.classes) < 2 or are_too_many(len(labels.classes), int(labels.labelled.sum())):
        return []
    return [LabelGuess("classes", f"{len(labels.classes):,} classes", len(labels.classes), settings)]


def _as_lists(piece: Piece, settings: dict[str, Any]) -> list[LabelGuess]:
    labels = _read(piece, "class_lists", settings)
    if labels is None or len(labels.classes) < 2:
        return []
    sizes = Counter(labels.count(labels.values[labels.labelled]))
    if sizes[1] > max(len(labels.classes) / 2, 2):  # free text, whose pieces seldom recur
        return []
    return [LabelGuess("class_lists", f"lists of {len(labels.classes):,} classes", len(labels.classes), settings)]


def _read(piece: Piece, kind: str, settings: dict[str, Any]) -> Labels | None:
    if pa.types.is_temporal(piece.values.type):
        return None
    column = LabelColumn([piece], piece.origin, tuple(settings.get("unlabelled", ())), settings.get("label_separator"))
    try:
        return read_labels(column, [kind])[1]
    except InputError:
        return None

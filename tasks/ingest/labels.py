"""Labels and splits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from halograph.storage.keys import mix
from halograph.tasks.ingest.ids import UNTYPED
from halograph.tasks.ingest.limits import MAX_CLASSES
from halograph.tasks.ingest.values import (
    MISSING,
    NotNumbers,
    Origin,
    is_list,
    is_text,
    to_numbers,
    to_text,
    without_gaps,
)

_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*MISSING, "unlabelled", "unlabeled"), NO_SPLIT),
}
_SPLIT_SALT = np.uint64(int.from_bytes(b"split", "little"))
_FLOAT = re.compile(r"-?(0|[1-9]\d*)?([.,]\d+)?(?<=\d)([eE][-+]\d{1,2})?")


@dataclass(frozen=True)
class Classes:
    values: tuple[Any, ...]
    type: str  # an Arrow alias
    codes: dict[str, int]  # for each label's text; those that mean unlabelled are absent


def one_a_node(values: pa.Array, origin: Origin) -> pa.Array:
    if is_list(values.type) and pc.max(pc.list_value_length(values)).as_py() in (None, 0, 1):
        values = pc.list_element(pc.if_else(pc.equal(pc.list_value_length(values), 0), None, values), 0)
    if pa.types.is_nested(values.type):
        raise InputError(
            f"{origin} holds {values.type} values, but a node has one class. Name another column in data.nodes.label."
        )
    return values


def label_text(values: pa.Array, origin: Origin) -> pa.DictionaryArray:
    encoded = to_text(values, origin).dictionary_encode()
    if len(encoded.dictionary) > MAX_CLASSES:
        find_classes(encoded.dictionary.to_pylist(), {UNTYPED}, (), origin)  # names fractions, or else the count
    return encoded


def find_classes(texts: Sequence[str], types: set[str], unlabelled: Sequence[str | int], origin: Origin) -> Classes:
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
                f"{origin} holds fractional labels such as {fractions[0]}, but Halograph predicts classes. "
                "Bin the values, or name another column in data.nodes.label."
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
            "Name a column of classes in data.nodes.label."
        )
    index = {value: code for code, value in enumerate(classes)}
    return Classes(tuple(classes), kind, {text: index[value] for text, value in values.items()})


def recode(encoded: pa.DictionaryArray, codes: Sequence[int], null: int) -> NDArray[np.int32]:
    """Each row's entry of `codes`, which follows the dictionary."""
    recoded: NDArray[np.int32] = np.array([*codes, null], np.int32)[encoded.indices.fill_null(-1).to_numpy()]
    return recoded


def read_splits(values: pa.Array, origin: Origin) -> NDArray[np.int8]:
    if pa.types.is_nested(values.type):
        raise InputError(f"{origin} holds {values.type} values, not splits. Name another column in data.nodes.split.")
    encoded = to_text(values, origin).dictionary_encode()
    codes = []
    for text in encoded.dictionary.to_pylist():
        if text.strip().casefold() not in _SPLITS:
            raise InputError(
                f"{origin} holds {text!r}, but a split is train, val, test or empty. Correct it, or set "
                "data.nodes.split to null to split by a hash of the id."
            )
        codes.append(_SPLITS[text.strip().casefold()])
    return recode(encoded, codes, NO_SPLIT).astype(np.int8)


def read_masks(masks: Sequence[tuple[pa.Array, Origin] | None], ids: pa.Array) -> NDArray[np.int8]:
    splits = np.zeros(len(ids), np.int8)
    for split, mask in zip((TRAIN, VAL, TEST), masks, strict=True):
        if mask is not None:
            members = np.nan_to_num(to_numbers(*mask)) != 0
            twice = np.flatnonzero(members & (splits != NO_SPLIT))
            if len(twice):
                raise InputError(f"{mask[1]} puts node {ids[twice[0]].as_py()!r} in a second split. Choose one.")
            splits[members] = split
    return splits


def read_times(values: pa.Array, origin: Origin) -> NDArray[np.float64]:
    """Numbers that sort as the times do, and NaN for none."""
    if is_text(values.type):
        try:
            return to_numbers(values, origin).astype(np.float64)
        except NotNumbers:
            values = _parse_times(without_gaps(values), origin)
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return to_numbers(values, origin).astype(np.float64)


def _parse_times(text: pa.Array, origin: Origin) -> pa.Array:
    """ISO 8601. A time without a zone is taken as UTC."""
    text = pc.replace_substring_regex(text, r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3")
    text = pc.replace_substring_regex(text, r"(\.\d{6})\d+| UTC$", r"\1")
    zoned = pc.match_substring_regex(text, r":.*(Z|[-+]\d\d(:?\d\d)?)$")
    try:
        local = pc.if_else(zoned, None, text).cast(pa.timestamp("us"))
        return pc.coalesce(pc.if_else(zoned, text, None).cast(pa.timestamp("us", "UTC")).cast(local.type), local)
    except pa.ArrowInvalid as error:
        value = re.search(r"'(.*?)'", str(error))
        raise InputError(
            f"{origin} holds {value[0] if value else 'a value'}, which is no number or ISO date, and the order of day "
            "and month cannot be guessed. Write dates as 2024-01-31 or 2024-01-31T09:30:00."
        ) from None


def split_by_hash(keys: NDArray[np.int64], shares: Sequence[float]) -> NDArray[np.int8]:
    """A node's split depends on its id alone, so new nodes move no old ones."""
    uniform = (mix(keys.view(np.uint64) ^ _SPLIT_SALT) >> np.uint64(11)) / 2.0**53
    return _cut(uniform, shares[0], 1 - shares[2])


def split_by_time(times: NDArray[np.float64], shares: Sequence[float]) -> NDArray[np.int8]:
    """Nodes of one time stay together, in the earlier split."""
    rising = np.sort(times)
    last = [rising[max(round(share * len(times)), 1) - 1] for share in (shares[0], 1 - shares[2])]
    return _cut(times, *last)


def _cut(values: NDArray[np.float64], last_train: float, last_val: float) -> NDArray[np.int8]:
    splits = np.full(len(values), TEST, np.int8)
    splits[values <= last_val] = VAL
    splits[values <= last_train] = TRAIN
    return splits

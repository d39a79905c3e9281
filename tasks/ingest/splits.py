"""Which labelled rows train, validate and test: by a column, by masks, by time, or by a hash of the id."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from halograph.storage.keys import mix
from halograph.tasks.ingest.values import (
    MISSING,
    NotNumbers,
    Origin,
    is_text,
    recode,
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


def read_splits(values: pa.Array, origin: Origin) -> NDArray[np.int8]:
    if pa.types.is_nested(values.type):
        raise InputError(f"{origin} holds {values.type} values, not splits. Name another column in {origin.key}.split.")
    encoded = to_text(values, origin).dictionary_encode()
    codes = []
    for text in encoded.dictionary.to_pylist():
        if text.strip().casefold() not in _SPLITS:
            raise InputError(
                f"{origin} holds {text!r}, but a split is train, val, test or empty. Correct it, or set "
                f"{origin.key}.split to null to split by a hash of the id."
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

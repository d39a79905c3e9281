"""Which labelled rows train, validate and test: by a column, by masks, by time, or by a hash of the id."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from halograph.storage.keys import mix
from halograph.tasks.ingest.labels.column import Labels
from halograph.tasks.ingest.values import (
    MISSING,
    Origin,
    recode,
    to_numbers,
    to_text,
)

_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*MISSING, "unlabelled", "unlabeled"), NO_SPLIT),
}
_LARGE_CLASS = 10_000  # a hash gives a larger class its share of even a 1% split
_SPLIT_SALT = np.uint64(int.from_bytes(b"split", "little"))


def read_splits(values: pa.Array, origin: Origin, advice: str | None = None) -> NDArray[np.int8]:
    """`advice` says what to do about a wrong value, where the rows are not nodes."""
    if pa.types.is_nested(values.type):
        advice = advice or f"Name another column in {origin.key}.split."
        raise InputError(f"{origin} holds {values.type} values, not splits. {advice}")
    advice = advice or f"Correct it, or set {origin.key}.split to null to split by a hash of the id."
    encoded = to_text(values, origin).dictionary_encode()
    codes = []
    for text in encoded.dictionary.to_pylist():
        if text.strip().casefold() not in _SPLITS:
            raise InputError(f"{origin} holds {text!r}, but a split is train, val, test or empty. {advice}")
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


def split_by_hash(keys: NDArray[np.int64], shares: Sequence[float]) -> NDArray[np.int8]:
    """A node's split depends on its id alone, so new nodes move no old ones."""
    return _cut(_draws(keys), shares[0], 1 - shares[2])


def _draws(keys: NDArray[np.int64]) -> NDArray[np.float64]:
    """Uniform between 0 and 1."""
    return (mix(keys.view(np.uint64) ^ _SPLIT_SALT) >> np.uint64(11)) / 2.0**53


def spread_small_classes(
    splits: NDArray[np.int8], keys: NDArray[np.int64], labels: Labels, shares: Sequence[float]
) -> None:
    """Change a split by hash so that each class has in each split one node, and half its share, at least.

    Only those nodes move that must. A node that trained last night and validates tonight flatters the champion, so a
    fresh draw within each class would do harm. A class too small for all splits fills training, then validation.
    """
    wanted = [(split, share) for split, share in zip((TRAIN, VAL, TEST), shares, strict=True) if share > 0]
    settled = np.zeros(len(splits), bool)  # nodes that a smaller class relies on, where a node has several classes
    for members in _class_members(labels):
        least = {split: max(int(share * len(members) / 2), 1) for split, share in wanted[: len(members)]}
        members = members[np.lexsort((_draws(keys[members]), ~settled[members]))]  # the settled first
        for split in least:
            while np.count_nonzero(splits[members] == split) < least[split]:
                groups = [(members[splits[members] == other], least.get(other, 0)) for other, _ in wanted]
                spare = [group[keep:][~settled[group[keep:]]] for group, keep in groups]
                most = max(spare, key=len)
                if not len(most):
                    break
                splits[most[-1]] = split
        for split, keep in least.items():
            settled[members[splits[members] == split][:keep]] = True


def _class_members(labels: Labels) -> Iterator[NDArray[np.intp]]:
    """The nodes of each class that chance could leave short, from the smallest class up."""
    sizes = np.array(labels.count(labels.values[labels.labelled]), np.int64)
    small = [int(code) for code in np.argsort(sizes, kind="stable") if 0 < sizes[code] <= _LARGE_CLASS]
    if labels.values.ndim > 1:  # a bit for each class
        yield from (np.flatnonzero(labels.values[:, code // 8] & (128 >> code % 8)) for code in small)
    elif small:
        nodes = np.flatnonzero(np.isin(labels.values, small))
        nodes = nodes[np.argsort(labels.values[nodes], kind="stable")]
        codes = labels.values[nodes]
        yield from (nodes[slice(*np.searchsorted(codes, np.array([code, code + 1], codes.dtype)))] for code in small)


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

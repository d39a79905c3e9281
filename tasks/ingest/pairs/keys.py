"""The keys of pairs and rows. Splits and random draws depend on them, so the rules here never change."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.feature_rows import EdgeTable
from halograph.storage.graph import NO_SPLIT, TEST
from halograph.storage.inputs.passes import with_spans
from halograph.storage.keys import GOLDEN, mix, node_keys
from halograph.storage.pairs import Pairs
from halograph.tasks.ingest.ids import run_starts
from halograph.tasks.ingest.pairs.rows import Rows

Keys = NDArray[np.int64]
_AT_ONCE = 1 << 16  # keeps the temporaries in the processor's cache


def joined(keys: Keys, values: NDArray[Any]) -> Keys:
    """A hash of each key and its value's bits."""
    bits, hashes = values.view(f"u{values.itemsize}"), np.empty(len(keys), np.uint64)
    for start in range(0, len(keys), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        hashes[some] = mix(mix(keys[some].view(np.uint64) + GOLDEN) ^ bits[some])
    return hashes.view(np.int64)


def pair_hashes(pairs: Pairs, keys: Keys, *, unordered: bool) -> Keys:
    """Of the two ends alone. `keys` are the nodes'."""
    first, second = keys[pairs.src], keys[pairs.dst]
    return joined(np.minimum(first, second), np.maximum(first, second)) if unordered else joined(first, second)


def link_hashes(pairs: Pairs, keys: Keys, relations: Sequence[Any], *, unordered: bool) -> Keys:
    hashes = pair_hashes(pairs, keys, unordered=unordered)
    return joined(hashes, _text_keys(relations)[pairs.relation]) if relations else hashes


def row_hashes(rows: Rows, keys: Keys, table: EdgeTable | None) -> Keys:
    """Of all that a row says but its label and split, so that a held-out label can change no draw."""
    hashes = link_hashes(rows.pairs, keys, rows.relations, unordered=False)
    if rows.times is not None:
        hashes = joined(hashes, _one_pattern(rows.times))
    if rows.weights is not None:
        hashes = joined(hashes, _one_pattern(rows.weights))
    if table and rows.columns.features:
        for piece, (start, stop) in enumerate(table.feature_pieces):
            hashes[start:stop] = _with_features(hashes[start:stop], table, piece, rows.columns.features)
    return hashes


def _with_features(hashes: Keys, table: EdgeTable, piece: int, names: Sequence[str]) -> Keys:
    raw = table.read_features(piece)
    for span, column in with_spans(table):
        for values in raw[:, span].T if column["name"] in names else ():
            if "categories" in column:  # by their text, as an index depends on the other rows
                by_index = np.append(_text_keys(column["categories"]), 0)
                hashes = joined(hashes, by_index[np.nan_to_num(values, nan=-1).astype(np.int64)])
            else:
                hashes = joined(hashes, _one_pattern(values))
    return hashes


def _one_pattern(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Zero and NaN each have several patterns of bits, and which one a file gives depends on its writer."""
    return np.where(np.isnan(values), np.nan, values + 0.0)


def _text_keys(values: Sequence[Any]) -> Keys:
    return node_keys(pa.array([str(value) for value in values], pa.string()))


def made_distinct(hashes: Keys, splits: NDArray[np.int8], labels: NDArray[Any] | None = None) -> Keys:
    """Rows with one hash are numbered: training rows first, so that no held-out row moves them, and then by label."""
    order = np.argsort(hashes)
    starts = run_starts(hashes[order])
    twins = order[~(starts & np.append(starts[1:], True))]
    if not len(twins):
        return hashes
    by_label = () if labels is None else labels[twins].reshape(len(twins), -1).T
    by_split = np.where(splits[twins] == NO_SPLIT, TEST + 1, splits[twins])
    twins = twins[np.lexsort((twins, *by_label, by_split, hashes[twins]))]
    places = np.arange(len(twins))
    numbers = places - np.maximum.accumulate(np.where(run_starts(hashes[twins]), places, 0))
    later, keys = twins[numbers > 0], hashes.copy()
    keys[later] = joined(hashes[later], numbers[numbers > 0])
    return keys

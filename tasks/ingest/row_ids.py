"""Stand-ins for the ids of a table that has none: a hash of what each row says, wherever it stands."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.keys import GOLDEN, mix, node_keys
from halograph.tasks.ingest.values import fits, is_list, is_numeric, is_text, without_gaps

Hashes = NDArray[np.uint64]
_DIGITS = 15  # that a float64 holds exactly
_NUMBER = rf"-?\d{{1,{_DIGITS}}}(\.\d+)?([eE][-+]?\d\d?)?"


def content_hashes(columns: Mapping[str, pa.Array]) -> pa.Array:
    """int64. Rows that are alike in all these columns get the same."""
    hashes = np.zeros(len(next(iter(columns.values()))), np.uint64)
    for name in sorted(columns):
        hashes = mix(mix(hashes + GOLDEN) ^ _hashes(columns[name]))
    return pa.array(hashes.view(np.int64))


def _hashes(values: pa.Array) -> Hashes:
    kind = values.type
    if pa.types.is_struct(kind):
        return content_hashes({str(at): each for at, each in enumerate(values.flatten())}).to_numpy().view(np.uint64)
    if is_list(kind):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(values)), lengths)
        places = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
        sums = np.zeros(len(values), np.uint64)
        np.add.at(sums, rows, mix(_hashes(values.flatten()) + (places + 1).astype(np.uint64) * GOLDEN))
        return sums
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        values = values.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False).cast(pa.int64())
    if is_numeric(values.type):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        hashes = np.where(np.isnan(numbers), 0, mix((numbers + 0.0).view(np.uint64) + GOLDEN))
        if pa.types.is_integer(values.type):  # a float would round 64-bit foreign keys together
            long = np.abs(numbers) >= 10**_DIGITS
            hashes[long] = node_keys(values.filter(long)).view(np.uint64)
        return hashes
    if not is_text(kind):
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.string())
    # A number counts by its value, as pandas writes 7 as `7.0` once any other row has a gap.
    text = without_gaps(values)
    is_number = fits(text, _NUMBER)
    is_word = pc.invert(is_number).fill_null(False).to_numpy(zero_copy_only=False)
    of_numbers = _hashes(pc.if_else(is_number, text, None).cast(pa.float64()))
    return np.where(is_word, node_keys(text.fill_null("")).view(np.uint64), of_numbers)

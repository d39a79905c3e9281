"""Stand-ins for the ids of a table that has none: a hash of what each row says, wherever it stands."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.keys import GOLDEN, mix, node_keys
from halograph.tasks.ingest.values import is_list, is_numeric, is_text

Hashes = NDArray[np.uint64]
_WHOLE_FLOAT = r"^(-?\d+)\.0+$"  # pandas writes a whole column so once any other row has a gap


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
        return np.where(np.isnan(numbers), 0, mix((numbers + 0.0).view(np.uint64) + GOLDEN))
    if not is_text(kind):
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.string())
    text = pc.replace_substring_regex(values.fill_null(""), _WHOLE_FLOAT, r"\1")
    return np.where(pc.equal(text, "").to_numpy(zero_copy_only=False), 0, node_keys(text).view(np.uint64))

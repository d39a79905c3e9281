"""A feature column of dates, as each node's day and second."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.inputs.dates import SECONDS_A_DAY
from halograph.tasks.ingest.times import Times, read_dates_or_numbers
from halograph.tasks.ingest.values import Origin, to_float32

_UNIX_SECONDS = (1e8, 1e11)  # from 1973 to the year 5138; each finer unit takes the next three powers of ten


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def read_dates(pieces: Sequence[tuple[pa.Array, Origin]], whole: Origin) -> NDArray[np.float32]:
    """[rows, 2]: the day since 1970 and the second of that day, in UTC. An endless date is a gap."""
    times, are_dates = read_dates_or_numbers(pieces, whole)
    times = np.where(np.isfinite(times), times, np.nan)
    seconds = times / 1e6 if are_dates or np.isnan(times).all() else _numbers_as_seconds(times, whole)
    return to_float32(np.column_stack(np.divmod(np.floor(seconds), SECONDS_A_DAY)))


def _numbers_as_seconds(numbers: Times, whole: Origin) -> Times:
    """Unix times in any unit, or dates such as 20240131."""
    typical = np.nanmedian(np.abs(numbers))
    for per_second in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS[0] <= typical / per_second < _UNIX_SECONDS[1]:
            return numbers / per_second
    if 1e7 <= typical < 1e8:
        written = pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.string())
        return _compact_dates(written, whole)
    raise InputError(
        f"{whole} holds numbers such as {typical:g}, which are neither Unix times nor dates such as 20240131. "
        "If they are years or counts of days, list the column under data.nodes.features instead of data.nodes.dates."
    )


def _compact_dates(written: pa.Array, whole: Origin) -> Times:
    dashed = pc.replace_substring_regex(written, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
    return read_dates_or_numbers([(dashed, whole)], whole)[0] / 1e6

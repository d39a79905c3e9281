"""Dates and times, however a column holds them, as numbers that sort as they do."""

import datetime
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.tasks.ingest.values import NotNumbers, Origin, first_where, is_text, to_numbers, without_gaps

Times = NDArray[np.float64]  # the column's own numbers, or microseconds since 1970; NaN for none

_SECOND, _DAY = 1e6, 86_400e6
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_YEAR_1900 = -2_208_988_800 * _SECOND
_MONTHS = "january february march april may june july august september october november december"
_FILLER = re.compile(r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|of|at")
_CLOCK = r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[AaPp][Mm]\b)?"
_PARTS = rf"^(?P<date>.*?)(?:[ T:]+{_CLOCK} ?(?P<zone>\D.*)?)?$"
_YEAR_LAST = r"^(\w{3} \w{3} +\d\d?) (\d\d:\S+(?: \S+)?) (\d{4})$"  # as C, Java and `date` print a time
_OFFSET = re.compile(r"(?:Z|UTC|GMT)?(?: ?([-+])(\d\d?):?(\d\d)?)?(?: ?[\[(].*[\])]| UTC)?")
_ADVICE = "Write dates as 2024-01-31 or 2024-01-31T09:30:00."


def read_times(pieces: Sequence[tuple[pa.Array, Origin]], whole: Origin) -> Times:
    """The pieces of one column, joined. A time without a zone is taken as UTC."""
    return read_dates_or_numbers(pieces, whole)[0]


def read_dates_or_numbers(pieces: Sequence[tuple[pa.Array, Origin]], whole: Origin) -> tuple[Times, bool]:
    """The same, and whether they are dates."""
    read = [_read_directly(values, origin) for values, origin in pieces]
    # The rest are read together, as a single 31/01 tells the order of day and month for the whole column.
    texts = [values.cast(pa.large_string()) for (values, _), done in zip(pieces, read, strict=True) if done is None]
    parsed = _parse(without_gaps(pa.concat_arrays(texts)), whole) if texts else np.empty(0)
    rest = iter(np.split(parsed, np.cumsum([len(text) for text in texts])))
    joined = [done or (next(rest), True) for done in read]
    kinds = {are_dates for times, are_dates in joined if not np.isnan(times).all()}
    if len(kinds) > 1:
        raise InputError(f"{whole} holds plain numbers in some places and dates in others. {_ADVICE}")
    return np.concatenate([times for times, _ in joined]), any(kinds)


def _read_directly(values: pa.Array, origin: Origin) -> tuple[Times, bool] | None:
    """The times and whether they are dates, or None for text that is neither numbers nor plain ISO 8601."""
    if is_text(values.type):
        try:
            return to_numbers(values, origin).astype(np.float64), False
        except NotNumbers:
            pass
        try:
            values.slice(0, 64).cast(pa.timestamp("us"))  # a cast that fails is slow, so most fail here
            values = values.cast(pa.timestamp("us"))
        except pa.ArrowInvalid:
            return None
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    if not pa.types.is_timestamp(values.type):
        return to_numbers(values, origin).astype(np.float64), False
    ticks = values.cast(pa.int64())
    times: Times = to_numbers(ticks, origin) * np.float64(_MICROSECONDS[values.type.unit])
    if values.type.unit == "ns":  # as floats they are rounded, and would not equal the same time in another unit
        whole, rest = np.divmod(ticks.fill_null(0).to_numpy(), 1000)
        times = np.where(np.isnan(times), np.nan, whole + rest / 1000)
    if values.type.unit == "ns" and ((times < _YEAR_1900) & (ticks.fill_null(0).to_numpy() % 1000 != 0)).any():
        raise InputError(
            f"{origin} holds {np.datetime64(int(np.nanmin(times)), 'us')}, which is what a date such as 9999-12-31 "
            "turns into when it is counted in nanoseconds. Export the column as dates or text, or in Parquet."
        )
    return times, True


def _parse(text: pa.Array, origin: Origin) -> Times:
    """Arrow splits each value. Only the distinct days and zones, which are few, are read in Python."""
    parts = pc.extract_regex(pc.replace_substring_regex(text, _YEAR_LAST, r"\1 \3 \2"), _PARTS)
    if (broken := first_where(text, pc.and_(parts.is_null(), text.is_valid()))) is not None:
        raise _no_date(broken, origin)
    date, hour, minute, second, half, zone = parts.flatten()
    hours, minutes, seconds = (_number(field) for field in (hour, minute, second))
    if (odd := first_where(text, (hours > 24) | (minutes > 59) | (seconds >= 61))) is not None:
        raise _no_date(odd, origin)
    half = pc.utf8_lower(half.fill_null("")).to_numpy(zero_copy_only=False)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm"))

    dates = date.dictionary_encode()
    days = np.array([*_days(dates.dictionary.to_pylist(), origin), np.nan])[dates.indices.fill_null(-1).to_numpy()]
    times: Times = days * _DAY + (hours * 3600 + minutes * 60 + seconds) * _SECOND
    for name in zone.drop_null().unique().to_pylist():
        rows = pc.equal(zone, name).fill_null(False).to_numpy(zero_copy_only=False) & np.isfinite(times)
        times[rows] = _in_utc(times[rows], name, origin)
    return times


def _number(field: pa.Array) -> NDArray[np.float64]:
    digits = pc.replace_substring(pc.if_else(pc.equal(field, ""), None, field), ",", ".")
    numbers: NDArray[np.float64] = digits.cast(pa.float64()).fill_null(0).to_numpy()
    return numbers


def _in_utc(local: Times, zone: str, origin: Origin) -> Times:
    if offset := _OFFSET.fullmatch(zone):
        minutes = 60 * int(offset[2] or 0) + int(offset[3] or 0)
        return local - (-minutes if offset[1] == "-" else minutes) * 60 * _SECOND
    try:
        stamps = pa.array(local.astype(np.int64)).cast(pa.timestamp("us"))
        zoned = pc.assume_timezone(stamps, zone, ambiguous="earliest", nonexistent="latest")
    except pa.ArrowException:
        raise InputError(f"{origin} has the unknown time zone {zone!r}. Write offsets, such as +02:00.") from None
    return zoned.cast(pa.int64()).to_numpy().astype(np.float64)


def _days(dates: list[str], origin: Origin) -> list[float]:
    """Days since 1970. `01/02/2024` is read in whichever order of day and month makes all the dates valid."""
    readings = [(_day(date, origin, day_first=True), _day(date, origin, day_first=False)) for date in dates]
    possible = []
    for order in (0, 1):
        days = [both[order] for both in readings]
        if None not in days and days not in possible:
            possible.append(days)
    if len(possible) == 1:
        return [day for day in possible[0] if day is not None]
    if possible:
        unclear = next(date for date, both in zip(dates, readings, strict=True) if both[0] != both[1])
        raise InputError(f"{origin} holds {unclear!r}, and no value shows whether day or month comes first. {_ADVICE}")
    if (None, None) in readings:
        raise _no_date(dates[readings.index((None, None))], origin)
    first, second = (next(d for d, both in zip(dates, readings, strict=True) if both[at] is None) for at in (1, 0))
    raise InputError(f"{origin} has the day first in {first!r}, but the month first in {second!r}. {_ADVICE}")


def _day(text: str, origin: Origin, *, day_first: bool) -> float | None:
    if text.casefold() in ("infinity", "-infinity"):  # PostgreSQL's open ends
        return float(text)
    tokens = [token for token in re.findall(r"[^\W\d_]+|\d+", text.casefold()) if not _FILLER.fullmatch(token)]
    words, numbers = [x for x in tokens if not x.isdigit()], [x for x in tokens if x.isdigit()]
    if len(numbers) == 1 and len(numbers[0]) == 8:
        numbers = [numbers[0][:4], numbers[0][4:6], numbers[0][6:]]
    years = [number for number in numbers if len(number) == 4]
    if not years and len(tokens) == 3 and len(numbers) >= 2 and len(numbers[-1]) == 2:
        raise InputError(f"{origin} holds {text!r}, whose year has only two digits. {_ADVICE}")
    if len(years) != 1 or len(words) > 1 or any(len(number) > 4 for number in numbers):
        return None
    rest = [int(number) for number in numbers if number not in years]
    if words == ["q"] and len(rest) == 1:
        rest = [3 * rest[0] - 2]
    elif words:
        months = [at for at, name in enumerate(_MONTHS.split(), 1) if len(words[0]) >= 3 and name.startswith(words[0])]
        rest = [months[0] if months else 0, *rest]
    elif day_first and numbers[0] not in years:
        rest.reverse()
    if len(rest) not in (1, 2):
        return None
    try:
        return (datetime.date(int(years[0]), rest[0], (*rest, 1)[1]) - datetime.date(1970, 1, 1)).days
    except ValueError:
        return None


def _no_date(value: str, origin: Origin) -> InputError:
    return InputError(f"{origin} holds {value[:80]!r}, which is no number or date that can be read. {_ADVICE}")

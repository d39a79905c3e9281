"""Which of a table's dates says when its rows came to exist, and which others a model may see."""

import re
import time
from dataclasses import dataclass, field

import numpy as np

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import looks_numeric
from halograph.tasks.ingest.dates import read_dates
from halograph.tasks.ingest.survey.column_kinds import DATES, kind_of
from halograph.tasks.ingest.survey.samples import Sample
from halograph.tasks.ingest.times import Times, read_dates_or_numbers

_DAY = 86_400  # seconds
_A_CHILDHOOD = 15 * 365  # days
_MOST_GAPS = 0.2
_UNLIKE = "holds numbers, and can be the time only once it is exported as dates, like the others"
_OWN = re.compile(r"time|timestamp|ts|date|datetime|day|(created|event|signup|signedup|joined|registered).*")
_NUMBERED = re.compile(r"time|timestamp|ts")
_BIRTH = re.compile(r"dob|.*(birth|born).*")
_PLANNED = re.compile(r".*(due|expir|planned|scheduled|promised|expected|estimated|deadline|until|renew).*")
_AFTERWARDS = re.compile(r"last.*|.*(updated|modified|deleted|closed|cancel|churn|ended|returned).*")


@dataclass(frozen=True)
class _Dates:
    name: str
    days: Times  # of the sampled rows, since 1970; or the column's own numbers, if they are no Unix times
    are_dates: bool  # to ingestion, which takes Unix times for plain numbers
    in_days: bool

    @property
    def gaps(self) -> float:
        return float(np.isnan(self.days).mean())

    def quantile(self, share: float) -> float:
        return float(np.nanquantile(self.days, share))


@dataclass
class TableTimes:
    own: str | None = None
    evidence: str = ""
    not_times: dict[str, str] = field(default_factory=dict)  # dates that stay features, each with the reason
    later: list[str] = field(default_factory=list)  # dates that are filled in afterwards, and so tell the future


def find_times(tables: dict[str, Sample]) -> dict[str, TableTimes]:
    """`tables` come without their keys. All of a job's times are dates, or else all are numbers."""
    dates = {table: _date_columns(sample) for table, sample in tables.items()}
    full = [each for found in dates.values() for each in found if each.gaps <= _MOST_GAPS]
    past = [each for each in full if each.in_days and not _is_ahead(each)]
    reasons = {table: {each.name: _why_no_time(each, past) for each in found} for table, found in dates.items()}
    possible = {table: [each for each in found if not reasons[table][each.name]] for table, found in dates.items()}
    are_dates = any(each.are_dates for found in possible.values() for each in found)
    result = {}
    for table, found in dates.items():
        alike = [each for each in possible[table] if each.are_dates == are_dates]
        own = max(alike, key=lambda each: _likeness(each, table), default=None)
        result[table] = times = TableTimes(own.name if own else None, _span(own) if own else "")
        for each in found:
            if each is not own and _tells_the_future(each, own, bool(past)):
                times.later.append(each.name)
            elif own is None:
                times.not_times[each.name] = reasons[table][each.name] or _UNLIKE
    return result


def _date_columns(sample: Sample) -> list[_Dates]:
    found = []
    for name in sample.free:
        values, origin = sample.values[name], sample.piece(name).origin
        in_days = kind_of(sample, name) == DATES
        if not in_days and not (_NUMBERED.fullmatch(names.plain(name)) and looks_numeric(values)):
            continue
        try:
            days, are_dates = read_dates_or_numbers([(values, origin)], origin)
            days = read_dates([(values, origin)], origin).astype(np.float64) @ [1, 1 / _DAY] if in_days else days
        except InputError:
            continue
        if np.isfinite(days).any():
            found.append(_Dates(name, days, are_dates, in_days))
    return found


def _is_ahead(dates: _Dates) -> bool:
    return dates.in_days and dates.quantile(0.9) > time.time() / _DAY + 1


def _is_planned(dates: _Dates, any_are_past: bool) -> bool:
    return bool(_PLANNED.fullmatch(names.plain(dates.name))) or (any_are_past and _is_ahead(dates))


def _why_no_time(dates: _Dates, past: list[_Dates]) -> str | None:
    plain = names.plain(dates.name)
    if dates.gaps > _MOST_GAPS:
        return f"is {dates.gaps:.0%} empty"
    if not _OWN.fullmatch(plain) and dates.in_days and past:
        lags = [max(each.quantile(share) for each in past) - dates.quantile(share) for share in (0.5, 1)]
        if min(lags) > _A_CHILDHOOD:
            return f"lies {lags[0] / 365:.0f} years before the other dates, as a birth date does"
    if _BIRTH.fullmatch(plain):
        return "is a birth date"
    if not _OWN.fullmatch(plain) and _is_planned(dates, bool(past)):
        return "is a planned date"
    return "is filled in later" if _AFTERWARDS.fullmatch(plain) else None


def _likeness(dates: _Dates, table: str) -> tuple[bool, bool, bool, float]:
    """Rows are mostly exported in the order in which they were made. Otherwise a row starts with its first date."""
    plain, present = names.plain(dates.name), dates.days[np.isfinite(dates.days)]
    is_in_order = len(present) > 20 and bool(np.mean(np.diff(present) >= 0) > 0.99)
    is_named = bool(_OWN.fullmatch(plain)) or plain.startswith(names.plain(table)[:4])  # as `ordered_at` in `orders`
    return not dates.gaps, is_in_order, is_named, -dates.quantile(0.5)


def _tells_the_future(dates: _Dates, own: _Dates | None, any_are_past: bool) -> bool:
    if _is_planned(dates, any_are_past):
        return False
    if own is None or own.in_days != dates.in_days:
        return any_are_past and bool(_AFTERWARDS.fullmatch(names.plain(dates.name)))
    return bool(np.count_nonzero(dates.days > own.days) > 0.05 * np.isfinite(dates.days).sum())


def _span(dates: _Dates) -> str:
    ends = (dates.quantile(0), dates.quantile(1))
    first, last = (str(np.datetime64(int(end // 1), "D")) if dates.in_days else f"{end:,g}" for end in ends)
    return f"from {first} to {last}" + (f"; the {dates.gaps:.1%} without one are never seen" if dates.gaps else "")

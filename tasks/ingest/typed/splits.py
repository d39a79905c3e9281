"""The splits of examples that have times."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from halograph.storage.schema import ALWAYS, NEVER, Moments
from halograph.tasks.ingest.splits import split_by_time
from halograph.tasks.ingest.typed.edges import Mask
from halograph.tasks.ingest.typed.job_keys import DATE_KEYS
from halograph.tasks.ingest.typed.moments import Clock
from halograph.tasks.ingest.typed.tables import Request

Splits = NDArray[np.int8]


def as_of(request: Request, clock: Clock) -> float:
    return clock.after_all_rows if request.as_of is None else clock.of_setting(request.as_of, "predict.as_of")


def example_moments(times: Moments, labelled: Mask, now: float, where: str, name_of: Callable[[int], str]) -> Moments:
    """An example that is only scored may lack a time, and is then scored as of `now`."""
    undated = ~np.isfinite(times)
    if len(lacking := np.flatnonzero(undated & labelled)):
        raise InputError(
            f"{len(lacking):,} labelled examples have no time in {where}, such as {name_of(int(lacking[0]))}. Each "
            "may see only its past, so give them a time, or remove them."
        )
    return np.where(undated, now, times + 0.0)


def timed_splits(
    request: Request, clock: Clock, moments: Moments, labelled: Mask, given: Splits | None, shares: Sequence[float]
) -> tuple[Splits, dict[str, Any]]:
    """By the `given` column, else at the job's dates, else by shares. With entries for the report."""
    splits, rule, lost = np.zeros(len(moments), np.int8), None, 0
    if given is not None and labelled.any():
        splits[labelled], rule, lost = given[labelled], "column", int(np.count_nonzero(given[~labelled]))
    elif labelled.any():
        rule, times = "time", moments[labelled]
        splits[labelled] = _at_dates(request, clock, times) if request.splits_at_dates else split_by_time(times, shares)
    report = {"split_by": rule, "unlabelled_in_split": lost, "not_chronological": _too_early(moments, splits)}
    in_splits = {name: splits == split for name, split in (("train", TRAIN), ("val", VAL), ("test", TEST))}
    return splits, report | {"times": {name: clock.describe(moments[rows]) for name, rows in in_splits.items()}}


def _at_dates(request: Request, clock: Clock, moments: Moments) -> Splits:
    given = {f"target.{key}": getattr(request.sources.target, key) for key in DATE_KEYS}
    val_from, test_from = (NEVER if value is None else clock.of_setting(value, key) for key, value in given.items())
    if NEVER > val_from >= test_from:
        raise InputError("target.val_from must be earlier than target.test_from. Correct one of them.")
    splits = np.full(len(moments), TRAIN, np.int8)
    splits[moments >= val_from] = VAL
    splits[moments >= test_from] = TEST
    return splits


def _too_early(moments: Moments, splits: Splits) -> int:
    """How many held-out examples come before one of an earlier split, whose label and past may tell their future."""
    count = 0
    for split in (VAL, TEST):
        latest = moments.max(where=(splits != NO_SPLIT) & (splits < split), initial=ALWAYS)
        count += int(np.count_nonzero((splits == split) & (moments < latest)))
    return count

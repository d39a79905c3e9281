"""How far each column has moved between two profiles.

Drift is the share of a column's values that would have to move to give it its earlier distribution again: the
Kolmogorov-Smirnov distance for numbers, and the total variation for categories. What two samples of one distribution
could differ by counts as none.

A table's newest rows have their hour and season, so they are held only to what the earlier rows ever had.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halograph.storage.data_profile import NEWEST, Categories, Columns, Distribution, Numbers, of_newest
from halograph.storage.quoting import shortened

# Over the samples' standard error. Chance exceeds it once in 10,000 comparisons: sqrt(ln(2 / 0.0001) / 2).
CHANCE = 2.23
ROUNDING = 1e-3  # numbers this close, for their size, are the same
# Years, days or seconds since 1970, and dates written as 20310524 are all large, and creep along by themselves.
# So numbers that are this large may move by this share of their size.
EARLIEST_TIME, TIME_PASSING = 1900.0, 0.05
ENOUGH_TO_MISS = 30  # values, whose vanishing is no accident however small their share was
FAR_SMALLER = 10  # a number this many times smaller than the usual least has changed its unit


@dataclass(frozen=True)
class Change:
    drift: float  # from 0 to 1
    then: str = ""
    now: str = ""
    part: str = ""  # of the column, such as a place in a list


def changes(then: Columns, now: Columns) -> dict[str, Change]:
    """For each column that both have, its largest change. Like the model, it takes `Age` for `age`."""
    today = {name.casefold(): parts for name, parts in now.items()} | now
    found = {}
    for name, before in then.items():
        after = today.get(name) or today.get(name.casefold()) or {}
        each = [
            Change(round(drift, 4), was, has, part)
            for part in before
            if part in after and not part.endswith(NEWEST)
            for drift, was, has in _differences(before[part], after[part])
        ]
        each += [
            Change(round(drift, 4), was, has, newest)
            for part in before
            if (newest := of_newest(part)) in before and newest in after
            for drift, was, has in _novelties(before[part], before[newest], after[newest])
        ]
        if after:
            found[name] = max(each, key=lambda change: change.drift, default=Change(0.0))
    return found


_Difference = tuple[float, str, str]  # the drift, and words for then and for now


def _differences(then: Distribution, now: Distribution) -> Iterator[_Difference]:
    """Those that chance does not explain."""
    if (distance := abs(then.gaps - now.gaps)) > _chance(then.rows, now.rows):
        yield distance, f"{then.gaps:.0%} missing", f"{now.gaps:.0%} missing"
    if isinstance(then, Numbers) and isinstance(now, Numbers):
        yield from _between_numbers(then, now)
    elif isinstance(then, Categories) and isinstance(now, Categories):
        yield from _between_categories(then, now)


def _novelties(whole: Distribution, newest: Distribution, now: Distribution) -> Iterator[_Difference]:
    """What today's newest rows have that neither all rows had then, nor the newest of those."""
    chance = _chance(newest.rows, now.rows)
    if (distance := now.gaps - max(whole.gaps, newest.gaps)) > chance:
        yield distance, f"{newest.gaps:.0%} missing", f"{now.gaps:.0%} missing"
    if isinstance(whole, Numbers) and isinstance(newest, Numbers) and isinstance(now, Numbers):
        if (distance := now.zeros - max(whole.zeros, newest.zeros)) > _chance(_present(newest), _present(now)):
            yield distance, f"{newest.zeros:.0%} zeros", f"{now.zeros:.0%} zeros"
        if whole.support and now.support:
            distance = _share_far_from(np.array(whole.quantiles + newest.quantiles), _quantiles(now))
            if distance > _chance(whole.support, now.support):
                yield distance, _in_words(whole), _in_words(now)
    elif isinstance(whole, Categories) and isinstance(newest, Categories) and isinstance(now, Categories):
        new = {name: x for name, x in now.shares.items() if name not in whole.shares and name not in newest.shares}
        if not whole.rarer and (distance := sum(new.values())) > _chance(_present(whole), _present(now)):
            named = [max(new, key=new.__getitem__)]
            words = _shares_in_words(whole, named), _shares_in_words(now, named)
            yield min(distance, 1.0), *(("its usual ones", f"{distance:.0%} others") if now.hashed else words)


def _share_far_from(usual: np.ndarray, values: np.ndarray) -> float:
    """Counters and dates pass their earlier range every night, but not by its whole length."""
    low, high = usual.min(), usual.max()
    margin = max(high - low, abs(high) * (TIME_PASSING if low >= EARLIEST_TIME else ROUNDING))
    least = max(low - margin, low / FAR_SMALLER) if low > 0 else low - margin
    return float(np.mean((values < least) | (values > high + margin)))


def _between_numbers(then: Numbers, now: Numbers) -> Iterator[_Difference]:
    if not now.support and then.support * min(now.rows / then.rows, 1) >= ENOUGH_TO_MISS:
        yield 1.0, _in_words(then), _in_words(now)
    if (distance := abs(then.zeros - now.zeros)) > _chance(_present(then), _present(now)):
        yield distance, f"{then.zeros:.0%} zeros", f"{now.zeros:.0%} zeros"
    if then.support and now.support:
        before, after = _quantiles(then), _quantiles(now)
        slack = TIME_PASSING if np.median(before) >= EARLIEST_TIME else ROUNDING
        distance = max(_share_above(before, after, slack), _share_above(after, before, slack))
        if distance > _chance(then.support, now.support):
            yield distance, _in_words(then), _in_words(now)


def _share_above(lower: np.ndarray, upper: np.ndarray, slack: float) -> float:
    """By how much `lower`'s distribution function exceeds `upper`'s at most, once `lower` has risen by `slack`."""
    reached = np.searchsorted(upper, lower + slack * np.abs(lower), side="right") / len(upper)
    return float(np.max(np.arange(1, len(lower) + 1) / len(lower) - reached))


def _between_categories(then: Categories, now: Categories) -> Iterator[_Difference]:
    if not (then.shares and now.shares):
        return

    def excess(first: Categories, second: Categories) -> dict[str, float]:
        """The least that it can be, as a category that is not listed may still be there."""
        return {name: max(share - second.shares.get(name, second.rarer), 0) for name, share in first.shares.items()}

    lost, gained = excess(then, now), excess(now, then)
    distance, sizes = max(sum(lost.values()), sum(gained.values())), (_present(then), _present(now))
    vanished = len(now.shares) == 1 and distance * min(sizes) >= ENOUGH_TO_MISS
    if vanished or distance > _chance(*sizes, CHANCE + _scatter(then, now)):
        named = list(dict.fromkeys(max(moved, key=moved.__getitem__) for moved in (lost, gained)))
        was, has = _shares_in_words(then, named), _shares_in_words(now, named)
        if then.hashed:
            was, has = "its usual ones", f"others for at least {distance:.0%} of them"
        yield 1.0 if vanished else min(distance, 1.0), was, has


def _scatter(then: Categories, now: Categories) -> float:
    """The standard errors that many categories add by chance: on average, 0.4 of the root of each one's share."""
    weight = _present(then) / (_present(then) + _present(now))
    names = {**then.shares, **now.shares}
    pooled = [weight * then.shares.get(name, 0) + (1 - weight) * now.shares.get(name, 0) for name in names]
    unlisted = max((1 - sum(x.shares.values())) / math.sqrt(x.rarer) if x.rarer else 0 for x in (then, now))
    return 0.4 * (sum(map(math.sqrt, pooled)) + unlisted - 1)


def _chance(first: float, second: float, errors: float = CHANCE) -> float:
    """The distance that samples of these sizes may have, if they are of one distribution."""
    return errors * math.sqrt(1 / first + 1 / second) if first and second else math.inf


def _present(profile: Distribution) -> float:
    return profile.rows * (1 - profile.gaps)


def _quantiles(profile: Numbers) -> np.ndarray:
    return np.repeat(profile.quantiles, profile.repeats)


def _in_words(profile: Numbers) -> str:
    if not profile.support:
        return "no values" if profile.gaps == 1 else "only zeros"
    values = _quantiles(profile)
    low, median, high = (f"{values[len(values) * twentieths // 20]:.6g}" for twentieths in (1, 10, 19))
    text = f"only {median}" if len(profile.quantiles) == 1 else f"median {median} (most from {low} to {high})"
    return text + (f" beside {profile.zeros:.0%} zeros" if profile.zeros >= 0.01 else "")


def _shares_in_words(profile: Categories, names: list[str]) -> str:
    def share(name: str) -> str:
        unknown = name not in profile.shares and profile.rarer
        return f"at most {profile.rarer:.1%}" if unknown else f"{profile.shares.get(name, 0):.0%}"

    return " and ".join(f"{share(name)} {shortened(name, 40)!r}" for name in names)

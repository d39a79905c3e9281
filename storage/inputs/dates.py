"""Dates as a trend, and as places in the year, the week and the day.

A raw date is two numbers, the day since 1970 and the second of that day. One float32 would round it to two minutes.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.inputs.numbers import NumberCode

DATE_WIDTH = 2
SECONDS_A_DAY = 86_400
_YEAR, _WEEK, _DAY = 365.2425, 7.0, 1.0


@dataclass(frozen=True)
class DateCode:
    """The trend's code, then a sine and a cosine for each cycle."""

    trend: NumberCode  # of days since 1970
    cycles: tuple[float, ...]  # in days

    @property
    def width(self) -> int:
        return self.trend.width + 2 * len(self.cycles)

    @classmethod
    def fit(cls, sample: NDArray[np.float32], bins: int, *, flags_gaps: bool) -> Self:
        seconds = sample[:, 1]
        has_clock = len(np.unique(seconds[np.isfinite(seconds)])) > 1
        cycles = (_YEAR, _WEEK, _DAY) if has_clock else (_YEAR, _WEEK)
        return cls(NumberCode.fit(_days(sample), bins, flags_gaps=flags_gaps), cycles)

    def encode(self, raw: NDArray[np.float32], fill: str) -> NDArray[np.float32]:
        """A gap is the mean date, in no part of any cycle, whatever `fill` is: a zero would mean 1970."""
        days = _days(raw)
        angles = 2 * np.pi * days[:, None] / np.array(self.cycles)
        waves = np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(len(raw), 2 * len(self.cycles))
        return np.hstack([self.trend.encode(days, "mean"), np.nan_to_num(waves)], dtype=np.float32)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(NumberCode.from_json(stored["trend"]), tuple(stored["cycles"]))


def _days(raw: NDArray[np.float32]) -> NDArray[np.float64]:
    return raw[:, 0].astype(np.float64) + raw[:, 1].astype(np.float64) / SECONDS_A_DAY

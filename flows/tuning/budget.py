"""How much searching one command may do."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from halograph.storage.settings.fields import require

DEFAULT_TRIALS, DEFAULT_MINUTES = 40, 30.0  # whichever comes first, where neither is given
MOST_MINUTES = 1e6
OVERDUE_SECONDS = 2.0
CLOSING_SHARE, CLOSING_SECONDS = 0.05, 10.0  # the lesser is left for ending the workers and delivering the records


class OutOfTime(BaseException):
    """No `Exception`, so that nothing takes it for a fault of the work that it interrupts."""


@dataclass(frozen=True)
class Budget:
    trials: int | None  # that the study is to have, with those of earlier commands
    minutes: float | None  # of this command
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, trials: int | None, minutes: float | None) -> Self:
        require(trials is None or trials >= 1, "--trials", trials, "at least 1")
        bounds = f"above 0 and at most {MOST_MINUTES:,.0f}"
        require(minutes is None or 0 < minutes <= MOST_MINUTES, "--minutes", minutes, bounds)
        return cls(DEFAULT_TRIALS, DEFAULT_MINUTES) if trials is None and minutes is None else cls(trials, minutes)

    def seconds_left(self) -> float:
        if self.minutes is None:
            return math.inf
        seconds = 60 * self.minutes
        return self.started + seconds - min(CLOSING_SHARE * seconds, CLOSING_SECONDS) - time.monotonic()

    def check(self) -> None:
        """Python drops an exception that a signal raises within a finaliser, and so may drop that of `enforced`."""
        if self.seconds_left() < -OVERDUE_SECONDS:
            raise OutOfTime

    def allows(self, trials: int) -> bool:
        """Whether the study may have that many."""
        return self.trials is None or trials <= self.trials

    def spent(self, trials: int) -> float:
        """The share that is gone once that many have ended."""
        of_time = (time.monotonic() - self.started) / (60 * self.minutes) if self.minutes else 0.0
        return min(max(of_time, trials / self.trials if self.trials else 0.0), 1.0)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises `OutOfTime` in the block, whatever it is doing or waiting for. For the main thread only."""
        if self.minutes is None:
            yield
            return
        if (seconds := self.seconds_left()) <= 0:
            raise OutOfTime

        def interrupt(*_: object) -> None:
            raise OutOfTime

        before = signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def __str__(self) -> str:
        limits = [f"{self.trials} trial{'s' * (self.trials != 1)} in all"] * (self.trials is not None)
        limits += [f"{self.minutes:g} minute{'s' * (self.minutes != 1)}"] if self.minutes else []
        return " or ".join(limits)

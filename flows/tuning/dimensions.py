"""The values that one setting may take, and how Optuna is told of them."""

from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def distribution(self) -> BaseDistribution:
        if self.whole:
            return IntDistribution(int(self.low), int(self.high), self.log)
        return FloatDistribution(self.low, self.high, self.log)

    def value_of(self, parameter: float) -> float:
        """Three digits are all that matter, and easier to read."""
        return parameter if self.whole else self._nearest(float(f"{parameter:.3g}"))

    def parameter_of(self, value: Any) -> float | None:
        """The job's own value may lie outside the range, or be no number."""
        return self._nearest(value) if isinstance(value, int | float) else None

    def _nearest(self, value: float) -> float:
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Choice:
    """Optuna gets a value's place in the list, as it cannot take every value that a setting can."""

    values: list[Any]

    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(range(len(self.values)))

    def value_of(self, parameter: int) -> Any:
        return self.values[parameter]

    def parameter_of(self, value: Any) -> int | None:
        return self.values.index(value) if value in self.values else None


Dimension = Range | Choice

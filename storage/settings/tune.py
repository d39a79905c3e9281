"""The `tune` section of a job file."""

import math
from dataclasses import dataclass
from typing import Any

from halograph.storage.settings.fields import require, setting


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    space: dict[str, Any] | None = setting(
        None,
        doc="Values to try for keys of `model` and `train`, in place of the usual ones: a list, as in "
        "`model.hidden: [64, 128]`, or a range, as in `train.lr: {low: 0.001, high: 0.1, log: true}`.",
        added=True,
    )
    fixed: tuple[str, ...] = setting((), doc="Keys that keep the job's own value, such as `model.type`.", added=True)

    def __post_init__(self) -> None:
        for key, values in self.values_by_key().items():
            usable = (isinstance(values, list) and len(values) > 0) or _is_range(values)
            expected = "a list of values, or a range such as {low: 0.001, high: 0.1, log: true}, above 0 with `log`"
            require(usable, f"tune.space.{key}", values, expected)
            require(key not in self.fixed, "tune.fixed", list(self.fixed), f"without {key}, which tune.space has")

    def values_by_key(self) -> dict[str, Any]:
        """By dotted key. `space` may also nest its keys, as `--set tune.space.train.lr=...` does."""
        found: dict[str, Any] = {}
        for key, values in (self.space or {}).items():
            is_section = "." not in key and isinstance(values, dict)
            found |= {f"{key}.{name}": inner for name, inner in values.items()} if is_section else {key: values}
        return found


def _is_range(values: Any) -> bool:
    if not isinstance(values, dict) or values.keys() - {"log"} != {"low", "high"}:
        return False
    low, high, log = values["low"], values["high"], values.get("log", False)
    numbers = all(type(end) in (int, float) and math.isfinite(end) for end in (low, high))
    return numbers and isinstance(log, bool) and low < high and (low > 0 or not log)

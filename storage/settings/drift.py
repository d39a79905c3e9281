"""The `drift` section of a job file."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from halograph.storage.settings.fields import require, setting


@dataclass(frozen=True, kw_only=True)
class DriftSettings:
    action: Literal["warn", "stop", "off"] = setting(
        "warn",
        doc="What happens when features or scores have [drifted](../guides/nightly.md#guarding-against-drift) from "
        "those that the model was trained with. `stop` publishes and promotes nothing.",
        added=True,
    )
    limit: float = setting(
        0.3, doc="The most drift that passes, as the share of a column's values that would have to move.", added=True
    )
    ignore: tuple[str, ...] = setting(
        (), doc="Columns that may drift, by name or pattern (`word_*`). `scores` stands for the scores.", added=True
    )

    def __post_init__(self) -> None:
        require(0 < self.limit < 1, "drift.limit", self.limit, "above 0 and below 1, such as 0.3")

    def ignores(self, column: str) -> bool:
        return any(column == pattern or fnmatchcase(column, pattern) for pattern in self.ignore)

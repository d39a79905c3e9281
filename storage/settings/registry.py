"""The `registry` section of a job file."""

import math
from dataclasses import dataclass
from typing import Literal

from halograph.storage.settings.fields import require, setting


@dataclass(frozen=True, kw_only=True)
class RegistrySettings:
    tolerance: float = setting(
        0.0, doc="How much worse than the champion's a new model's validation score may be for it to replace it."
    )
    unscorable_champion: Literal["keep", "replace"] = setting(
        "keep",
        doc="What becomes of a champion that is damaged, or cannot be scored on the run's data. `replace` gives its "
        "alias to the new model, without a comparison.",
        added=True,
    )
    weak_model: Literal["promote", "withhold"] = setting(
        "promote",
        doc="`withhold` keeps the alias from a model that [loses to a baseline or predicts nearly one value]"
        "(../guides/baselines.md#weak-models), even if there is no champion yet.",
        added=True,
    )

    def __post_init__(self) -> None:
        require(math.isfinite(self.tolerance), "registry.tolerance", self.tolerance, "a finite number")

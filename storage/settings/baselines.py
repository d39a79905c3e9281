"""The `baselines` section of a job file."""

from dataclasses import dataclass

from halograph.storage.settings.fields import require, setting

FEWEST_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class BaselinesSettings:
    trees: bool = setting(
        True, doc="Score boosted trees beside the model: on the table alone, and with neighbours.", added=True
    )
    rows: int = setting(
        50_000, doc="The most training nodes that the trees learn from. Beyond that, they take a sample.", added=True
    )

    def __post_init__(self) -> None:
        require(self.rows >= FEWEST_ROWS, "baselines.rows", self.rows, f"at least {FEWEST_ROWS}")

"""What a study hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Report:
    headings: Sequence[str]
    rows: list[Sequence[object]] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)  # a phrase for each target that was not met

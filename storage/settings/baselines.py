"""The `baselines` section of a job file."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BaselinesSettings:
    pass

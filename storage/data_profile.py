"""What a model's features and scores looked like when it was trained. It is stored beside the card."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from halograph.storage.files import read_json, write_json
from halograph.storage.formats import check_format, format_version

PROFILE = "data_profile.json"
NEWEST = "in the newest rows"


@dataclass(frozen=True)
class Numbers:
    """Zeros are kept apart, so that a change in the few other values of a sparse column still shows."""

    rows: int  # in the sample
    gaps: float  # the share of the values that are missing
    zeros: float  # the share of the others that are 0
    support: int  # how many rows the quantiles rest on
    quantiles: list[float]  # evenly spaced, of the values that are neither missing nor 0; each listed once
    repeats: list[int]  # how many quantiles have that value


@dataclass(frozen=True)
class Categories:
    rows: int
    gaps: float
    shares: dict[str, float]  # of the commonest, among the values that are not missing
    rarer: float  # the largest share of a category that is not listed
    hashed: bool = False  # the names are hashes of terms, which would mean nothing in a message


Distribution = Numbers | Categories
Columns = dict[str, dict[str, Distribution]]  # by column, and then by what was measured of it; "" for its values


def of_newest(part: str) -> str:
    """What a part of a column is called where it is measured on only the newest rows of a table with times."""
    return f"{part} {NEWEST}".strip()


@dataclass(frozen=True)
class DataProfile:
    features: Columns
    scores: Columns  # by column of the predictions

    def save(self, model: Path) -> None:
        write_json(model / PROFILE, {"format_version": format_version("data_profile"), **asdict(self)})

    @classmethod
    def open(cls, model: Path) -> Self | None:
        """None for a model of an earlier release."""
        if not (model / PROFILE).exists():
            return None
        stored = read_json(model / PROFILE)
        check_format("data_profile", stored, model / PROFILE)
        return cls(_columns(stored["features"]), _columns(stored["scores"]))


def _columns(stored: dict[str, dict[str, dict[str, Any]]]) -> Columns:
    def distribution(entry: dict[str, Any]) -> Distribution:
        return Categories(**entry) if "shares" in entry else Numbers(**entry)

    return {name: {part: distribution(entry) for part, entry in parts.items()} for name, parts in stored.items()}

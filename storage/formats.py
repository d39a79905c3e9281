"""The version of each stored format. A release reads every earlier version, and refuses a later one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError

# A stage's format goes by the stage's name. Those not listed are still at version 1.
VERSIONS = {
    # 2: labels may be numbers or lists, or have their own table; 3: text, tags, dates, hashed categories;
    # 4: pairs as examples, and edges with an identity; 5: types and times
    "ingest": 5,
    # 2: the kind of label, and what was fitted to the labels; 3: a projection, a head, known labels;
    # 4: learned vectors, edges' features, and the heads for links and edges; 5: types and times
    "model": 5,
    "transform": 2,  # columns may have codes; one that needs none of that is still written as version 1
    "checkpoint": 2,  # 2: shards of learned vectors
    "predictions": 1,
}


def format_version(name: str) -> int:
    return VERSIONS.get(name, 1)


def check_format(name: str, stored: Mapping[str, Any], where: Path | str) -> None:
    """Refuse what a later release wrote, rather than misread it."""
    if stored["format_version"] > format_version(name):
        raise InputError(
            f"{where} has format version {stored['format_version']}, and this release reads up to "
            f"{format_version(name)}. Upgrade Halograph."
        )

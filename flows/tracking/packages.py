"""A registered model's files, once they are on this machine. Nothing here needs MLflow."""

import re
from dataclasses import dataclass
from pathlib import Path

from halograph.storage.checksums import Damaged
from halograph.storage.errors import InputError
from halograph.storage.model import CARD, verify_package
from halograph.storage.secrets import without_secrets

CHAMPION = "champion"
PLAIN_MODEL = "data/model"  # within the MLflow model: the card and weights, which load without running any code


class Unusable(InputError):
    """MLflow has the version, but its files are not those of a sound model."""

    def __init__(self, name: str, version: str, reason: str) -> None:
        super().__init__(name, version, reason)
        self.name, self.version, self.reason = name, version, reason

    def __str__(self) -> str:
        return f"Version {self.version} of the model {self.name} cannot be used: {self.reason}. Use another version."


@dataclass(frozen=True)
class Registered:
    """A version of a registered model, downloaded."""

    name: str
    version: str
    folder: Path  # the card and weights
    code: Path  # the user's module, if it was stored with the model


def split_reference(reference: str) -> tuple[str, str | None, str | None]:
    """The name in `NAME@ALIAS` or `NAME/VERSION`, then the alias and the version, of which one is None."""
    match = re.fullmatch(r"([^@/]+)(?:@([\w-]+)|/(\d+))", reference)
    if match is None:
        raise InputError(f"The model is {reference!r}, but must be NAME@ALIAS or NAME/VERSION, as in cora@{CHAMPION}.")
    return match[1], match[2], match[3]


def open_package(root: Path, name: str, version: str, source: str) -> Registered:
    """Check the copy at `root` of the files that MLflow keeps at `source`."""
    try:
        verify_package(root)
    except Damaged as damage:
        file = without_secrets(f"{source}/{damage.path.relative_to(root)}")
        raise Unusable(name, version, f"{file} {damage.fault}") from damage
    if not (root / PLAIN_MODEL / CARD).exists():
        raise Unusable(name, version, "it was not made by Halograph")
    return Registered(name, version, root / PLAIN_MODEL, root / "code")

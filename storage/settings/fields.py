"""How a setting is declared: once, with the description that the docs and forms show."""

import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from typing import Any

from halograph.storage.errors import InputError

_BYTES = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b", re.IGNORECASE)


def setting(default: Any = MISSING, *, doc: str, path: bool = False, or_name: bool = False, added: bool = False) -> Any:
    """A dataclass field. One marked `path` is read relative to the file that sets it, and may hold `{date}`.

    With `or_name`, it is a path only if it starts with `.` or `~` or is a folder, and otherwise stays as written.
    Mark `added` each key that the first release lacked: see `identifying`.
    """
    return field(default=default, metadata={"description": doc, "path": path, "or_name": or_name, "added": added})


def key_of(name: str) -> str:
    """What a file calls a field. One that would be a Python keyword ends in an underscore here, as `from_` does."""
    return name.removesuffix("_")


def identifying(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass, for hashing.

    An added key counts only where a job sets it, so that stages and checkpoints keep their names across releases.
    """
    values = {each: getattr(settings, each.name) for each in fields(settings)}
    return {each.name: v for each, v in values.items() if not (each.metadata.get("added") and v == each.default)}


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise InputError(f"{key} is {value!r}, but must be {expected}.")


def parse_bytes(text: str) -> int | None:
    """The bytes in a size such as `2GB` or `512 MiB`, or None if the text is no size."""
    match = _BYTES.fullmatch(text.strip())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_rate(value: object) -> float:
    """The bytes a second in a rate such as `100Mbit`, or NaN."""
    return _quantity(value, {"kbit": 1e3 / 8, "mbit": 1e6 / 8, "gbit": 1e9 / 8})


def parse_seconds(value: object) -> float:
    """The seconds in a time such as `2ms`, or NaN."""
    return _quantity(value, {"us": 1e-6, "ms": 1e-3, "s": 1.0})


def _quantity(value: object, units: Mapping[str, float]) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)(?:/s)?", str(value).strip().lower())
    return float(match[1]) * units.get(match[2], math.nan) if match else math.nan


def size_text(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.{1 if size >= 10 * scale else 2}f} {unit}"

"""How a setting is declared: once, with the description that the docs and forms show."""

import re
from dataclasses import MISSING, field
from typing import Any

from halograph.storage.errors import InputError

_BYTES = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b", re.IGNORECASE)


def setting(default: Any = MISSING, *, doc: str, path: bool = False) -> Any:
    """A dataclass field. One marked `path` is read relative to the file that sets it, and may hold `{date}`."""
    return field(default=default, metadata={"description": doc, "path": path})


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


def size_text(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.{1 if size >= 10 * scale else 2}f} {unit}"

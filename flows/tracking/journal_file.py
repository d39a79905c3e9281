"""The journal on disk: one record a line, each with a checksum, so that damage costs only the record that it hits."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def append(path: Path, record: Record) -> None:
    # With the disk full, memory still holds the record. The leading newline closes a line that was cut short.
    with suppress(OSError), path.open("a", encoding="utf-8") as journal:
        journal.write(f"\n{json.dumps({**record, 'checksum': _checksum(record)})}")


def read(path: Path) -> tuple[list[Record], int]:
    """The sound records, and how many lines hold none."""
    parsed = [_parse(line) for line in path.read_bytes().split(b"\n") if line]
    return [record for record in parsed if record], parsed.count(None)


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line.decode("utf-8"))
    except ValueError:
        return None
    if not isinstance(record, dict) or not {"op", "number", "time"} <= record.keys():
        return None
    checksum = record.pop("checksum", None)  # release 0.1.0 wrote none
    return record if checksum in (None, _checksum(record)) else None


def _checksum(record: Record) -> int:
    return zlib.crc32(json.dumps(record).encode())

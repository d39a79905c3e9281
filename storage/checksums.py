"""Checksums, by which a stored file is known to be what was written. They guard against accidents, not forgery."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from halograph.storage.errors import RunError
from halograph.storage.files import read_json, write_json

CHECKSUMS = "checksums.json"
SEAL = "seal"  # the key under which a JSON record holds the checksum of its other keys
READERS = 4  # files read at once: enough to keep a disk or a network file system busy


class Damaged(RunError):
    """A stored file is not what was written. `fault` completes a sentence about it."""

    def __init__(self, path: Path, fault: str = "has changed since it was written") -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path} {self.fault}"


def checksums_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """By name within `folder`. XXH3 runs at the speed of memory, and releases the GIL."""

    def checksum(name: str) -> str:
        try:
            with (folder / name).open("rb", buffering=0) as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        except OSError as error:
            raise _unreadable(folder / name, error) from error

    names = list(names)
    with ThreadPoolExecutor(READERS) as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))


def verify(folder: Path, expected: Mapping[str, str]) -> None:
    """Raise `Damaged` for the first file whose content is not as expected."""
    for name, found in checksums_of(folder, expected).items():
        if found != expected[name]:
            raise Damaged(folder / name)


def write_sealed(path: Path, record: Mapping[str, Any]) -> None:
    as_read = json.loads(json.dumps(record))
    write_json(path, {**as_read, SEAL: _seal(as_read)})


def read_sealed(path: Path) -> dict[str, Any]:
    """The record, or `Damaged`. One without a seal, as the first release wrote them, is taken as it is."""
    try:
        record = read_json(path)
    except OSError as error:
        raise _unreadable(path, error) from error
    except ValueError as error:
        raise Damaged(path, "is no longer JSON") from error
    if not isinstance(record, dict) or (SEAL in record and record.pop(SEAL) != _seal(record)):
        raise Damaged(path)
    return record


def record_checksums(folder: Path, files: Iterable[Path]) -> None:
    """For a folder that is no stage, and so has no manifest to hold them."""
    names = sorted(str(path.relative_to(folder)) for path in files)
    write_sealed(folder / CHECKSUMS, {"checksums": checksums_of(folder, names)})


def verify_recorded(folder: Path) -> None:
    record = read_sealed(folder / CHECKSUMS)
    if "checksums" not in record:
        raise Damaged(folder / CHECKSUMS)
    verify(folder, record["checksums"])


def _seal(record: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, sort_keys=True).encode())


def _unreadable(path: Path, error: OSError) -> Damaged:
    return Damaged(path, "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})")

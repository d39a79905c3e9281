"""A folder of checkpoint files, each named by its epoch and checksum so that a damaged one is passed over."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from halograph.storage.files import replacing

KEPT = 2  # the newest, and one to fall back on


def write_checkpoint(folder: Path, epochs: int, content: bytes) -> None:
    path = folder / f"epoch-{epochs:08d}-{_checksum(content)}.safetensors"
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    # Whatever claims a later epoch was passed over as damaged when this run began.
    others = [other for other in _listed(folder) if other != path]
    earlier = [other for other in others if _epochs(other) < epochs]
    for other in set(others) - set(earlier[: KEPT - 1]):
        other.unlink()


def latest_checkpoint(folder: Path, warn: Callable[[str], None] = lambda message: None) -> Path | None:
    """The newest checkpoint that is whole. `warn` is told of each later one."""
    for path in _listed(folder):
        with suppress(OSError):
            if path.stem.endswith(_checksum(path.read_bytes())):
                return path
        warn(f"The checkpoint {path} is damaged, so training goes on from an earlier point.")
    return None


def _listed(folder: Path) -> list[Path]:
    return sorted(folder.glob("epoch-*.safetensors"), reverse=True)


def _epochs(path: Path) -> int:
    return int(path.name.split("-")[1])


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

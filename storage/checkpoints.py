"""A folder of checkpoint files, each named by its epoch and checksum so that a damaged one is passed over.

Learned vectors lie beside it in shards, one from each rank, which are named in the same way and which it lists.
"""

import hashlib
import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors

from halograph.storage.files import replacing, sync

KEPT = 2  # the newest, and one to fall back on
RECORD, SHARDS = "record", "shards"  # a checkpoint's metadata, and the list of its shards' names in that


def write_shard(folder: Path, epochs: int, write: Callable[[Path], None]) -> str:
    """Returns the name of the file that `write` has filled."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f"shard-{epochs:08d}-{uuid.uuid4().hex[:8]}.tmp"
    write(scratch)
    sync(scratch)
    return scratch.replace(folder / f"shard-{epochs:08d}-{_file_checksum(scratch)}.safetensors").name


def write_checkpoint(folder: Path, epochs: int, content: bytes) -> None:
    path = folder / f"epoch-{epochs:08d}-{_checksum(content)}.safetensors"
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    # Whatever claims a later epoch was passed over as damaged when this run began.
    others = [other for other in _listed(folder) if other != path]
    earlier = [other for other in others if epochs_in(other) < epochs]
    for other in set(others) - set(earlier[: KEPT - 1]):
        other.unlink()
    kept = {name for other in _listed(folder) for name in _shards(other)}
    for shard in folder.glob("shard-*"):
        if shard.name not in kept:
            shard.unlink()


def latest_checkpoint(folder: Path, warn: Callable[[str], None] = lambda message: None) -> Path | None:
    """The newest checkpoint that is whole. `warn` is told of each later one."""
    for path in _listed(folder):
        with suppress(OSError):
            files = [path, *map(path.with_name, _shards(path))]
            if all(file.stem.endswith(_file_checksum(file)) for file in files):
                return path
        warn(f"The checkpoint {path} is damaged, so training goes on from an earlier point.")
    return None


def _listed(folder: Path) -> list[Path]:
    return sorted(folder.glob("epoch-*.safetensors"), reverse=True)


def _shards(path: Path) -> list[str]:
    """Those that a checkpoint lists. A damaged one lists none, and fails by its own checksum."""
    try:
        with safetensors.safe_open(path, "np") as stored:
            return [Path(name).name or "-" for name in json.loads(stored.metadata()[RECORD])[SHARDS]]
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError):
        return []


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def epochs_in(path: Path) -> int:
    """How many had finished when this checkpoint was written."""
    return int(path.name.split("-")[1])


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

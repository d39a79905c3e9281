"""Stage folders: named by a hash of what they were made from, visible once whole, and verified before each use."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from halograph.storage.checksums import Damaged, checksums_of, read_sealed, verify, write_sealed
from halograph.storage.files import is_held, locked, read_json, sync
from halograph.storage.formats import check_format, format_version
from halograph.storage.settings.fields import identifying

MANIFEST = "manifest.json"
# Part of every stage's name since the first release. It never changes, so that stored stages keep their names.
_NAME_SALT = {"format_version": 1}


def fingerprint(value: Any) -> str:
    """A stable 128-bit hash of JSON values and dataclasses."""
    text = json.dumps(value, sort_keys=True, default=identifying)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = read_json(folder / MANIFEST)
    check_format(manifest["stage"], manifest, folder)
    return manifest


@dataclass(frozen=True)
class Stage:
    """A finished stage folder."""

    name: str
    key: str
    folder: Path
    manifest: dict[str, Any]
    reused: bool


class StageStore:
    """The stages of one workspace. Those handed out are safe from `remove` until the store is closed.

    `warn` is told of each stage that had to be made again because it was damaged.
    """

    def __init__(self, workspace: Path, warn: Callable[[str], None] = lambda message: None) -> None:
        self.root = workspace.absolute() / "stages"
        self._warn = warn
        self._leases = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._leases.close()

    def build(
        self,
        name: str,
        inputs: Mapping[str, Any],
        write: Callable[[Path], Mapping[str, Any]],
        stands: Callable[[Path], bool] = lambda folder: True,
    ) -> Stage:
        """Reuse the stage made from `inputs`, or call `write(folder)` and publish what it wrote.

        `inputs` holds all that decides the output: content fingerprints, settings and an algorithm version.
        `write` returns the manifest's own entries. Its folder is renamed afterwards, so it stores no absolute path.
        `stands` can reject a finished stage that depends on more than its inputs, as a measurement does.
        """
        key = fingerprint({**_NAME_SALT, **inputs})
        folder = self.root / name / key
        self._leases.enter_context(locked(self._lock(folder, "lease"), shared=True))
        with locked(self._lock(folder, "build")):
            reused = self._is_intact(folder) and stands(folder)
            if reused:
                (folder / MANIFEST).touch()  # the time of last use, which `halograph gc` goes by
            else:
                self._publish(folder, name, write)
        return Stage(name, key, folder, read_manifest(folder), reused)

    def folders(self) -> Iterator[Path]:
        """Every stage folder, those that a dead run left half written included."""
        return (folder for folder in sorted(self.root.glob("*/*")) if folder.is_dir())

    def in_use(self, folder: Path) -> bool:
        return is_held(self._lock(folder, "lease"))

    def remove(self, folder: Path) -> bool:
        """Delete a stage folder unless a run is using it, and say whether it went."""
        with locked(self._lock(folder, "lease"), wait=False) as free:
            if free:
                (folder / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
            return free

    def _lock(self, folder: Path, kind: str) -> Path:
        key = folder.name.partition(".")[0]
        return self.root.parent / "locks" / f"{folder.parent.name}-{key}.{kind}"

    def _is_intact(self, folder: Path) -> bool:
        if not folder.exists():
            return False
        try:
            verify_stage(folder)
        except Damaged as damage:
            self._warn(f"{damage}, so its stage is made again. If that happens often, check the disk.")
            return False
        return True

    def _publish(self, folder: Path, name: str, write: Callable[[Path], Mapping[str, Any]]) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Each attempt has its own draft, as Dask work from a killed run may still be writing into an older one.
        draft = folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}.draft")
        for stale in folder.parent.glob(f"{folder.name}*"):
            shutil.rmtree(stale, ignore_errors=True)
        draft.mkdir()
        try:
            entries = write(draft)
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            for path in files:
                sync(path)
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
            header = {"format_version": format_version(name), "stage": name}
            checksums = checksums_of(draft, sizes)
            write_sealed(draft / MANIFEST, {**header, **entries, "files": sizes, "checksums": checksums})
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def verify_stage(folder: Path) -> None:
    """Raise `Damaged` unless the manifest and every file that it lists are as they were written.

    The first release recorded only sizes. A stage of its making gets its checksums here, if the sizes are right.
    """
    manifest = read_sealed(folder / MANIFEST)
    if not {"format_version", "stage", "files"} <= manifest.keys():
        raise Damaged(folder / MANIFEST)
    check_format(manifest["stage"], manifest, folder)
    if "checksums" in manifest:
        verify(folder, manifest["checksums"])
        return
    checksums = checksums_of(folder, manifest["files"])
    for name, size in manifest["files"].items():
        if (folder / name).stat().st_size != size:
            raise Damaged(folder / name)
    write_sealed(folder / MANIFEST, {**manifest, "checksums": checksums})

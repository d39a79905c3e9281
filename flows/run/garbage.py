"""Frees what a workspace can make again and, on request, old runs' folders. MLflow's models are never touched."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from halograph.flows.run.workspace import OPEN, PREDICTIONS, Workspace
from halograph.storage.files import is_held, locked, remove_lock
from halograph.storage.stages import MANIFEST, StageStore

DAY = 86400


@dataclass(frozen=True)
class Garbage:
    kind: str
    path: str  # within the workspace
    bytes: int


def collect(
    workspace: Workspace, days: float, *, run_days: float | None = None, dry_run: bool = False
) -> list[Garbage]:
    """Remove what was last used more than `days` ago, and what dead runs left, unless a run holds it.

    With `run_days`, the folders of runs that ended longer ago than that go too.
    """
    store, found = StageStore(workspace.root), []
    old_runs = set() if run_days is None else _old_runs(workspace, time.time() - run_days * DAY)
    for kind, folder, lock in _candidates(workspace, store, time.time() - days * DAY, old_runs):
        size = _size(folder)
        if dry_run:
            gone = not (is_held(lock) if lock else store.in_use(folder))
        elif lock is None:
            gone = store.remove(folder)
        else:
            with locked(lock, wait=False) as gone:
                if gone:
                    shutil.rmtree(folder, ignore_errors=True)
        if gone:
            found.append(Garbage(kind, str(folder.relative_to(workspace.root)), size))
    for lock in () if dry_run else workspace.lock_files():
        remove_lock(lock)
    return found


def _candidates(
    workspace: Workspace, store: StageStore, cutoff: float, old_runs: set[Path]
) -> Iterator[tuple[str, Path, Path | None]]:
    """Each with the lock that a run holds while it needs the folder. The store looks after those of stages."""
    for folder in store.folders():
        if _modified(folder / MANIFEST) < cutoff:  # one that a dead run left half written has none
            yield "stage", folder, None
    for folder in sorted(workspace.checkpoints.glob("*/")):
        if _modified(folder) < cutoff:
            yield "checkpoints", folder, folder.with_suffix(".lock")
    for folder in sorted(workspace.studies.glob("*/")):
        if _modified(folder) < cutoff:
            yield "study", folder, workspace.study_lock(folder)
    for folder in sorted(workspace.runs.glob("*/")):
        if folder in old_runs:
            yield "run", folder, workspace.run_lock(folder)
        elif (folder / "scratch").exists():
            yield "scratch", folder / "scratch", workspace.run_lock(folder)
    # The tables of a graph that was passed in memory. No run holds a lock on them, but only its ingest reads them.
    for folder in sorted(workspace.root.glob(".graph-*")):
        if _modified(folder) < min(cutoff, time.time() - DAY):
            yield "scratch", folder, workspace.lock("gc")


def _old_runs(workspace: Workspace, cutoff: float) -> set[Path]:
    """Apart from those with records that MLflow has yet to receive, and each job's newest predictions."""
    folders = sorted(workspace.runs.glob("*/"))  # their names start with the time
    newest = {_job_name(folder): folder for folder in folders if (folder / PREDICTIONS).exists()}
    kept = {*newest.values(), *(folder for folder in folders if (folder / OPEN).exists())}
    return {folder for folder in folders if folder not in kept and _last_written(folder) < cutoff}


def _job_name(run: Path) -> str | None:
    try:
        return str(yaml.safe_load((run / "job.yaml").read_bytes())["name"])
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None


def _last_written(run: Path) -> float:
    """By its files, as the folder's own time changes when its scratch is removed."""
    return max((_modified(path) for path in run.glob("*") if path.is_file()), default=_modified(run))


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return float("-inf")


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a run is working there
                total += os.lstat(os.path.join(parent, name)).st_size
    return total

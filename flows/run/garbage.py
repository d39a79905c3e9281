"""Frees what a workspace can make again. Results are never touched: predictions, journals, and MLflow's models."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from halograph.flows.run.workspace import Workspace
from halograph.storage.files import locked
from halograph.storage.stages import MANIFEST, StageStore

DAY = 86400


@dataclass(frozen=True)
class Garbage:
    kind: str
    path: str  # within the workspace
    bytes: int


def collect(workspace: Workspace, days: float, *, dry_run: bool = False) -> list[Garbage]:
    """Remove what was last used more than `days` ago, and what dead runs left, unless a run holds it."""
    cutoff = time.time() - days * DAY
    store, found = StageStore(workspace.root), []
    for kind, folder, lock in _candidates(workspace, store, cutoff):
        size = _size(folder)
        if lock is None:
            gone = not store.in_use(folder) if dry_run else store.remove(folder)
        else:
            with locked(lock, wait=False) as gone:
                if gone and not dry_run:
                    shutil.rmtree(folder, ignore_errors=True)
        if gone:
            found.append(Garbage(kind, str(folder.relative_to(workspace.root)), size))
    return found


def _candidates(workspace: Workspace, store: StageStore, cutoff: float) -> Iterator[tuple[str, Path, Path | None]]:
    """Each with the lock that a run holds while it needs the folder. The store looks after those of stages."""
    for folder in store.folders():
        if _modified(folder / MANIFEST) < cutoff:  # one that a dead run left half written has none
            yield "stage", folder, None
    for folder in sorted(workspace.checkpoints.glob("*/")):
        if _modified(folder) < cutoff:
            yield "checkpoints", folder, folder.with_suffix(".lock")
    for folder in sorted(workspace.runs.glob("*/scratch")):
        yield "scratch", folder, workspace.run_lock(folder.parent)
    # The tables of a graph that was passed in memory. No run holds a lock on them, but only its ingest reads them.
    for folder in sorted(workspace.root.glob(".graph-*")):
        if _modified(folder) < min(cutoff, time.time() - DAY):
            yield "scratch", folder, workspace.lock("gc")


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

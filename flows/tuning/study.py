"""The trials of one job on one version of its data, as the workspace keeps them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from halograph.flows.run.workspace import Workspace
from halograph.storage.assignment import Metrics
from halograph.storage.checksums import Damaged, read_sealed, write_sealed
from halograph.storage.files import locked
from halograph.storage.formats import check_format, format_version

TRIALS = "trials.json"


@dataclass(frozen=True)
class Trial:
    number: int  # from 1, which has the job's own settings
    settings: dict[str, Any]  # by dotted key, over the job's own
    state: Literal["unfinished", "finished", "pruned", "failed"] = "unfinished"
    curve: list[float] = field(default_factory=list)  # each epoch's validation score, signed so that more is better
    val: Metrics = field(default_factory=dict)  # of its best epoch
    best_epoch: int | None = None  # counted from 1
    seconds: float = 0.0
    workers: list[str] = field(default_factory=list)
    ordering: str | None = None  # of the nodes, where timings chose it
    baselines: dict[str, Metrics] = field(default_factory=dict)  # the objective's own, on the same examples
    error: str | None = None
    mlflow_run_id: str | None = None


class Study:
    def __init__(self, folder: Path, trials: list[Trial]) -> None:
        self.folder, self.trials = folder, trials

    def ended(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state != "unfinished"]

    def ranking(self) -> list[Trial]:
        """Those that finished, the best first. Where scores tie the loss decides, as it does between epochs."""
        finished = [trial for trial in self.trials if trial.state == "finished"]
        return sorted(finished, key=lambda trial: (-max(trial.curve), trial.val.get("loss", 0.0)))

    def checkpoints(self, trial: Trial) -> Path:
        return self.folder / f"checkpoints-{trial.number}"

    def record(self, trial: Trial) -> None:
        """Add the next trial, or replace the one with this number."""
        self.trials[trial.number - 1 : trial.number] = [trial]
        stored = {"format_version": format_version("study"), "trials": list(map(asdict, self.trials))}
        write_sealed(self.folder / TRIALS, stored)
        if trial.state != "unfinished":
            shutil.rmtree(self.checkpoints(trial), ignore_errors=True)


@contextmanager
def open_study(workspace: Workspace, name: str, warn: Callable[[str], None]) -> Iterator[Study]:
    """The study as it was left, or a new one. One process has it at a time, and any other waits."""
    folder = workspace.studies / name
    with ExitStack() as stack:
        if not stack.enter_context(locked(workspace.study_lock(folder), wait=False)):
            warn("Another `halograph tune` is at work on the same job and data. This one waits for it, and goes on.")
            stack.enter_context(locked(workspace.study_lock(folder)))
        trials = _read(folder / TRIALS, warn)
        if not trials:
            shutil.rmtree(folder, ignore_errors=True)
        elif not any(trial.state == "finished" for trial in trials):  # what failed them all may have been mended
            trials = [Trial(trial.number, trial.settings) for trial in trials]
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()  # the time of last use, which `halograph gc` goes by
        yield Study(folder, trials)


def _read(path: Path, warn: Callable[[str], None]) -> list[Trial]:
    if not path.exists():
        return []
    try:
        stored = read_sealed(path)
        if not {"format_version", "trials"} <= stored.keys():
            raise Damaged(path)
    except Damaged as damage:
        warn(f"{damage}, so the search starts afresh.")
        return []
    check_format("study", stored, path)
    return [Trial(**trial) for trial in stored["trials"]]

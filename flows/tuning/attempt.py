"""One trial's training, in a thread of its own: a task in Prefect, and a nested run in MLflow."""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from halograph.flows.run.context import Run
from halograph.flows.run.lost_runs import open_record
from halograph.flows.run.prefect_task import run_as_task
from halograph.flows.tracking import records
from halograph.flows.tracking.journal import Tracker
from halograph.flows.tuning.search import Pruning
from halograph.flows.tuning.study import Trial
from halograph.storage.assignment import Assignment, Metrics
from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.errors import InputError, RunError
from halograph.storage.quoting import for_markdown
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.job import Job
from halograph.tasks.cluster.connection import Member
from halograph.tasks.cluster.launcher import Event
from halograph.trainer.objectives import objective_of
from halograph.trainer.requests import TrainTrial

STATUS = {"finished": "FINISHED", "pruned": "FINISHED", "failed": "FAILED", "unfinished": "KILLED"}  # in MLflow


@dataclass(frozen=True)
class Ready:
    """A trial that has its model card and its workers."""

    job: Job
    assignment: Assignment
    members: tuple[Member, ...]
    code_paths: tuple[str, ...]
    pruning: Pruning | None
    has_cluster: bool


class _Pruned(Exception):
    pass


class _Stopped(BaseException):
    """No `Exception`, so that Prefect shows the task as cancelled."""


class Attempt:
    """Its thread writes to its own tracker only. What the whole run should hear, it leaves in its attributes."""

    def __init__(self, run: Run, trial: Trial, ready: Ready | InputError) -> None:
        """`ready` is the reason, if the trial was refused."""
        self.members = ready.members if isinstance(ready, Ready) else ()
        self.has_cluster = not isinstance(ready, Ready) or ready.has_cluster  # or refusals would follow without end
        self.trial = Trial(trial.number, trial.settings, ordering=trial.ordering, seconds=trial.seconds)
        self.failure: Exception | None = None
        self.warnings: list[str] = []
        self._run, self._ready = run, ready

    def carry_out(self, stopping: threading.Event) -> None:
        """Afterwards `trial` says how it went. It is left unfinished if `stopping` is set meanwhile."""
        started, folder = time.monotonic(), self._run.workspace.new_run()
        with self._nested_run(folder) as tracker:
            try:
                with suppress(_Stopped):
                    run_as_task(f"trial {self.trial.number}", lambda: self._train(tracker, folder, stopping), None)
            except (InputError, RunError) as error:
                self.failure = error
                self.trial = replace(self.trial, state="failed", error=without_secrets(str(error)))
            seconds = round(self.trial.seconds + time.monotonic() - started, 3)
            self.trial = replace(self.trial, seconds=seconds, workers=[member.name for member in self.members])
        self.trial = replace(self.trial, mlflow_run_id=tracker.state["run_id"])

    def _train(self, tracker: Tracker, folder: Path, stopping: threading.Event) -> None:
        ready = self._ready
        if isinstance(ready, InputError):
            tracker.params(self.trial.settings)
            raise ready
        records.log_job(tracker, ready.job, folder)
        objective, checkpoints = objective_of(ready.assignment.card().target), ready.assignment.checkpoints

        def on_event(event: Event) -> None:
            if event["kind"] == "warning":
                self.warnings.append(event["message"])
            elif event["kind"] == "epoch":
                curves = {f"epoch/val_{name}": value for name, value in event["val"].items()}
                tracker.metrics({"loss": event["loss"], **curves}, step=event["epoch"] + 1)
                if val := event["val"]:
                    self._judge(event["epoch"], val, objective.selects_by(val).merit(val), ready.pruning)

        def check() -> None:
            if stopping.is_set():
                raise _Stopped

        launcher = replace(self._run.launcher(ready.code_paths, on_event), logs=folder / "logs", check=check)
        resume = checkpoints and latest_checkpoint(checkpoints, self.warnings.append)
        try:
            answer = launcher.run("trial", TrainTrial(replace(ready.assignment, resume=resume)), ready.members)[0]
        except _Pruned:
            self.trial = replace(self.trial, state="pruned")
        else:
            self.trial = replace(self.trial, state="finished", **answer)
        finally:
            shutil.rmtree(ready.assignment.model, ignore_errors=True)

    def _judge(self, epoch: int, val: Metrics, merit: float, pruning: Pruning | None) -> None:
        """A score stands for every epoch since the validation before it."""
        improves = not self.trial.curve or merit > max(self.trial.curve)
        if improves:
            self.trial = replace(self.trial, val=val, best_epoch=epoch + 1)
        gives_up = False
        for each in range(len(self.trial.curve), epoch + 1):
            self.trial.curve.append(merit)
            gives_up = pruning is not None and pruning.gives_up(each, merit)
        if gives_up and not improves:  # a score that stands for many epochs looks like a plateau
            raise _Pruned

    @contextmanager
    def _nested_run(self, folder: Path) -> Iterator[Tracker]:
        """Journalled like any run, so that the next run closes it if this process is killed."""
        run, number = self._run, self.trial.number
        tracker = Tracker(run.workspace, folder, run.tracker.state["uri"])
        parent = {"mlflow.parentRunId": parent_id} if (parent_id := run.tracker.state["run_id"]) else {}
        with open_record(run.workspace, folder, tracker), tracker:
            tracker.try_once()  # an outage must not hold up each trial; the next run delivers what is left
            tracker.start(run.job.name, f"trial {number}", {"command": "tune", "trial": str(number), **parent})
            try:
                yield tracker
            finally:
                self._record_the_end(tracker)

    def _record_the_end(self, tracker: Tracker) -> None:
        trial = self.trial
        tracker.tags({"state": trial.state})
        if trial.best_epoch and trial.state != "failed":
            scores = {f"val_{name}": value for name, value in trial.val.items()}
            tracker.metrics(scores | {"best_epoch": trial.best_epoch, "epochs": len(trial.curve)})
        if trial.error:
            records.log_text(tracker, "error", trial.error)
            records.describe(tracker, for_markdown(trial.error))
        tracker.end(STATUS[trial.state])

"""One run of a flow: its cluster, stores and records, opened and closed so that its status is always true."""

import concurrent.futures
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from distributed import KilledWorker
from prefect.logging import get_run_logger
from prefect.runtime import flow_run
from prefect.states import State

from halograph.flows.reports import presentation
from halograph.flows.reports.artifacts import Artifacts
from halograph.flows.run import results
from halograph.flows.run.lost_runs import close_lost_runs, open_record
from halograph.flows.run.prefect_task import run_as_task
from halograph.flows.run.request import CALLER, Caller, Request
from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking import records
from halograph.flows.tracking.journal import Tracker
from halograph.flows.tracking.registry import Verdict
from halograph.storage.errors import RunError
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site
from halograph.storage.stages import StageStore
from halograph.tasks.cluster.connection import Cluster, RanksLost, open_cluster
from halograph.tasks.cluster.launcher import Event, Launcher

T = TypeVar("T")

RESERVE_BYTES = 8 << 20  # held on disk during a run, so that one which fills the disk can still record its failure


@dataclass
class Run:
    job: Job
    site: Site
    workspace: Workspace
    folder: Path
    tracker: Tracker
    caller: Caller
    artifacts: Artifacts
    store: StageStore
    job_folder: Path
    cluster: Cluster = field(init=False)
    code_paths: list[str] = field(default_factory=list)  # where a user's model may be imported from
    result: dict[str, Any] = field(default_factory=lambda: {"graph": {}, "stages": {}})
    verdict: Verdict | None = None  # set once there is a model to register
    _last_task: State[Any] | None = None
    _epochs_logged: int = 0
    _warnings: list[str] = field(default_factory=list)

    @property
    def launcher(self) -> Launcher:
        logs = self.folder / "logs"
        return Launcher(self.cluster, logs, self.job.train.timeout, tuple(self.code_paths), self._on_event)

    @property
    def decisions(self) -> Path:
        """What the ranks' caches decided while training, a line each."""
        return self.folder / "cache-decisions.txt"

    def stage(self, name: str, work: Callable[[], T]) -> T:
        """Do a stage's work as one Prefect task, and tell everyone how it went."""
        self.caller.display.stage_started(name)
        self._mark(name, "start")
        start, outcome = time.monotonic(), "failed"
        try:
            value, self._last_task = run_as_task(name, _explaining_dask()(work), self._last_task)
            outcome = "reused" if getattr(value, "reused", False) else "done"
        finally:
            seconds = time.monotonic() - start
            self._mark(name, "end")
            self.caller.display.stage_ended(name, seconds, outcome)
        self.result["stages"][name] = {"reused": outcome == "reused", "seconds": round(seconds, 3)}
        self.tracker.metrics({f"stage/{name}_seconds": seconds, f"stage/{name}_reused": outcome == "reused"})
        return value

    def attempts(self) -> Iterator[AbstractContextManager[None]]:
        """One attempt, and a bounded number more for as long as each ends with ranks that died or stuck."""
        limit, lost = self.job.train.restarts, list[RanksLost]()

        @contextmanager
        def attempt() -> Iterator[None]:
            try:
                yield
            except RanksLost as error:
                if len(lost) == limit:
                    raise
                lost.append(error)

        for number in range(limit + 1):
            yield attempt()
            if len(lost) == number:
                return
            try:
                self.cluster.survey()
                self.cluster.check()
            except Exception as further:
                raise RunError(f"{lost[-1]}\n{further}") from lost[-1]
            names = ", ".join(member.name for member in self.cluster.members)
            self.warn(f"{lost[-1]}\nRestarting on {names} ({len(lost)} of at most {limit}).")
            self.tracker.metrics({"restarts": len(lost)}, step=len(lost))

    def warn(self, message: str) -> None:
        if message not in self._warnings:  # every rank may say the same
            self._warnings.append(message)
            self.caller.display.warn(message)
            get_run_logger().warning(message)
            self.tracker.tags({"warnings": "\n".join(self._warnings)[: records.TAG_LENGTH]})
            self.result["warnings"] = self._warnings

    def _on_event(self, event: Event) -> None:
        match event["kind"]:
            case "warning":
                self.warn(event["message"])
            case "decision":
                text = f"Step {event['step']}, rank {event['rank']}: {event['message']}"
                get_run_logger().info(text)
                with suppress(OSError), self.decisions.open("a", encoding="utf-8") as log:
                    print(text, file=log)
            case "resume":
                self.tracker.tags({"resumed_from": event["checkpoint"]})
            case "step":
                self._show_progress(event["epochs"], None)
            case "epoch":
                done = event["epoch"] + 1
                self._show_progress(done, results.epoch_note(event, self.job.train.epochs))
                if done > self._epochs_logged:  # restarted ranks tell their history again
                    self._epochs_logged = done
                    self.tracker.metrics(results.epoch_metrics(event), step=event["epoch"])

    def _show_progress(self, epochs: float, note: str | None) -> None:
        self.caller.display.trained(epochs, self.job.train.epochs, note)
        self.artifacts.progress(epochs / self.job.train.epochs, note)

    def _mark(self, stage: str, event: str) -> None:
        """A timeline that outside monitors can follow."""
        with suppress(OSError), (self.folder / "stages.jsonl").open("a") as timeline:
            print(json.dumps({"stage": stage, "event": event, "time": time.time()}), file=timeline)


@contextmanager
def open_run(command: str, request: Request) -> Iterator[Run]:
    """Within a flow. `result` is complete only after the block, when MLflow has had its say."""
    job = request.load_job()
    with closing(Artifacts(job.name)) as artifacts:
        with _tracked_run(command, request, job, artifacts) as run:
            yield run
        _add_mlflow_outcome(run)
        presentation.show_result(run)


@contextmanager
def _tracked_run(command: str, request: Request, job: Job, artifacts: Artifacts) -> Iterator[Run]:
    site, caller = request.load_site(), CALLER.get() or Caller()
    workspace = Workspace.create(site)
    folder = workspace.new_run()
    tracker = Tracker(workspace, folder, site.tracking_uri or workspace.tracking_uri)
    with open_record(workspace, folder, tracker), tracker, StageStore(workspace.root) as store:
        run = Run(job, site, workspace, folder, tracker, caller, artifacts, store, Path(request.job).parent)
        tags = {"command": command, "prefect.flow_run_id": str(flow_run.id), **caller.tags}
        tracker.start(job.name, flow_run.name or folder.name, tags)
        try:
            records.log_job(tracker, job, folder)
            for warning in close_lost_runs(workspace):
                run.warn(warning)
            with _explaining_dask(), ExitStack() as stack:
                stack.callback(shutil.rmtree, folder / "scratch", ignore_errors=True)
                _reserve(folder / "scratch" / "reserve")
                run.cluster = stack.enter_context(open_cluster(site, folder / "logs"))
                run.cluster.check()
                records.log_workers(tracker, run.cluster.members, folder)
                yield run
        except BaseException as error:
            cancelled = not isinstance(error, Exception)  # Ctrl-C, or the signal by which Prefect cancels
            tracker.tags({"error": (str(error) or type(error).__name__)[: records.TAG_LENGTH]})
            tracker.end("KILLED" if cancelled else "FAILED")
            if cancelled:
                tracker.try_once()
            raise
        tracker.end("FINISHED")
        if run.verdict:  # only now, so that a run which is cut short at any point moves no champion
            tracker.register(job.name, run.verdict)


def _reserve(path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as handle:
        os.posix_fallocate(handle.fileno(), 0, RESERVE_BYTES)


def _add_mlflow_outcome(run: Run) -> None:
    state = run.tracker.state
    run.result["mlflow"] = {"tracking_uri": records.without_password(state["uri"]), "run_id": state["run_id"]}
    if "model" in state:
        run.result["model"] = state["model"]
    for message in run.tracker.rejected:
        run.warn(f"MLflow refused a record: {message}")
    if run.tracker.problem:
        run.warn(
            f"MLflow has not taken all of this run's records ({run.tracker.problem}). "
            "They are kept in the workspace, and the next run delivers them."
        )


@contextmanager
def _explaining_dask() -> Iterator[None]:
    """Dask's ways of saying that its workers are gone, in a user's terms."""
    try:
        yield
    except KilledWorker as error:
        raise RunError("Every worker that took up one task died of it. Did they run out of memory?") from error
    except concurrent.futures.CancelledError as error:
        raise RunError("The last worker, or the Dask scheduler, has gone away.") from error

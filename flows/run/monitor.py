"""Tells the terminal, Prefect and MLflow how a run is going, and keeps count of its stages and warnings."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from distributed import KilledWorker
from prefect.logging import get_run_logger
from prefect.states import State

from halograph.flows.reports.artifacts import Artifacts
from halograph.flows.reports.epochs import epoch_metrics, epoch_note
from halograph.flows.reports.terminal import Display
from halograph.flows.run.prefect_task import run_as_task
from halograph.flows.run.prefect_watch import Watch
from halograph.flows.run.result import StageOutcome
from halograph.flows.tracking import records
from halograph.flows.tracking.journal import Tracker
from halograph.storage.errors import RunError
from halograph.storage.quoting import for_terminal
from halograph.storage.secrets import without_secrets
from halograph.tasks.cluster.launcher import Event
from halograph.trainer.objectives.base import Objective

T = TypeVar("T")

# The first epochs and the last each get a line in the logs, and those between one every few seconds.
FIRST_EPOCHS, LINE_SECONDS = 10, 5.0
SILENT_SECONDS = 30.0


class Monitor:
    def __init__(self, folder: Path, tracker: Tracker, artifacts: Artifacts, display: Display, watch: Watch) -> None:
        self.stages: dict[str, StageOutcome] = {}
        self.warnings: list[str] = []
        self.decisions = folder / "cache-decisions.txt"  # what the ranks' caches decided while training, a line each
        self._timeline = folder / "stages.jsonl"  # for outside monitors to follow
        self._tracker, self._artifacts, self._display = tracker, artifacts, display
        self._watch = watch
        self._last_task: State[Any] | None = None
        self._epochs_logged, self._line_at = 0, 0.0

    def stage(self, name: str, work: Callable[[], T]) -> T:
        """Do a stage's work as one Prefect task, and tell everyone how it went."""
        self._watch.check()
        self._display.stage_started(name)
        self._mark(name, "start")
        start, outcome = time.monotonic(), "stopped"
        try:
            value, self._last_task = run_as_task(name, explaining_dask()(work), self._last_task)
            outcome = "reused" if getattr(value, "reused", False) else "done"
        except Exception:
            outcome = "failed"
            raise
        finally:
            seconds = time.monotonic() - start
            self._mark(name, "end")
            self._display.stage_ended(name, seconds, outcome)
            get_run_logger().info(f"{name}: {outcome}, after {seconds:.1f} s")
        self.stages[name] = StageOutcome(outcome == "reused", round(seconds, 3))
        self._tracker.metrics({f"stage/{name}_seconds": seconds, f"stage/{name}_reused": outcome == "reused"})
        return value

    def warn(self, message: str) -> None:
        message = without_secrets(message)
        if message not in self.warnings:  # every rank may say the same
            self.warnings.append(message)
            self._display.warn(message)
            get_run_logger().warning(for_terminal(message))
            records.log_text(self._tracker, "warnings", "\n".join(self.warnings))

    def tell(self, line: str) -> None:
        """News that is no warning."""
        self._line_at = time.monotonic()
        self._display.tell(line)
        get_run_logger().info(for_terminal(line))

    def progress(self, share: float, note: str) -> None:
        """Of work that is no stage. The logs get the note after a long silence."""
        self._watch.check()
        self._show_progress(share, 1, note)
        if time.monotonic() - self._line_at >= SILENT_SECONDS:
            self._log(note)

    def on_event(self, event: Event) -> None:
        """What any group of ranks may say."""
        if event["kind"] == "warning":
            self.warn(event["message"])

    def on_training_event(self, epochs: int, objective: Objective, event: Event) -> None:
        self._watch.check()
        match event["kind"]:
            case "decision":
                text = f"Step {event['step']}, rank {event['rank']}: {event['message']}"
                get_run_logger().info(text)
                with suppress(OSError), self.decisions.open("a", encoding="utf-8") as log:
                    print(text, file=log)
            case "resume":
                self._tracker.tags({"resumed_from": event["checkpoint"]})
                self._log("Continuing from the last checkpoint.")
            case "step":
                self._show_progress(event["epochs"], epochs, None)
            case "epoch":
                done, note = event["epoch"] + 1, epoch_note(event, epochs, objective)
                self._show_progress(done, epochs, note)
                if done > self._epochs_logged:  # restarted ranks tell their history again
                    self._epochs_logged = done
                    self._tracker.metrics(epoch_metrics(event), step=done)
                    if done <= FIRST_EPOCHS or done == epochs or time.monotonic() - self._line_at >= LINE_SECONDS:
                        self._log(note)
            case _:
                self.on_event(event)

    def _log(self, line: str) -> None:
        self._line_at = time.monotonic()
        self._display.log(line)
        get_run_logger().info(line)

    def _show_progress(self, done: float, epochs: int, note: str | None) -> None:
        self._display.trained(done, epochs, note)
        self._artifacts.progress(done / epochs, note)

    def _mark(self, stage: str, event: str) -> None:
        with suppress(OSError), self._timeline.open("a") as timeline:
            print(json.dumps({"stage": stage, "event": event, "time": time.time()}), file=timeline)


@contextmanager
def explaining_dask() -> Iterator[None]:
    """Dask's way of saying that its workers are gone, in a user's terms."""
    try:
        yield
    except KilledWorker as error:
        raise RunError("Every worker that took up one task died of it. Did they run out of memory?") from error

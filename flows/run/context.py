"""What the steps of a run work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from halograph.flows.reports.artifacts import Artifacts
from halograph.flows.run.monitor import Monitor
from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.journal import Tracker
from halograph.storage.errors import RunError
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site
from halograph.storage.stages import StageStore
from halograph.tasks.cluster.connection import Cluster
from halograph.tasks.cluster.launcher import Event, Launcher
from halograph.tasks.cluster.scheduler import RanksLost

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """Steps take what they need of each other as arguments, and leave nothing here."""

    job: Job
    job_folder: Path
    site: Site
    workspace: Workspace
    folder: Path
    store: StageStore
    cluster: Cluster
    tracker: Tracker
    artifacts: Artifacts
    monitor: Monitor

    def launcher(self, code_paths: Sequence[str] = (), on_event: Callable[[Event], None] | None = None) -> Launcher:
        """`code_paths` is where a user's model may be imported from."""
        logs, timeout = self.folder / "logs", self.job.train.timeout
        return Launcher(self.cluster, logs, timeout, tuple(code_paths), on_event or self.monitor.on_event)

    def scratch(self, name: str) -> Path:
        """A place that is removed when the run ends."""
        return self.folder / "scratch" / name

    def with_restarts(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and a bounded number of times more for as long as it ends with ranks that died or stuck."""
        limit = self.job.train.restarts
        for number in range(1, limit + 1):
            try:
                return attempt()
            except RanksLost as error:
                lost = error
            try:
                self.cluster.survey()
                self.cluster.check()
            except Exception as further:
                raise RunError(f"{lost}\n{further}") from lost
            names = ", ".join(member.name for member in self.cluster.members)
            self.monitor.warn(f"{lost}\nRestarting on {names} ({number} of at most {limit}).")
            self.tracker.metrics({"restarts": number}, step=number)
        return attempt()

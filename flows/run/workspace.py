"""Where things are in a workspace."""

import datetime
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from halograph.storage.checksums import Damaged, read_sealed
from halograph.storage.errors import InputError
from halograph.storage.files import locked
from halograph.storage.quoting import for_file_name
from halograph.storage.settings.site import Site

# In a run's folder.
OPEN = "open.json"  # there until MLflow has all of the run's records
PREDICTIONS = "predictions.parquet"
DOWNLOADS = "downloads"  # in its scratch: the registered models that its steps share


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def create(cls, site: Site) -> Self:
        root = Path(site.workspace)
        if "://" in site.workspace:
            raise InputError(f"The workspace is {site.workspace}, but must be a folder that all workers reach.")
        try:
            for name in ("runs", "locks", "logs", "mlflow", "prefect"):
                (root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the workspace {root}: {error.strerror}. Give another --workspace."
            ) from error
        return cls(root)

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def studies(self) -> Path:
        return self.root / "studies"

    @property
    def prefect_home(self) -> Path:
        return self.root / "prefect"

    @property
    def tracking_uri(self) -> str:
        # The address is a URL to SQLAlchemy, so these two would not stand for themselves.
        return "sqlite:///" + str(self.root / "mlflow" / "mlflow.db").replace("%", "%25").replace("?", "%3F")

    @property
    def artifacts(self) -> Path:
        return self.root / "mlflow" / "artifacts"

    @property
    def servers_file(self) -> Path:
        return self.root / "servers.json"

    def lock(self, name: str) -> Path:
        return self.root / "locks" / name

    def lock_files(self) -> list[Path]:
        """All that there are, held or not. Those of checkpoints lie beside their folders."""
        return [*self.root.glob("locks/*"), *self.checkpoints.glob("*.lock")]

    def run_lock(self, folder: Path) -> Path:
        """Held for as long as the run in `folder` lives."""
        return self.lock(f"run-{folder.name}")

    def study_lock(self, folder: Path) -> Path:
        """Held by the `halograph tune` that is at work on the study in `folder`."""
        return self.lock(f"study-{folder.name}")

    def last_good(self, job_name: str) -> Path:
        """The row counts of the job's last run that finished."""
        return self.root / "jobs" / f"{for_file_name(job_name)}.json"

    def new_run(self) -> Path:
        moment = datetime.datetime.now(datetime.UTC).strftime("%Y%m%d-%H%M%S")
        return self.runs / f"{moment}-{uuid.uuid4().hex[:6]}"

    def running_servers(self) -> dict[str, str]:
        """The `prefect` and `mlflow` addresses, while whoever started those servers holds their lock."""
        with locked(self.lock("servers"), shared=True, wait=False) as nobody_serves:
            if nobody_serves:
                return {}
            try:
                return read_sealed(self.servers_file)
            except Damaged as damage:
                if isinstance(damage.__cause__, FileNotFoundError):  # they are starting or stopping
                    return {}
                remedy = "Restart the `halograph ui` or `halograph schedule` that serves this workspace."
                raise Damaged(damage.path, f"{damage.fault}. {remedy}") from damage

"""A site file: where jobs run and are recorded, as opposed to what they compute."""

from collections.abc import Sequence
from dataclasses import dataclass

from halograph.storage.settings.declared import DeclaredProfile, size_of
from halograph.storage.settings.fields import require, setting


@dataclass(frozen=True, kw_only=True)
class TlsSettings:
    ca: str = setting(doc="The certificate authority that signed the scheduler's and workers' certificates.", path=True)
    cert: str = setting(doc="This machine's certificate.", path=True)
    key: str | None = setting(None, doc="Its private key, unless that is in the certificate's file.", path=True)


@dataclass(frozen=True, kw_only=True)
class Site:
    workspace: str = setting(
        ".halograph", doc="The folder for stages, runs and records. All workers must reach it at this path.", path=True
    )
    workers: int | None = setting(
        None,
        doc="Size of the local cluster; default one per GPU, else one. With `scheduler`, how many workers to wait for.",
    )
    scheduler: str | None = setting(None, doc="Address of a Dask scheduler, used in place of a local cluster.")
    tls: TlsSettings | None = setting(None, doc="Certificates for a `tls://` scheduler.")
    tracking_uri: str | None = setting(
        None, doc="MLflow's address. Default: `MLFLOW_TRACKING_URI`, else SQLite in the workspace."
    )
    prefect_url: str | None = setting(
        None, doc="Prefect's API address. Default: `PREFECT_API_URL`, else the workspace's own server."
    )
    memory: str | dict[str, str] | None = setting(
        None, doc="A cap on each worker's tensors, such as `8GB`, or caps by worker name, such as `{w0: 2GB}`."
    )
    profile: DeclaredProfile | None = setting(None, doc="Workers and links to plan for, in place of measured ones.")
    profile_days: float = setting(7.0, doc="Age at which a measured profile is taken again; 0 for every run.")

    def __post_init__(self) -> None:
        require(self.profile_days >= 0, "profile_days", self.profile_days, "at least 0")
        self.memory_caps(list(self.memory) if isinstance(self.memory, dict) else ["any"])
        require(self.workers is None or self.workers >= 1, "workers", self.workers, "at least 1")

    def memory_caps(self, workers: Sequence[str]) -> dict[str, int]:
        """Bytes, for those of `workers` that have a cap."""
        if not isinstance(self.memory, dict):
            return {} if self.memory is None else dict.fromkeys(workers, size_of("memory", self.memory))
        return {name: size_of(f"memory.{name}", size) for name, size in self.memory.items() if name in workers}

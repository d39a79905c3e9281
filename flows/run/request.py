"""What a flow is started with: plain values, which Prefect can store, show and hand to another process."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from halograph.flows.config.job_file import load_job, load_site
from halograph.flows.config.settings_file import parse_overrides
from halograph.flows.reports.terminal import Display
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site
from halograph.tasks.cluster.local import LocalMachine


@dataclass(frozen=True)
class Request:
    job: str
    overrides: list[str]  # KEY=VALUE
    date: str | None
    workspace: str | None
    workers: int | None
    scheduler: str | None
    site: str | None

    @classmethod
    def of(
        cls,
        job: str | Path,
        overrides: Sequence[str] | None = None,
        date: str | None = None,
        workspace: str | Path | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        site: str | Path | None = None,
    ) -> Self:
        """With absolute paths, as the flow may run from another folder."""
        workspace, site = (os.path.abspath(path) if path else None for path in (workspace, site))
        return cls(os.path.abspath(job), list(overrides or ()), date, workspace, workers, scheduler, site)

    def load_job(self) -> Job:
        return load_job(self.job, parse_overrides(self.overrides), self.date)

    def load_site(self) -> Site:
        return load_site(self.site, self.workspace, self.workers, self.scheduler)


@dataclass(frozen=True)
class Caller:
    """How a caller in the flow's own process wants the run shown and named."""

    display: Display = field(default_factory=Display)
    tags: Mapping[str, str] = field(default_factory=dict)  # for the MLflow run
    run_name: str | None = None  # by default, the time and the job's name
    machine: LocalMachine | None = None  # readied for local workers; by default, the run readies it


def needs_ranks(command: str, site: Site) -> bool:
    """Whether the command is likely to start any, so that torch is worth importing ahead."""
    return command != "plan" or site.profile is None


def assignments(overrides: Mapping[str, Any]) -> list[str]:
    """Dotted keys and Python values as `--set` takes them. JSON is YAML."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's numbers; paths

    return [f"{key}={json.dumps(value, default=plain, ensure_ascii=False)}" for key, value in overrides.items()]

"""Prefect flows, the command line, job and site files, and MLflow tracking.

`run` is the public interface. Prefect, MLflow and Dask are imported only once it is called.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError, RunError

__all__ = ["InputError", "RunError", "run"]

# The first import of the folder `run/` binds the name `run` here. Done now, it cannot later replace the function.
importlib.import_module("halograph.flows.run")


def run(
    job: str | Path | Mapping[str, Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    workspace: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    site: str | Path | None = None,
    date: str | None = None,
    graph: Any = None,
) -> dict[str, Any]:
    """Do what `halograph run` does, and return what it prints with `--json`.

    `job` is a job file, or a dict of what one would hold, whose paths are relative to the working directory.
    `overrides` maps dotted job keys to values. In either, a DataFrame or Arrow table may stand for a table's `path`.
    `graph`, a DGL graph or PyG `Data`, stands in for the job's tables.
    Raises `InputError` for bad data or settings, and `RunError` if the run fails for another reason.
    """
    from halograph.flows.run.in_memory import as_file_and_overrides
    from halograph.flows.run.launch import launch
    from halograph.flows.run.request import Request, assignments

    with as_file_and_overrides(job, overrides or {}, graph, site, workspace) as (file, settings):
        request = Request.of(file, assignments(settings), date, workspace, workers, scheduler, site)
        return launch("run", request).to_json()

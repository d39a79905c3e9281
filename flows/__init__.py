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
    job: str | Path,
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

    `overrides` maps dotted job keys to values. `graph`, a DGL graph or PyG `Data`, stands in for the job's tables.
    Raises `InputError` for bad data or settings, and `RunError` if the run fails for another reason.
    """
    from halograph.flows.run.launch import launch, tables_of
    from halograph.flows.run.request import Request, assignments

    with tables_of(graph, site, workspace) as tables:
        settings = assignments({**tables, **(overrides or {})})
        return launch("run", Request.of(job, settings, date, workspace, workers, scheduler, site)).to_json()

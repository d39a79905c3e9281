"""Fetches a registered model for a command that lasts seconds, where importing MLflow would be half of them.

The registry is asked every time, and nothing is kept, so an alias is never stale. Where `quick_fetch` finds no
model, for whatever reason, ask `fetch_by_client`: its answer or its error stands.
"""

import os
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.packages import Registered, open_package, split_reference
from halograph.storage.files import read_json, write_json
from halograph.tasks.cluster.processes import end, spawn_python

ADDRESS = "HALOGRAPH_REGISTRY"  # in the child's environment: its command line would show a password to everyone
ANSWER = "fetched.json"
_BY_VERSION = "SELECT version, source FROM model_versions WHERE name = ? AND version = ?"
_BY_ALIAS = """
    SELECT version, source FROM model_versions JOIN registered_model_aliases USING (name, version)
    WHERE name = ? AND alias = ?
"""


def quick_fetch(workspace: Workspace, uri: str, reference: str, folder: Path) -> Registered | None:
    """Copy `NAME@ALIAS` or `NAME/VERSION` into `folder`, without MLflow in this process. None if that failed."""
    split_reference(reference)  # a mistake in it needs no registry
    if uri == workspace.tracking_uri:
        return _from_own_database(workspace, reference, folder / "copied")
    return _by_another_process(workspace, uri, reference, folder / "downloaded")


def fetch_by_client(workspace: Workspace, uri: str, reference: str, folder: Path) -> Registered:
    from halograph.flows.services.prefect_server import environment
    from halograph.flows.tracking import registry, store

    with environment(store.IMPATIENT):
        return registry.fetch(store.mlflow_client(workspace, uri), reference, folder)


def _from_own_database(workspace: Workspace, reference: str, folder: Path) -> Registered | None:
    """Reads two of MLflow's tables, and changes nothing. A deleted version has no source."""
    name, alias, number = split_reference(reference)
    with suppress(sqlite3.Error, OSError):
        database = (workspace.root / "mlflow" / "mlflow.db").absolute()
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            rows = connection.execute(_BY_ALIAS if alias else _BY_VERSION, (name, alias or number)).fetchall()
        if len(rows) == 1 and str(rows[0][1]).startswith("file:///"):
            [(version, source)] = rows
            shutil.copytree(unquote(urlsplit(source).path), folder, copy_function=shutil.copyfile)
            return open_package(folder, name, str(version), source)
    return None


def _by_another_process(workspace: Workspace, uri: str, reference: str, folder: Path) -> Registered | None:
    """Python imports one module at a time, and the caller is importing torch meanwhile."""
    folder.mkdir()
    arguments = ["-m", __name__, str(workspace.root), reference, str(folder)]
    child = spawn_python(arguments, folder / "log", {ADDRESS: uri})
    try:
        if child.wait():
            return None
    finally:
        end(child)
    name, version, model, code = read_json(folder / ANSWER)
    return Registered(name, version, Path(model), Path(code))


def _answer(root: str, reference: str, folder: str) -> None:
    found = fetch_by_client(Workspace(Path(root)), os.environ[ADDRESS], reference, Path(folder))
    write_json(Path(folder, ANSWER), [found.name, found.version, str(found.folder), str(found.code)])
    os._exit(0)  # the caller is waiting, and Python would take half a second to unload MLflow


if __name__ == "__main__":
    _answer(*sys.argv[1:])

"""Opens an MLflow store. Left to itself, a newer MLflow client would migrate any database that it is pointed at."""

import functools
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import mlflow
import sqlalchemy
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow import MlflowClient

from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.refusals import refusal, summary
from halograph.storage.errors import RunError
from halograph.storage.files import locked, replacing
from halograph.tasks.cluster.processes import log_tail, spawn_python

# We do the retrying. MLflow's own would block for minutes.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def is_server(uri: str) -> bool:
    return uri.startswith("http")


def mlflow_client(workspace: Workspace, uri: str) -> MlflowClient:
    with locked(workspace.lock("mlflow-start")):  # the first client of a database creates its tables
        try:
            prepare(workspace, uri)
        except sqlalchemy.exc.DBAPIError as error:
            raise RunError(f"Cannot open MLflow's database: {summary(error)}") from error
        client = MlflowClient(uri, uri)
        if uri.startswith("sqlite"):
            client.search_registered_models(max_results=1)
        return client


def prepare(workspace: Workspace, uri: str) -> None:
    """Bring the workspace's own database up to date. The caller holds the lock `mlflow-start`."""
    if revision := check_schema(workspace, uri):
        _upgrade(workspace, revision)


def check_schema(workspace: Workspace, uri: str) -> str | None:
    """Raises `Refused` for a store that this MLflow must not touch, and changes nothing.

    Returns the revision of the schema if the database is the workspace's own, and wants an upgrade.
    """
    if uri.startswith("databricks"):
        raise refusal(
            uri,
            "Databricks names experiments by path and models by catalog, and its workspace registry has no aliases. "
            "Halograph supports neither. Name an MLflow server or database in tracking_uri or MLFLOW_TRACKING_URI.",
        )
    found = None if is_server(uri) else _revision(uri)
    if found is None or found == _revisions()[0]:
        return None
    if found not in _revisions():
        raise refusal(
            uri,
            f"a newer MLflow than {mlflow.__version__}, or another program, made this database (schema {found}). "
            "Install the MLflow that made it.",
        )
    if uri != workspace.tracking_uri:
        raise refusal(
            uri,
            f"an older MLflow than {mlflow.__version__} made this database (schema {found}), and upgrading it would "
            "lock out whoever still uses that. Name its MLflow server in tracking_uri instead, or install its version "
            "here. If all its users agree, back it up and run `mlflow db upgrade` on it.",
        )
    return found


@functools.cache
def _revisions() -> list[str]:
    """Of the schemas that this MLflow knows, its own first."""
    scripts = ScriptDirectory(str(Path(mlflow.__file__).parent / "store" / "db_migrations"))
    return [script.revision for script in scripts.walk_revisions()]


def _revision(uri: str) -> str | None:
    """None for a database that has yet to be made."""
    if uri.startswith("sqlite") and not _file_of(uri).exists():
        return None
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def _file_of(uri: str) -> Path:
    return Path(sqlalchemy.make_url(uri).database or ":memory:")


def _upgrade(workspace: Workspace, revision: str) -> None:
    """On a copy, as a migration that is cut short leaves a database that no version can open."""
    database, log = _file_of(workspace.tracking_uri), workspace.logs / "mlflow-upgrade.log"
    backup = database.with_name(f"mlflow-{revision}.db.backup")
    with replacing(backup) as scratch:
        _copy(database, scratch)
    with tempfile.TemporaryDirectory(prefix="halograph-") as folder:
        copy = Path(shutil.copy(backup, Path(folder, "mlflow.db")))
        if spawn_python(["-m", "mlflow", "db", "upgrade", f"sqlite:///{copy}"], log).wait():
            reason = f"upgrading it for MLflow {mlflow.__version__} failed, so it is unchanged. The end of {log}:"
            raise refusal(workspace.tracking_uri, f"{reason}\n{log_tail(log, 3)}")
        _copy(copy, database)


def _copy(source: Path, target: Path) -> None:
    """In one transaction, which is safe while others have either database open."""
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)

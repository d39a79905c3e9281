"""The predict stage: the ranks' scores become one Parquet file under the user's ids."""

import shutil
import tempfile
import uuid
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from halograph.storage.assignment import Account, Assignment
from halograph.storage.errors import InputError, RunError
from halograph.storage.exports import exporter_for
from halograph.storage.files import replacing
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import write_predictions
from halograph.storage.secrets import without_secrets
from halograph.tasks.cluster.connection import Member
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.train.stage import run_assignment
from halograph.trainer.objectives import objective_of


def score(assignment: Assignment, launcher: Launcher, members: Sequence[Member]) -> Account:
    """Score every node with a model that is already trained, and return the metrics on any labelled splits."""
    shutil.rmtree(assignment.scores, ignore_errors=True)
    return run_assignment("predict", assignment, launcher, members)


def gather_predictions(assignment: Assignment, path: Path, pool: Executor) -> None:
    pool.submit(_write, assignment, path).result()
    shutil.rmtree(assignment.scores, ignore_errors=True)


def check_destination(url: str) -> None:
    """Refuse now what would otherwise fail after the training."""
    try:
        system, path = fsspec.url_to_fs(url)
        if url.endswith("/") or system.isdir(path):
            raise InputError(
                f"predict.path is the folder {without_secrets(url)}. Name a file, such as predictions.parquet."
            )
        exporter_for(_file_name(url))
        if isinstance(system, LocalFileSystem):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        trial = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
        system.pipe_file(trial, b"")
        system.rm_file(trial)
    except InputError:
        raise
    except Exception as error:  # each file system has exceptions of its own
        raise InputError(without_secrets(f"predict.path: cannot write {url}: {error}")) from error


def publish(predictions: Path, url: str) -> None:
    """Copy to `url`, in the format that it names. A reader there sees the earlier file or the new one, never a part."""
    system, path = fsspec.url_to_fs(url)
    export = exporter_for(_file_name(url))
    try:
        if isinstance(system, LocalFileSystem):
            with replacing(Path(path)) as scratch:
                export(predictions, scratch)
        else:
            draft = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
            with tempfile.TemporaryDirectory(dir=predictions.parent) as folder:
                export(predictions, Path(folder, "export"))
                system.put_file(f"{folder}/export", draft)
            system.mv(draft, path)
    except Exception as error:
        message = f"Cannot write {url}: {error}. The predictions are kept in {predictions}"
        raise RunError(without_secrets(message)) from error


def _file_name(url: str) -> str:
    """Without a URL's query, or the later links of a chain."""
    return PurePosixPath(urlsplit(url.partition("::")[0]).path if "://" in url else url).name


def _write(assignment: Assignment, path: Path) -> None:
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    write_predictions(graph, parts, objective_of(assignment.card().target), assignment.scores, path)

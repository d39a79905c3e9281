"""The predict stage: the ranks' scores become one Parquet file under the user's ids."""

import shutil
import tempfile
import uuid
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import fsspec
import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from halograph.storage.assignment import Account, Assignment
from halograph.storage.errors import InputError, RunError
from halograph.storage.exports import exporter_for, with_tag
from halograph.storage.files import replacing
from halograph.storage.graph import StoredGraph
from halograph.storage.link_predictions import embedding_keys, link_schema, write_embeddings, write_link_predictions
from halograph.storage.model import ModelCard
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import key_fields, list_column, write_predictions
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.predict import DEFAULT_TABLE, PredictSettings, is_database
from halograph.tasks.cluster.connection import Member
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.predict_columns import ExtraColumns, link_constants
from halograph.tasks.train.stage import run_assignment
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import with_labels

EMBEDDINGS = "embeddings.parquet"  # beside predictions of links or edges, which have no row for each node


def score(assignment: Assignment, launcher: Launcher, members: Sequence[Member]) -> Account:
    """Predict with a model that is already trained, and return the metrics on any labelled splits."""
    shutil.rmtree(assignment.scores, ignore_errors=True)
    return run_assignment("predict", assignment, launcher, members)


def gather_predictions(
    assignment: Assignment, path: Path, pool: Executor, columns: Sequence[str] = (), version: int | None = None
) -> None:
    """`columns` are as in `predict.columns`, and `version` is the model's."""
    pool.submit(_write, assignment, path, columns, version).result()
    shutil.rmtree(assignment.scores, ignore_errors=True)


def predictions_schema(graph: StoredGraph, card: ModelCard, settings: PredictSettings) -> pa.Schema:
    """The columns that the predictions will have, but for the length of an embedding."""
    if graph.unit == LINKS:
        constants = link_constants(settings.columns, None)
        return pa.schema([*link_schema(graph), *((name, value.type) for name, value in constants.items())])
    objective = with_labels(objective_of(card.target))
    nothing = np.zeros((0, objective.width), np.float32)
    columns = objective.columns(nothing)
    if settings.embeddings and not has_embeddings_apart(graph, settings.embeddings):
        columns["embedding"] = list_column(nothing)
    columns |= ExtraColumns(settings.columns, graph, card.target, None)(np.zeros(0, np.int64), columns)
    return pa.schema([*key_fields(graph), *pa.table(columns).schema])


def has_embeddings_apart(graph: StoredGraph, embeddings: bool) -> bool:
    """Whether `gather_predictions` also writes `EMBEDDINGS`."""
    return embeddings and graph.unit != NODES


def embeddings_schema(graph: StoredGraph) -> pa.Schema:
    """The columns of `EMBEDDINGS`, but for the length of one."""
    return pa.schema([*embedding_keys(graph), ("embedding", pa.list_(pa.float32()))])


def embeddings_beside(url: str, table: str | None) -> tuple[str, str | None]:
    """Where `EMBEDDINGS` is published, given where the predictions are: a file, or a table of the same database."""
    if is_database(url):
        return url, f"{table or DEFAULT_TABLE}_embeddings"
    address, mark, query = url.partition("?") if "://" in url else (url, "", "")
    folder, slash, name = address.rpartition("/")
    return f"{folder}{slash}{with_tag(name, 'embeddings')}{mark}{query}", None


def check_destination(url: str, table: str | None = None, schema: pa.Schema | None = None) -> None:
    """Refuse now what would otherwise fail after the training. A database needs the `schema`."""
    try:
        if is_database(url):
            from halograph.storage.sql_table import check_table  # here, as workers have no use for SQLAlchemy

            return check_table(url, table or DEFAULT_TABLE, schema)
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


def publish(predictions: Path, url: str, table: str | None = None) -> None:
    """Copy to the file or database at `url`. A reader there sees the earlier rows or the new ones, never a part."""
    try:
        if is_database(url):
            from halograph.storage.sql_table import replace_rows

            replace_rows(predictions, url, table or DEFAULT_TABLE)
        else:
            _replace_file(predictions, url)
    except Exception as error:
        message = f"Cannot write {url}: {str(error).rstrip('.')}. The predictions are kept in {predictions}"
        raise RunError(without_secrets(message)) from error


def _replace_file(predictions: Path, url: str) -> None:
    system, path = fsspec.url_to_fs(url)
    export = exporter_for(_file_name(url))
    if isinstance(system, LocalFileSystem):
        with replacing(Path(path)) as scratch:
            export(predictions, scratch)
    else:
        draft = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
        with tempfile.TemporaryDirectory(dir=predictions.parent) as folder:
            export(predictions, Path(folder, "export"))
            system.put_file(f"{folder}/export", draft)
        system.mv(draft, path)


def _file_name(url: str) -> str:
    """Without a URL's query, or the later links of a chain."""
    return PurePosixPath(urlsplit(url.partition("::")[0]).path if "://" in url else url).name


def _write(assignment: Assignment, path: Path, columns: Sequence[str], version: int | None) -> None:
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    if has_embeddings_apart(graph, assignment.embeddings):
        write_embeddings(graph, parts, assignment.scores, path.with_name(EMBEDDINGS))
    if graph.unit == LINKS:
        write_link_predictions(graph, parts, assignment.scores, path, link_constants(columns, version))
        return
    target = assignment.card().target
    extras = ExtraColumns(columns, graph, target, version)
    write_predictions(graph, parts, with_labels(objective_of(target)), assignment.scores, path, extras)

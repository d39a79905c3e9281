"""A job and tables that are Python objects, as the plain values that a flow is started with."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from halograph.flows.config.job_file import load_site
from halograph.flows.config.settings_file import NO_FILE, flatten, with_overrides
from halograph.flows.run.workspace import Workspace
from halograph.storage.errors import InputError
from halograph.tasks.ingest.memory import export_graph, export_table, is_table

TABLES = ("data.edges", "data.nodes", "data.edge_types.NAME", "data.node_types.NAME", "target")
_TABLE_KEY = re.compile("|".join(re.escape(key).replace("NAME", r"[\w -]+") for key in TABLES))


@contextmanager
def as_file_and_overrides(
    job: Any, overrides: Mapping[str, Any], graph: Any, site: str | Path | None, workspace: str | Path | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """While the block lasts, the tables lie in the workspace, where the workers can read them.

    A dict becomes overrides and never a file, as it may hold passwords.
    """
    if not isinstance(job, str | os.PathLike | Mapping):
        raise InputError(f"The job is a {type(job).__name__}, but must be a job file's path or a dict.")
    with ExitStack() as stack:

        @cache
        def folder() -> Path:
            root = Workspace.create(load_site(site, workspace)).root
            return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=root, prefix=".graph-")))

        settings = {} if graph is None else flatten(export_graph(graph, folder()), "data.")
        # The dict's tables first, so that an override of the same table takes the place of its file.
        tree = _with_paths(job, "", folder) if isinstance(job, Mapping) else {}
        for key, value in overrides.items():
            whole = f"{key}.path" if _TABLE_KEY.fullmatch(key) and is_table(value) else key  # its other keys stay
            settings |= _with_paths({whole: value}, "", folder)
        if isinstance(job, Mapping):
            yield NO_FILE, with_overrides(with_overrides({}, tree), settings)
        else:
            yield os.fspath(job), settings


def _with_paths(tree: Mapping[Any, Any], prefix: str, folder: Callable[[], Path]) -> dict[Any, Any]:
    """`tree`, with each table written to a file."""
    plain = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        table = key.removesuffix(".path")
        if _TABLE_KEY.fullmatch(table) and is_table(value):
            path = export_table(value, folder() / f"{table}.parquet", table)
            value = {"path": path} if key == table else path
        elif _TABLE_KEY.fullmatch(table) and key != table and not isinstance(value, str | os.PathLike | None):
            hint = " Call its collect() first." if hasattr(value, "collect") else ""
            raise InputError(f"{key} is a {type(value).__name__}, but must be a path, DataFrame or Arrow table.{hint}")
        elif is_table(value):
            raise InputError(f"{key} is a {type(value).__name__}. A table can stand for {', '.join(TABLES)} only.")
        elif isinstance(value, Mapping):
            value = _with_paths(value, f"{key}.", folder)
        plain[name if prefix else key] = value
    return plain

"""`halograph init`: a first job file for someone's own data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from halograph.storage.errors import InputError
from halograph.tasks.ingest.survey import Survey, survey

_SAMPLED_FROM_EDGES = 5_000_000
_FULL = """\
model:
  type: gcn  # or sage, gin, gat, gatv2, transformer
train:
  mode: full  # one step an epoch on the whole graph; `sampled` uses mini-batches
  epochs: 200
  patience: 50  # stop after this many epochs without a better validation score
"""
_SAMPLED = """\
model:
  type: sage  # or gcn, gin, gat, gatv2, transformer
train:
  mode: sampled  # mini-batches, as the graph is large
  epochs: 10
  patience: 3  # stop after this many epochs without a better validation score
"""


def write_job(edges: str, nodes: str | None, destination: Path) -> Path:
    """Look at the files and write a commented job at `destination`, which must not exist."""
    if os.path.lexists(destination):
        raise InputError(f"{destination} already exists, and is left as it is. Move it, or write the job elsewhere.")
    try:
        found = survey(edges, nodes)
    except InputError as error:
        if not re.search(r"[Ss]et data\.", str(error)):
            raise
        # The message asks for a setting, so the user needs a job to put it in.
        _write(Survey({"path": edges}, {"path": nodes} if nodes else None), destination)
        raise InputError(f"{error} Do that in {destination}, which now holds the paths.") from None
    return _write(found, destination)


def _write(found: Survey, destination: Path) -> Path:
    lines = [
        "# `halograph validate` reports on the data, and `halograph run` trains. Paths are relative to this file.",
        f"name: {_scalar(_job_name(found.edges['path']))}  # the MLflow experiment and the registered model",
        "data:",
    ]
    for section, entries in (("edges", found.edges), ("nodes", found.nodes)):
        if entries:
            entries = entries | {"path": _seen_from(destination.parent, entries["path"])}
            lines += [f"  {section}:", *_entries(entries, found.remarks, f"{section}.", "    ")]
    if found.nodes is None:
        lines.append("  # nodes: {path: nodes.csv, id: id, label: label}  # `run` needs labels, and `plan` does not")
    lines += _entries(found.options, found.remarks, "", "  ")
    text = "\n".join(lines) + "\n" + (_SAMPLED if found.edge_rows >= _SAMPLED_FROM_EDGES else _FULL)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}. Write the job elsewhere.") from None
    return destination


def _entries(entries: dict[str, Any], remarks: dict[str, str], prefix: str, indent: str) -> Iterator[str]:
    for key, value in entries.items():
        remark = remarks.get(prefix + key)
        yield f"{indent}{key}: {_scalar(value)}" + (f"  # {remark}" if remark else "")


def _scalar(value: Any) -> str:
    """The value on one line, quoted where YAML needs it."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30).strip()[1:-1]


def _seen_from(folder: Path, path: str) -> str:
    """Relative where the data is in or beside the job's folder, so that the two can move together."""
    if "://" in path:
        return path
    relative = os.path.relpath(path, folder.resolve())
    return os.path.abspath(path) if relative.startswith("../..") else relative


def _job_name(edges: str) -> str:
    """The last part of the path that says more than `edges` or `data`."""
    path = edges if "://" in edges else os.path.abspath(edges)
    for part in reversed(path.split("/")):
        word = re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-")
        word = re.sub(r"(?i)(^|[-_])(edges?|rels?|relationships|links|edge_?list|part.*|raw|data)$", "", word)
        if word[:1].isalpha():
            return word[:100]
    return "graph"

"""`halograph init`: a first job file for someone's own data."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from halograph.flows.config.settings_file import located
from halograph.storage import pairs
from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET
from halograph.tasks.ingest.survey import survey
from halograph.tasks.ingest.survey.proposal import Choices, NeedsSetting, Proposal
from halograph.trainer.objectives import example_unit

# The other keys follow as they were found.
_KEY_ORDER = ("path", "header", "id", "src", "dst", "features", "categories", "text", "tags", "dates")
_EDGES_ALONE = (
    "  # To learn from the edges alone, give `init` --task link_prediction, edge_classification or edge_regression."
)
_MODEL = """\
model:
  type: auto  # sized from the data, with its training settings; any `model` or `train` key that you add is kept
"""


def write_job(files: Sequence[str], destination: Path, choices: Choices | None = None) -> Path:
    """Look at the files and write a commented job at `destination`, which must not exist."""
    if os.path.lexists(destination):
        raise InputError(f"{destination} already exists, and is left as it is. Move it, or write the job elsewhere.")
    try:
        proposal = survey(files, choices or Choices())
    except NeedsSetting as error:  # the user needs a job to put the setting in
        _write(error.proposal, destination)
        raise InputError(f"{error} Do that in {destination}, which now holds the paths.") from None
    return _write(proposal, destination)


def _write(proposal: Proposal, destination: Path) -> Path:
    def section(name: str) -> Iterator[str]:
        return _section(proposal, name, destination.parent)

    name = _job_name(proposal.section(EDGES)["path"])
    lines = [
        "# `halograph validate` reports on the data, and `halograph run` trains. Paths are relative to this file.",
        f"name: {_scalar(name)}  # the MLflow experiment and the registered model",
        *section(""),
        "data:",
        "  edges:",
        *section(EDGES),
    ]
    if proposal.section(NODES):
        lines += ["  nodes:", *section(NODES)]
    elif not proposal.section(TARGET) and example_unit(proposal.task) == pairs.NODES:
        lines.append("  # nodes: {path: nodes.csv, id: id, label: label}  # `run` needs labels, and `plan` does not")
        lines.append(_EDGES_ALONE)
    lines += section("data")
    if proposal.section(TARGET):
        lines += ["target:", *section(TARGET)]
    text = "\n".join(lines) + "\n" + _MODEL
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}. Write the job elsewhere.") from None
    return destination


def _section(proposal: Proposal, name: str, folder: Path) -> Iterator[str]:
    entries, prefix = proposal.section(name), f"{name}." if name else ""
    for key in sorted(entries, key=lambda key: _KEY_ORDER.index(key) if key in _KEY_ORDER else len(_KEY_ORDER)):
        value = _seen_from(folder, entries[key]) if key in ("path", "negatives") else entries[key]
        remark = proposal.remarks.get(prefix + key)
        yield f"{'  ' * prefix.count('.')}{key}: {_scalar(value)}" + (f"  # {remark}" if remark else "")


def _scalar(value: Any) -> str:
    """The value on one line, quoted where YAML needs it."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30).strip()[1:-1]


def _seen_from(folder: Path, path: str) -> str:
    """Relative where the data is in or beside the job's folder, so that the two can move together."""
    if "://" in path:
        return located(Path.cwd(), path)
    relative = os.path.relpath(path, folder.resolve())
    return os.path.abspath(path) if relative.startswith("../..") else relative


def _job_name(edges: str) -> str:
    """The last part of the path that says more than `edges` or `data`."""
    path = re.sub(r"//[^/]*@|\?.*", "/", without_secrets(edges)) if "://" in edges else os.path.abspath(edges)
    for part in reversed(path.split("/")):
        word = re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-")
        word = re.sub(r"(?i)(^|[-_])(edges?|rels?|relationships|links|edge_?list|part.*|raw|data)$", "", word)
        if word[:1].isalpha():
            return word[:100]
    return "graph"

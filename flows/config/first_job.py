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
from halograph.storage.quoting import for_line
from halograph.storage.secrets import without_secrets
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET
from halograph.tasks.ingest.survey import survey
from halograph.tasks.ingest.survey.proposal import Choices, NeedsSetting, Proposal
from halograph.tasks.ingest.survey.related.entries import EDGE_TYPES, FEATURE_KEYS, NODE_TYPES
from halograph.trainer.objectives import example_unit

# The other keys follow as they were found.
_KEY_ORDER = ("type", "path", "header", "id", "src", "src_type", "dst", "dst_type", "references", "time", *FEATURE_KEYS)
NO_TARGET = "# `validate` and `run` need a target. Add one like this, or run `init` again with --target or --label:"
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
    folder, is_typed = destination.parent, not proposal.section(EDGES)
    lines = [
        "# `halograph validate` reports on the data, and `halograph run` trains. Paths are relative to this file.",
        f"name: {_scalar(_job_name(_main_path(proposal)))}  # the MLflow experiment and the registered model",
        *_section(proposal, "", folder),
        *(f"# {for_line(note)}" for note in proposal.notes),
        "data:",
        *(_typed_tables if is_typed else _plain_tables)(proposal, folder),
        *_section(proposal, "data", folder),
    ]
    if proposal.section(TARGET):
        lines += ["target:", *_section(proposal, TARGET, folder)]
    elif is_typed:
        lines += _possible_targets(proposal, folder)
    text = "\n".join(lines) + "\n" + _MODEL
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}. Write the job elsewhere.") from None
    return destination


def _plain_tables(proposal: Proposal, folder: Path) -> Iterator[str]:
    yield from ["  edges:", *_section(proposal, EDGES, folder)]
    if proposal.section(NODES):
        yield from ["  nodes:", *_section(proposal, NODES, folder)]
    elif not proposal.section(TARGET) and example_unit(proposal.task) == pairs.NODES:
        yield "  # nodes: {path: nodes.csv, id: id, label: label}  # `run` needs labels, and `plan` does not"
        yield _EDGES_ALONE


def _typed_tables(proposal: Proposal, folder: Path) -> Iterator[str]:
    for key in (key for key in (NODE_TYPES, EDGE_TYPES) if proposal.entries(key)):
        yield f"  {key.removeprefix('data.')}:"
        for name in proposal.entries(key):
            yield from [f"    {_scalar(name)}:", *_section(proposal, f"{key}.{name}", folder)]


def _possible_targets(proposal: Proposal, folder: Path) -> Iterator[str]:
    yield NO_TARGET
    for target in proposal.targets or [{"type": proposal.entries(NODE_TYPES)[0], "path": "labels.csv"}]:
        path = {"path": _seen_from(folder, target["path"])} if proposal.targets and "path" in target else {}
        settings = {key: value for key, value in (target | path).items() if key != "task"}
        task = f"  # with task: {target['task']}" if "task" in target else ""
        yield for_line(f"# target: {_scalar(settings)}{task}")


def _section(proposal: Proposal, name: str, folder: Path) -> Iterator[str]:
    entries, prefix = proposal.section(name), f"{name}." if name else ""
    indent = "  " * prefix.count(".")

    def remark(key: str) -> str:
        return f"  # {for_line(text)}" if (text := proposal.remarks.get(prefix + key)) else ""

    for key in sorted(entries, key=lambda key: _KEY_ORDER.index(key) if key in _KEY_ORDER else len(_KEY_ORDER)):
        value = _seen_from(folder, entries[key]) if key in ("path", "negatives") else entries[key]
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from (f"{indent}  {_scalar(x)}: {_scalar(to)}{remark(f'{key}.{x}')}" for x, to in value.items())
        else:
            yield f"{indent}{key}: {_scalar(value)}{remark(key)}"


def _scalar(value: Any) -> str:
    """The value on one line, quoted where YAML needs it."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30).strip()[1:-1]


def _seen_from(folder: Path, path: str) -> str:
    """Relative where the data is in or beside the job's folder, so that the two can move together."""
    if "://" in path:
        return located(Path.cwd(), path)
    relative = os.path.relpath(path, folder.resolve())
    return os.path.abspath(path) if relative.startswith("../..") else relative


def _main_path(proposal: Proposal) -> str:
    """What the job is named after: the edges, or else the examples or the folder of the tables."""
    for key in (EDGES, TARGET):
        if "path" in proposal.section(key) and (key == EDGES or _job_name(proposal.section(key)["path"]) != "labels"):
            return str(proposal.section(key)["path"])
    return os.path.dirname(proposal.section(f"{NODE_TYPES}.{proposal.entries(NODE_TYPES)[0]}")["path"].rstrip("/"))


def _job_name(edges: str) -> str:
    """The last part of the path that says more than `edges` or `data`."""
    path = re.sub(r"//[^/]*@|\?.*", "/", without_secrets(edges)) if "://" in edges else os.path.abspath(edges)
    for part in reversed(path.split("/")):
        word = re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-")
        word = re.sub(r"(?i)(^|[-_])(edges?|rels?|relationships|links|edge_?list|part.*|raw|data)$", "", word)
        if word[:1].isalpha():
            return word[:100]
    return "graph"

"""A first look at someone's files: the settings that they seem to need, each guess with its reason."""

import re
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest, names
from halograph.tasks.ingest.columns import edge_columns, is_bookkeeping, looks_numeric, node_columns
from halograph.tasks.ingest.readers.dialect import UnclearHeader
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.sources import Sources
from halograph.tasks.ingest.values import is_text, to_numbers, without_gaps

_TRIAL_BYTES = 500_000_000  # decoded; ingesting this much on one thread takes seconds
_FEW_VALUES = 100
_SAMPLE_ROWS = 100_000
_LABEL_HINT = re.compile(r"y|.*(labels?|class|target)|category|subject|topic|group|community|outcome|is\w+|.*fraud.*")
_GUESS = "a guess: check it"


@dataclass
class Survey:
    """The entries of a job's `data` section, and a remark for some, under keys such as `nodes.label`."""

    edges: dict[str, Any]
    nodes: dict[str, Any] | None
    options: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    edge_rows: int = 0

    @property
    def settings(self) -> DataSettings:
        nodes = NodeSettings(**self.nodes) if self.nodes else None
        return DataSettings(edges=EdgeSettings(**self.edges), nodes=nodes, **self.options)


def survey(edges: str, nodes: str | None) -> Survey:
    """Small inputs are ingested on trial, and large ones judged by their first rows."""
    found = Survey({"path": edges}, {"path": nodes} if nodes else None)
    with tempfile.TemporaryDirectory() as scratch, StageStore(Path(scratch)) as store, ThreadPoolExecutor(1) as pool:
        edge_table, node_table = _open(found, store, Path(scratch), pool)
        _guess_edges(found, edge_table)
        if node_table:
            _guess_nodes(found, node_table)
        if sum(part.size for table in (edge_table, node_table) if table for part in table.parts) <= _TRIAL_BYTES:
            _try(found, store, pool)
    return found


def _open(found: Survey, store: StageStore, scratch: Path, pool: Executor) -> tuple[Table, Table | None]:
    """A run refuses to guess whether words are a header. Here the guess is written down for the user to see."""
    try:
        return Sources.find(found.settings, store).open(scratch, pool)
    except UnclearHeader as error:
        section = error.key.removeprefix("data.")
        getattr(found, section)["header"] = True
        found.remarks[f"{section}.header"] = f"{_GUESS}; false if the first row is data"
        return _open(found, store, scratch, pool)


def _reference(table: Table, name: str) -> str | int:
    return name if table.named else table.columns.index(name)


def _guess_edges(found: Survey, table: Table) -> None:
    try:
        ends = edge_columns(table, EdgeSettings(path=table.name))
        src, dst = ends.src, ends.dst
    except InputError:
        free = [name for name in table.columns if not is_bookkeeping(table, name) and names.plain(name) != "id"]
        if len(free) < 2 or any(names.plain(name) in names.SOURCES + names.TARGETS for name in free):
            raise
        src, dst = free[:2]
    known = names.plain(src) in names.SOURCES
    found.edge_rows = table.rows
    found.edges |= {"src": _reference(table, src), "dst": _reference(table, dst), "undirected": False}
    found.remarks["edges.src"] = (
        "messages flow from src to dst" if known else f"{_GUESS}; messages flow from src to dst"
    )
    found.remarks["edges.undirected"] = "true adds each missing reverse"
    for name, values in table.sample([name for name in table.columns if names.plain(name) in names.WEIGHTS]).items():
        weights = to_numbers(values, table.parts[0].origin(name)) if looks_numeric(values) else np.array([np.nan])
        if (weights >= 0).all() and (weights != 1).any():
            found.edges["weight"] = name


def _guess_nodes(found: Survey, table: Table) -> None:
    found.nodes = found.nodes or {"path": found.edges["path"]}
    settings = NodeSettings(path=table.name)
    try:
        roles = node_columns(table, settings)
    except InputError:
        first = next((name for name in table.columns if not is_bookkeeping(table, name)), table.columns[0])
        settings, found.remarks["nodes.id"] = replace(settings, id=first), _GUESS
        roles = node_columns(table, settings)
    taken = (roles.id, roles.label, roles.split, *roles.masks)
    free = [name for name in table.columns if name not in taken and not is_bookkeeping(table, name)]
    few = {name: values for name, values in table.sample(free, _SAMPLE_ROWS).items() if _has_few_values(values)}
    words = [name for name, values in few.items() if not looks_numeric(values)]
    label = roles.label or _guess_label(table, few, words)
    if label != roles.label:
        found.remarks["nodes.label"] = _GUESS
    elif label is None:
        found.remarks["nodes.label"] = "none was found: `run` needs a column of classes, and `plan` does not"
    wanted = {*roles.features, *([] if any(names.plain(n) in names.FEATURES for n in roles.features) else words)}
    features = _as_ranges(table, [name for name in table.columns if name in wanted and name != label])
    if not features:
        found.remarks["nodes.features"] = "none were found, so each node's degrees are used"
    found.nodes |= {"id": _reference(table, roles.id), "features": features}
    found.nodes["label"] = None if label is None else _reference(table, label)
    if roles.split:
        found.nodes["split"] = roles.split
    elif label and not roles.masks:
        found.nodes["split_shares"] = list(settings.split_shares)
        found.remarks["nodes.split_shares"] = "train, val and test, by a hash of the id"


def _has_few_values(values: pa.Array) -> bool:
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type) or pa.types.is_temporal(values.type):
        return False
    present = (without_gaps(values) if is_text(values.type) else values).drop_null()
    return 2 <= len(present.unique()) <= min(_FEW_VALUES, max(len(present) // 2, 2))


def _guess_label(table: Table, few: dict[str, pa.Array], words: list[str]) -> str | None:
    def is_whole(name: str) -> bool:
        return not (np.nan_to_num(to_numbers(few[name], table.parts[0].origin(name))) % 1).any()

    hinted = [name for name in few if _LABEL_HINT.fullmatch(names.plain(name))]
    last = [name for name in table.columns[-1:] if name in few]
    ranked = [
        *hinted[::-1],
        *(name for name in last if name in words),
        *words[::-1],
        *last,
        *(few if len(few) == 1 else ()),
    ]
    return next((name for name in ranked if name in words or is_whole(name)), None)


def _as_ranges(table: Table, features: list[str]) -> list[str | int]:
    """Four or more neighbouring columns become `first..last`."""
    position = {name: at for at, name in enumerate(table.columns)}
    runs: list[list[str]] = []
    for name in features:
        if runs and position[name] == position[runs[-1][-1]] + 1 and ".." not in name + runs[-1][0]:
            runs[-1].append(name)
        else:
            runs.append([name])
    entries: list[str | int] = []
    for run in runs:
        references = [_reference(table, name) for name in run]
        entries += references if len(run) < 4 else [f"{references[0]}..{references[-1]}"]
    return entries


def _try(found: Survey, store: StageStore, pool: Executor) -> None:
    graph = StoredGraph.open(ingest(replace(found.settings, dangling="drop"), store, pool).folder)
    edges = graph.report["edges"]
    if lost := edges["dangling"] + edges["without_id"]:
        found.options["dangling"] = "drop"
        found.remarks["dangling"] = f"{lost:,} of {edges['rows']:,} edges name an unknown node, or none"
    if gaps := sum(column["gaps"] for column in graph.columns):
        found.options["fill"] = "mean"
        found.remarks["fill"] = f"missing feature values: {gaps:,}"
    largest = max((column["largest"] for column in graph.columns if column["kind"] != "category"), default=0)
    if largest > 10:
        found.options["normalize"] = "standard"
        found.remarks["normalize"] = f"feature values reach {largest:g}"
    if not edges["symmetric"]:
        found.remarks["edges.undirected"] = "some edges have no reverse; true adds them, which often helps accuracy"

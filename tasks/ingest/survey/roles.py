"""Which of the files holds the edges, which the nodes, and which the labels."""

import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.data import TableSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.dialect import UnclearHeader
from halograph.tasks.ingest.readers.files import folder_entries
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET, find_files, open_tables
from halograph.tasks.ingest.survey.proposal import Choices
from halograph.tasks.ingest.survey.samples import Sample

MOST_ENTRIES = 30  # a folder with more holds the parts of one table
_NO_DATA = re.compile(r"(?i)(readme|licen[cs]e).*|.*\.(md|ya?ml|py|ipynb|pdf|log)")
_PART = re.compile(r"part[-_.]?\d.*|.*=.*|raw")
_EDGE_FILE = re.compile(r"(?i)edge|link|relations|(^|[\W_])rels?([\W_]|$)")


@dataclass(frozen=True)
class Opener:
    choices: Choices
    store: StageStore
    scratch: Path
    pool: Executor

    def open(self, path: str, key: str, header: bool | None = None) -> dict[str, Sample]:
        """The table under `key`, and the node table too where an edge file holds one."""
        given = (self.choices.id, self.choices.label)
        expected = frozenset(names.plain(name) for name in given if name and not name.lstrip("-").isdigit())
        files, settings = find_files(path, key, self.store), TableSettings(path=path, header=header)
        try:
            tables = open_tables(files, key, settings, expected, self.scratch, self.pool)
        except UnclearHeader:  # a run refuses to guess, but here the guess is written down for the user to see
            return self.open(path, key, header=True)
        return {role: Sample(path, table, bool(header)) for role, table in tables.items()}


def tables_in(path: str, opener: Opener) -> list[str]:
    """For a task on nodes. A folder with too many tables is refused before any is opened."""
    data = data_entries(path)
    _check_count(data if len({_stem(entry) for entry in data}) > 3 else [])
    return separate_tables(path, opener)


def data_entries(path: str) -> list[str]:
    """The files in a folder that may each be a table. None where they can only be the parts of one."""
    data = data_files(path)
    return [] if len(data) > MOST_ENTRIES or any(map(is_part, data)) else data


def data_files(path: str) -> list[str]:
    return [entry for entry in folder_entries(path) if not _NO_DATA.fullmatch(posixpath.basename(entry))]


def is_part(entry: str) -> bool:
    """Whether it is named as the tools name the pieces of one table."""
    return _PART.fullmatch(posixpath.basename(entry)) is not None


def separate_tables(path: str, opener: Opener) -> list[str]:
    """The separate tables in a folder, or else the path itself: files with the same columns are parts of one."""
    data = data_entries(path)
    if len(data) < 2:
        return data if data and len(folder_entries(path)) > 1 else [path]
    first, *others = (opener.open(entry, EDGES)[EDGES].table for entry in data)
    mine = set(map(names.plain, first.columns))
    for other in others:
        theirs = set(map(names.plain, other.columns))
        if not (mine <= theirs or theirs <= mine if first.named and other.named else len(mine) == len(theirs)):
            return data
    return [path]


def assign_roles(paths: Sequence[str], opener: Opener) -> dict[str, Sample]:
    """By key. Where the columns do not tell, the order is edges, nodes, labels."""
    _check_count(paths)
    keys = (EDGES, NODES, TARGET)[: len(paths)]
    opened = [opener.open(path, key) for path, key in zip(paths, keys, strict=True)]
    samples = [tables[key] for tables, key in zip(opened, keys, strict=True)]
    edges = max(range(len(paths)), key=lambda at: like_edges(samples[at]))
    others = [at for at in range(len(paths)) if at != edges]
    others.sort(key=lambda at: _like_labels(samples[at], opener.choices))
    found: dict[str, Sample] = {}
    for key, at in zip(keys, [edges, *others], strict=True):
        tables = opened[at] if keys[at] == key else opener.open(paths[at], key)
        found |= tables if key == EDGES else {key: tables[key]}
    if NODES in opened[edges] and len(paths) == 2 and holds_only_labels(found[NODES]):
        found |= {NODES: opened[edges][NODES], TARGET: opener.open(paths[others[0]], TARGET)[TARGET]}
    return found


def holds_only_labels(sample: Sample) -> bool:
    """An id and one more column, apart from a split or a time."""
    rest = [name for name in sample.free if names.plain(name) not in names.SPLITS + names.TIMES]
    return len(rest) == 2 and not sample.named(names.FEATURES)


def _check_count(paths: Sequence[str]) -> None:
    if len(paths) > 3:
        shown = names.listing([posixpath.basename(without_secrets(path).rstrip("/")) for path in paths], 5)
        raise InputError(
            f"These are {len(paths)} tables: {shown}. No keys were found that make them a typed graph, and a plain "
            "job reads one table of edges, one of nodes and one of labels, so name three at most. For a table in "
            "several files, give its folder, or a pattern in quotes."
        )


def _stem(path: str) -> str:
    """The start of a name, which the parts of one table share."""
    return re.split(r"[\W\d_]", posixpath.basename(path))[0]


def like_edges(sample: Sample) -> tuple[bool, bool, bool]:
    has_ends = bool(sample.named(names.SOURCES) and sample.named(names.TARGETS))
    called_so = _EDGE_FILE.search(posixpath.basename(sample.table.name.rstrip("/"))) is not None
    return has_ends, called_so, not sample.named(names.LABELS + names.FEATURES) or len(sample.table.columns) < 2


def _like_labels(sample: Sample, choices: Choices) -> tuple[bool, bool, bool, int]:
    chosen = bool(choices.label and names.matches(sample.table.columns, choices.label))
    only_labels = holds_only_labels(sample)
    return chosen, only_labels, bool(sample.named(names.LABELS)), -len(sample.table.columns) if only_labels else 0

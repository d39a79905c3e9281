"""Which tables a folder holds, what to call them, and which of its files are none."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.tables import NODES
from halograph.tasks.ingest.survey.roles import MOST_ENTRIES, Opener, data_files, is_part
from halograph.tasks.ingest.survey.samples import Sample

_MOST_TABLES = 200
_TASK_FOLDER = re.compile(r"(?i)(tasks?|targets?)")


@dataclass
class Found:
    tables: dict[str, Sample] = field(default_factory=dict)  # by the name of the type that each would be
    aside: list[str] = field(default_factory=list)  # those from a subfolder of several, of use only as a target
    left_out: list[str] = field(default_factory=list)  # sentences

    def add(self, sample: Sample) -> str:
        """Returns its name."""
        name = stem = _type_name(sample.path)
        for number in range(2, len(self.tables) + 2):
            name = f"{stem}_{number}" if name in self.tables else name
        self.tables[name] = sample
        return name

    def try_to_add(self, path: str, opener: Opener) -> str | None:
        try:
            return self.add(open_table(path, opener))
        except InputError as error:
            self.left_out.append(f"{short(path)}, as it cannot be read: {without_secrets(str(error))}")
            return None


def find_tables(paths: Sequence[str], opener: Opener) -> Found:
    """Nothing for a folder that can only hold the parts of one table."""
    found = Found()
    if len(paths) > 1 or not os.path.isdir(paths[0]):
        for path in paths:
            found.add(open_table(path, opener))
        return found
    entries = data_files(paths[0])
    if len(entries) > _MOST_TABLES or _are_parts(entries, opener):
        return found
    subfolders = []
    for entry in _with_patterns(entries, opener):
        if _holds_several(entry, opener):
            subfolders += _with_patterns(data_files(entry), opener)[:MOST_ENTRIES]
        else:
            found.try_to_add(entry, opener)
    found.aside = [name for path in subfolders if (name := found.try_to_add(path, opener))]
    return found


def short(path: str) -> str:
    return posixpath.basename(without_secrets(path).partition("?")[0].rstrip("/"))


def _type_name(path: str) -> str:
    """After the last part of the path that is no pattern."""
    for part in reversed(without_secrets(path).partition("?")[0].split("/")):
        if name := re.sub(r"\W+", "_", re.split(r"[.*\[]", part)[0]).strip("_"):
            return name if name[0].isalpha() else f"table_{name}"
    return "table"


def open_table(path: str, opener: Opener) -> Sample:
    return opener.open(path, NODES)[NODES]


def _holds_several(entry: str, opener: Opener) -> bool:
    """Whether it is a folder of separate tables. Those of several tasks may well have the same columns."""
    inner = data_files(entry)
    if not inner or any(map(is_part, inner)):
        return False
    return bool(_TASK_FOLDER.fullmatch(short(entry))) or not _are_parts(inner, opener)


def _are_parts(entries: list[str], opener: Opener) -> bool:
    """By their names, or as they all have the same columns. Of very many, a few are opened."""
    if any(map(is_part, entries)):
        return True
    try:
        tables = [open_table(entry, opener).table for entry in entries[:: len(entries) // MOST_ENTRIES + 1]]
    except InputError:
        return False
    columns = sorted((set(map(names.plain, table.columns)) for table in tables), key=len)
    return all(some == columns[0] or (len(some) > 2 * len(some - columns[0]) and columns[0] < some) for some in columns)


def _with_patterns(entries: list[str], opener: Opener) -> list[str]:
    """Files like `orders_2023.csv` and `orders_2024.csv` become one pattern, if they have the same columns."""
    groups: dict[str, list[str]] = {}
    for entry in entries:
        folder, name = os.path.split(entry)
        groups.setdefault(os.path.join(folder, re.sub(r"(?<=[-_.])\d[-_\d]*", "[0-9]*", name)), []).append(entry)
    paths = []
    for pattern, members in groups.items():
        is_one = len(members) > 1 and fnmatch.filter(entries, pattern) == members and _are_parts(members, opener)
        paths += [pattern] if is_one else members
    return paths

"""The columns that could be ids or keys, read further than the sample, as sorted numbers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.keys import node_keys
from halograph.tasks.ingest import names
from halograph.tasks.ingest.ids import TEXT, as_whole_numbers, clean_ids
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.survey.column_kinds import DATES, are_urls, kind_of
from halograph.tasks.ingest.survey.links import may_be_ids
from halograph.tasks.ingest.survey.samples import Sample
from halograph.tasks.ingest.values import is_text, without_gaps

ENDS = names.SOURCES + names.TARGETS
_ID_ROWS = 10_000_000
_KEY_CELLS = 8_000_000  # of a table's other columns together
_MOST_IDS, _MOST_KEYS = 3, 40  # columns of a table
_PARTS = 50
_LONGEST_ID = 80  # characters, on average
_NEARLY_UNIQUE = 0.98
_OTHER_ROLES = (*names.SPLITS, *names.TIMES, *names.WEIGHTS, "label")


@dataclass(frozen=True)
class KeyColumn:
    table: str
    name: str
    codes: NDArray[np.int64]  # distinct and rising: a whole number stands for itself, and other text for its hash
    counts: NDArray[np.int32]  # of each code's rows
    gaps: int
    are_words: bool
    share_read: float  # of the table's rows
    may_be_id: bool

    @property
    def rows(self) -> int:
        """That were read, and have a value."""
        return int(self.counts.sum())

    @property
    def repeats(self) -> int:
        return self.rows - len(self.codes)


def key_columns(table: str, sample: Sample, chosen_id: str | None) -> list[KeyColumn]:
    """Those that could be the table's id come first, the likeliest at the front."""
    usable = [name for name in sample.values if _may_be_key(sample, name)]
    chosen = [usable[at] for at in names.matches(usable, chosen_id)] if chosen_id else []
    usable.sort(key=lambda name: (name not in chosen, names.plain(name) not in names.IDS, not is_key_name(name)))
    ids = [name for name in usable if _may_be_id(sample, name)][:_MOST_IDS]
    keys = [name for name in usable if name not in ids][:_MOST_KEYS]
    return [
        *_read(table, sample, ids, _ID_ROWS, are_ids=True),
        *_read(table, sample, keys, _KEY_CELLS // max(len(keys), 1), are_ids=False),
    ]


def is_key_name(name: str) -> bool:
    return names.is_identifier(name) or names.plain(name) in ENDS


def _may_be_key(sample: Sample, name: str) -> bool:
    values = sample.values[name]
    if names.plain(name) in _OTHER_ROLES or (sample.table.named and name not in sample.free):
        return False
    if not len(values) or not may_be_ids(sample, name):
        return False
    if is_text(values.type) and (are_urls(values) or pc.mean(pc.binary_length(values)).as_py() > _LONGEST_ID):
        return False
    return is_key_name(name) or kind_of(sample, name) != DATES


def _may_be_id(sample: Sample, name: str) -> bool:
    """An export's few repeated ids must not hide what the column is."""
    values = sample.values[name]
    if names.plain(name) in ENDS or values.null_count:
        return False
    is_likely = names.is_identifier(name) or name == sample.table.columns[0]
    return bool(len(values.unique()) >= len(values) * (_NEARLY_UNIQUE if is_likely else 1))


def _read(table: str, sample: Sample, wanted: list[str], most_rows: int, *, are_ids: bool) -> list[KeyColumn]:
    """Of a long table, the first rows of several parts."""
    if not wanted:
        return []
    is_long, parts = sample.table.rows > most_rows, sample.table.parts
    parts = parts[:: -(-len(parts) // _PARTS)] if is_long else parts
    pieces: dict[str, list[NDArray[np.int64]]] = {name: [] for name in wanted}
    words, rows = dict.fromkeys(wanted, 0), 0
    for part in parts:
        enough = rows + most_rows // len(parts)
        for batch in part.batches(wanted):
            rows += len(batch[wanted[0]])
            for name in list(pieces):
                try:
                    codes, hashed = _codes(batch[name], part, name)
                except InputError:  # such as a fraction, far down the column
                    del pieces[name]
                    continue
                pieces[name].append(codes)
                words[name] += hashed
            if is_long and rows >= enough:
                break
    found, share_read = [], min(rows / sample.table.rows, 1.0) if is_long else 1.0
    for name in list(pieces):
        codes, counts = np.unique(np.concatenate(pieces.pop(name)), return_counts=True)
        present = int(counts.sum())
        may_be_id = are_ids and len(codes) >= _NEARLY_UNIQUE * rows
        are_words = words[name] > present / 2
        if present:
            column = KeyColumn(
                table, name, codes, counts.astype(np.int32), rows - present, are_words, share_read, may_be_id
            )
            found.append(column)
    return found


def _codes(values: pa.Array, part: FilePart, name: str) -> tuple[NDArray[np.int64], int]:
    """Without the gaps. Also how many of them are hashes."""
    ids = clean_ids(values, part.origin(name)).drop_null()
    if ids.type != TEXT:
        return ids.to_numpy(), 0
    ids = without_gaps(ids).drop_null()
    numbers = as_whole_numbers(ids)
    hashes = node_keys(ids.filter(numbers.is_null()))
    return np.concatenate([numbers.drop_null().to_numpy(), hashes]), len(hashes)

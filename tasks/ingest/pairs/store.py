"""Storing an edge table row by row, with the examples and other pairs that the task takes from it or from `target`."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.feature_rows import EDGE_ROWS_FILE, EdgeTable
from halograph.storage.graph import (
    ALL_EDGES,
    ASKED_FILE,
    EDGE_TABLE,
    NEGATIVES_FILE,
    PAIRS_FILE,
    TEST,
    TRAIN,
    write_columns,
)
from halograph.storage.keys import node_keys
from halograph.storage.pairs import EDGES, LINKS, NODES, Pairs, Unit
from halograph.storage.settings.data import EdgeSettings, TargetSettings
from halograph.tasks.ingest.edges import StoredEdges, decode, encode, imbalance
from halograph.tasks.ingest.features import FeatureOwners, StoredFeatures, store_features
from halograph.tasks.ingest.ids import run_starts
from halograph.tasks.ingest.labels.column import Labels
from halograph.tasks.ingest.pairs import messages
from halograph.tasks.ingest.pairs.columns import RowColumns
from halograph.tasks.ingest.pairs.examples import PairExamples, row_labels, row_splits
from halograph.tasks.ingest.pairs.keys import Keys, made_distinct, row_hashes
from halograph.tasks.ingest.pairs.links import find_links, sides_of
from halograph.tasks.ingest.pairs.negatives import match_negatives
from halograph.tasks.ingest.pairs.rows import RowReader, Rows
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.work import release_memory

PairTable = tuple[Table, RowColumns]
_EXAMPLES = 5


@dataclass(frozen=True)
class PairTables:
    edges: PairTable
    target: PairTable | None
    negatives: PairTable | None


@dataclass(frozen=True)
class StoredRows:
    """All that is stored of an edge table. That of a plain node task has only `edges`."""

    edges: StoredEdges  # those that training may see
    all_edges: StoredEdges | None = None  # if there are more
    features: StoredFeatures | None = None
    identified: bool = False  # whether each edge names its row, so that none has merged
    relations: tuple[Any, ...] = ()
    examples: PairExamples | None = None
    sides: NDArray[np.int8] | None = None
    digests: dict[str, str] = field(default_factory=dict)  # of the files of pairs, by name
    report: dict[str, Any] = field(default_factory=dict)  # on pairs


class RowStore:
    """Writes into the stage's `folder`. `keys` are those of the nodes, and `kinds` the task's readers of labels."""

    def __init__(
        self,
        settings: EdgeSettings,
        target: TargetSettings | None,
        kinds: Sequence[str],
        keys: Keys,
        reader: RowReader,
        folder: Path,
    ) -> None:
        self._settings, self._target, self._kinds = settings, target, kinds
        self._node_keys, self._reader, self._folder = keys, reader, folder
        self._digests: dict[str, str] = {}

    def store(self, unit: Unit, tables: PairTables) -> StoredRows:
        rows = self._reader.read(*tables.edges, "edges")
        if unit == LINKS:
            stored = self._as_links(rows, tables)
        elif unit == EDGES and not tables.target:
            stored = self._as_examples(rows)
        else:
            stored = self._as_messages(rows, both_ways=unit == EDGES)
        if unit == EDGES and tables.target:
            stored = replace(stored, examples=self._target_examples(tables.target, rows))
        if examples := stored.examples:
            self._digests[PAIRS_FILE] = write_examples(self._folder / PAIRS_FILE, examples)
        stored = replace(stored, identified=_keep_identity(rows, unit))
        report = _edge_report(rows, stored, unit, undirected=self._settings.undirected)
        edges = replace(stored.edges, report=report)
        return replace(stored, edges=edges, relations=rows.relations, digests=self._digests)

    def _as_links(self, rows: Rows, tables: PairTables) -> StoredRows:
        links = find_links(rows, self._node_keys, self._settings, self._kinds)
        release_memory()
        features, keys = self._features(rows), None
        if _keep_identity(rows, LINKS):
            keys = self._row_keys(rows, features, np.where(links.in_training, TRAIN, TEST).astype(np.int8))
        known = rows.pairs.src != rows.pairs.dst
        edges, all_edges = _both_ways(rows, keys, links.in_training, self._folder), None
        if not np.array_equal(known, links.in_training):
            all_edges = _both_ways(rows, keys, known, self._folder / ALL_EDGES)

        report = dict(links.report)
        if tables.target:
            asked = self._reader.read(*tables.target, "target", rows.relations)
            self._write(ASKED_FILE, vars(asked.pairs), asked.written_times())
            report["asked"] = asked.report | {"columns": asdict(asked.columns)}
        if tables.negatives:
            given = self._reader.read(*tables.negatives, "negatives", rows.relations)
            columns, report["negatives"] = match_negatives(given, links.examples, undirected=self._settings.undirected)
            self._write(NEGATIVES_FILE, columns)
        sides = sides_of(rows.pairs, len(self._node_keys))
        return StoredRows(edges, all_edges, features, examples=links.examples, sides=sides, report=report)

    def _as_examples(self, rows: Rows) -> StoredRows:
        kind, labels = row_labels(rows, self._settings, self._kinds)
        features = self._features(rows, labels)
        examples = self._examples(rows, kind, labels, self._hashes(rows, features), self._settings)
        if features:
            self._store_row_keys(examples.keys, examples.splits)
        edges = _both_ways(rows, examples.keys, np.ones(len(rows), bool), self._folder)
        return StoredRows(edges, features=features, examples=examples)

    def _as_messages(self, rows: Rows, *, both_ways: bool) -> StoredRows:
        """The rows are no examples, so none is held out."""
        features, every = self._features(rows), np.ones(len(rows), bool)
        keys = self._row_keys(rows, features, np.full(len(rows), TRAIN, np.int8))
        if both_ways:
            return StoredRows(_both_ways(rows, keys, every, self._folder), features=features)
        backwards = messages.lack_a_reverse(rows.pairs) if self._settings.undirected else ~every
        return StoredRows(messages.store_identified(rows, keys, every, backwards, self._folder), features=features)

    def _target_examples(self, table: PairTable, edges: Rows) -> PairExamples:
        assert self._target is not None
        rows = self._reader.read(*table, "target", edges.relations)
        kind, labels = row_labels(rows, self._target, self._kinds)
        examples = self._examples(rows, kind, labels, self._hashes(rows, None), self._target)
        own_table = rows.report | {"columns": asdict(rows.columns)}
        return replace(examples, report=examples.report | {"own_table": own_table})

    def _examples(
        self, rows: Rows, kind: str, labels: Labels, hashes: Keys, settings: EdgeSettings | TargetSettings
    ) -> PairExamples:
        splits, report = row_splits(rows, labels, hashes, self._node_keys, settings)
        keys = made_distinct(hashes, splits, labels.values)
        return PairExamples(rows.pairs, keys, kind, labels, splits, rows.written_times(), report, rows.times)

    def _features(self, rows: Rows, labels: Labels | None = None) -> StoredFeatures | None:
        if not rows.feature_names:
            return None
        scratch = self._reader.scratch / EDGE_TABLE
        scratch.mkdir()
        return store_row_features(rows, labels, scratch, self._folder / EDGE_TABLE, self._reader.pool)

    def _hashes(self, rows: Rows, features: StoredFeatures | None) -> Keys:
        table = EdgeTable(self._folder / EDGE_TABLE, features.columns, tuple(features.pieces)) if features else None
        return row_hashes(rows, self._node_keys, table)

    def _row_keys(self, rows: Rows, features: StoredFeatures | None, splits: NDArray[np.int8]) -> Keys:
        keys = made_distinct(self._hashes(rows, features), splits)
        if features:
            self._store_row_keys(keys, splits)
        return keys

    def _store_row_keys(self, keys: Keys, splits: NDArray[np.int8]) -> None:
        self._write(f"{EDGE_TABLE}/{EDGE_ROWS_FILE}", {"key": keys, "split": splits})

    def _write(self, name: str, columns: dict[str, Any], times: pa.ChunkedArray | None = None) -> None:
        self._digests[name] = write_pairs(self._folder / name, columns, times)


def store_row_features(
    rows: Rows, labels: Labels | None, scratch: Path, folder: Path, pool: Executor
) -> StoredFeatures:
    folder.mkdir(parents=True)
    owners = FeatureOwners(rows.table.key, labels or Labels.blanks(len(rows)), rows.name_of)
    return store_features(rows.feature_names, rows.chunks, [], np.arange(len(rows)), owners, scratch, folder, pool)


def write_examples(path: Path, examples: PairExamples) -> str:
    columns = {"key": examples.keys, "label": examples.labels.as_column(), "split": examples.splits}
    columns |= {} if examples.moments is None else {"moment": examples.moments}
    return write_pairs(path, vars(examples.pairs) | columns, examples.times)


def write_pairs(path: Path, columns: dict[str, Any], times: pa.ChunkedArray | None = None) -> str:
    """Returns a digest of the content."""
    if times is None:
        write_columns(path, columns)
    else:  # they may have nulls
        pq.write_table(pa.table(columns | {"time": times}), path, use_dictionary=False)
    return _digest(columns, times)


def _keep_identity(rows: Rows, unit: Unit) -> bool:
    """In a task on edges they do even without labels, as a model must find the graph that it was trained on."""
    return unit == EDGES or bool(rows.feature_names) or rows.times is not None


def _digest(columns: dict[str, Any], times: pa.ChunkedArray | None) -> str:
    digest = hashlib.sha256(str(list(columns)).encode())
    for values in columns.values():
        digest.update(np.ascontiguousarray(values.flatten() if isinstance(values, pa.Array) else values).data)
    for chunk in () if times is None else times.chunks:
        digest.update(node_keys(chunk.cast(pa.large_string()).fill_null("")).data)
    return digest.hexdigest()


def _both_ways(rows: Rows, keys: Keys | None, chosen: NDArray[np.bool_], folder: Path) -> StoredEdges:
    """Rows with `keys` keep their identity. A self loop is one edge."""
    if keys is None:
        return messages.store_merged(rows, chosen, folder)
    return messages.store_identified(rows, keys, chosen, chosen & (rows.pairs.src != rows.pairs.dst), folder)


def _edge_report(rows: Rows, stored: StoredRows, unit: Unit, *, undirected: bool) -> dict[str, Any]:
    """The entries that a plain edge table has too. Repeats that keep their identity count as `parallel`."""
    codes = np.sort(encode(rows.pairs.src, rows.pairs.dst))
    starts = run_starts(codes)
    again, distinct = codes[~starts], Pairs(*decode(codes[starts]), rows.pairs.relation[:0])
    repeated = zip(*decode(np.unique(again[: 1 << 16])[:_EXAMPLES]), strict=True)
    merged = not stored.identified
    given = distinct if merged else rows.pairs
    loops = int(np.count_nonzero(given.src == given.dst))
    known = stored.all_edges or stored.edges
    has_reverses = imbalance(distinct.src, distinct.dst) % 2**64 == 0
    return rows.report | {
        "repeats": len(again) if merged else 0,
        "parallel": 0 if merged else len(again),
        "repeat_examples": [[rows.node_ids[src].as_py(), rows.node_ids[dst].as_py()] for src, dst in repeated],
        "self_loops": loops,
        "reverses_added": known.count - len(given) + (loops if unit == LINKS else 0),  # links' loops are no edges
        "symmetric": unit != NODES or undirected or has_reverses,  # of the stored edges
        "written_both_ways": has_reverses,
    }

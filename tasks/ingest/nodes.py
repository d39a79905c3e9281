"""A node or target table: workers spill it in chunks, and only ids, labels and splits are gathered in one process."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT
from halograph.storage.keys import check_distinct, node_keys
from halograph.storage.settings.data import NodeSettings, TargetSettings
from halograph.tasks.ingest import splits as splitting
from halograph.tasks.ingest.columns import NO_ID, NodeColumns
from halograph.tasks.ingest.feature_columns import Block, Layout, read_column, term_block
from halograph.tasks.ingest.ids import (
    clean_ids,
    join_ids,
    read_arrow,
    sort_order,
    type_name,
    without_floats,
    write_arrow,
)
from halograph.tasks.ingest.labels import read_labels
from halograph.tasks.ingest.labels.column import LabelColumn, Labels, Piece
from halograph.tasks.ingest.limits import MAX_TERMS, check_size
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.row_ids import content_hashes
from halograph.tasks.ingest.tags import tags_of
from halograph.tasks.ingest.text import as_text, terms_of
from halograph.tasks.ingest.times import read_times
from halograph.tasks.ingest.values import Origin
from halograph.tasks.ingest.work import run_all

_REPEAT_ROWS = 20_000
_TERMS_A_CHUNK = 1 << 22  # at most, as one long text widens every row


@dataclass(frozen=True)
class Chunk:
    """A batch of rows in scratch files.

    `.arrow` has ids, labels and splits, and `.references` any foreign keys. `.values` has the spilled features as
    raw float32, in the `.order` of the rows if there is one. `.whole` has the other features as they were written.
    """

    path: Path
    file: str
    rows: int
    id_types: set[str]
    label_source: tuple[Origin, bool] | None  # and whether that column is typed
    time_origin: Origin | None
    layouts: tuple[Layout, ...]
    date_origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Nodes:
    """In index order."""

    ids: pa.Array  # int64 or large text
    id_types: set[str]
    keys: NDArray[np.int64]
    label_kind: str
    labels: Labels
    splits: NDArray[np.int8]
    report: dict[str, Any] = field(default_factory=lambda: {"split_by": None, "unlabelled_in_split": 0})

    @classmethod
    def unlabelled(cls, sorted_ids: pa.Array, id_types: set[str], label_kinds: Sequence[str]) -> Self:
        keys = node_keys(sorted_ids)
        check_distinct(sorted_ids, keys)
        kind, labels = read_labels(LabelColumn.absent(), label_kinds)
        return cls(sorted_ids, id_types, keys, kind, labels.at(np.full(len(keys), -1)), np.zeros(len(keys), np.int8))


def scan_nodes(table: Table, columns: NodeColumns, scratch: Path, pool: Executor) -> list[Chunk]:
    calls = [(share, columns, scratch, number) for number, share in enumerate(table.shares())]
    chunks = [chunk for chunks in run_all(pool, _scan, calls) for chunk in chunks]
    if not chunks:
        raise InputError(f"{table.name} has no rows. Export it again, or leave out {table.key}.")
    check_size(table.name, scratch, nodes=sum(chunk.rows for chunk in chunks))  # until now, text's was an estimate
    return chunks


def _scan(parts: list[FilePart], columns: NodeColumns, scratch: Path, number: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    for part in parts:
        for batch in part.batches(columns.used):
            for rows in _in_chunks(batch, part, columns):
                chunks.append(_spill(rows, part, columns, scratch / f"{part.key}-{number}-{len(chunks)}.chunk"))
    return chunks


def _in_chunks(batch: dict[str, pa.Array], part: FilePart, columns: NodeColumns) -> list[dict[str, pa.Array]]:
    if not columns.text and not columns.tags:
        return [batch]
    if columns.id != NO_ID:
        _refuse_endless_repeats(batch[columns.id], part, columns)  # which a chunk is too short to show
    step = max(_TERMS_A_CHUNK // (MAX_TERMS * len(columns.text | columns.tags)), 1)
    starts = range(0, len(batch[columns.used[0]]), step)
    return [{name: values.slice(start, step) for name, values in batch.items()} for start in starts]


def _read_ids(batch: dict[str, pa.Array], part: FilePart, columns: NodeColumns) -> tuple[pa.Array, set[str]]:
    """The ids, and the user's type."""
    if columns.id == NO_ID:
        return content_hashes(batch), set()
    ids = clean_ids(batch[columns.id], part.origin(columns.id))
    if ids.null_count:
        at = int(np.argmax(ids.is_null().to_numpy(zero_copy_only=False)))
        after = f", as in the row after node {ids[at - 1].as_py()!r}" if at else ""
        raise InputError(f"{part.origin(columns.id)} has null or empty ids{after}. Give each row an id, or remove it.")
    _refuse_endless_repeats(ids, part, columns)
    return ids, type_name(batch[columns.id], part.is_typed(columns.id))


def _spill(batch: dict[str, pa.Array], part: FilePart, columns: NodeColumns, path: Path) -> Chunk:
    ids, id_types = _read_ids(batch, part, columns)
    if columns.references:
        referred = {name: clean_ids(batch[name], part.origin(name)) for name in columns.references}
        write_arrow(path.with_suffix(".references"), pa.table(referred))
    small: dict[str, Any] = {"id": ids}
    if columns.label:
        small["label"] = batch[columns.label]
    if columns.split:
        small["split"] = splitting.read_splits(batch[columns.split], part.origin(columns.split))
    elif columns.masks:
        masks = [(batch[name], part.origin(name)) if name else None for name in columns.masks]
        small["split"] = splitting.read_masks(masks, ids)
    if columns.time:
        small["written_time"] = batch[columns.time]
    write_arrow(path.with_suffix(".arrow"), pa.table(small))

    whole = {name: batch[name] for name in columns.dates}
    whole |= {name: as_text(batch[name], part.origin(name)) for name in columns.embedded}
    if whole:
        write_arrow(path.with_suffix(".whole"), pa.table(whole))

    read = [_read_feature(batch[name], part.origin(name), ids, columns) for name in columns.spilled]
    if read:
        block = read[0][0] if len(read) == 1 else np.hstack([block for block, _ in read])
        if ids.type == pa.int64():  # whose order is that of the nodes, so the features need no second copy to be sorted
            order = np.argsort(ids.to_numpy()).astype(np.int32)
            order.tofile(path.with_suffix(".order"))
            block = block.take(order, axis=0)
        block.tofile(path.with_suffix(".values"))
    # Equal layouts become one object, which keeps the result of a table with thousands of columns small.
    shared: dict[Layout, Layout] = {}
    layouts = tuple(shared.setdefault(layout, layout) for _, layout in read)
    label_source = (part.origin(columns.label), part.is_typed(columns.label)) if columns.label else None
    time_origin = part.origin(columns.time) if columns.time else None
    date_origins = tuple(map(part.origin, columns.dates))
    return Chunk(path, part.file.name, len(ids), id_types, label_source, time_origin, layouts, date_origins)


def _read_feature(values: pa.Array, origin: Origin, ids: pa.Array, columns: NodeColumns) -> tuple[Block, Layout]:
    if origin.column in columns.text:
        return term_block(terms_of(as_text(values, origin)), "text", origin)
    if origin.column in columns.tags:
        return term_block(tags_of(values, origin), "tags", origin)
    return read_column(values, origin, ids, origin.column in columns.categories)


def _refuse_endless_repeats(ids: pa.Array, part: FilePart, columns: NodeColumns) -> None:
    """A small compressed file may repeat a few rows until no memory holds them, so this does not wait for them all."""
    if len(ids) < _REPEAT_ROWS:
        return
    counts = ids.slice(0, _REPEAT_ROWS).value_counts()
    if len(counts) < _REPEAT_ROWS / 2:
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise InputError(
            f"The node id {repeated!r} has more than one row, in {part.file.name}, where most rows are repeats. "
            + _on_repeats(columns)
        )


def _on_repeats(columns: NodeColumns) -> str:
    if columns.time and not (columns.features or columns.references):  # as a table of labels is
        return "Keep one row for each node. Labels at several times need a `time` on the graph's tables too."
    return "Keep one row for each node" + (
        ", or set data.nodes.id to null if they have no ids." if columns.references else "."
    )


def gather_nodes(
    table: Table,
    columns: NodeColumns,
    settings: NodeSettings | TargetSettings,
    chunks: list[Chunk],
    label_kinds: Sequence[str],
) -> tuple[Nodes, NDArray[np.int64]]:
    """The nodes, and for each the row that it came from, counted through all the chunks."""
    small = [read_arrow(chunk.path.with_suffix(".arrow")) for chunk in chunks]
    id_types = set().union(*(chunk.id_types for chunk in chunks))
    ids = _plain_ids(join_ids([piece.pop("id") for piece in small]), id_types, table.name)
    order = sort_order(ids)
    ids = ids.take(order)
    _check_unique(ids, order, chunks, columns)
    bare = Nodes.unlabelled(ids, id_types, label_kinds)
    if not columns.label:
        return bare, order

    pieces = [Piece(x.pop("label"), *c.label_source) for x, c in zip(small, chunks, strict=True) if c.label_source]
    origin = Origin(table.name, columns.label, table.key)
    kind, labels = read_labels(LabelColumn(pieces, origin, settings.unlabelled, settings.label_separator), label_kinds)
    labels = labels.at(order)
    labelled, splits, lost = labels.labelled, bare.splits, 0
    if "split" in small[0]:
        rule, splits = "column", np.concatenate([piece["split"].to_numpy() for piece in small])[order]
        lost = int(np.count_nonzero(splits[~labelled]))
    elif columns.time:
        written = [(x["written_time"], c.time_origin) for x, c in zip(small, chunks, strict=True) if c.time_origin]
        rule, times = "time", read_times(written, Origin(table.name, columns.time, table.key))[order]
        undated = np.flatnonzero(labelled & np.isnan(times))
        if len(undated):
            raise InputError(
                f"{table.name}, column {columns.time!r}, has no time for {len(undated):,} labelled nodes, such as "
                f"{ids[undated[0]].as_py()!r}. Give them one, or split them another way."
            )
        if labelled.any():
            splits[labelled] = splitting.split_by_time(times[labelled], settings.split_shares)
    else:
        rule, splits = "hash", splitting.split_by_hash(bare.keys, settings.split_shares)
        if settings.stratify:
            splitting.spread_small_classes(splits, bare.keys, labels, settings.split_shares)
    splits[~labelled] = NO_SPLIT
    report = {"split_by": rule, "unlabelled_in_split": lost}
    return Nodes(ids, bare.id_types, bare.keys, kind, labels, splits, report), order


def _plain_ids(written: pa.Array, types: set[str], name: str) -> pa.Array:
    """Integers in place of floats, unless that leaves a row without an id of its own, as with `1` beside `1.0`."""
    ids = without_floats(written, types, name)
    return ids if ids is written or pc.count_distinct(ids) == pc.count_distinct(written) else written


def _check_unique(ids: pa.Array, order: NDArray[np.int64], chunks: list[Chunk], columns: NodeColumns) -> None:
    repeats = np.flatnonzero(pc.equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False))
    if len(repeats):
        at = int(repeats[0])
        holders = np.searchsorted(np.cumsum([chunk.rows for chunk in chunks]), order[at : at + 2], side="right")
        files = " and ".join(sorted({chunks[holder].file for holder in holders}))
        raise InputError(
            f"The node id {ids[at].as_py()!r} has more than one row, in {files}; repeated rows in all: "
            f"{len(repeats):,}. {_on_repeats(columns)}"
        )

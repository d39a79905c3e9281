"""The examples of a task on nodes: the target type's own rows, or those of `target.path`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT
from halograph.storage.pairs import NODES, Pairs
from halograph.storage.schema import NEVER, Moments
from halograph.storage.settings.data import AUTO, TargetSettings
from halograph.tasks.ingest.columns import is_bookkeeping
from halograph.tasks.ingest.ids import IdIndex
from halograph.tasks.ingest.labels.column import Labels
from halograph.tasks.ingest.names import listing
from halograph.tasks.ingest.nodes import Nodes
from halograph.tasks.ingest.pairs.examples import PairExamples, row_labels
from halograph.tasks.ingest.pairs.keys import joined, made_distinct
from halograph.tasks.ingest.pairs.store import PairTable
from halograph.tasks.ingest.target import TargetRows, times_as_written
from halograph.tasks.ingest.typed.edges import read_rows
from halograph.tasks.ingest.typed.moments import Clock, column_of
from halograph.tasks.ingest.typed.nodes import Numbering, TypeNodes
from halograph.tasks.ingest.typed.splits import Splits, as_of, example_moments, timed_splits
from halograph.tasks.ingest.typed.tables import Request


@dataclass(frozen=True)
class _Given:
    """Examples in their table's order."""

    nodes: NDArray[np.int32]
    kind: str
    labels: Labels
    splits: Splits | None
    shares: tuple[float, float, float]
    times: Moments  # not finite where there is none
    written: pa.ChunkedArray | None
    where: str  # the times are, for a message
    report: dict[str, Any]


def target_has_times(request: Request, table: PairTable, *, has_others: bool) -> bool:
    """Whether the rows of `target.path` are taken in time. With `has_others`, there are times to fall back on."""
    assert request.own_table is not None
    (rows, columns), may_have = table, request.own_table.time == AUTO
    if not request.sources.data.has_times or not (columns.time or may_have):
        return False
    if columns.label and not (columns.time or has_others):
        if request.unit == NODES and all(x in columns.used or is_bookkeeping(rows, x) for x in rows.columns):
            return False  # no column could be a time, so these are as labels in the nodes' own table
        raise InputError(
            f"The graph's tables have times, but it is unclear when the examples of {rows.name} are: it has the "
            f"columns {listing(rows.columns)}. Name one in target.time, or set that to null to let examples see "
            "their future."
        )
    return True


def are_timed(request: Request, table: PairTable | None, own: Moments | None, nodes: Nodes) -> bool:
    if table:
        timed, has_labels = target_has_times(request, table, has_others=own is not None), bool(table[1].label)
    else:
        timed, has_labels = own is not None, bool(nodes.labels.labelled.any())
    return timed or (request.as_of is not None and not has_labels)


def untimed_examples(request: Request, table: PairTable | None, learned: TypeNodes) -> Nodes:
    """The target type's nodes, with their labels and splits."""
    if not (table and (target := request.own_table)):
        return learned.nodes
    named = replace(target, id=table[1].src)
    rows = TargetRows.read(table[0], named, request.kinds, request.new_scratch(), request.pool)
    index, rule = IdIndex.open(learned.scratch), request.sources.data.dangling
    return rows.label(learned.nodes, index, rule, request.folder, learned.start)


def timed_examples(
    request: Request, table: PairTable | None, numbering: Numbering, own: Moments | None, clock: Clock
) -> tuple[PairExamples, int]:
    """With the place of the first that is published. `own` are the moments of the target type's nodes."""
    learned = numbering.types[request.learned]
    own = np.full(len(learned), np.nan) if own is None else own
    if table and request.own_table:
        given = _of_target(request, request.own_table, table, numbering, own, clock)
    else:
        given = _of_own_rows(request, learned, own)

    def name_of(row: int) -> str:
        return f"that of {numbering[given.nodes[row]].as_py()!r}"

    now, labels, nodes = as_of(request, clock), given.labels, given.nodes
    moments = example_moments(given.times, labels.labelled, now, given.where, name_of)
    splits, report = timed_splits(request, clock, moments, labels.labelled, given.splits, given.shares)
    if table and len(twice := _repeats(joined(numbering.keys[nodes], moments))):
        raise InputError(
            f"{table[0].name} has {len(twice):,} rows that repeat another's id and time, such as {name_of(twice[0])} "
            f"at {clock.text(moments[twice[0]])}. Keep one row for each node and time."
        )
    written, first_published = given.written, 0
    if request.as_of is not None:
        # A node whose time is missing exists all the same, and sees its own row.
        added = (learned.start + np.flatnonzero(~(own > now) | (own == NEVER))).astype(np.int32)
        if not len(added):
            raise InputError(
                f"predict.as_of is {request.as_of}, and the first {learned.name} is from {clock.text(own.min())}. "
                "Name a later time."
            )
        written, first_published = None, len(nodes)
        labels = _with_blanks(labels, len(added))
        nodes, moments = np.append(nodes, added), np.append(moments, np.full(len(added), now))
        splits = np.append(splits, np.full(len(added), NO_SPLIT, np.int8))
    keys = made_distinct(joined(numbering.keys[nodes], moments), splits)
    pairs, times = Pairs(nodes, nodes, np.zeros(len(nodes), np.int32)), written or clock.as_column(moments)
    return PairExamples(pairs, keys, given.kind, labels, splits, times, report | given.report, moments), first_published


def _of_target(
    request: Request, target: TargetSettings, table: PairTable, numbering: Numbering, own: Moments, clock: Clock
) -> _Given:
    learned = numbering.types[request.learned]
    rows = read_rows(request, numbering, table, (learned, learned))
    nodes, where = rows.pairs.src, column_of(rows) if rows.columns.time else f"{learned.key}.time"
    if rows.times is not None:
        clock.check(rows.times, rows.are_dates, where)
    times = own[nodes - learned.start] if rows.times is None else rows.times
    columns = {"id": rows.columns.src} | {key: getattr(rows.columns, key) for key in ("label", "split", "time")}
    report = {"own_table": rows.report | {"columns": columns}}
    kind, labels = row_labels(rows, target, request.kinds)
    return _Given(nodes, kind, labels, rows.splits, target.split_shares, times, rows.written_times(), where, report)


def _of_own_rows(request: Request, learned: TypeNodes, own: Moments) -> _Given:
    nodes, source, written = learned.nodes, learned.source, None
    local = np.argsort(learned.order) if source else np.arange(len(learned))
    if request.as_of is not None:  # the others would be scored for nothing
        local = local[nodes.labels.labelled[local]]
    elif source and source.own_time:
        written = times_as_written(source.table, source.own_time, learned.chunks)
    splits = nodes.splits[local] if nodes.report["split_by"] == "column" else None
    shares, where = request.types.nodes[learned.name].split_shares, f"{learned.key}.time"
    report = {"unlabelled_in_split": nodes.report["unlabelled_in_split"]}
    indices, labels = (learned.start + local).astype(np.int32), nodes.labels.at(local)
    return _Given(indices, nodes.label_kind, labels, splits, shares, own[local], written, where, report)


def _repeats(hashes: NDArray[np.int64]) -> list[int]:
    order = np.argsort(hashes)
    return order[1:][hashes[order[1:]] == hashes[order[:-1]]].tolist()


def _with_blanks(labels: Labels, count: int) -> Labels:
    blanks = np.empty((count, *labels.values.shape[1:]), labels.values.dtype)
    blanks[:] = labels.blank
    labelled = np.append(labels.labelled, np.zeros(count, bool))
    return replace(labels, values=np.concatenate([labels.values, blanks]), labelled=labelled)

"""The examples of the tasks on edges and links: the rows of the target type, or those of `target.path`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import ASKED_FILE, NEGATIVES_FILE, NO_SPLIT, VAL
from halograph.storage.pairs import LINKS, unordered_codes
from halograph.storage.settings.data import EdgeSettings, TargetSettings
from halograph.storage.topology import spans
from halograph.tasks.ingest.pairs.examples import PairExamples, row_labels, row_splits
from halograph.tasks.ingest.pairs.keys import made_distinct, row_hashes
from halograph.tasks.ingest.pairs.links import find_links, link_labels, pairs_and_links
from halograph.tasks.ingest.pairs.negatives import match_negatives
from halograph.tasks.ingest.pairs.rows import Rows
from halograph.tasks.ingest.pairs.store import write_pairs
from halograph.tasks.ingest.typed.edges import Mask, TypeEdges, read_rows, with_features
from halograph.tasks.ingest.typed.moments import Clock, column_of
from halograph.tasks.ingest.typed.node_examples import target_has_times
from halograph.tasks.ingest.typed.nodes import Numbering
from halograph.tasks.ingest.typed.splits import Splits, as_of, example_moments, timed_splits
from halograph.tasks.ingest.typed.tables import Request, Tables


@dataclass(frozen=True)
class PairTask:
    examples: PairExamples
    learned: TypeEdges  # with its features stored
    # Links without times: by edge type, the rows that carry messages in training, and after it. Unnamed types have all.
    in_training: dict[str, Mask] = field(default_factory=dict)
    known: dict[str, Mask] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # of the files of pairs, by name
    report: dict[str, Any] = field(default_factory=dict)


def pairs_are_timed(request: Request, tables: Tables, learned: TypeEdges) -> bool:
    if request.own_table and tables.target:
        return target_has_times(request, tables.target, has_others=False)
    return learned.moments is not None


class PairReader:
    """`clock` is None unless the examples have times."""

    def __init__(self, request: Request, tables: Tables, numbering: Numbering, clock: Clock | None) -> None:
        self._request, self._tables, self._numbering, self._clock = request, tables, numbering, clock

    def read(self, edge_types: Mapping[str, TypeEdges]) -> PairTask:
        learned = edge_types[self._request.learned]
        if self._request.unit != LINKS:
            return self._edges(learned)
        learned = with_features(self._request, learned)
        task = self._events(learned, self._clock) if self._clock else self._links(learned, edge_types)
        return self._with_given_pairs(task)

    def _edges(self, learned: TypeEdges) -> PairTask:
        request, rows = self._request, _rows(learned)
        settings: EdgeSettings | TargetSettings = request.types.edges[learned.name]
        if request.own_table and self._tables.target:
            settings, rows = request.own_table, self._read(self._tables.target, learned)
        kind, labels = row_labels(rows, settings, request.kinds)
        are_own = rows is learned.rows
        learned = with_features(request, learned, labels if are_own else None)
        hashes, moments = row_hashes(rows, self._numbering.keys, learned.table if are_own else None), rows.times
        if self._clock:
            moments, splits, report = self._in_time(rows, labels.labelled, settings, self._clock)
        else:
            splits, report = row_splits(rows, labels, hashes, self._numbering.keys, settings)
        report |= {} if are_own else {"own_table": rows.report | {"columns": asdict(rows.columns)}}
        keys = made_distinct(hashes, splits, labels.values)
        examples = PairExamples(rows.pairs, keys, kind, labels, splits, rows.written_times(), report, moments)
        return PairTask(examples, replace(learned, row_keys=keys) if are_own else learned)

    def _links(self, learned: TypeEdges, edge_types: Mapping[str, TypeEdges]) -> PairTask:
        settings = replace(self._request.types.edges[learned.name], undirected=learned.undirected)
        links = find_links(_rows(learned), self._numbering.keys, settings, self._request.kinds)
        held_out = links.examples.pairs[links.examples.splits >= VAL]
        codes, ends = unordered_codes(held_out.src, held_out.dst), {learned.src.name, learned.dst.name}
        in_training = {
            name: ~np.isin(unordered_codes(each.pairs.src, each.pairs.dst), codes)
            for name, each in edge_types.items()
            if name != learned.name and {each.src.name, each.dst.name} == ends
        }
        report = links.report | {"other_rows_on_held_out_pairs": sum(int((~x).sum()) for x in in_training.values())}
        known = {learned.name: learned.pairs.src != learned.pairs.dst}
        return PairTask(links.examples, learned, in_training | {learned.name: links.in_training}, known, {}, report)

    def _events(self, learned: TypeEdges, clock: Clock) -> PairTask:
        """Each row is a link at its own moment. None need be held out, as an example sees only earlier ones."""
        rows, settings = _rows(learned), self._request.types.edges[learned.name]
        # Without relations, that a node is linked to itself says nothing to learn.
        eligible = (rows.pairs.src != rows.pairs.dst) | bool(rows.relations)
        eligible &= True if rows.splits is None else rows.splits != NO_SPLIT
        moments, splits, label_report = self._in_time(rows, eligible, settings, clock)
        keys = made_distinct(row_hashes(rows, self._numbering.keys, learned.table), splits)
        kind, labels = link_labels(rows, splits, self._request.kinds)
        label_report["unlabelled_in_split"] = 0
        examples = PairExamples(rows.pairs, keys, kind, labels, splits, rows.written_times(), label_report, moments)
        report = dict.fromkeys(("training_links_dropped", "training_rows_on_held_out_pairs", "late_rows"), 0)
        report["distinct"] = pairs_and_links(rows.pairs, undirected=learned.undirected)[1].count
        report |= {"events": len(rows), "message_rows": len(rows), "no_split": int((splits == NO_SPLIT).sum())}
        return PairTask(examples, replace(learned, row_keys=keys), report=report)

    def _in_time(
        self, rows: Rows, labelled: Mask, settings: EdgeSettings | TargetSettings, clock: Clock
    ) -> tuple[NDArray[np.float64], Splits, dict[str, Any]]:
        moments = self._moments(rows, labelled, clock)
        return moments, *timed_splits(self._request, clock, moments, labelled, rows.splits, settings.split_shares)

    def _moments(self, rows: Rows, labelled: Mask, clock: Clock) -> NDArray[np.float64]:
        def name_of(row: int) -> str:
            return "that from {!r} to {!r}".format(*rows.name_of(row))

        times = np.full(len(rows), np.nan) if rows.times is None else rows.times
        clock.check(times, rows.are_dates, column_of(rows))
        return example_moments(times, labelled, as_of(self._request, clock), column_of(rows), name_of)

    def _with_given_pairs(self, task: PairTask) -> PairTask:
        folder, report, digests = self._request.folder, dict(task.report), {}
        if self._tables.target:
            asked = self._read(self._tables.target, task.learned)
            columns = dict(vars(asked.pairs))
            if self._clock:
                columns["moment"] = self._moments(asked, np.zeros(len(asked), bool), self._clock)
            digests[ASKED_FILE] = write_pairs(folder / ASKED_FILE, columns, asked.written_times())
            report["asked"] = asked.report | {"columns": asdict(asked.columns)}
        if self._tables.negatives:
            given = self._read(self._tables.negatives, task.learned)
            columns, report["negatives"] = _negatives(given, task.examples, undirected=task.learned.undirected)
            digests[NEGATIVES_FILE] = write_pairs(folder / NEGATIVES_FILE, columns)
        return replace(task, digests=digests, report=report)

    def _read(self, table: Any, learned: TypeEdges) -> Rows:
        return read_rows(self._request, self._numbering, table, (learned.src, learned.dst), learned.relations)


def _rows(learned: TypeEdges) -> Rows:
    assert learned.rows is not None
    return learned.rows


def _negatives(given: Rows, links: PairExamples, *, undirected: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are given for one link hold for each of its held-out events."""
    if not given.columns.link_ends:
        return match_negatives(given, links, undirected=undirected)
    by_link = pairs_and_links(links.pairs, undirected=undirected)[1]
    held_out = links.splits >= VAL
    one_each = by_link.some_row(held_out)
    distinct = replace(links, pairs=links.pairs[one_each], splits=links.splits[one_each])
    columns, report = match_negatives(given, distinct, undirected=undirected)
    events = np.flatnonzero(held_out)
    events = events[np.argsort(by_link.of_row[events], kind="stable")]
    counts = np.bincount(by_link.of_row[events], minlength=by_link.count)
    of_negative = counts[columns["link"]]
    link = events[spans((np.cumsum(counts) - counts)[columns["link"]], of_negative)]
    repeated = {name: np.repeat(values, of_negative) for name, values in columns.items()}
    return repeated | {"link": link, "split": links.splits[link]}, report

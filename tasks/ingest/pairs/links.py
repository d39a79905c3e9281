"""From rows to distinct links, each with its split, and to the rows that training may pass messages along.

A pair is two nodes in either order. If any link on a pair is held out, nothing on that pair carries messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.graph import NO_SPLIT, TRAIN, VAL
from halograph.storage.pairs import DESTINATION, SOURCE, Pairs, unordered_codes
from halograph.storage.settings.data import EdgeSettings
from halograph.tasks.ingest import splits as splitting
from halograph.tasks.ingest.ids import run_starts
from halograph.tasks.ingest.labels import read_labels
from halograph.tasks.ingest.labels.column import LabelColumn, Labels, Piece
from halograph.tasks.ingest.pairs.examples import PairExamples
from halograph.tasks.ingest.pairs.keys import Keys, link_hashes, made_distinct, pair_hashes
from halograph.tasks.ingest.pairs.rows import Rows
from halograph.tasks.ingest.values import Origin

Mask = NDArray[np.bool_]
Splits = NDArray[np.int8]


@dataclass(frozen=True)
class Links:
    examples: PairExamples
    in_training: Mask  # for each row: whether it carries messages in training
    report: dict[str, Any]


@dataclass(frozen=True)
class Groups:
    """Rows by a code that they share. The groups are in the order of their codes."""

    of_row: NDArray[np.int64]
    count: int

    @staticmethod
    def by(codes: NDArray[np.int64]) -> "Groups":
        order = np.argsort(codes)
        numbers = np.cumsum(run_starts(codes[order]))
        of_row = np.empty_like(order)
        of_row[order] = numbers - 1
        return Groups(of_row, int(numbers[-1]))

    def most(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each group's largest value, or 0 if that is larger."""
        found = np.zeros(self.count, values.dtype)
        np.maximum.at(found, self.of_row, values)
        return found

    def earliest(self, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """NaN for a group without a time."""
        found = np.full(self.count, np.nan)
        np.fmin.at(found, self.of_row, times)
        return found

    def some_row(self, preferred: Mask | None = None) -> NDArray[np.int64]:
        """A row of each group, and a preferred one where it has any."""
        rows = np.empty(self.count, np.int64)
        rows[self.of_row] = np.arange(len(self.of_row))
        if preferred is not None:
            rows[self.of_row[preferred]] = np.flatnonzero(preferred)
        return rows


def pairs_and_links(rows: Pairs, *, undirected: bool) -> tuple[Groups, Groups]:
    """The rows by pair, and by link."""
    by_pair = Groups.by(unordered_codes(rows.src, rows.dst))
    relations = int(rows.relation.max()) + 1
    if undirected and relations == 1:
        return by_pair, by_pair
    codes = 2 * (by_pair.of_row * relations + rows.relation)
    return by_pair, Groups.by(codes if undirected else codes + (rows.src > rows.dst))


def find_links(rows: Rows, node_keys: Keys, settings: EdgeSettings, kinds: Sequence[str]) -> Links:
    by_pair, by_link = pairs_and_links(rows.pairs, undirected=settings.undirected)
    is_loop = rows.pairs.src == rows.pairs.dst
    # Without relations, that a node is linked to itself says nothing to learn.
    rule, given = _row_splits(rows, by_pair, ~is_loop | bool(rows.relations), node_keys, settings.split_shares)
    on_held_out_pair = by_pair.most(given)[by_pair.of_row] >= VAL
    in_training = (given == TRAIN) & ~on_held_out_pair & ~is_loop

    written = by_link.some_row(rows.pairs.src < rows.pairs.dst)  # of an undirected link's two ways, always the same
    links, splits = rows.pairs[written], by_link.most(given)
    # With relations, a different triple on a held-out pair stays an example, as in the usual protocol.
    shadowed = (splits == TRAIN) & on_held_out_pair[written] & (not rows.relations)
    splits[shadowed] = NO_SPLIT

    keys = made_distinct(link_hashes(links, node_keys, rows.relations, unordered=settings.undirected), splits)
    kind, labels = link_labels(rows, splits, kinds)
    label_report = {"split_by": rule, "unlabelled_in_split": 0}
    report = {
        "distinct": len(links),
        "no_split": int(np.count_nonzero(splits == NO_SPLIT)),
        "training_links_dropped": int(np.count_nonzero(shadowed)),
        "training_rows_on_held_out_pairs": int(np.count_nonzero((given == TRAIN) & on_held_out_pair)),
        "late_rows": int(np.count_nonzero((given == NO_SPLIT) & ~is_loop)) if rule == "time" else 0,
        "message_rows": int(np.count_nonzero(in_training)),
    }
    examples = PairExamples(links, keys, kind, labels, splits, _first_times(rows, by_link), label_report)
    return Links(examples, in_training, report)


def link_labels(rows: Rows, splits: Splits, kinds: Sequence[str]) -> tuple[str, Labels]:
    origin = Origin(rows.table.name, "", rows.table.key)
    return read_labels(LabelColumn([Piece(pa.array(splits != NO_SPLIT), origin, True)], origin, (), None), kinds)


def _row_splits(
    rows: Rows, by_pair: Groups, eligible: Mask, node_keys: Keys, shares: Sequence[float]
) -> tuple[str, Splits]:
    """The rule, and the split that it gives each row."""
    if rows.splits is not None:
        rule, splits = "column", rows.splits.copy()
    elif rows.times is not None:
        rule, splits = "time", _by_first_time(rows.require_times(eligible), by_pair, eligible, shares)
    else:
        rule, splits = "hash", splitting.split_by_hash(pair_hashes(rows.pairs, node_keys, unordered=True), shares)
    splits[~eligible] = NO_SPLIT
    return rule, splits


def _by_first_time(times: NDArray[np.float64], by_pair: Groups, eligible: Mask, shares: Sequence[float]) -> Splits:
    """A pair goes by its first time. A training pair's rows from after the training period are in no split."""
    first, counts = by_pair.earliest(times), eligible[by_pair.some_row()]
    of_pair = np.zeros(by_pair.count, np.int8)
    if counts.any():
        of_pair[counts] = splitting.split_by_time(first[counts], shares)
    splits = of_pair[by_pair.of_row]
    held_out_from = first[of_pair >= VAL].min(initial=np.inf)
    splits[(splits == TRAIN) & (times >= held_out_from)] = NO_SPLIT
    return splits


def _first_times(rows: Rows, by_link: Groups) -> pa.ChunkedArray | None:
    if rows.times is None or (written := rows.written_times()) is None:
        return None
    return written.take(by_link.some_row(rows.times == by_link.earliest(rows.times)[by_link.of_row]))


def sides_of(rows: Pairs, num_nodes: int) -> NDArray[np.int8] | None:
    """None if some node is both a source and a destination."""
    sides = np.zeros(num_nodes, np.int8)
    sides[rows.src] = SOURCE
    if sides[rows.dst].any():
        return None
    sides[rows.dst] = DESTINATION
    return sides

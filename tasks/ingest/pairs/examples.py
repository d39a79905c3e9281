"""The examples of a pair task, and those of the tasks on edges in particular: each row, with its label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from halograph.storage.pairs import LINKS, Pairs, Unit
from halograph.storage.settings.data import EdgeSettings, TargetSettings
from halograph.tasks.ingest import splits as splitting
from halograph.tasks.ingest.labels import read_labels
from halograph.tasks.ingest.labels.column import LabelColumn, Labels
from halograph.tasks.ingest.pairs.keys import Keys, pair_hashes
from halograph.tasks.ingest.pairs.rows import Rows
from halograph.tasks.ingest.values import Origin


@dataclass(frozen=True)
class PairExamples:
    pairs: Pairs
    keys: Keys
    label_kind: str
    labels: Labels
    splits: NDArray[np.int8]
    times: pa.ChunkedArray | None  # as written
    report: dict[str, Any]  # for the section on labels
    moments: NDArray[np.float64] | None = None  # edges: their times as numbers

    def node_splits(self, num_nodes: int, unit: Unit) -> NDArray[np.int8]:
        """For each node, the earliest split among the examples that name it.

        Held-out links give none. Transforms go by these splits, and must not depend on which nodes such links join.
        """
        splits = np.zeros(num_nodes, np.int8)
        for split in (TRAIN,) if unit == LINKS else (TEST, VAL, TRAIN):
            members = self.splits == split
            splits[self.pairs.src[members]] = splits[self.pairs.dst[members]] = split
        return splits


def row_labels(rows: Rows, settings: EdgeSettings | TargetSettings, kinds: Sequence[str]) -> tuple[str, Labels]:
    """The kind of label, and each row's. All are blank where the table has none."""
    if rows.columns.label is None:
        kind, labels = read_labels(LabelColumn.absent(), kinds)
        return kind, labels.at(np.full(len(rows), -1))
    origin = Origin(rows.table.name, rows.columns.label, rows.table.key)
    return read_labels(LabelColumn(rows.label_pieces(), origin, settings.unlabelled, settings.label_separator), kinds)


def row_splits(
    rows: Rows, labels: Labels, hashes: Keys, node_keys: Keys, settings: EdgeSettings | TargetSettings
) -> tuple[NDArray[np.int8], dict[str, Any]]:
    """Each labelled row's split, and entries for the report. By hash, all rows between two nodes share a split."""
    labelled, splits, lost = labels.labelled, np.zeros(len(rows), np.int8), 0
    if rows.columns.label is None:
        rule = None
    elif rows.splits is not None:
        rule, splits, lost = "column", rows.splits.copy(), int(np.count_nonzero(rows.splits[~labelled]))
    elif rows.times is not None:
        rule, times = "time", rows.require_times(labelled)
        if labelled.any():
            splits[labelled] = splitting.split_by_time(times[labelled], settings.split_shares)
    else:
        by_pair = pair_hashes(rows.pairs, node_keys, unordered=True)
        rule, splits = "hash", splitting.split_by_hash(by_pair, settings.split_shares)
        if isinstance(settings, TargetSettings) and settings.stratify:
            splitting.spread_small_classes(splits, hashes, labels, settings.split_shares)
    splits[~labelled] = NO_SPLIT
    return splits, {"split_by": rule, "unlabelled_in_split": lost}

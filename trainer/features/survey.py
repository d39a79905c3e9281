"""Finds the layout of each node table, once for each graph and transform, and keeps it beside the table.

It follows from all of a table's rows, so the planner and every rank agree on it whatever the partition.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from halograph.storage.derived import derived
from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import StoredGraph
from halograph.storage.inputs.passes import Rows, in_steps
from halograph.storage.model import ModelCard
from halograph.storage.stages import fingerprint
from halograph.storage.transform import FeatureTransform
from halograph.trainer import _packing  # type: ignore[attr-defined]
from halograph.trainer.cost.workload import ELEMENT_BYTES
from halograph.trainer.features.layout import CODE, FLAG, LISTED, ONE, REAL, Layout

VERSION = 1  # raise it when the layout changes, or the values that a stored transform gives
FILE = "layout.safetensors"  # without any array where the table is dense
LEAST_SAVING = 64  # bytes a row. Narrower rows cost about what their ids do
MOST_CODES = 256
ROWS_FOR_A_CODE = 16  # a column with more values than one for so many rows is real-valued, even in a small table
SPARSE_SHARE = 0.25  # a column that is set in no more of the first rows may be listed


def layouts_of(
    graph: StoredGraph, card: ModelCard, advance: Callable[[], None] = lambda: None
) -> tuple[Layout | None, ...]:
    """For each of the graph's node tables; None where it stays dense. `advance` is called while one is surveyed."""
    found: list[Layout | None] = [None] * len(card.node_transforms)
    for kind, table, transform in _candidates(graph, card):
        layout = _kept(table, transform, advance)
        if layout and _is_worthwhile(layout.row_bytes, transform.width, ELEMENT_BYTES[card.precision]):
            found[kind] = layout
    return tuple(found)


def is_surveyed(graph: StoredGraph, card: ModelCard) -> bool:
    """Whether `layouts_of` will have no features to read."""
    return all((_folder(table, transform) / FILE).exists() for _, table, transform in _candidates(graph, card))


def survey(table: FeatureRows, transform: FeatureTransform, advance: Callable[[], None]) -> Layout | None:
    """None, as soon as the rows that were read show that no layout is clearly smaller."""
    encode, tally = transform.bind_undivided(table), None
    for piece in range(len(table.feature_pieces)):
        for raw in in_steps(table.read_features(piece), transform.width):
            rows = np.ascontiguousarray(encode(raw))
            tally = tally or _Tally(rows, table.feature_pieces[-1][1], transform.divides_rows)
            tally.add(rows)
            if not _is_worthwhile(tally.smallest().row_bytes, transform.width):
                return None
        advance()
    return tally.layout() if tally else None


def _is_worthwhile(row_bytes: int, width: int, element_bytes: int = 4) -> bool:
    """Float64 counts as float32, or every table would qualify."""
    dense = width * min(element_bytes, 4)
    return row_bytes <= min(dense / 2, dense - LEAST_SAVING)


def _candidates(graph: StoredGraph, card: ModelCard) -> list[tuple[int, FeatureRows, FeatureTransform]]:
    return [
        (kind, graph.node_tables[kind], card.node_transforms[kind])
        for kind, width in enumerate(card.feature_widths)
        if _is_worthwhile(1, width, ELEMENT_BYTES[card.precision])
    ]


def _folder(table: FeatureRows, transform: FeatureTransform) -> Path:
    return table.folder / "layouts" / fingerprint([VERSION, transform.to_json()])


def _kept(table: FeatureRows, transform: FeatureTransform, advance: Callable[[], None]) -> Layout | None:
    def write(draft: Path) -> None:
        layout = survey(table, transform, advance)
        (draft / FILE).write_bytes(safetensors.numpy.save(layout.to_arrays() if layout else {}))

    stored = safetensors.numpy.load_file(derived(_folder(table, transform), write) / FILE)
    return Layout.from_arrays(stored) if stored else None


class _Tally:
    """What the rows so far have held. The first of them decide which columns may be listed."""

    def __init__(self, first: Rows, all_rows: int, divides: bool) -> None:
        width, self._divides = first.shape[1], divides
        self._most_codes = int(np.clip(all_rows // ROWS_FOR_A_CODE, 2, MOST_CODES))
        # By their bits, as the packer goes: a row that does not list a column has 0.0 there, and never -0.0.
        self._sparse = np.count_nonzero(first.view(np.uint32), axis=0) <= SPARSE_SHARE * len(first)
        self._rows, self._nonzeros = 0, np.zeros(width, np.int64)
        self._values = np.zeros((width, self._most_codes), np.uint32)  # each column's distinct ones, but for zero
        self._sizes = np.zeros(width, np.int32)  # how many those are, until they are too many
        self._most = np.zeros(2, np.int64)  # steps and entries

    def add(self, rows: Rows) -> None:
        self._rows += len(rows)
        _packing.survey(rows.view(np.uint32), self._sparse, self._nonzeros, self._values, self._sizes, self._most)

    def smallest(self) -> Layout:
        """Without its palette. More rows can only make it larger."""
        distinct = self._sizes + self._has_zero
        kinds = np.where(distinct <= 2, FLAG, np.where(distinct <= self._most_codes, CODE, REAL)).astype(np.uint8)
        share = float(self._nonzeros.sum() / (self._rows * len(kinds)))
        no_palette = np.zeros(len(kinds) + 1, np.int32), np.empty(0, np.uint32)
        unlisted = Layout(kinds, *no_palette, self._divides, 0, 0, 0, share)
        of_sparse = kinds[self._sparse]
        value_bytes = 4 if (of_sparse == REAL).any() else int((of_sparse == CODE).any())
        steps, entries = self._most.tolist()
        kinds = np.where(self._sparse, np.uint8(LISTED), kinds)
        listed = Layout(kinds, *no_palette, self._divides, max(steps, 1), entries, value_bytes, share)
        return min(unlisted, listed, key=lambda layout: layout.row_bytes)

    def layout(self) -> Layout:
        bare = self.smallest()
        # A constant column is a flag too: 0 or its value, or 0 or 1.
        with_zero, sizes = self._has_zero | (self._sizes == 1), np.maximum(self._sizes, 1)
        values = np.column_stack([np.zeros(len(sizes), np.uint32), self._values[:, : sizes.max()]])
        values[self._sizes == 0, 1] = ONE
        kept = np.arange(values.shape[1]) <= sizes[:, None]
        kept[:, 0] = with_zero
        kept[(bare.kinds == REAL) | ((bare.kinds == LISTED) & (bare.value_bytes == 4))] = False
        starts = np.concatenate([[0], np.cumsum(kept.sum(axis=1))]).astype(np.int32)
        return replace(bare, starts=starts, palette=values[kept])

    @property
    def _has_zero(self) -> NDArray[np.bool_]:
        return self._nonzeros < self._rows

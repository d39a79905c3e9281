"""Features that give the label away, as a rating does its own sign: one of the two all but decides the other."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import RELATION_COLUMN
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.inputs.passes import with_spans
from halograph.tasks.ingest.columns import looks_numeric
from halograph.tasks.ingest.labels.column import Piece
from halograph.tasks.ingest.values import to_numbers

_MOST_ROWS, _MOST_VALUES = 50_000, 1_000_000
_ROWS_A_RULE = 10  # with fewer rows for each leaf or category, a tree could learn anything by heart
_LEAVES_FOR_AMOUNTS = 32
_FEW_VALUES = 20  # a feature with no more may be the label's sign, or its band
_LEFT_UNEXPLAINED = 0.01  # of the error that one answer for all rows makes


@dataclass(frozen=True)
class Series:
    values: NDArray[Any]  # NaN for a gap
    is_ordered: bool  # amounts, rather than the codes of classes

    @classmethod
    def of(cls, piece: Piece, *, as_classes: bool = False) -> Self | None:
        """None for lists, and whatever else is neither amounts nor classes."""
        values = piece.values
        if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
            return None
        if as_classes or not looks_numeric(values):
            codes = pc.dictionary_encode(values).indices.cast(pa.float64())
            return cls(codes.to_numpy(zero_copy_only=False), False)
        try:
            return cls(to_numbers(values, piece.origin), True)
        except InputError:
            return None


def gives_away(feature: Series, label: Series) -> bool:
    present = np.flatnonzero(np.isfinite(feature.values) & np.isfinite(label.values))
    rows = present[:: len(present) // _MOST_ROWS + 1]
    ours, theirs = (np.unique(series.values[rows], return_inverse=True)[1] for series in (feature, label))
    if not (ours.any() and theirs.any()):
        return False
    if _decides(Series(ours, feature.is_ordered), Series(theirs, label.is_ordered)):
        return True
    return bool(ours.max() < _FEW_VALUES) and _decides(Series(theirs, label.is_ordered), Series(ours, False))


def edge_giveaways(graph: StoredGraph) -> list[str]:
    """The edge table's columns that give away the labels of the training rows."""
    table = graph.edge_table()
    if table is None or not graph.pairs_are_edge_rows:
        return []
    found = list(graph.report["edge_features"]["equal_to_label"])
    training = np.flatnonzero(graph.splits() == TRAIN)
    chosen = training[:: len(training) // min(_MOST_ROWS, max(_MOST_VALUES // table.raw_width, 1000)) + 1]
    labels = graph.labels()[chosen]
    if labels.ndim == 1:
        label, rows = Series(labels, not graph.classes), table.rows()[chosen]
        for span, column in with_spans(table):
            name, kind = column["name"], column["kind"]
            for at in range(column["width"] if kind in ("number", "list", "category") else 0):
                if gives_away(Series(rows[:, span.start + at], kind != "category"), label):
                    found.append(f"{name}[{at}]" if kind == "list" else name)
    relation = graph.report["edges"]["columns"]["relation"]
    return [relation if name == RELATION_COLUMN else name for name in dict.fromkeys(found)]


def _decides(cause: Series, effect: Series) -> bool:
    """Whether a small tree on one tells the other. Both are given as places among their distinct values."""
    # Imported here, as it takes a second, and most jobs have no features on their edges.
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    inputs, truth = cause.values, effect.values
    leaves = 2 * (int(truth.max()) + 1)
    leaves = min(leaves, _LEAVES_FOR_AMOUNTS) if effect.is_ordered else leaves
    if len(truth) < _ROWS_A_RULE * max(leaves, 0 if cause.is_ordered else int(inputs.max()) + 1):
        return False
    if not cause.is_ordered:  # categories that mean the same become neighbours
        inputs = (np.bincount(inputs, truth) / np.bincount(inputs))[inputs]
    tree = (DecisionTreeRegressor if effect.is_ordered else DecisionTreeClassifier)(max_leaf_nodes=leaves)
    told = tree.set_params(random_state=0).fit(inputs[:, None], truth).predict(inputs[:, None])
    if effect.is_ordered:
        return bool(np.mean((told - truth) ** 2) <= _LEFT_UNEXPLAINED * truth.var())
    others = len(truth) - np.bincount(truth).max()
    return bool(others >= _ROWS_A_RULE and np.count_nonzero(told != truth) <= _LEFT_UNEXPLAINED * others)

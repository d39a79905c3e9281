"""A model's inputs as the user knows them: by column, and with the values of the table."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import DEGREE_COLUMNS
from halograph.storage.inputs.column import CATEGORIES, DATES, NUMBERS, InputColumn
from halograph.storage.inputs.numbers import NumberCodes
from halograph.storage.inputs.passes import with_spans
from halograph.storage.inputs.terms import term_hashes
from halograph.storage.transform import FeatureTransform
from halograph.tasks.drift.tables import column_prefix
from halograph.tasks.ingest.features import DEGREE_COLUMN


@dataclass(frozen=True)
class Feature:
    """A column of a node table, or one number of a column of lists."""

    name: str
    width: int  # in the model's input
    place: int | None  # in a raw row; None where no one value stands for it
    column: InputColumn
    stored: dict[str, Any]  # the column's description in the graph

    def value(self, raw: NDArray[np.float32]) -> int | float | str | None:
        """None for a gap, and for text and tags, of which only hashes are stored."""
        if self.place is None or not np.isfinite(number := raw[self.place]):
            return None
        if self.name in DEGREE_COLUMNS:  # stored as logarithms
            return round(math.expm1(number))
        if self.column.holds == NUMBERS:
            return int(number) if abs(number) < 2**24 and number == int(number) else float(str(number))
        if self.column.holds == DATES:
            moment = np.datetime64(int(number), "D") + np.timedelta64(int(raw[self.place + 1]), "s")
            return str(moment).removesuffix("T00:00:00")
        if "categories" in self.stored:
            return str(self.stored["categories"][int(number)])
        known = self.column.categories or ()  # too many to be listed in the graph, which has their hashes
        return next((known[at] for at in np.flatnonzero(term_hashes(pa.array(known, pa.string())) == number)), None)


def features_of(transform: FeatureTransform, table: FeatureRows) -> list[Feature]:
    """In the order of the model's inputs, which they cover."""
    found = {column["name"].casefold(): (span.start, column) for span, column in with_spans(table)}
    found |= {column["name"]: (span.start, column) for span, column in with_spans(table)}
    features = []
    for column in transform.columns:
        start, stored = found.get(column.name) or found[column.name.casefold()]
        name = column_prefix(table) + stored["name"]
        if column.holds == NUMBERS and name != DEGREE_COLUMN:
            coded = column.code.places if isinstance(column.code, NumberCodes) else None
            widths = [code.width for code in coded] if coded else [1] * column.width
            names = [f"{name}[{at}]" for at in range(len(widths))] if len(widths) > 1 else [name]
            features += [Feature(names[at], width, start + at, column, stored) for at, width in enumerate(widths)]
        elif column.width:
            has_value = column.holds in (CATEGORIES, DATES)
            features.append(Feature(name, column.width, start if has_value else None, column, stored))
    return features


def summed_by_feature(effects: NDArray[np.float32], features: list[Feature]) -> NDArray[np.float64]:
    """[nodes, the model's input width] to [nodes, features]."""
    if not features:
        return np.zeros((len(effects), 0))
    starts = np.cumsum([0, *(feature.width for feature in features[:-1])])
    return np.add.reduceat(effects, starts, axis=1, dtype=np.float64)

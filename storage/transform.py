"""Raw feature values to model input. It is fitted once, on training nodes or edges, and travels with the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import RELATION_COLUMN, EdgeTable, FeatureRows
from halograph.storage.formats import check_format, format_version
from halograph.storage.graph import DEGREE_COLUMN, DEGREE_COLUMNS
from halograph.storage.inputs.column import CATEGORIES, EMBEDDED, HOLDS, NUMBERS, InputColumn
from halograph.storage.inputs.dates import DATE_WIDTH, DateCode
from halograph.storage.inputs.fitting import fit_columns, with_new_values
from halograph.storage.inputs.numbers import NumberCodes
from halograph.storage.inputs.passes import Nodes, Rows, fitting_nodes, in_steps, moments, rows_of, with_spans
from halograph.storage.inputs.terms import positions_in, term_hashes
from halograph.storage.settings.data import DataSettings

MAX_WIDTH = 100_000
_FLOAT16_MAX = 65504.0
_PLAIN_RULES = ("none", "row", "standard")  # those of version 1


@dataclass(frozen=True)
class FeatureTransform:
    """Columns with a code are coded. In the others, categories become one-hot, gaps are filled and values scaled."""

    columns: tuple[InputColumn, ...]
    normalize: str
    fill: str
    mean: tuple[float, ...] | None = None  # [width], of the values that were present
    deviation: tuple[float, ...] | None = None  # [width]; 1 for a constant column

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def divides_rows(self) -> bool:
        """Whether its last step is to divide each row by its `row_divisors`."""
        return self.normalize == "row" and not any(map(self._is_standardised, self.columns))

    @classmethod
    def fit(cls, graph: FeatureRows, data: DataSettings) -> Self:
        """Fit on the training nodes, or on all nodes where there are none, as in a job that only plans."""
        _check_gaps(graph, graph.columns, data.fill)
        # An edge has few features, and dividing a lone amount by its row's sum would make every amount 1.
        normalize = "none" if data.normalize == "row" and isinstance(graph, EdgeTable) else data.normalize
        return cls(fit_columns(graph, data), normalize, data.fill)._with_moments(graph)

    def extended(self, graph: FeatureRows, data: DataSettings) -> Self:
        """For a warm start: with the columns and values that are new in `graph`, and the job's rule for gaps.

        The inputs that were there keep their order and scale, as the weights expect.
        """
        _check_gaps(graph, graph.columns, data.fill)
        today = {column.name: column for column in fit_columns(graph, data)}
        names = [column["name"] for _, column in self._match(graph)]
        kept = [with_new_values(old, today[name], data) for old, name in zip(self.columns, names, strict=True)]
        added = [today[name] for name in today.keys() - set(names)]
        columns = (*kept, *sorted(added, key=lambda column: column.name))
        if columns == self.columns:
            return self.filling(graph, data.fill)
        wider = type(self)(columns, self.normalize, data.fill)._with_moments(graph)
        if self.mean is None or wider.mean is None:
            return wider
        both = np.array([wider.mean, wider.deviation])
        both[:, wider.places_of(self)] = self.mean, self.deviation
        mean, deviation = map(tuple, both.tolist())
        return replace(wider, mean=mean, deviation=deviation)

    def places_of(self, earlier: "FeatureTransform") -> NDArray[np.int64]:
        """Where each input of the transform that this one `extended` now stands."""
        starts = np.cumsum([0, *(column.width for column in self.columns)])
        return np.concatenate([start + np.arange(c.width) for start, c in zip(starts, earlier.columns, strict=False)])

    def filling(self, graph: FeatureRows, fill: str) -> Self:
        """With another rule for gaps. If that needs means and it has none, they are taken from `graph`."""
        changed = replace(self, fill=fill)
        return changed if self.mean is not None else changed._with_moments(graph)

    def unused_columns(self, graph: FeatureRows) -> list[str]:
        used = {column["name"] for _, column in self._match(graph)}
        return [column["name"] for column in graph.columns if column["name"] not in used]

    def to_json(self) -> dict[str, Any]:
        """As version 1 where that can say it all, since a checkpoint's name hashes this."""
        is_plain = self.normalize in _PLAIN_RULES and all(column.is_of_version_1 for column in self.columns)
        version = 1 if is_plain else format_version("transform")
        return {"format_version": version, **vars(self), "columns": [column.to_json() for column in self.columns]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        check_format("transform", stored, "The model's feature transform")
        columns = map(InputColumn.from_json, stored["columns"])
        mean, deviation = _frozen(stored["mean"]), _frozen(stored["deviation"])
        return cls(tuple(columns), stored["normalize"], stored["fill"], mean, deviation)

    def bind(self, graph: FeatureRows) -> Callable[[Rows], Rows]:
        """The function from `graph`'s raw rows [k, raw_width] to model input [k, width]. It leaves its input alone."""
        undivided = self.bind_undivided(graph)

        def divided(raw: Rows) -> Rows:
            rows = undivided(raw)
            return np.divide(rows, row_divisors(rows), dtype=np.float32)

        return divided if self.divides_rows else undivided

    def bind_undivided(self, graph: FeatureRows) -> Callable[[Rows], Rows]:
        """As `bind`, but without the last step of a transform that `divides_rows`."""
        arrange = self._arranger(graph)
        used = [column for _, column in self._match(graph)]
        _check_gaps(graph, used, self.fill, " in the job that trains the model or scores with it")
        has_gaps = any(column["gaps"] for column in used)
        mean = np.array(self.mean or np.zeros(self.width), np.float32)
        filler = mean if self.fill == "mean" else np.float32(0)
        standard = self._places(self._is_standardised)
        shift = np.where(standard, mean, 0).astype(np.float32)
        scale = np.where(standard, self.deviation or 1, 1).astype(np.float32)
        counts = self._places(lambda column: column.scale == "log")

        def apply(raw: Rows) -> Rows:
            rows = arrange(raw)
            if has_gaps:
                rows = np.where(np.isfinite(rows), rows, filler)
            if counts.any():
                sizes = np.abs(rows)
                rows = np.copysign(np.log1p(sizes, where=counts, out=sizes), rows, out=sizes)
            if standard.any():
                rows = rows - shift
                rows /= scale
            return rows

        return apply

    def check_precision(self, graph: FeatureRows, precision: str) -> None:
        """Refuse values that would become infinite in float16. The other types have float32's range."""
        if precision != "float16" or self.normalize == "row":
            return
        pairs = zip(self.columns, self._match(graph), strict=True)
        uncoded = [column for wanted, (_, column) in pairs if wanted.code is None]
        is_scaled = any(map(self._is_standardised, self.columns))
        if not is_scaled and all(column["largest"] <= _FLOAT16_MAX for column in uncoded):
            return
        apply, counts = self.bind(graph), np.zeros(self.width, np.int64)
        for piece in range(len(graph.feature_pieces)):
            for raw in in_steps(graph.read_features(piece), self.width):
                counts += (np.abs(apply(raw)) > _FLOAT16_MAX).sum(axis=0)
        stops = np.cumsum([column.width for column in self.columns])
        for column, beyond in zip(self.columns, np.split(counts, stops[:-1]), strict=True):
            if beyond.any():
                raise InputError(
                    f"Feature column {column.name!r} has {beyond.sum():,} values beyond {_FLOAT16_MAX:,.0f}, the "
                    "largest float16. Set train.precision to bfloat16, or scale the features with data.normalize."
                )

    def _is_standardised(self, column: InputColumn) -> bool:
        is_numbers = column.categories is None and column.code is None
        return column.scale == "standard" or (self.normalize == "standard" and is_numbers)

    def _places(self, chosen: Callable[[InputColumn], bool]) -> NDArray[np.bool_]:
        return np.repeat([chosen(column) for column in self.columns], [column.width for column in self.columns])

    def _with_moments(self, graph: FeatureRows) -> Self:
        if self.width > MAX_WIDTH:
            raise InputError(
                f"With one place for each category and term, the features are {self.width:,} wide, and the limit is "
                f"{MAX_WIDTH:,}. Name fewer columns in {graph.section}.features, or lower data.text_width."
            )
        if self.normalize != "standard" and self.fill != "mean" and not any(map(self._is_standardised, self.columns)):
            return self
        both = np.array([np.zeros(self.width), np.ones(self.width)])
        uncoded = replace(self, columns=tuple(column for column in self.columns if column.code is None))
        if uncoded.columns:
            both[:, self._places(lambda column: column.code is None)] = uncoded._moments(graph)
        mean, deviation = map(tuple, both.tolist())
        return replace(self, mean=mean, deviation=deviation)

    def _moments(self, graph: FeatureRows) -> NDArray[np.float64]:
        """[2, width]: the mean and the deviation."""
        arrange = self._arranger(graph)
        training, not_held_out, everyone = fitting_nodes(graph)

        def over(nodes: Nodes) -> NDArray[np.float64]:
            return moments(rows_of(graph, nodes, self.width), arrange, self.width)

        count, _, deviation = found = over(training)
        if not deviation.all() and not np.array_equal(training, not_held_out):
            wider = over(not_held_out)
            # An input that is constant in training may be huge at the neighbours. Scale it down, and never up.
            np.copyto(deviation, np.maximum(wider[2], 1), where=deviation == 0)
            np.copyto(found, wider, where=count == 0)
        if not count.all():
            np.copyto(found, over(everyone), where=count == 0)
        deviation[deviation == 0] = 1
        return found[1:]

    def _match(self, graph: FeatureRows) -> list[tuple[slice, dict[str, Any]]]:
        """For each of the model's columns, its places in `graph`'s raw rows, and its description there."""
        found = {column["name"].casefold(): (span, column) for span, column in with_spans(graph)}
        found |= {column["name"]: (span, column) for span, column in with_spans(graph)}
        matches = []
        for wanted in self.columns:
            match = found.get(wanted.name) or found.get(wanted.name.casefold())
            if match is None and wanted.name in DEGREE_COLUMNS:
                raise InputError("The model was trained with degrees beside its features. Set data.degrees to true.")
            if match is None and wanted.name == DEGREE_COLUMN:
                raise InputError("The model was trained on degrees alone, and this job has feature columns instead.")
            if match is None and wanted.name == RELATION_COLUMN:
                raise InputError("The model was trained on edges with relations. Set data.edges.relation.")
            if match is None:
                raise InputError(
                    f"The model was trained on the feature column {wanted.name!r}, which this data lacks. "
                    f"Add it to the {graph.noun} table and to {graph.section}.{_key_for(wanted.holds)}."
                )
            _check_alike(wanted, match[1], graph)
            matches.append(match)
        return matches

    def _arranger(self, graph: FeatureRows) -> Callable[[Rows], Rows]:
        """Put raw columns in the model's order, and expand categories and codes. Gaps stay, except in a code."""
        raw_places: list[int] = []
        places: list[int] = []
        expanded = []
        place = 0
        for wanted, (span, column) in zip(self.columns, self._match(graph), strict=True):
            if wanted.categories is None and wanted.code is None:
                raw_places += range(span.start, span.stop)
                places += range(place, place + wanted.width)
            else:
                expanded.append((span, slice(place, place + wanted.width), _expander(wanted, column, self.fill)))
            place += wanted.width
        if not expanded and raw_places == list(range(graph.raw_width)):
            return lambda raw: raw
        width = self.width

        def arrange(raw: Rows) -> Rows:
            rows = np.zeros((len(raw), width), np.float32)
            rows[:, places] = raw[:, raw_places]
            for raw_span, span, expand in expanded:
                rows[:, span] = expand(raw[:, raw_span])
            return rows

        return arrange


def row_divisors(rows: Rows) -> Rows:
    """[k, 1]"""
    total = np.abs(rows).sum(axis=1, keepdims=True)
    return np.where(total > 0, total, 1)


def _key_for(holds: str) -> str:
    """The key under `data.nodes` that makes a feature of such a column."""
    return {NUMBERS: "features", CATEGORIES: "features", EMBEDDED: "text"}.get(holds, holds)


def _check_alike(wanted: InputColumn, column: dict[str, Any], graph: FeatureRows) -> None:
    holds = HOLDS[column["kind"]]
    is_empty = column["gaps"] == graph.feature_pieces[-1][1] and column["width"] == 1  # so its kind is unknown
    if holds != wanted.holds and not is_empty:
        keys = {"text_model" if kind == EMBEDDED else kind for kind in (holds, wanted.holds)} - {NUMBERS}
        raise InputError(
            f"Feature column {wanted.name!r} held {wanted.holds} in training and holds {holds} now. "
            f"Correct the data, or {' or '.join(f'{graph.section}.{key}' for key in sorted(keys))}."
        )
    if column.get("model") != wanted.text_model:
        raise InputError(
            f"Feature column {wanted.name!r} was embedded by {wanted.text_model} in training and is by "
            f"{column.get('model')} now. Correct data.nodes.text_model, or train a new model."
        )
    article = "an edge" if isinstance(graph, EdgeTable) else "a node"
    count = len(wanted.code.places) if isinstance(wanted.code, NumberCodes) else wanted.width
    if wanted.holds in (NUMBERS, EMBEDDED) and column["width"] != count:
        raise InputError(
            f"Feature column {wanted.name!r} had {count} values {article} in training and has "
            f"{column['width']} now. Correct the data, or train a new model."
        )


def _expander(wanted: InputColumn, column: dict[str, Any], fill: str) -> Callable[[Rows], Rows]:
    """From a stored column's raw values to the places of a model's column. Either may have its categories hashed."""
    code = wanted.code
    if code is None:
        return _one_hot(wanted.categories or (), column)
    if column["kind"] == "category":
        hashes = np.append(term_hashes(pa.array(column["categories"])), np.float32(0))
        return lambda raw: code.encode(hashes[np.nan_to_num(raw, nan=-1).astype(np.int64)], fill)
    if isinstance(code, DateCode):  # a column of nothing but gaps may be stored as one number
        return lambda raw: code.encode(np.broadcast_to(raw, (len(raw), DATE_WIDTH)), fill)
    return lambda raw: code.encode(raw, fill)


def _one_hot(categories: tuple[str, ...], column: dict[str, Any]) -> Callable[[Rows], Rows]:
    """An unseen category is all zeros, and a gap all NaN."""
    known = {value: index for index, value in enumerate(categories)}
    by_code = np.array([known.get(value, -1) for value in column.get("categories", ())] + [-1])
    hashes = term_hashes(pa.array(categories, pa.string())) if column["kind"] == "hashed category" else None

    def expand(raw: Rows) -> Rows:
        gap = np.isnan(raw[:, 0])
        values = np.where(gap, -1, raw[:, 0])
        target = by_code[values.astype(np.int64)] if hashes is None else positions_in(hashes, values)
        rows = np.zeros((len(raw), len(categories)), np.float32)
        rows[target >= 0, target[target >= 0]] = 1
        rows[gap] = np.nan
        return rows

    return expand


def _frozen(values: list[Any] | None) -> tuple[Any, ...] | None:
    return None if values is None else tuple(values)


def _check_gaps(graph: FeatureRows, columns: list[dict[str, Any]], fill: str, where: str = "") -> None:
    gappy = [column for column in columns if column["gaps"]]
    if gappy and fill == "error":
        places = [f"{c['gaps']:,} in {c['name']!r} (as at {graph.noun} {c['gap_example']!r})" for c in gappy]
        listed = ", ".join(places[:5])
        more = f", and more in {len(gappy) - 5} other columns" if len(gappy) > 5 else ""
        raise InputError(
            f"Some feature values are missing, NaN or infinite: {listed}{more}. "
            f"Correct them, or set data.fill to zero or mean{where}."
        )

"""Raw feature values to model input. It is fitted once, on training nodes, and travels with the model."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.formats import check_format, format_version
from halograph.storage.graph import NO_SPLIT, TRAIN, StoredGraph
from halograph.storage.settings.data import DataSettings

Rows = NDArray[np.float32]
Nodes = NDArray[np.bool_]  # for each node, whether it is chosen
MAX_WIDTH = 100_000
_FLOAT16_MAX = 65504.0
_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class InputColumn:
    """A column as the model sees it. A category takes one place for each value that a training node had."""

    name: str
    width: int
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True)
class FeatureTransform:
    """Categories become one-hot, then gaps are filled, then values are scaled."""

    columns: tuple[InputColumn, ...]
    normalize: str
    fill: str
    mean: tuple[float, ...] | None = None  # [width], of the values that were present
    deviation: tuple[float, ...] | None = None  # [width]; 1 for a constant column

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @classmethod
    def fit(cls, graph: StoredGraph, data: DataSettings) -> Self:
        """Fit on the training nodes, or on all nodes where there are none, as in a job that only plans."""
        _check_gaps(graph.columns, data.fill)
        return cls(_fit_columns(graph), data.normalize, data.fill)._with_moments(graph)

    def extended(self, graph: StoredGraph, data: DataSettings) -> Self:
        """For a warm start: with the columns and categories that are new in `graph`, and the job's rule for gaps.

        The inputs that were there keep their order and scale, as the weights expect.
        """
        _check_gaps(graph.columns, data.fill)
        today = {column.name: column for column in _fit_columns(graph)}
        names = [column["name"] for _, column in self._match(graph)]
        kept = [_with_new_categories(old, today[name]) for old, name in zip(self.columns, names, strict=True)]
        added = [today[name] for name in today.keys() - set(names)]
        columns = (*kept, *sorted(added, key=lambda column: column.name))
        if columns == self.columns:
            return self.filling(graph, data.fill)
        wider = type(self)(columns, self.normalize, data.fill)._with_moments(graph)
        if self.mean is None or wider.mean is None:
            return wider
        moments = np.array([wider.mean, wider.deviation])
        moments[:, wider.places_of(self)] = self.mean, self.deviation
        mean, deviation = map(tuple, moments.tolist())
        return replace(wider, mean=mean, deviation=deviation)

    def places_of(self, earlier: "FeatureTransform") -> NDArray[np.int64]:
        """Where each input of the transform that this one `extended` now stands."""
        starts = np.cumsum([0, *(column.width for column in self.columns)])
        return np.concatenate([start + np.arange(c.width) for start, c in zip(starts, earlier.columns, strict=False)])

    def filling(self, graph: StoredGraph, fill: str) -> Self:
        """With another rule for gaps. If that needs means and it has none, they are taken from `graph`."""
        changed = replace(self, fill=fill)
        return changed if self.mean is not None else changed._with_moments(graph)

    def unused_columns(self, graph: StoredGraph) -> list[str]:
        used = {column["name"] for _, column in self._match(graph)}
        return [column["name"] for column in graph.columns if column["name"] not in used]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": format_version("transform"), **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        check_format("transform", stored, "The model's feature transform")
        columns = (InputColumn(c["name"], c["width"], _frozen(c["categories"])) for c in stored["columns"])
        mean, deviation = _frozen(stored["mean"]), _frozen(stored["deviation"])
        return cls(tuple(columns), stored["normalize"], stored["fill"], mean, deviation)

    def bind(self, graph: StoredGraph) -> Callable[[Rows], Rows]:
        """The function from `graph`'s raw rows [k, raw_width] to model input [k, width]. It leaves its input alone."""
        arrange = self._arranger(graph)
        used = [column for _, column in self._match(graph)]
        _check_gaps(used, self.fill, " in the job that trains the model or scores with it")
        has_gaps = any(column["gaps"] for column in used)
        mean = np.array(self.mean or np.zeros(self.width), np.float32)
        filler = mean if self.fill == "mean" else np.float32(0)
        numeric = np.repeat([c.categories is None for c in self.columns], [c.width for c in self.columns])
        shift = np.where(numeric, mean, 0).astype(np.float32)
        scale = np.where(numeric, self.deviation or 1, 1).astype(np.float32)

        def apply(raw: Rows) -> Rows:
            rows = arrange(raw)
            if has_gaps:
                rows = np.where(np.isfinite(rows), rows, filler)
            if self.normalize == "standard":
                rows = rows - shift
                rows /= scale
            elif self.normalize == "row":
                total = np.abs(rows).sum(axis=1, keepdims=True)
                rows = np.divide(rows, np.where(total > 0, total, 1), dtype=np.float32)
            return rows

        return apply

    def check_precision(self, graph: StoredGraph, precision: str) -> None:
        """Refuse values that would become infinite in float16. The other types have float32's range."""
        if precision != "float16" or self.normalize == "row":
            return
        if self.normalize == "none" and all(column["largest"] <= _FLOAT16_MAX for _, column in self._match(graph)):
            return
        apply, counts = self.bind(graph), np.zeros(self.width, np.int64)
        for piece in range(len(graph.feature_pieces)):
            for raw in _in_steps(graph.read_features(piece), self.width):
                counts += (np.abs(apply(raw)) > _FLOAT16_MAX).sum(axis=0)
        stops = np.cumsum([column.width for column in self.columns])
        for column, beyond in zip(self.columns, np.split(counts, stops[:-1]), strict=True):
            if beyond.any():
                raise InputError(
                    f"Feature column {column.name!r} has {beyond.sum():,} values beyond {_FLOAT16_MAX:,.0f}, the "
                    "largest float16. Set train.precision to bfloat16, or scale the features with data.normalize."
                )

    def _with_moments(self, graph: StoredGraph) -> Self:
        if self.width > MAX_WIDTH:
            raise InputError(
                f"With one place for each category, the features are {self.width:,} wide, and the limit is "
                f"{MAX_WIDTH:,}. Name fewer columns in data.nodes.features."
            )
        if self.normalize != "standard" and self.fill != "mean":
            return self
        arrange = self._arranger(graph)
        training, not_held_out, everyone = _fitting_nodes(graph)

        def over(nodes: Nodes) -> NDArray[np.float64]:
            return _moments(_rows_of(graph, nodes, self.width), arrange, self.width)

        count, mean, deviation = moments = over(training)
        if not deviation.all() and not np.array_equal(training, not_held_out):
            wider = over(not_held_out)
            # An input that is constant in training may be huge at the neighbours. Scale it down, and never up.
            np.copyto(deviation, np.maximum(wider[2], 1), where=deviation == 0)
            np.copyto(moments, wider, where=count == 0)
        if not count.all():
            np.copyto(moments, over(everyone), where=count == 0)
        deviation[deviation == 0] = 1
        return replace(self, mean=tuple(mean.tolist()), deviation=tuple(deviation.tolist()))

    def _match(self, graph: StoredGraph) -> list[tuple[int, dict[str, Any]]]:
        """For each of the model's columns, where it starts in `graph`'s raw rows, and its description there."""
        found = {column["name"].casefold(): (start, column) for start, column in _with_starts(graph)}
        found |= {column["name"]: (start, column) for start, column in _with_starts(graph)}
        matches = []
        for wanted in self.columns:
            match = found.get(wanted.name) or found.get(wanted.name.casefold())
            if match is None:
                raise InputError(
                    f"The model was trained on the feature column {wanted.name!r}, which this data lacks. "
                    "Add it to the node table and to data.nodes.features."
                )
            column = match[1]
            empty = column["gaps"] == graph.num_nodes and column["width"] == 1  # so its kind is unknown
            if (wanted.categories is not None) != (column["kind"] == "category") and not empty:
                then, now = ("numbers", "categories") if wanted.categories is None else ("categories", "numbers")
                raise InputError(
                    f"Feature column {wanted.name!r} held {then} in training and holds {now} now. "
                    "Correct the data, or data.nodes.categories."
                )
            if wanted.categories is None and column["width"] != wanted.width:
                raise InputError(
                    f"Feature column {wanted.name!r} had {wanted.width} values a node in training and has "
                    f"{column['width']} now. Correct the data, or train a new model."
                )
            matches.append(match)
        return matches

    def _arranger(self, graph: StoredGraph) -> Callable[[Rows], Rows]:
        """Put raw columns in the model's order and expand categories. Gaps stay; an unseen category is all zeros."""
        raw_places: list[int] = []
        places: list[int] = []
        one_hot = []
        place = 0
        for wanted, (start, column) in zip(self.columns, self._match(graph), strict=True):
            if wanted.categories is None:
                raw_places += range(start, start + wanted.width)
                places += range(place, place + wanted.width)
            else:
                known = {value: place + index for index, value in enumerate(wanted.categories)}
                targets = np.array([known.get(value, -1) for value in column.get("categories", ())] + [-1])
                one_hot.append((start, slice(place, place + wanted.width), targets))
            place += wanted.width
        if not one_hot and raw_places == list(range(graph.raw_width)):
            return lambda raw: raw
        width = self.width

        def arrange(raw: Rows) -> Rows:
            rows = np.zeros((len(raw), width), np.float32)
            rows[:, places] = raw[:, raw_places]
            for start, span, targets in one_hot:
                gap = np.isnan(raw[:, start])
                target = targets[np.where(gap, -1, raw[:, start]).astype(np.int64)]
                rows[target >= 0, target[target >= 0]] = 1
                rows[gap, span] = np.nan
            return rows

        return arrange


def _frozen(values: list[Any] | None) -> tuple[Any, ...] | None:
    return None if values is None else tuple(values)


def _with_starts(graph: StoredGraph) -> Iterator[tuple[int, dict[str, Any]]]:
    start = 0
    for column in graph.columns:
        yield start, column
        start += column["width"]


def _check_gaps(columns: list[dict[str, Any]], fill: str, where: str = "") -> None:
    gappy = [column for column in columns if column["gaps"]]
    if gappy and fill == "error":
        listed = ", ".join(f"{c['gaps']:,} in {c['name']!r} (as at node {c['gap_example']!r})" for c in gappy[:5])
        more = f", and more in {len(gappy) - 5} other columns" if len(gappy) > 5 else ""
        raise InputError(
            f"Some feature values are missing, NaN or infinite: {listed}{more}. "
            f"Correct them, or set data.fill to zero or mean{where}."
        )


def _in_steps(raw: Rows, width: int) -> Iterator[Rows]:
    step = max(_VALUES_AT_ONCE // max(width, 1), 1)
    return (raw[start : start + step] for start in range(0, len(raw), step))


def _fitting_nodes(graph: StoredGraph) -> tuple[Nodes, Nodes, Nodes]:
    """Ever wider circles of nodes. A column is fitted on the first in which some node has a value for it.

    Nodes without labels often have columns of their own, as the items do in a graph of users and items.
    """
    splits, everyone = graph.splits(), np.ones(graph.num_nodes, bool)
    if not (splits == TRAIN).any():
        return everyone, everyone, everyone
    return splits == TRAIN, np.isin(splits, (TRAIN, NO_SPLIT)), everyone


def _rows_of(graph: StoredGraph, chosen: Nodes, width: int) -> Iterator[Rows]:
    for piece, (start, stop) in enumerate(graph.feature_pieces):
        if chosen[start:stop].any():
            yield from _in_steps(graph.read_features(piece)[chosen[start:stop]], width)


def _fit_columns(graph: StoredGraph) -> tuple[InputColumn, ...]:
    seen = {start: np.zeros(len(c["categories"]), bool) for start, c in _with_starts(graph) if c["kind"] == "category"}
    for nodes in _fitting_nodes(graph) if seen else ():
        unseen = {start: marks for start, marks in seen.items() if not marks.any()}
        for raw in _rows_of(graph, nodes, graph.raw_width) if unseen else ():
            for start, marks in unseen.items():
                codes = raw[:, start]
                marks[codes[~np.isnan(codes)].astype(np.int64)] = True
    columns = []
    for start, column in _with_starts(graph):
        if start in seen:
            kept = tuple(column["categories"][code] for code in np.flatnonzero(seen[start]))
            columns.append(InputColumn(column["name"], len(kept), kept))
        else:
            columns.append(InputColumn(column["name"], column["width"]))
    return tuple(columns)


def _with_new_categories(old: InputColumn, today: InputColumn) -> InputColumn:
    if old.categories is None or today.categories is None:
        return old
    categories = tuple(dict.fromkeys((*old.categories, *today.categories)))
    return InputColumn(old.name, len(categories), categories)


def _moments(batches: Iterator[Rows], arrange: Callable[[Rows], Rows], width: int) -> NDArray[np.float64]:
    """[3, width]: the count, mean and deviation of the finite values. The deviation of a constant is exactly 0.

    Merging centred sums keeps a large mean from swamping the spread.
    """
    count, mean, squares = np.zeros(width), np.zeros(width), np.zeros(width)
    for raw in batches:
        rows = arrange(raw).astype(np.float64)
        present = np.isfinite(rows)
        added = present.sum(axis=0)
        centre = rows.sum(axis=0, where=present) / np.maximum(added, 1)
        share = added / np.maximum(count + added, 1)
        squares += np.square(rows - centre).sum(axis=0, where=present) + np.square(centre - mean) * count * share
        mean += (centre - mean) * share
        count += added
    deviation = np.sqrt(squares / np.maximum(count, 1))
    constant = deviation <= np.maximum(np.abs(mean) * 1e-12, np.finfo(np.float32).tiny)
    return np.stack([count, mean, np.where(constant, 0.0, deviation)])

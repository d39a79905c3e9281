"""Columns of a typed graph that give the label away: in an example's own row, or in the related rows that it sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.feature_rows import RELATION_COLUMN, FeatureRows
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.inputs.passes import with_spans
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.schema import Moments, NodeType, Schema
from halograph.tasks.ingest.survey.giveaways import Series, gives_away

_MOST_EXAMPLES = 4000
_MOST_NEIGHBOURS = 8  # of an example and a message type: the latest
_MOST_COLUMNS = 64  # of a table
_MOST_VALUES = 100_000_000  # read of a table
_SHORT_LIST = 8  # longer ones are vectors, whose single numbers mean little
_KINDS = ("number", "category", "date", "list")

Rows = NDArray[np.int64]  # [examples, neighbours], the latest first; -1 for none


@dataclass(frozen=True)
class Giveaway:
    section: str  # of the job file
    column: str | None  # None where it is enough to know whether there is such a row
    via: str | None  # the edge type that leads to the row; None for the example's own


def typed_giveaways(graph: StoredGraph) -> list[Giveaway]:
    """Judged on a sample of the training examples. An edge's own columns are left to `edge_giveaways`."""
    schema, ends = graph.schema, graph.end_types
    if schema is None or ends is None or graph.unit == LINKS or not graph.num_labelled:
        return []
    training = np.flatnonzero(graph.splits() == TRAIN)
    chosen = training[:: len(training) // _MOST_EXAMPLES + 1]
    labels = graph.labels()[chosen]
    if labels.ndim > 1 or not len(chosen):
        return []
    label = Series(labels, not graph.classes)

    def in_own_rows(kind: NodeType, nodes: NDArray[Any]) -> list[Giveaway]:
        return [Giveaway(kind.section, name, None) for name in _telling(kind, (nodes - kind.start)[:, None], label)]

    nodes: NDArray[Any] = chosen if graph.examples_are_nodes else graph.pairs().src[chosen]
    found = in_own_rows(ends[0], nodes)
    if graph.unit == NODES:
        moments = graph.example_moments()[chosen] if graph.timed else None
        found += _in_related_rows(graph, schema, nodes, moments, label)
    else:
        found += in_own_rows(ends[1], graph.pairs().dst[chosen])
    return list(dict.fromkeys(found))


def _in_related_rows(
    graph: StoredGraph, schema: Schema, nodes: NDArray[Any], moments: Moments | None, label: Series
) -> Iterator[Giveaway]:
    topology = graph.topology()
    types, times = topology.types, topology.moments
    assert types is not None
    first, last = topology.offsets[nodes], topology.offsets[nodes + 1]
    for number, message in enumerate(schema.messages):
        source, destination = schema.ends_of(message)
        if destination != schema.target:
            continue
        start, stop = (_first_not_below(types, each, first, last) for each in (number, number + 1))
        if moments is not None and times is not None:
            stop = _first_not_below(times, moments, start, stop)
        places = stop[:, None] - 1 - np.arange(_MOST_NEIGHBOURS)
        is_seen = places >= start[:, None]
        if not is_seen.any():
            continue
        kind, edge = schema.nodes[source], schema.edges[message.edge_type]
        if gives_away(Series(is_seen[:, 0].astype(float), False), label):
            yield Giveaway(kind.section, None, edge.name)
            continue
        places = np.maximum(places, 0)
        tables: list[tuple[FeatureRows, NDArray[Any]]] = [(kind, topology.sources[places] - kind.start)]
        if edge.table and topology.ids is not None:
            tables.append((edge.table, topology.ids[places] // 2 - edge.first_row))
        for table, rows in tables:
            yield from (
                Giveaway(table.section, x, edge.name) for x in _telling(table, np.where(is_seen, rows, -1), label)
            )


def _first_not_below(values: NDArray[Any], bound: Any, starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[np.int64]:
    """A binary search in each of many rising stretches of `values`."""
    low, high = starts.astype(np.int64), stops.astype(np.int64)
    while (is_open := low < high).any():
        middle = (low + high) // 2
        is_below = values[np.where(is_open, middle, 0)] < bound
        low, high = np.where(is_open & is_below, middle + 1, low), np.where(is_open & ~is_below, middle, high)
    return low


def _telling(table: FeatureRows, rows: Rows, label: Series) -> Iterator[str]:
    """The columns whose latest value, largest value or being filled in all but decides the label."""
    places = [
        (span.start + at, column)
        for span, column in with_spans(table)
        if column["kind"] in _KINDS and column["width"] <= _SHORT_LIST and column["name"] != RELATION_COLUMN
        for at in range(column["width"] if column["kind"] == "list" else 1)
    ][:_MOST_COLUMNS]
    if not places:
        return
    values, is_read = _read(table, rows, [place for place, _ in places])
    for at, (_, column) in enumerate(places):
        some, is_ordered = values[:, :, at], column["kind"] != "category"
        largest = [np.fmax.reduce(some, axis=1)] if rows[:, 1:].max(initial=-1) >= 0 else []
        # A few examples that have a value could be told apart by chance.
        readings = [Series(x, is_ordered) for x in (some[:, 0], *largest) if np.isfinite(x).sum() > is_read.sum() / 2]
        if column["gaps"]:
            readings.append(Series(np.where(is_read, np.isfinite(some).any(1), np.nan), False))
        if any(gives_away(reading, label) for reading in readings):
            yield column["name"]


def _read(table: FeatureRows, rows: Rows, places: list[int]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """[examples, neighbours, places] with NaN for no row, and for each example whether its first row was in reach."""
    values = np.full((*rows.shape, len(places)), np.nan, np.float32)
    is_read, pieces = rows[:, 0] < 0, list(enumerate(table.feature_pieces))
    for piece, (start, stop) in pieces[:: pieces[-1][1][1] * table.raw_width // _MOST_VALUES + 1]:
        if (inside := (rows >= start) & (rows < stop)).any():
            values[inside] = table.read_features(piece)[np.ix_(rows[inside] - start, np.array(places))]
            is_read |= inside[:, 0]
    return values, is_read

"""Profiles of today's features and scores, from a sample of bounded size.

A node's or an edge's key decides whether it is in the sample. So data that stands still shows no drift at all.
"""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.assignment import Assignment
from halograph.storage.data_profile import Categories, Columns, Distribution, Numbers, of_newest
from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import StoredGraph
from halograph.storage.keys import mix
from halograph.storage.link_predictions import best_scores
from halograph.storage.model import FEATURES_ALONE, Inputs
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import example_scores
from halograph.tasks.drift.tables import NamedTable, edge_tables, node_tables
from halograph.tasks.ingest.work import run_all
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import with_labels

MOST_ROWS, LEAST_ROWS = 20_000, 200
MOST_VALUES = 4_000_000  # in a sample, so that wide rows are fewer
MOST_PIECES = 32  # of the stored features that are read, evenly spaced; each has up to 64 MB
QUANTILES = 50  # so a distance between two distributions is right to about 0.02
MOST_CATEGORIES = 200
MOST_PLACES = 256  # a longer list is measured as a whole, and not place by place
SCORE_DECIMALS = 4  # a probability that moves from 1e-9 to 1e-6 changes nothing for anyone
# One bad night is lost in a long history, so a table's newest rows are measured apart: a tenth of it, within these.
LEAST_NEWEST, MOST_NEWEST = 30, 500
AT_ONE_TIME = "as of one date"  # all nodes on one day are another population than the examples of many days
_SALT = np.uint64(int.from_bytes(b"drift", "little"))


def measure_features(graph: StoredGraph, pool: Executor, inputs: Inputs = FEATURES_ALONE) -> Columns:
    """Of the raw columns, before any transform. Degrees that stand in for features count only if a model takes them."""
    measured: Columns = {}
    for table in [*(node_tables(graph) if inputs.features else ()), *edge_tables(graph)]:
        measured |= {table.prefix + name: parts for name, parts in _measure_table(graph, table, pool).items()}
    return measured


def measure_scores(assignment: Assignment, pool: Executor) -> Columns:
    """Of the scores that the ranks left, as the columns that they become."""
    return run_all(pool, _measure_scores, [(assignment,)])[0]


def numbers(values: NDArray[np.floating]) -> Numbers:
    """Of all values in [rows, places]."""
    present = np.isfinite(values)
    telling = present & (values != 0)
    rising = np.sort(values[telling])
    picks = rising[(np.arange(QUANTILES) * 2 + 1) * len(rising) // (2 * QUANTILES)] if len(rising) else rising
    quantiles, repeats = np.unique(picks, return_counts=True)
    zeros = 1 - len(rising) / present.sum() if present.any() else 0.0
    shortest = [float(str(value)) for value in quantiles]  # without the digits that float32 never had
    gaps, support = _share(1 - present.mean()), int(telling.any(axis=1).sum())
    return Numbers(len(values), gaps, _share(zeros), support, shortest, repeats.tolist())


def categories(values: Iterable[str | int | None]) -> Categories:
    counts = Counter(values)
    rows, missing = counts.total(), counts.pop(None, 0)
    ranked = [(str(value), _share(count / (rows - missing))) for value, count in counts.most_common()]
    rarer = ranked[MOST_CATEGORIES][1] if len(ranked) > MOST_CATEGORIES else 0.0
    return Categories(rows, _share(missing / rows), dict(ranked[:MOST_CATEGORIES]), rarer)


def _measure_table(graph: StoredGraph, named: NamedTable, pool: Executor) -> Columns:
    table = named.rows
    if not table.feature_pieces or not table.feature_pieces[-1][1]:
        return {}
    pieces = np.unique(np.linspace(0, len(table.feature_pieces) - 1, MOST_PIECES).round().astype(int)).tolist()
    [(sample, newest)] = run_all(pool, _samples_of_pieces, [(graph, named, pieces)])
    both, calls = np.union1d(sample, newest), []
    for piece in pieces:
        start, stop = table.feature_pieces[piece]
        calls.append((table, piece, both[(start <= both) & (both < stop)] - start))
    rows = np.concatenate(run_all(pool, _feature_rows, calls))
    measured = _measure_rows(table, rows[np.isin(both, sample)])
    if len(newest):
        for name, parts in _measure_rows(table, rows[np.isin(both, newest)]).items():
            measured[name] |= {of_newest(part): distribution for part, distribution in parts.items()}
    return measured


def _measure_rows(table: FeatureRows, rows: NDArray[np.float32]) -> Columns:
    blocks = np.split(rows, np.cumsum([column["width"] for column in table.columns])[:-1], axis=1)
    return {column["name"]: _feature(column, block) for column, block in zip(table.columns, blocks, strict=True)}


def _feature(column: dict[str, Any], block: NDArray[np.float32]) -> dict[str, Distribution]:
    match column["kind"]:
        case "category":
            return {"": categories(None if np.isnan(x) else column["categories"][int(x)] for x in block[:, 0])}
        case "hashed category" | "tags" | "text":
            return _terms(block)
        case "date":  # without the time of day, which follows the hour of the export
            return {"in days since 1970": numbers(block[:, :1])}
    return _list(block, [f"place {place}" for place in range(block.shape[1])])


def _terms(hashes: NDArray[np.float32]) -> dict[str, Distribution]:
    """Rows of hashes, padded with zeros to a width that is the longest row's, and so says nothing."""
    present = hashes > 0
    counts = present.sum(axis=1, keepdims=True).astype(float)
    parts: dict[str, Distribution] = {"terms to a row": numbers(np.where(counts > 0, counts, np.nan))}
    if present.any():  # a row's terms are not drawn one by one, so the sample is only as large as its rows
        found = categories(hashes[present].astype(np.int64).tolist())
        parts["terms"] = replace(found, rows=int(np.count_nonzero(counts)), hashed=True)
    return parts


def _list(block: NDArray[np.floating], places: list[str]) -> dict[str, Distribution]:
    parts: dict[str, Distribution] = {"": numbers(block)}
    if block.shape[1] > MOST_PLACES:  # one place that grows a thousandfold still shows in the norm
        parts["norm"] = numbers(np.linalg.norm(np.nan_to_num(block, posinf=0, neginf=0).astype(float), axis=1)[:, None])
    elif block.shape[1] > 1:
        parts |= {place: numbers(block[:, [at]]) for at, place in enumerate(places)}
    return parts


def _measure_scores(assignment: Assignment) -> Columns:
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    if graph.unit == LINKS:
        return _measure_links(graph, parts, assignment)
    objective = with_labels(objective_of(assignment.card().target))
    examples, at_one_time = _published_sample(graph, objective.width)
    scores = example_scores(graph, examples, parts, assignment.scores)
    classes, measured = objective.target.classes, {}
    for name, column in objective.columns(scores).items():
        if pa.types.is_fixed_size_list(column.type):  # a number for each class
            block = column.flatten().to_numpy().reshape(len(column), -1).astype(float).round(SCORE_DECIMALS)
            measured[name] = _list(block, [f"class {value!r}" for value in classes])
        elif classes:
            measured[name] = {"": categories(map(str, column.to_pylist()))}
        else:
            measured[name] = {"": numbers(column.to_numpy()[:, None])}
    if at_one_time:
        return {name: {f"{part} {AT_ONE_TIME}".strip(): x[part] for part in x} for name, x in measured.items()}
    return measured


def _published_sample(graph: StoredGraph, width: int) -> tuple[NDArray[np.int64], bool]:
    """Some examples, and whether they are nodes at one time. Then they are the same nodes on every date."""
    if graph.examples_are_nodes:
        return _sample(graph.keys(), width), False
    published = graph.published()
    at_one_time = graph.timed and graph.unit == NODES and not np.ptp(graph.example_moments()[published])
    keys = graph.keys()[graph.pairs().src[published]] if at_one_time else graph.pair_keys()[published]
    return published[_sample(keys, width)], at_one_time


def _measure_links(graph: StoredGraph, parts: PartitionedGraph, assignment: Assignment) -> Columns:
    """Each source's best score, which `predict.top_k` does not move. Pairs that were asked for can be any at all."""
    if graph.asked_pairs() is not None:
        return {}
    start, stop = (graph.end_types[0].start, graph.end_types[0].stop) if graph.end_types else (0, graph.num_nodes)
    best = best_scores(start + _sample(graph.keys()[start:stop], 2 * assignment.top_k), parts, assignment.scores)
    best = best[np.isfinite(best), None].astype(np.float32)
    return {"score": {"at rank 1": numbers(best)}} if len(best) else {}


def _samples_of_pieces(
    graph: StoredGraph, named: NamedTable, pieces: list[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Of all their rows, and of the newest."""
    rows = np.concatenate([np.arange(*named.rows.feature_pieces[piece]) for piece in pieces])
    keys = named.rows.keys()[rows]
    sample = rows[_sample(keys, named.rows.raw_width)]
    if named.timed_type is None:
        return sample, rows[:0]
    moments = named.moments(graph)[rows]
    dated = np.flatnonzero(np.isfinite(moments))
    count = min(len(dated) // 10, MOST_NEWEST)
    if count < LEAST_NEWEST:
        return sample, rows[:0]
    late = dated[moments[dated] >= np.partition(moments[dated], -count)[-count]]
    return sample, rows[late[np.lexsort((keys[late], moments[late]))[-count:]]]


def _sample(keys: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """Rising places among `keys`."""
    size = min(max(MOST_VALUES // width, LEAST_ROWS), MOST_ROWS, len(keys))
    return np.sort(np.argpartition(mix(keys.view(np.uint64) ^ _SALT), size - 1)[:size])


def _feature_rows(table: FeatureRows, piece: int, rows: NDArray[np.int64]) -> NDArray[np.float32]:
    return table.read_features(piece, rows)


def _share(value: Any) -> float:
    return round(float(value), 6)

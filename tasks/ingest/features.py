"""Features, from the order of the files to the order of the nodes, without ever being whole in one process."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.feature_rows import feature_file
from halograph.storage.graph import DEGREE_COLUMN, DEGREE_COLUMNS, write_columns
from halograph.storage.stages import fingerprint
from halograph.tasks.ingest.feature_columns import HASHED, TERM_KINDS, Block, Layout, agree
from halograph.tasks.ingest.feature_runs import Slices, sorted_slices
from halograph.tasks.ingest.labels.column import Labels
from halograph.tasks.ingest.limits import check_size
from halograph.tasks.ingest.nodes import Chunk, Nodes
from halograph.tasks.ingest.values import to_float32
from halograph.tasks.ingest.whole_columns import WholeColumn
from halograph.tasks.ingest.work import run_all

PIECE_BYTES = 64_000_000
_DEGREE_BANDS = 14  # in-degrees 0, 1, 2 to 3, 4 to 7, and so on up to 4,096 and more
_VALUES_A_LINE = 2048
_FIRST_KINDS = ("number", "list", "category")  # the first release's fingerprints name no kind
_LEAK_ROWS = 2000  # labelled rows at a time, in the search for a copy of the label


@dataclass(frozen=True)
class StoredFeatures:
    columns: list[dict[str, Any]]
    pieces: list[tuple[int, int]]
    digest: str
    report: dict[str, Any]


@dataclass(frozen=True)
class FeatureOwners:
    """The nodes, or the rows of the edge table, in their stored order."""

    key: str  # their section of the job
    labels: Labels  # which no feature should repeat
    name_of: Callable[[int], Any]  # for an example in a message

    @classmethod
    def of(cls, nodes: Nodes) -> Self:
        return cls("data.nodes", nodes.labels, lambda node: nodes.ids[node].as_py())


@dataclass(frozen=True)
class _Summary:
    """Of one piece. The arrays have an entry for each place in a row."""

    digest: str
    gaps: NDArray[np.int64]
    first_gap: NDArray[np.int64]  # a node index, where there is a gap
    low: Block
    high: Block
    equal: NDArray[np.bool_]  # whether the place repeats every label, where labels are numbers
    by_class: dict[int, dict[int, float]]  # for each place that the label seems to decide, its value in each class


def store_features(
    names: tuple[str, ...],
    chunks: Sequence[Chunk],
    whole: list[WholeColumn],
    order: NDArray[np.int64],
    owners: FeatureOwners,
    scratch: Path,
    folder: Path,
    pool: Executor,
) -> StoredFeatures:
    """The chunks' columns, which have these `names`, and then the `whole` ones."""
    spilled = [agree(name, [chunk.layouts[at] for chunk in chunks], owners.key) for at, name in enumerate(names)]
    layouts = spilled + [column.layout for column in whole]
    width = sum(layout.width for layout in layouts)
    # The first check went by a sample, and a single long text sets the width of its column.
    has_terms = any(layout.kind in (*TERM_KINDS, "embedding") for layout in layouts)
    check_size(chunks[0].file, scratch, nodes=len(order) if has_terms else 0, width=width)
    np.save(scratch / "labels.npy", _comparable(owners.labels))

    pieces = _pieces(len(order), width)
    slices = sorted_slices(chunks, spilled, order, pieces, scratch, pool) if names else [None] * len(pieces)
    calls = [(slices[at], whole, piece, scratch, feature_file(folder, at)) for at, piece in enumerate(pieces)]
    all_names = (*names, *(column.name for column in whole))
    return _describe(all_names, layouts, pieces, run_all(pool, _write_piece, calls), owners)


def store_degree_features(
    in_degrees: NDArray[np.int64], out_degrees: NDArray[np.int64], nodes: Nodes, folder: Path
) -> StoredFeatures:
    """The logarithms of both degrees, and a one-hot band, which still tells nodes apart after row normalisation."""
    width = 2 + _DEGREE_BANDS
    pieces, summaries = _pieces(len(in_degrees), width), []
    for at, (start, stop) in enumerate(pieces):
        rows = np.zeros((stop - start, width), np.float32)
        rows[:, 0], rows[:, 1] = np.log1p(in_degrees[start:stop]), np.log1p(out_degrees[start:stop])
        rows[np.arange(len(rows)), 2 + np.minimum(np.frexp(in_degrees[start:stop])[1], _DEGREE_BANDS - 1)] = 1
        summaries.append(_store(rows, start, np.full(len(rows), -1, np.int32), feature_file(folder, at)))
    return _describe((DEGREE_COLUMN,), [Layout("list", width, "")], pieces, summaries, FeatureOwners.of(nodes))


def _pieces(count: int, width: int) -> list[tuple[int, int]]:
    step = max(PIECE_BYTES // (4 * width), 1)
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def _write_piece(
    spilled: Slices | None, whole: list[WholeColumn], piece: tuple[int, int], scratch: Path, target: Path
) -> _Summary:
    start, stop = piece
    blocks = ([spilled.read(start, stop)] if spilled else []) + [column.read(start, stop) for column in whole]
    rows = blocks.pop() if len(blocks) == 1 else np.hstack(blocks)
    del blocks
    return _store(rows, start, np.load(scratch / "labels.npy", mmap_mode="r")[start:stop], target)


def _store(rows: Block, start: int, labels: NDArray[Any], target: Path) -> _Summary:
    write_columns(target, {"value": pa.array(rows.reshape(-1))})
    low, high = _by_place(np.minimum, rows), _by_place(np.maximum, rows)
    gaps, first_gap = np.zeros((2, rows.shape[1]), np.int64)
    if not (np.isfinite(low) & np.isfinite(high)).all():
        finite = np.isfinite(rows)
        gaps, first_gap = len(rows) - finite.sum(axis=0), start + finite.argmin(axis=0)
        low, high = rows.min(axis=0, where=finite, initial=np.inf), rows.max(axis=0, where=finite, initial=-np.inf)
    if labels.dtype == np.float32:
        equal, by_class = _equal_to(rows, labels), {}
    else:
        equal, by_class = np.zeros(rows.shape[1], bool), _by_class(rows, labels)
    return _Summary(hashlib.sha256(rows.data).hexdigest(), gaps, first_gap, low, high, equal, by_class)


def _by_place(extreme: np.ufunc, rows: Block) -> Block:
    """NumPy reduces short rows slowly, so many are first laid side by side."""
    group = min(max(_VALUES_A_LINE // rows.shape[1], 1), len(rows))
    whole = len(rows) // group * group
    lines = extreme.reduce(rows[:whole].reshape(whole // group, -1)).reshape(group, -1)
    found: Block = extreme.reduce(np.concatenate([lines, rows[whole:]]))
    return found


def _comparable(labels: Labels) -> NDArray[Any]:
    """Labels as one feature could repeat them: numbers as float32, a class as its index, and else -1."""
    if labels.summary:
        return to_float32(labels.values)
    return labels.values if labels.classes and labels.values.ndim == 1 else np.full(len(labels.values), -1, np.int32)


def _equal_to(rows: Block, numbers: NDArray[np.float32]) -> NDArray[np.bool_]:
    labelled, equal = np.flatnonzero(~np.isnan(numbers)), np.ones(rows.shape[1], bool)
    for at in range(0, len(labelled), _LEAK_ROWS):  # nearly every place drops out in the first round
        some = labelled[at : at + _LEAK_ROWS]
        places = np.flatnonzero(equal)
        equal[places] = (rows[np.ix_(some, places)] == numbers[some, None]).all(axis=0)
    return equal


def _by_class(rows: Block, labels: NDArray[np.int32]) -> dict[int, dict[int, float]]:
    """The places whose value is the same throughout each class."""
    labelled = np.flatnonzero(labels >= 0)
    classes, firsts, inverse = np.unique(labels[labelled], return_index=True, return_inverse=True)
    typical = rows[labelled[firsts]]
    places = np.arange(rows.shape[1])
    if len(classes) > 1:
        places = np.flatnonzero((np.diff(np.sort(typical, axis=0), axis=0) > 0).all(axis=0))
    for at in range(0, len(labelled), _LEAK_ROWS):  # nearly every place drops out in the first round
        span = slice(at, at + _LEAK_ROWS)
        same = rows[np.ix_(labelled[span], places)] == typical[np.ix_(inverse[span], places)]
        places = places[same.all(axis=0)]
    return {int(place): dict(zip(classes.tolist(), typical[:, place].tolist(), strict=True)) for place in places}


def _copies_of_label(summaries: list[_Summary], owners: FeatureOwners) -> list[int]:
    """The places that equal the labels, or whose values match the classes one to one, over all labelled nodes."""
    if owners.labels.summary:
        return np.flatnonzero(np.all([summary.equal for summary in summaries], axis=0)).tolist()
    count = len(owners.labels.classes)
    if count < 2 or owners.labels.labelled.sum() < 2 * count:
        return []
    copies = []
    for place in sorted(set.intersection(*(set(summary.by_class) for summary in summaries))):
        pairs = {pair for summary in summaries for pair in summary.by_class[place].items()}
        if len(pairs) == len({value for _, value in pairs}) == count:
            copies.append(place)
    return copies


def _describe(
    names: tuple[str, ...],
    layouts: list[Layout],
    pieces: list[tuple[int, int]],
    summaries: list[_Summary],
    owners: FeatureOwners,
) -> StoredFeatures:
    gaps = np.array([summary.gaps for summary in summaries])
    first_gaps = np.array([summary.first_gap for summary in summaries])
    low = np.min([summary.low for summary in summaries], axis=0)
    high = np.max([summary.high for summary in summaries], axis=0)
    largest = np.where(low <= high, np.maximum(np.abs(low), np.abs(high)), 0)
    copies = _copies_of_label(summaries, owners)
    columns, leaks, constant, start = [], [], [], 0
    for name, layout in zip(names, layouts, strict=True):
        span = slice(start, start + layout.width)
        column: dict[str, Any] = {"name": name, "kind": layout.kind, "width": layout.width}
        column |= {"gaps": int(gaps[:, span].sum()), "largest": float(largest[span].max())}
        if layout.kind in (HASHED, "date", *TERM_KINDS):
            column["largest"] = 0.0  # these values are no amounts
        if layout.model:
            column["model"] = layout.model
        if layout.kind == "category":
            column["categories"] = list(layout.categories)
        if column["gaps"]:
            column["gap_example"] = owners.name_of(int(first_gaps[:, span][gaps[:, span] > 0].min()))
        if name not in (DEGREE_COLUMN, *DEGREE_COLUMNS):  # the warnings are about columns that a job can leave out
            copied = [at - start for at in copies if start <= at < span.stop]
            leaks += [f"{name}[{at}]" for at in copied] if layout.kind == "list" else [name] * bool(copied)
            constant += [name] if (low[span] >= high[span]).all() else []
        columns.append(column)
        start = span.stop
    described = [[column["name"], column["width"], column.get("categories")] for column in columns]
    described += [[c["name"], c["kind"], c.get("model")] for c in columns if c["kind"] not in _FIRST_KINDS]
    digest = fingerprint([described, [summary.digest for summary in summaries]])
    report = {"from_degrees": names == (DEGREE_COLUMN,), "constant": constant, "equal_to_label": leaks}
    return StoredFeatures(columns, pieces, digest, report)

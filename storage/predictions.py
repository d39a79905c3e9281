"""Predictions: each rank's scores, and the one Parquet file under the user's ids that they become."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.files import replacing
from halograph.storage.formats import format_version
from halograph.storage.graph import EXAMPLES_FILE, NODES_FILE, PAIRS_FILE, StoredGraph
from halograph.storage.pairs import NODES
from halograph.storage.partition import PartitionedGraph
from halograph.storage.schema import NODE_ROWS_FILE

ROW_GROUP_BYTES = 64 << 20
WINDOW_BYTES = 64 << 20  # of a file that are mapped at once, as every page that was read counts as the worker's memory


Rows = NDArray[np.floating]
Extras = Callable[[NDArray[np.integer], dict[str, pa.Array]], dict[str, pa.Array]]  # from examples and their columns


class Output(Protocol):
    """What an objective says about its predictions."""

    def columns(self, scores: Rows) -> dict[str, pa.Array]:
        """The columns that follow the ids, from the scores that the ranks left."""

    def metadata(self) -> dict[str, str]:
        """For the Parquet file's schema."""


def save_scores(folder: Path, name: str, rank: int, count: int, chunks: Iterable[Rows]) -> None:
    """Leave one rank's `count` rows of `scores` or `embedding`, from one chunk or more.

    Nodes are in the order of its part. Other examples are a run of the published pairs, after that of the rank before.
    """
    with replacing(folder / f"{name}-{rank}.npy") as scratch, scratch.open("wb") as handle:
        for rows in chunks:
            if not handle.tell():
                header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (count, rows.shape[1])}
                np.lib.format.write_array_header_1_0(handle, header)
            handle.write(np.ascontiguousarray(rows).data)


def write_predictions(
    graph: StoredGraph, parts: PartitionedGraph, output: Output, scores: Path, path: Path, extras: Extras | None = None
) -> None:
    """One row a node in id order, or one for each row of the edge or target table in its order, on any partition."""
    groups = (_node_groups if graph.examples_are_nodes else _pair_groups)(graph, parts, output, scores, extras)
    first = next(groups)
    metadata = {**output.metadata(), "format_version": str(format_version("predictions"))}
    with replacing(path) as scratch, pq.ParquetWriter(scratch, first.schema.with_metadata(metadata)) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def key_fields(graph: StoredGraph) -> list[pa.Field]:
    """The columns that the predictions start with."""
    fields = id_fields(graph)
    examples = graph.folder / (EXAMPLES_FILE if graph.examples_are_nodes else PAIRS_FILE)
    if examples.exists() and not graph.pairs_are_edge_rows:
        fields += [field for field in pq.read_schema(examples) if field.name == "time"]
    return fields


def id_fields(graph: StoredGraph) -> list[pa.Field]:
    """`id`, or else `src` and `dst`."""
    files = [each.folder / NODE_ROWS_FILE for each in graph.end_types or ()] or [graph.folder / NODES_FILE] * 2
    first, second = (pq.read_schema(path).field("id") for path in files)
    return [first] if graph.unit == NODES else [first.with_name("src"), second.with_name("dst")]


def example_scores(graph: StoredGraph, examples: NDArray[np.int64], parts: PartitionedGraph, scores: Path) -> Rows:
    """Of the rows that the ranks left, those of these examples of a task with labels, which must be published ones."""
    if graph.examples_are_nodes:
        return scores_of(examples, parts, scores)
    return _pair_rows("scores", examples - graph.published()[0], parts, scores)


def scores_of(nodes: NDArray[np.int64], parts: PartitionedGraph, scores: Path) -> Rows:
    return node_rows("scores", nodes, parts, scores)


def _pair_rows(name: str, places: NDArray[np.int64], parts: PartitionedGraph, scores: Path) -> Rows:
    by_rank = _by_rank(scores, name, parts)
    return _take(by_rank, np.cumsum([0, *map(len, by_rank)]), places)


def node_rows(name: str, nodes: NDArray[np.int64], parts: PartitionedGraph, scores: Path) -> Rows:
    """These nodes' rows, of the `scores` or `embedding` that the ranks left."""
    return _take(_by_rank(scores, name, parts), parts.bounds, _positions(parts)[nodes])


def list_column(rows: NDArray[Any]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def _by_rank(scores: Path, name: str, parts: PartitionedGraph) -> list[np.memmap[Any, Any]]:
    return [np.load(scores / f"{name}-{rank}.npy", mmap_mode="r") for rank in range(parts.num_parts)]


def _positions(parts: PartitionedGraph) -> NDArray[np.int64]:
    positions = np.empty(parts.num_nodes, np.int64)
    positions[parts.nodes()] = np.arange(parts.num_nodes)
    return positions


def _pair_groups(
    graph: StoredGraph, parts: PartitionedGraph, output: Output, scores: Path, extras: Extras | None
) -> Iterator[pa.Table]:
    """Edges, or nodes at a time."""
    (sources, destinations), pairs, published = graph.end_ids(), graph.pairs(), graph.published()
    times = None if graph.pairs_are_edge_rows else graph.pair_times()
    names = ["scores", *["embedding"] * (graph.unit == NODES and (scores / "embedding-0.npy").exists())]
    row_bytes = sum(_by_rank(scores, name, parts)[0].strides[0] for name in names)
    step = max(1, ROW_GROUP_BYTES // (row_bytes + 2 * sources.values.nbytes // len(sources.values)))
    for start in range(0, len(published), step):
        examples = published[start : start + step]
        rows = {name: _pair_rows(name, examples - published[0], parts, scores) for name in names}
        columns = {"id" if graph.unit == NODES else "src": sources.take(pairs.src[examples])}
        columns |= {} if graph.unit == NODES else {"dst": destinations.take(pairs.dst[examples])}
        columns |= {} if times is None else {"time": times.take(examples)}
        columns |= output.columns(rows.pop("scores")) | {name: list_column(values) for name, values in rows.items()}
        yield pa.table(columns | (extras(examples, columns) if extras else {}))


def _node_groups(
    graph: StoredGraph, parts: PartitionedGraph, output: Output, scores: Path, extras: Extras | None
) -> Iterator[pa.Table]:
    left = {
        name: _by_rank(scores, name, parts) for name in ("scores", "embedding") if (scores / f"{name}-0.npy").exists()
    }
    nodes, positions, ids = np.arange(graph.num_nodes), _positions(parts), graph.end_ids()[0]
    keys = {"id": ids.values}
    if (examples := graph.examples()) is not None:
        nodes = examples["node"].to_numpy()
        positions, keys = positions[nodes], {"id": ids.take(nodes)}
        keys |= {"time": examples["time"]} if "time" in examples.column_names else {}
    row_bytes = sum(by_rank[0].shape[1] * by_rank[0].itemsize for by_rank in left.values())
    step = max(1, ROW_GROUP_BYTES // row_bytes)
    for start in range(0, len(positions), step):
        span = slice(start, start + step)
        rows = {name: _take(by_rank, parts.bounds, positions[span]) for name, by_rank in left.items()}
        columns = {name: values[span] for name, values in keys.items()} | output.columns(rows.pop("scores"))
        columns |= {name: list_column(values) for name, values in rows.items()}
        yield pa.table(columns | (extras(nodes[span], columns) if extras else {}))


def _take(
    by_rank: list[np.memmap[Any, Any]], bounds: NDArray[np.int64], positions: NDArray[np.int64]
) -> NDArray[np.floating]:
    taken = np.empty((len(positions), by_rank[0].shape[1]), by_rank[0].dtype)
    for rows, start, stop in zip(by_rank, bounds, bounds[1:], strict=False):
        owned = (start <= positions) & (positions < stop)
        places = np.flatnonzero(owned)
        places = places[np.argsort(positions[places], kind="stable")]
        offsets = positions[places] - start
        window_starts = np.flatnonzero(np.diff(offsets * rows.strides[0] // WINDOW_BYTES)) + 1
        for wanted, into in zip(np.split(offsets, window_starts), np.split(places, window_starts), strict=True):
            taken[into] = np.load(str(rows.filename), mmap_mode="r")[wanted]  # a map of its own, which ends here
    return taken

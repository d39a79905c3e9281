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
from halograph.storage.pairs import EDGES, NODES, Unit
from halograph.storage.partition import PartitionedGraph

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

    Nodes are in the order of its part. Edges are a run of the graph's pairs that follows that of the rank before.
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
    groups = (_edge_groups if graph.unit == EDGES else _node_groups)(graph, parts, output, scores, extras)
    first = next(groups)
    metadata = {**output.metadata(), "format_version": str(format_version("predictions"))}
    with replacing(path) as scratch, pq.ParquetWriter(scratch, first.schema.with_metadata(metadata)) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def key_fields(graph: StoredGraph) -> list[pa.Field]:
    """The columns that the predictions start with."""
    fields = [pq.read_schema(graph.folder / NODES_FILE).field("id")]
    examples = graph.folder / (PAIRS_FILE if graph.unit == EDGES else EXAMPLES_FILE)
    if graph.unit == EDGES:
        fields = [fields[0].with_name("src"), fields[0].with_name("dst")]
    if examples.exists() and not graph.pairs_are_edge_rows:
        fields += [field for field in pq.read_schema(examples) if field.name == "time"]
    return fields


def scores_of(examples: NDArray[np.int64], parts: PartitionedGraph, scores: Path, unit: Unit = NODES) -> Rows:
    """Of the rows that the ranks left, those of these nodes, or of these places among the graph's pairs."""
    if unit != EDGES:
        return node_rows("scores", examples, parts, scores)
    by_rank = _by_rank(scores, "scores", parts)
    return _take(by_rank, np.cumsum([0, *map(len, by_rank)]), examples)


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


def _edge_groups(
    graph: StoredGraph, parts: PartitionedGraph, output: Output, scores: Path, extras: Extras | None
) -> Iterator[pa.Table]:
    ids, pairs, times = graph.ids(), graph.pairs(), None if graph.pairs_are_edge_rows else graph.pair_times()
    first_rank = _by_rank(scores, "scores", parts)[0]
    step = max(1, ROW_GROUP_BYTES // (first_rank.shape[1] * first_rank.itemsize + 2 * ids.nbytes // len(ids)))
    for start in range(0, len(pairs), step):
        span, examples = slice(start, start + step), np.arange(start, min(start + step, len(pairs)))
        columns = {"src": ids.take(pairs.src[span]), "dst": ids.take(pairs.dst[span])}
        columns |= {} if times is None else {"time": times[span]}
        columns |= output.columns(scores_of(examples, parts, scores, EDGES))
        yield pa.table(columns | (extras(examples, columns) if extras else {}))


def _node_groups(
    graph: StoredGraph, parts: PartitionedGraph, output: Output, scores: Path, extras: Extras | None
) -> Iterator[pa.Table]:
    left = {
        name: _by_rank(scores, name, parts) for name in ("scores", "embedding") if (scores / f"{name}-0.npy").exists()
    }
    nodes, positions, keys = np.arange(graph.num_nodes), _positions(parts), {"id": graph.ids()}
    if (examples := graph.examples()) is not None:
        nodes = examples["node"].to_numpy()
        positions, keys = positions[nodes], {"id": keys["id"].take(nodes)}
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

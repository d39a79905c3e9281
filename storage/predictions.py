"""Predictions: each rank's scores, and the one Parquet file under the user's ids that they become."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.files import replacing
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.partition import PartitionedGraph
from halograph.storage.stages import FORMAT_VERSION

ROW_GROUP_BYTES = 64 << 20


def save_scores(folder: Path, column: str, rank: int, rows: NDArray[np.floating]) -> None:
    """Leave one rank's `probabilities` or `embedding` rows, in the order of its part."""
    with replacing(folder / f"{column}-{rank}.npy") as scratch, scratch.open("wb") as handle:
        np.save(handle, rows)


def write_predictions(graph: StoredGraph, parts: PartitionedGraph, card: ModelCard, scores: Path, path: Path) -> None:
    """One row a node, in id order, whatever the partition was."""
    groups = _row_groups(graph, parts, card, scores)
    first = next(groups)
    metadata = {"classes": json.dumps(list(card.classes)), "format_version": str(FORMAT_VERSION)}
    with replacing(path) as scratch, pq.ParquetWriter(scratch, first.schema.with_metadata(metadata)) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def _row_groups(graph: StoredGraph, parts: PartitionedGraph, card: ModelCard, scores: Path) -> Iterator[pa.Table]:
    columns = {
        column: [np.load(scores / f"{column}-{rank}.npy", mmap_mode="r") for rank in range(parts.num_parts)]
        for column in ("probabilities", "embedding")
        if (scores / f"{column}-0.npy").exists()
    }
    position_of = np.empty(graph.num_nodes, np.int64)
    position_of[parts.nodes()] = np.arange(graph.num_nodes)
    ids, classes = graph.ids(), pa.array(card.classes, card.label_type)
    row_bytes = sum(by_rank[0].shape[1] * by_rank[0].itemsize for by_rank in columns.values())
    step = max(1, ROW_GROUP_BYTES // row_bytes)
    for start in range(0, graph.num_nodes, step):
        positions = position_of[start : start + step]
        rows = {column: _take(by_rank, parts.bounds, positions) for column, by_rank in columns.items()}
        lists = {column: pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) for column, x in rows.items()}
        prediction = classes.take(rows["probabilities"].argmax(axis=1))
        yield pa.table({"id": ids[start : start + step], "prediction": prediction, **lists})


def _take(
    by_rank: list[NDArray[np.floating]], bounds: NDArray[np.int64], positions: NDArray[np.int64]
) -> NDArray[np.floating]:
    taken = np.empty((len(positions), by_rank[0].shape[1]), by_rank[0].dtype)
    for rows, start, stop in zip(by_rank, bounds, bounds[1:], strict=False):
        owned = (start <= positions) & (positions < stop)
        taken[owned] = rows[positions[owned] - start]
    return taken

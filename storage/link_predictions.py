"""Predicted links: what the ranks leave, and the one Parquet file under the user's ids that it becomes.

Each rank leaves a row for each of its nodes: the scores of its best new links, descending, with -inf where it has too
few, and then their answers. An answer is a destination's index times the number of relations, plus the relation.
Where the job asks for given pairs, rank 0 leaves their scores instead.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.files import replacing
from halograph.storage.formats import format_version
from halograph.storage.graph import ASKED_FILE, NODES_FILE, StoredGraph
from halograph.storage.pairs import Pairs
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import ROW_GROUP_BYTES, list_column, node_rows, save_scores, scores_of

ROW_GROUP_ROWS = 1 << 20
_ASKED = "asked"


def save_new_links(
    folder: Path, rank: int, count: int, chunks: Iterable[tuple[NDArray[np.float32], NDArray[np.int64]]]
) -> None:
    """From the scores and answers of a rank's `count` nodes, in one chunk or more. float64 holds both exactly."""
    save_scores(folder, "scores", rank, count, (np.hstack(chunk, dtype=np.float64) for chunk in chunks))


def save_asked_scores(folder: Path, scores: NDArray[np.float32]) -> None:
    save_scores(folder, _ASKED, 0, len(scores), [scores[:, None]])


def link_schema(graph: StoredGraph) -> pa.Schema:
    id_type = pq.read_schema(graph.folder / NODES_FILE).field("id").type
    fields = [("src", id_type), ("dst", id_type)]
    fields += [("relation", pa.array(graph.relations).type)] if graph.relations else []
    if (graph.folder / ASKED_FILE).exists():
        fields += [("time", field.type) for field in pq.read_schema(graph.folder / ASKED_FILE) if field.name == "time"]
    else:
        fields += [("rank", pa.int32())]
    return pa.schema([*fields, ("score", pa.float32())])


def write_link_predictions(
    graph: StoredGraph,
    parts: PartitionedGraph,
    scores: Path,
    path: Path,
    constants: Mapping[str, pa.Scalar] | None = None,
) -> None:
    """In the order of the sources' ids and then by rank, or of the pairs asked for. Every row ends with `constants`."""
    constants, ids, relations = constants or {}, graph.ids(), pa.array(graph.relations)
    fields = [*link_schema(graph), *(pa.field(name, value.type) for name, value in constants.items())]
    schema = pa.schema(fields, {"format_version": str(format_version("predictions"))})
    asked = graph.asked_pairs()
    groups = _new_links(graph, parts, scores) if asked is None else _asked(asked, graph.asked_times(), scores)
    with replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for pairs, columns in groups:
            columns |= {"src": ids.take(pairs.src), "dst": ids.take(pairs.dst)}
            columns |= {"relation": relations.take(pairs.relation)} if graph.relations else {}
            columns |= {name: pa.repeat(value, len(pairs)) for name, value in constants.items()}
            if len(pairs):
                writer.write_table(pa.table(columns, schema=schema))


def write_embeddings(graph: StoredGraph, parts: PartitionedGraph, scores: Path, path: Path) -> None:
    """`id` and `embedding`, one row a node in id order."""
    ids, first = graph.ids(), node_rows("embedding", np.zeros(1, np.int64), parts, scores)
    schema = pa.schema({"id": ids.type, "embedding": list_column(first).type})
    with replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for nodes in _runs(graph.num_nodes, ROW_GROUP_BYTES // first.nbytes):
            rows = node_rows("embedding", nodes, parts, scores)
            writer.write_table(pa.table([ids.take(nodes), list_column(rows)], schema=schema))


def best_scores(nodes: NDArray[np.int64], parts: PartitionedGraph, scores: Path) -> NDArray[np.floating]:
    """The score of each of these nodes' best new link, or -inf where it has none. Not for given pairs."""
    return scores_of(nodes, parts, scores)[:, 0]


def _runs(count: int, step: int) -> Iterator[NDArray[np.int64]]:
    step = max(step, 1)
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


def _new_links(
    graph: StoredGraph, parts: PartitionedGraph, scores: Path
) -> Iterator[tuple[Pairs, dict[str, pa.Array]]]:
    count = scores_of(np.zeros(0, np.int64), parts, scores).shape[1] // 2
    for nodes in _runs(graph.num_nodes, ROW_GROUP_ROWS // count):
        values, answers = np.hsplit(scores_of(nodes, parts, scores), 2)
        rows, places = np.nonzero(values > -np.inf)
        dst, relation = np.divmod(answers[rows, places].astype(np.int64), max(len(graph.relations), 1))
        pairs = Pairs(*(column.astype(np.int32) for column in (nodes[rows], dst, relation)))
        yield pairs, {"rank": pa.array(places + 1, pa.int32()), "score": pa.array(values[rows, places], pa.float32())}


def _asked(pairs: Pairs, times: pa.Array | None, scores: Path) -> Iterator[tuple[Pairs, dict[str, pa.Array]]]:
    values = np.load(scores / f"{_ASKED}-0.npy")[:, 0]
    for start in range(0, len(pairs), ROW_GROUP_ROWS):
        span = slice(start, start + ROW_GROUP_ROWS)
        yield pairs[span], {"score": pa.array(values[span])} | ({} if times is None else {"time": times[span]})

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
from halograph.storage.graph import ASKED_FILE, Ids, StoredGraph
from halograph.storage.pairs import Pairs
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import ROW_GROUP_BYTES, id_fields, list_column, node_rows, save_scores, scores_of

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
    fields = [(field.name, field.type) for field in id_fields(graph)]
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
    constants, (sources, destinations), relations = constants or {}, graph.end_ids(), pa.array(graph.relations)
    fields = [*link_schema(graph), *(pa.field(name, value.type) for name, value in constants.items())]
    schema = pa.schema(fields, {"format_version": str(format_version("predictions"))})
    asked = graph.asked_pairs()
    groups = _new_links(graph, sources, parts, scores) if asked is None else _asked(asked, graph.asked_times(), scores)
    with replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for pairs, columns in groups:
            columns |= {"src": sources.take(pairs.src), "dst": destinations.take(pairs.dst)}
            columns |= {"relation": relations.take(pairs.relation)} if graph.relations else {}
            columns |= {name: pa.repeat(value, len(pairs)) for name, value in constants.items()}
            if len(pairs):
                writer.write_table(pa.table(columns, schema=schema))


def embedding_keys(graph: StoredGraph) -> list[pa.Field]:
    """`id`, after `type` if the two ends have different ones. Ids of unlike kinds then all become text."""
    first, second = id_fields(graph)
    if graph.end_types is None or graph.end_types[0] is graph.end_types[1]:
        return [first.with_name("id")]
    id_type = first.type if first.type == second.type else pa.large_string()
    return [pa.field("type", pa.string()), pa.field("id", id_type)]


def write_embeddings(graph: StoredGraph, parts: PartitionedGraph, scores: Path, path: Path) -> None:
    """One row a node in id order, of the sources' type and then the destinations'. In time, those that exist."""
    first, times = node_rows("embedding", np.zeros(1, np.int64), parts, scores), graph.schema and graph.schema.times
    keys = {field.name: field.type for field in embedding_keys(graph)}
    schema = pa.schema({**keys, "embedding": list_column(first).type})
    exists = graph.node_moments() < times.as_of if times else np.ones(graph.num_nodes, bool)
    names = [kind.name for kind in graph.end_types or ()] or [""] * 2
    with replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for name, ids in dict(zip(names, graph.end_ids(), strict=True)).items():
            for nodes in _runs(ids, ROW_GROUP_BYTES // first.nbytes):
                nodes = nodes[exists[nodes]]
                columns = {"type": pa.repeat(name, len(nodes)), "id": ids.take(nodes).cast(keys["id"])}
                columns["embedding"] = list_column(node_rows("embedding", nodes, parts, scores))
                writer.write_table(pa.table(columns, schema=schema))


def best_scores(nodes: NDArray[np.int64], parts: PartitionedGraph, scores: Path) -> NDArray[np.floating]:
    """The score of each of these nodes' best new link, or -inf where it has none. Not for given pairs."""
    return scores_of(nodes, parts, scores)[:, 0]


def _runs(ids: Ids, step: int) -> Iterator[NDArray[np.int64]]:
    """Of the stored indices of the nodes with these ids."""
    step, stop = max(step, 1), ids.start + len(ids.values)
    return (np.arange(start, min(start + step, stop)) for start in range(ids.start, stop, step))


def _new_links(
    graph: StoredGraph, sources: Ids, parts: PartitionedGraph, scores: Path
) -> Iterator[tuple[Pairs, dict[str, pa.Array]]]:
    count = scores_of(np.zeros(0, np.int64), parts, scores).shape[1] // 2
    for nodes in _runs(sources, ROW_GROUP_ROWS // count):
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

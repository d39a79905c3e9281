"""The rows that the predictions of a task on links or edges have for a few nodes.

A source's best links are found among all nodes, so the whole graph is embedded, and not only a neighbourhood.
"""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import LINKS
from halograph.storage.settings.job import Job
from halograph.tasks.few_nodes.ids import find_nodes
from halograph.tasks.ingest.names import listing
from halograph.tasks.predict_columns import check_columns
from halograph.tasks.predict_here import predict_here


def pair_rows(job: Job, graph: StoredGraph, folder: Path, version: int, ids: Sequence[str]) -> pa.Table:
    """The links from these ids, or the edges from and to them, in the order of the full predictions.

    Between two node types the ids are those of sources, as user 7 is not item 7.
    """
    check_columns(job.predict.columns, graph)
    nodes, (sources, destinations) = find_nodes(graph, ids), graph.end_ids()
    either_end = graph.unit != LINKS and sources.start == destinations.start
    wanted, settings = sources.take(nodes), replace(job.predict, embeddings=False)
    named = pc.field("src").isin(wanted)
    if either_end:
        named |= pc.field("dst").isin(wanted)
    with tempfile.TemporaryDirectory(prefix="halograph-") as scratch, ThreadPoolExecutor(1) as pool:
        path = predict_here(graph, folder, settings, Path(scratch), pool, version, nodes.tolist())
        with pq.ParquetFile(path) as file:
            rows = pa.Table.from_batches((batch.filter(named) for batch in file.iter_batches()), file.schema_arrow)
    if not len(rows):
        how = "start or end at" if either_end else "start at"
        raise InputError(f"None of the predicted {graph.unit} {how} {listing(list(ids))}. Give other --ids.")
    return rows

"""The rows that the predictions have for a few nodes."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.formats import format_version
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import NODES
from halograph.storage.predictions import list_column
from halograph.storage.settings.job import Job
from halograph.tasks.few_nodes.ids import find_nodes
from halograph.tasks.predict_columns import ExtraColumns
from halograph.trainer.device import HOST
from halograph.trainer.local.neighbourhoods import Neighbourhoods
from halograph.trainer.local.scoring import score_nodes
from halograph.trainer.model.model import Model


def predict_rows(job: Job, graph: StoredGraph, folder: Path, version: int, ids: Sequence[str]) -> pa.Table:
    """A row for each of these distinct ids, in their order, by the model in `folder`. Or else their pairs."""
    if graph.unit != NODES:
        from halograph.tasks.few_nodes.pairs import pair_rows  # here, as it loads Dask, which nodes can do without

        return pair_rows(job, graph, folder, version, ids)
    nodes, model = find_nodes(graph, ids), Model.load(folder, HOST)
    rows = score_nodes(model, Neighbourhoods(graph, job.train.backend), nodes)
    columns = {"id": graph.ids().take(nodes)}
    examples = graph.examples()
    if examples is not None and "time" in examples.column_names:  # null for a node that the target table lacks
        columns["time"] = examples["time"].take(pc.index_in(nodes, examples["node"]))
    columns |= model.labelled.columns(rows["scores"])
    if job.predict.embeddings:
        columns["embedding"] = list_column(rows["embedding"])
    columns |= ExtraColumns(job.predict.columns, graph, model.card.target, version)(nodes, columns)
    metadata = {**model.objective.metadata(), "format_version": str(format_version("predictions"))}
    return pa.table(columns, metadata=metadata)

"""The rows that the predictions have for a few nodes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.formats import format_version
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import NODES
from halograph.storage.predictions import list_column
from halograph.storage.settings.job import Job
from halograph.tasks.few_nodes.ids import find_nodes
from halograph.tasks.few_nodes.moments import when_scored
from halograph.tasks.predict_columns import ExtraColumns
from halograph.trainer.device import HOST
from halograph.trainer.local.in_time import score_in_time
from halograph.trainer.local.neighbourhoods import Neighbourhoods
from halograph.trainer.local.scoring import score_nodes
from halograph.trainer.model.model import Model


def predict_rows(job: Job, graph: StoredGraph, folder: Path, version: int, ids: Sequence[str]) -> pa.Table:
    """A row for each of these distinct ids, in their order, by the model in `folder`. Or else their pairs."""
    if graph.unit != NODES:
        from halograph.tasks.few_nodes.pairs import pair_rows  # here, as it loads Dask, which nodes can do without

        return pair_rows(job, graph, folder, version, ids)
    nodes, model = find_nodes(graph, ids), Model.load(folder, HOST)
    around, columns = Neighbourhoods(graph, job.train.backend), {"id": graph.end_ids()[0].take(nodes)}
    if graph.timed:
        when = when_scored(graph, nodes, job.predict.as_of is not None)
        rows, columns["time"] = score_in_time(model, around, nodes, when.moments), when.times
    else:
        when, rows, table = None, score_nodes(model, around, nodes), graph.examples()
        if table is not None and "time" in table.column_names:  # null for a node that the target table lacks
            columns["time"] = table["time"].take(pc.index_in(nodes, table["node"]))
    columns |= model.labelled.columns(rows["scores"])
    if job.predict.embeddings:
        columns["embedding"] = list_column(rows["embedding"])
    examples = when.examples if when else nodes
    columns |= ExtraColumns(job.predict.columns, graph, model.card.target, version)(np.maximum(examples, 0), columns)
    for name in {"label", "split"} & columns.keys():  # null where no example has this node and moment
        columns[name] = columns[name].take(pa.array(np.arange(len(nodes)), mask=examples < 0))
    metadata = {**model.objective.metadata(), "format_version": str(format_version("predictions"))}
    return pa.table(columns, metadata=metadata)

"""Reading back the tables and predictions of a job on edges."""

import numpy as np
import pyarrow.parquet as pq

from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import write_predictions
from halograph.trainer.objectives import objective_of

LABEL_INPUTS = {"head": True, "label_inputs": True}


def edges_of(job_file):
    return pq.read_table(job_file.with_name("edges.parquet")).to_pandas()


def predictions_of(assignment):
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    path = assignment.scores / "predictions.parquet"
    write_predictions(graph, parts, objective_of(assignment.card().target), assignment.scores, path)
    return pq.read_table(path).to_pandas()


def probabilities(assignment):
    return np.stack(predictions_of(assignment).probabilities)

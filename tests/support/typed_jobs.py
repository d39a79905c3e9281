"""Typed jobs through the stages: on chosen owners, and scored again by a trained model."""

import uuid
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from halograph.storage.graph import StoredGraph
from halograph.storage.mapping import OWNER
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import write_predictions
from halograph.tasks.train.model_card import check_scorable
from halograph.trainer.objectives import objective_of
from support.jobs import account_here, assign


def with_owners(job_file, workers, overrides, never):
    """Nodes get random owners, except that `never` names for some types a rank that gets none of them."""

    def mapping(graph, store):
        def write(folder):
            draw, owners = np.random.default_rng(0), []
            for kind in graph.schema.nodes:
                owners.append(draw.choice([x for x in range(workers) if x != never.get(kind.name)], kind.count))
            np.save(folder / OWNER, np.concatenate(owners).astype(np.int32))
            return {"shares": [1 / workers] * workers}

        return store.build("map", {"once": uuid.uuid4().hex}, write)

    return assign(job_file, workers, overrides, mapping=mapping)


def predictions_of(assignment):
    """The table that the ranks' scores make."""
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    path = assignment.scores.with_name("predictions.parquet")
    write_predictions(graph, parts, objective_of(assignment.card().target), assignment.scores, path)
    return pq.read_table(path)


def scored_by(trained, job_file, overrides=None):
    """The predictions of a trained assignment's model for the job's tables as they are now."""
    assignment = replace(assign(job_file, 1, overrides), model=trained.model, train=None, cache=None)
    check_scorable(assignment.card(), StoredGraph.open(assignment.graph))
    account_here(assignment)
    return predictions_of(assignment)

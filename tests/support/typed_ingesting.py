"""Ingesting a typed job in a test, and reading the result back in the user's terms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from support.tables import START


def ingested(job_file, overrides=None):
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        return StoredGraph.open(ingest_job(load_job(job_file, overrides), store, pool).folder)


def refusal(job_file, overrides=None):
    with pytest.raises(InputError) as raised:
        ingested(job_file, overrides)
    return str(raised.value)


def node_type(graph, name):
    return next(each for each in graph.schema.nodes if each.name == name)


def names_of(graph):
    """(type, id) of each node."""
    return [(each.name, value) for each in graph.schema.nodes for value in each.ids().to_pylist()]


def in_days(moments):
    """Of the shop's life."""
    return (np.asarray(moments) - START.astype(np.int64)) / 86_400e6


def messages_of(graph, all_edges=False):
    """(message type, source, destination, day or None) of each edge, in the stored order."""
    topology, names = graph.topology(all_edges), names_of(graph)
    targets = np.repeat(np.arange(graph.num_nodes), topology.in_degrees())
    days = in_days(topology.moments).tolist() if graph.timed else [None] * len(targets)
    edges = zip(topology.types, topology.sources, targets, days, strict=True)
    return [(graph.schema.messages[kind].name, names[src], names[dst], day) for kind, src, dst, day in edges]

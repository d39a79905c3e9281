"""Ingesting small tables in a test, and reading the result back in the user's terms."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings, TargetSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest

_URL = re.compile(
    r"(s3|dgl|ftp|http|webhdfs|zip|tar)://\S+"
)  # any other text is a file's content, whatever URLs it holds


class Ingester:
    """A table is given as a path, as a file's text or bytes, or as a dict of columns, which becomes Parquet."""

    def __init__(self, folder, task="node_classification"):
        self.folder, self.task = folder, task
        self.workspace = folder / "workspace"

    def write(self, name, table):
        if not isinstance(table, str | bytes | dict) or (isinstance(table, str) and _URL.fullmatch(table)):
            return table
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(table, dict):
            pq.write_table(pa.table(table), path)
        else:
            path.write_bytes(table.encode() if isinstance(table, str) else table)
        return path

    def settings(self, edges, nodes=None, *, edge=None, node=None, **data):
        edges = EdgeSettings(path=str(self.write("edges.data", edges)), **edge or {})
        nodes = None if nodes is None else NodeSettings(path=str(self.write("nodes.data", nodes)), **node or {})
        return DataSettings(edges=edges, nodes=nodes, **data)

    def stage(self, data, target=None):
        with StageStore(self.workspace) as store, ThreadPoolExecutor(1) as pool:
            return ingest(data, store, pool, self.task, target)

    def __call__(self, *tables, target=None, **settings):
        if target:
            files = {key: str(self.write(f"{key}.data", target[key])) for key in ("path", "negatives") if key in target}
            target = TargetSettings(**target | files)
        return StoredGraph.open(self.stage(self.settings(*tables, **settings), target).folder)

    def refusal(self, *tables, **settings):
        """The message, having checked that the attempt left nothing behind."""
        before = set(self.workspace.glob("stages/*/*"))
        with pytest.raises(InputError) as raised:
            self(*tables, **settings)
        assert set(self.workspace.glob("stages/*/*")) == before
        return str(raised.value)


def edges_of(graph):
    """{(source id, destination id): weight or None}."""
    ids, topology = graph.ids().to_pylist(), graph.topology()
    targets = np.repeat(np.arange(graph.num_nodes), topology.in_degrees())
    weights = topology.weights.tolist() if graph.weighted else [None] * graph.num_edges
    return {(ids[src], ids[dst]): weight for src, dst, weight in zip(topology.sources, targets, weights, strict=True)}


def pairs_of(graph, pairs):
    """(source id, destination id), and the relation where the graph has any."""
    columns = [graph.ids().take(end).to_pylist() for end in (pairs.src, pairs.dst)]
    columns += [[graph.relations[place] for place in pairs.relation]] if graph.relations else []
    return list(zip(*columns, strict=True))


def features_of(graph):
    return np.concatenate([graph.read_features(piece) for piece in range(len(graph.feature_pieces))])


def labels_of(graph):
    return [graph.classes[code] if code >= 0 else None for code in graph.labels()]

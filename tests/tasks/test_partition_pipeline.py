"""From files to a partition, through the real ingest stage."""

import sys
import tracemalloc

import distributed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.storage.settings.job import ORDERINGS
from halograph.storage.stages import StageStore
from halograph.tasks import partition as partition_stage
from halograph.tasks.ingest import ingest
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from halograph.trainer.objectives.node_classification import NodeClassification
from support.memory_graph import planted


def ingested(folder, n, src, dst, store, pool):
    """Shuffled ids over three files. Each node's only feature is its id."""
    (folder / "nodes").mkdir(parents=True)
    for index, ids in enumerate(np.array_split(np.random.default_rng(0).permutation(n), 3)):
        table = pa.table({"id": ids, "x": ids.astype(np.float32), "label": ids % 2})
        pq.write_table(table, folder / "nodes" / f"{index}.parquet")
    pq.write_table(pa.table({"src": src, "dst": dst}), folder / "edges.parquet")
    edges, nodes = EdgeSettings(path=str(folder / "edges.parquet")), NodeSettings(path=str(folder / "nodes"))
    return StoredGraph.open(ingest(DataSettings(edges=edges, nodes=nodes), store, pool).folder)


def partitioned(graph, store, pool):
    ordered = reorder(graph, ORDERINGS, store, pool)
    mapped = map_nodes(graph, {"a": 1, "b": 2, "c": 1}, "proportional", store, pool, balance=NodeClassification)
    return PartitionedGraph.open(partition(graph, mapped, ordered, "community", store, pool).folder)


def test_every_row_and_edge_still_belongs_to_its_own_id(tmp_path, store, pool):
    _, src, dst = planted(12, 50)
    graph = ingested(tmp_path, 600, src, dst, store, pool)
    parts = partitioned(graph, store, pool)
    ids = graph.ids().to_numpy()[parts.nodes()]
    features = np.full(600, np.nan)
    for part in range(3):
        for rows, raw in parts.feature_chunks(part):
            features[parts.bounds[part] + rows] = raw[:, 0]
    assert np.array_equal(features, ids)
    topology = parts.topology()
    edges = zip(ids[topology.sources], np.repeat(ids, topology.in_degrees()), strict=True)
    assert sorted(edges) == sorted(set(zip(src, dst, strict=True)))


@pytest.mark.slow
def test_dask_workers_write_the_same_partition_without_torch(tmp_path, store, pool):
    _, src, dst = planted(12, 50)
    graph = ingested(tmp_path, 600, src, dst, store, pool)
    local = partitioned(graph, store, pool)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.Client(n_workers=2, **options) as client, StageStore(tmp_path / "other") as other:
        remote = partitioned(graph, other, client.get_executor(pure=False))
        assert list(client.run(lambda: "torch" in sys.modules).values()) == [False, False]
    files = [path.relative_to(local.folder) for path in local.folder.rglob("*.npy")]
    assert files and all((local.folder / name).read_bytes() == (remote.folder / name).read_bytes() for name in files)


@pytest.mark.slow
def test_no_step_makes_an_array_as_long_as_the_edges(tmp_path, store, pool, monkeypatch):
    monkeypatch.setattr(partition_stage, "CHUNK_EDGES", 1 << 14)
    _, src, dst = planted(10, 1000, degree=400)
    hub = np.zeros(10_000, np.int64)
    graph = ingested(tmp_path, 10_000, np.append(src, np.arange(10_000)), np.append(dst, hub), store, pool)
    graph.topology()
    tracemalloc.start()
    try:
        parts = partitioned(graph, store, pool)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert parts.topology().num_edges == graph.num_edges > 3_000_000
    assert peak < graph.num_edges  # bytes; a stored edge takes four

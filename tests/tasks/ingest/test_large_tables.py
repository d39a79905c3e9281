"""The short cuts that large tables need."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage import feature_rows
from halograph.tasks.ingest import feature_runs
from halograph.tasks.ingest.ids import IdIndex
from support.ingesting import features_of

EDGES = "src,dst\n1,2\n"


@pytest.mark.parametrize("count", [0, 1, 31, 5000])
def test_the_id_index_tells_apart_ids_that_share_a_half(tmp_path, count):
    halves = np.arange(-50, 50)
    ids = np.random.default_rng(0).permutation((halves[:, None] << 32 | halves & 0xFFFFFFFF).ravel())
    IdIndex.write(tmp_path, pa.array(ids[:count]), ids[:0])
    found = IdIndex.open(tmp_path).find(pa.array([*ids.tolist(), None]))
    assert found.tolist() == [*range(count), *[-1] * (len(ids) - count + 1)]


@pytest.mark.parametrize(
    ("last_id", "last_value", "rewritten"),
    [(-5, 3.0, 0), (-5, None, 1), ("a word", 3.0, 3)],
    ids=["integers", "a file of gaps", "an id that changes the order"],
)
def test_features_are_written_again_only_where_they_must_be(
    load, small_chunks, monkeypatch, last_id, last_value, rewritten
):
    runs, write_run = [], feature_runs._write_run
    monkeypatch.setattr(feature_runs, "_write_run", lambda *call: runs.append(call) or write_run(*call))
    for at, ids in enumerate(np.split(np.random.default_rng(0).permutation(1000), 20)):
        load.write(f"nodes/{at:02}.parquet", {"id": ids, "a": ids / 2, "b": -1.0 - ids})
    last = {"id": [last_id], "a": pa.array([last_value], pa.float64()), "b": [4.0]}
    graph = load(EDGES, load.write("nodes/last.parquet", last).parent)
    expected = [[last_value, 4] if x == last_id else [int(x) / 2, -1 - int(x)] for x in graph.ids().to_pylist()]
    np.testing.assert_array_equal(features_of(graph), np.array(expected, np.float32))
    assert len(runs) == rewritten and len(graph.feature_pieces) > 1


@pytest.mark.parametrize("count", [0, 9, 100])
def test_chosen_rows_are_read_wherever_the_files_groups_end(load, monkeypatch, count):
    monkeypatch.setattr(feature_rows, "_BLOCK_VALUES", 20)
    values = np.arange(300, dtype=np.float32).reshape(100, 3)
    graph = load(EDGES, {"id": np.arange(100), "features": values.tolist()})
    path = feature_rows.feature_file(graph.folder, 0)
    pq.write_table(pq.read_table(path), path, row_group_size=17)
    rows = np.random.default_rng(0).permutation(100)[:count]
    assert np.array_equal(graph.read_features(0, rows), values[rows])
    assert np.array_equal(graph.read_features(0), values)

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from halograph.flows.run.in_memory import as_file_and_overrides
from halograph.flows.run.request import Request, assignments
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from support.ingesting import edges_of, features_of, labels_of

EDGES = pd.DataFrame({"src": ["a", "b"], "dst": ["b", "c"]})
NODES = pd.DataFrame({"x": [1.0, 2.0, 3.0], "label": ["p", None, "q"]}, pd.Index(["a", "b", "c"], name="id"))


class OtherLibrarysFrame:
    """As Polars hands its rows over: through Arrow's C stream, with text as views."""

    def __init__(self, **columns):
        self._table = pa.table({name: pa.array(values, pa.string_view()) for name, values in columns.items()})

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert list(tmp_path.glob("workspace/.graph-*")) == []


@contextmanager
def loaded(job, overrides=None):
    with as_file_and_overrides(job, overrides or {}, None, None, "workspace") as (file, settings):
        yield Request.of(file, assignments(settings)).load_job()


def ingested(job, overrides=None):
    with loaded(job, overrides) as job, StageStore(Path("workspace")) as store, ThreadPoolExecutor(1) as pool:
        return ingest_job(job, store, pool)


def test_frames_stand_for_paths_and_equal_ones_reuse_the_stage():
    stage = ingested({"data": {"edges": {"path": EDGES}, "nodes": NODES}})
    graph = StoredGraph.open(stage.folder)
    assert (list(edges_of(graph)), labels_of(graph)) == ([("a", "b"), ("b", "c")], ["p", None, "q"])
    assert features_of(graph).tolist() == [[1], [2], [3]] and not stage.reused
    pieced = pd.concat([EDGES[:1], EDGES[1:]]).set_axis([7, 3])
    assert ingested({}, {"data.edges.path": pieced, "data.nodes": NODES.reset_index()}).reused


def test_a_table_in_the_overrides_keeps_the_files_other_keys(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {edges: {path: gone.csv, undirected: true}}")
    target = pa.table({"id": ["c", "a"], "label": [1, 0]})
    overrides = {"data.edges": OtherLibrarysFrame(src=["a", "b"], dst=["b", "c"]), "target.path": target}
    graph = StoredGraph.open(ingested("job.yaml", overrides).folder)
    assert (graph.num_edges, labels_of(graph)) == (4, [0, None, 1])


def test_a_dict_is_read_as_a_file_in_the_working_directory_would_be(tmp_path):
    job = {
        "data": {"edges": {"path": tmp_path / "e.csv"}, "nodes": {"path": "n.csv"}},
        "train": {"lr": 1e-5, "seed": 1},
    }
    with loaded(job, {"train.seed": np.int64(2), "predict.path": "sqlite:///s.db"}) as found:
        assert (found.name, found.train.lr, found.train.seed) == ("job", 1e-5, 2)
        assert (found.data.nodes.path, found.predict.path) == (f"{tmp_path}/n.csv", f"sqlite:///{tmp_path}/s.db")
    assert job["train"]["seed"] == 1 and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (EDGES, "The job is a DataFrame"),
        ({}, "data is missing"),
        ({"data": {"edges": EDGES}, "trian": {}}, "Did you mean train"),
        ({"data": {"edges": {"path": EDGES.to_numpy()}}}, "data.edges.path is a ndarray, but must be a path"),
        ({"data": {"edges": {"path": EDGES.src}}}, "data.edges.path is a Series"),
        ({"data": {"edges": EDGES}, "predict": {"path": NODES}}, "predict.path is a DataFrame"),
        ({"data": {"edges": EDGES.assign(src=["a", 1])}}, "data.edges: the DataFrame's column 'src'"),
        ({"data": {"edges": EDGES[["src", "src"]]}}, "more than one column called 'src'"),
    ],
)
def test_what_cannot_be_used_is_named(job, message):
    with pytest.raises(InputError, match=message), loaded(job):
        pass


def test_frames_stand_for_the_tables_of_types():
    users = pd.DataFrame({"id": ["a", "b"], "label": ["p", "q"]})
    orders = {"path": pd.DataFrame({"id": [1, 2, 3], "buyer": ["a", "a", "b"]}), "references": {"buyer": "user"}}
    knows = {"path": "gone.csv", "src_type": "user", "dst_type": "user"}
    data = {"node_types": {"user": users, "order": orders}, "edge_types": {"knows": knows}}
    stage = ingested({"data": data, "target": {"type": "user"}}, {"data.edge_types.knows": EDGES[:1]})
    schema = StoredGraph.open(stage.folder).schema
    assert {each.name: each.count for each in (*schema.nodes, *schema.edges)} == {
        "order": 3,
        "user": 2,
        "knows": 1,
        "order.buyer": 3,
    }

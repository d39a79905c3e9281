"""Small files as Spark, pandas and graph tools wrote them."""

import pytest

from halograph.flows.config.first_job import write_job
from halograph.flows.config.job_file import load_job
from halograph.storage.graph import TEST, TRAIN, VAL
from support.ingesting import edges_of


@pytest.fixture
def awkward(real_data):
    return real_data / "awkward"


def test_sparks_open_ended_accounts_are_tested_on(load, awkward):
    folder = awkward / "spark-dates"
    graph = load(folder / "edges.csv", folder / "int96.parquet", node={"split_time": "closed"})
    assert graph.ids().to_pylist() == list(range(20))
    assert graph.splits().tolist() == [TRAIN] * 12 + [VAL] * 4 + [TEST] * 4


@pytest.mark.parametrize("with_nodes", [False, True])
def test_ids_that_pandas_wrote_as_floats(load, awkward, with_nodes):
    folder = awkward / "float-ids"
    graph = load(folder / "float-dropna.csv", folder / "nodes.csv" if with_nodes else None)
    assert (graph.num_nodes, graph.num_edges) == (20, 20)


@pytest.mark.parametrize("suffix", ["feather", "gexf", "gml", "graphml", "json", "net", "orc"])
def test_one_ring_in_every_format(load, awkward, suffix):
    graph = load(awkward / "graph-formats" / f"g.{suffix}")
    assert set(edges_of(graph)) == {(at, (at + 1) % 12) for at in range(12)}


def test_init_takes_the_team_as_gephis_class(awkward, tmp_path):
    nodes = load_job(write_job([str(awkward / "gephi")], tmp_path / "job.yaml")).data.nodes
    assert nodes.label == "team"


def test_init_finds_labels_that_are_kept_apart(awkward, tmp_path):
    job = load_job(write_job([str(awkward / "labels-apart")], tmp_path / "job.yaml"))
    assert job.data.nodes.path.endswith("txs_features.csv") and job.target.path.endswith("txs_classes.csv")
    assert (job.target.label, job.data.dangling) == ("class", "error")

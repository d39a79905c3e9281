import numpy as np
import pytest

from halograph.flows.config.first_job import write_job
from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest import survey
from support.cli import halograph
from support.ingesting import Ingester, edges_of

EDGES = "src,dst\n1,2\n2,3\n"


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


def init(load, edges, nodes=None):
    """The job that `init` writes, and the graph that it ingests."""
    paths = str(load.write("shop/edges #1.csv", edges)), nodes and str(load.write("shop/nodes.csv", nodes))
    job = load_job(write_job(*paths, load.folder / "job.yaml"))
    graph = StoredGraph.open(load.stage(job.data).folder)
    FeatureTransform.fit(graph, job.data)
    return job, graph


def test_an_untidy_export_gets_a_job_that_ingests(load):
    rows = [f"{at};n{at};{'' if at == 2 else at * 100};{'ab'[at % 2]};{at // 5};{at},5\n" for at in range(10)]
    edges = "payer;payee;weight\n1;2;0,5\n2;99;2\n"
    job, graph = init(load, edges, "account;name;income;no;is_fraud;a: b\n" + "".join(rows))
    assert edges_of(graph) == {(1, 2): 0.5}
    assert [column["name"] for column in graph.columns] == ["income", "no", "a: b"]
    assert (job.data.nodes.id, job.data.nodes.label, graph.classes) == ("account", "is_fraud", (0, 1))
    assert (job.data.dangling, job.data.fill, job.data.normalize) == ("drop", "mean", "standard")
    text = (load.folder / "job.yaml").read_text()
    assert "1 of 2 edges name an unknown node" in text and str(load.folder) not in text


def test_clean_data_gets_no_policy_and_no_invented_label(load):
    job, graph = init(load, EDGES, "id,a,b\n1,0.5,0.1\n2,0.5,0.2\n3,1.5,0.1\n")
    assert (job.data.dangling, job.data.fill, job.data.normalize) == ("error", "error", "none")
    assert (graph.classes, graph.raw_width) == ((), 2)


def test_without_a_header_columns_go_by_position(load):
    nodes = "".join(f"{at} {at % 2} 1 0 1 {'xy'[at % 2]}\n" for at in range(1, 5))
    job, graph = init(load, "1 2\n2 3\n", nodes)
    assert (job.data.nodes.features, job.data.nodes.label, graph.classes) == (("1..4",), 5, ("x", "y"))


def test_an_unclear_header_is_a_written_guess(load):
    job, graph = init(load, "follower,followed\nann,bo\n")
    assert (job.data.edges.header, list(edges_of(graph))) == (True, [("ann", "bo")])
    assert "header: true  # a guess" in (load.folder / "job.yaml").read_text()


def test_large_input_is_only_sampled_and_trains_in_batches(load, monkeypatch):
    monkeypatch.setattr(survey, "ingest", None)
    monkeypatch.setattr(survey, "_TRIAL_BYTES", 1_000_000)
    edges = load.write("edges", dict.fromkeys(("src", "dst"), np.zeros(5_000_000, np.int8)))
    assert load_job(write_job(str(edges), None, load.folder / "job.yaml")).train.mode == "sampled"


def test_nothing_is_overwritten(load):
    job = load.write("job.yaml", "mine")
    with pytest.raises(InputError, match="already exists"):
        write_job(str(load.write("edges", EDGES)), None, job)
    assert job.read_text() == "mine"


def test_a_job_is_left_only_where_a_setting_would_help(load):
    job = load.folder / "job.yaml"
    with pytest.raises(InputError, match="no such file"):
        write_job(str(load.folder / "absent.csv"), None, job)
    assert not job.exists()
    with pytest.raises(InputError, match=r"data\.edges\.comment.*job\.yaml"):
        write_job(str(load.write("edges", "src,dst\n#a,b\n")), None, job)
    assert load.stage(load_job(job, {"data.edges.comment": ""}).data).manifest["report"]["edges"]["rows"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        ("linqs-cora/cora.cites", "linqs-cora/cora.content"),
        ("npz-csr-cora/cora.npz",),
        ("neo4j-gds-cora/cora_rels.parquet.gzip", "neo4j-gds-cora/cora_nodes.parquet.gzip"),
    ],
    ids=lambda files: files[0].partition("/")[0],
)
def test_init_then_run_trains_on_published_files(tmp_path, real_data, prefect, files):
    halograph("init", *(real_data / "as-published" / name for name in files), cwd=tmp_path)
    result = halograph("run", "job.yaml", "--json", cwd=tmp_path).json()
    assert result["graph"] == {"nodes": 2708, "edges": 5429, "features": 1433, "classes": 7}
    assert result["metrics"]["test_accuracy"] > 0.65  # the largest class alone gives 0.30

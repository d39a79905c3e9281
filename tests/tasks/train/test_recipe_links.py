"""What `model.type: auto` chooses for links."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import yaml

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.recipe import links, settled
from support.jobs import account_here, assign
from support.pair_jobs import write_link_job

KINDS = {
    "features": {},
    "edge features": {"edge_features": True},
    "two sides": {"features": False, "two_sided": True},
    "relations": {"features": False, "relations": 3, "undirected": False},
    "relations and edge features": {"relations": 3, "undirected": False, "edge_features": True},
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    found = {}
    for kind, options in KINDS.items():
        path = write_link_job(tmp_path_factory.mktemp("auto"), **options)
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"model": {"type": "auto"}, "train": {}}))
        with StageStore(path.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
            found[kind] = path, StoredGraph.open(ingest_job(load_job(path), store, pool).folder)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_choices_make_a_plain_job_that_beats_popularity(jobs, kind):
    path, graph = jobs[kind]
    job, chosen = settled(load_job(path), graph)
    assert job == load_job(path, chosen)
    account = account_here(assign(path, 1, chosen | {"train.epochs": 12}))
    assert account.val["mrr"] > 1.1 * account.baselines["popularity"]["val"]["mrr"]


@pytest.mark.parametrize(
    ("kind", "given", "follows"),
    [
        ("two sides", {}, {"model.type": "lightgcn", "model.link_head": "cosine", "train.mode": "full"}),
        ("relations", {}, {"model.layers": 0, "model.link_head": "complex", "train.loss": "listwise"}),
        ("relations", {"model.layers": 1}, {"train.mask_batch": True, "train.mode": "full"}),
        ("relations", {"model.link_head": "mlp"}, {"train.negatives": None}),
        ("two sides", {"model.link_head": "dot"}, {"train.temperature": None, "model.length_power": None}),
        ("features", {"model.heads": 4}, {"model.type": "gat", "train.mask_batch": True}),
        ("features", {"model.residual": True}, {"model.type": "gcn"}),
        ("features", {"data.nodes.embedding": 0}, {"model.length_power": 0.0}),
        ("features", {"train.fanouts": [3], "train.mode": "sampled"}, {"model.layers": 1}),
    ],
)
def test_the_choices_follow_what_the_job_gives(jobs, kind, given, follows):
    path, graph = jobs[kind]
    job, chosen = settled(load_job(path, given), graph)
    assert {key: chosen.get(key) for key in follows} == follows
    assert job == load_job(path, given | chosen)


def test_vectors_join_the_features_only_where_nodes_have_many_links(jobs):
    path, graph = jobs["features"]
    by_nodes = [settled(load_job(path), replace(graph, num_nodes=nodes))[0].vector_width for nodes in (50, 500)]
    assert by_nodes == [128, None]


def test_many_links_get_more_negatives_only_on_the_whole_graph(jobs, monkeypatch):
    path, graph = jobs["two sides"]

    def negatives(mode):
        return settled(load_job(path, {"train.mode": mode}), graph)[0].train.negatives

    assert negatives("full") is None
    monkeypatch.setattr(links, "MANY_LINKS", 10)
    assert (negatives("full"), negatives("sampled")) == (1024, None)


def test_a_model_to_start_from_keeps_its_shape_and_gets_settings_that_suit_it(jobs):
    path, graph = jobs["features"]
    warm = assign(path, 1, {"model.type": "sage", "model.link_head": "mlp", "model.layers": 3}).card()
    job, _ = settled(load_job(path), replace(graph, num_nodes=50), warm)
    assert job.model == warm.settings and job.vector_width == 0
    assert (job.train.mask_batch, job.train.lr) == (True, 0.005)

"""What `model.type: auto` chooses for the tasks on edges."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.recipe.edges import choices
from support.jobs import account_here, assign
from support.pair_jobs import write_edge_job


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = write_edge_job(tmp_path_factory.mktemp("auto"), model={"type": "auto"})
    with StageStore(path.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        return path, StoredGraph.open(ingest_job(load_job(path), store, pool).folder)


@pytest.mark.parametrize(
    ("given", "graph_changes", "expected"),
    [
        ({}, {}, {"model.type": "transformer", "model.label_inputs": True, "train.mode": "full"}),
        ({}, {"edge_rows": None}, {"model.type": "sage"}),
        ({}, {"weighted": True}, {"model.type": "gcn"}),
        ({}, {"classes": tuple(range(100_000))}, {"model.label_inputs": False}),
        ({"model.layers": 3}, {"num_edges": 10**7}, {"train.mode": "sampled", "train.fanouts": (10, 5, 5)}),
        ({"model.layers": 0}, {}, {"train.mode": "sampled", "train.fanouts": ()}),
        ({"model.head": False, "model.aggr": "max"}, {}, {"model.label_inputs": False, "model.type": "sage"}),
    ],
)
def test_the_choices_suit_the_data_and_make_a_valid_job_with_the_keys_given(small, given, graph_changes, expected):
    path, graph = small
    chosen = choices(load_job(path, given), replace(graph, **graph_changes))
    assert {key: chosen[key] for key in expected} == expected
    assert load_job(path, chosen | given).model.type == chosen["model.type"]


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"train.mode": "sampled", "train.epochs": 30, "train.precision": "bfloat16"}])
def test_they_learn_more_than_the_ends_labels_say(small, given):
    path, graph = small
    account = account_here(assign(path, 1, choices(load_job(path, given), graph) | given))
    assert account.test["roc_auc"] > 0.95 > account.baselines["ends"]["test"]["roc_auc"]

"""The baselines' trees where the examples are edges."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.baselines.stage import baselines
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.model_card import draft_card
from halograph.trainer import boosting
from support.edge_jobs import LABEL_INPUTS, edges_of
from support.jobs import change_nodes
from support.pair_jobs import change_edges, write_edge_job


@pytest.fixture(autouse=True)
def few_quick_rounds(monkeypatch):
    monkeypatch.setattr(boosting, "MOST_ROUNDS", boosting.FEWEST_ROUNDS)


def stage_of(job_file, overrides=None):
    job = load_job(job_file, overrides)
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        return baselines(job, graph, draft_card(job, graph, pool).target, store, pool)


def metrics_of(job_file):
    return stage_of(job_file).manifest["metrics"]


def test_trees_take_the_edges_features_and_both_ends_and_serve_any_model(tmp_path):
    job = write_edge_job(tmp_path, labels="number")
    stage = stage_of(job)
    assert stage.manifest["metrics"]["trees"]["test"]["r2"] > 0.8  # without any one of the three, 0.75 at best
    assert stage_of(job, {"model.hidden": 4} | {f"model.{key}": True for key in LABEL_INPUTS}).folder == stage.folder


def test_without_features_they_learn_from_the_ends_labels_and_never_from_test_labels(tmp_path):
    job = write_edge_job(tmp_path, features=False, edge_features=False)
    found, edges = metrics_of(job), edges_of(job)
    assert list(found) == ["trees_with_neighbours"]
    assert found["trees_with_neighbours"]["test"]["roc_auc"] > 0.8
    change_edges(job, label=pa.array(edges.label.mask((edges.split == "test") & edges.label.notna(), "ok")))
    assert metrics_of(job)["trees_with_neighbours"]["val"]["loss"] == found["trees_with_neighbours"]["val"]["loss"]


@pytest.mark.slow
def test_wide_tables_of_nodes_and_edges_are_summarised(tmp_path):
    job = write_edge_job(tmp_path, labels="list", data={"edges": {"features": ["wide"]}})
    draw, amount = np.random.default_rng(0), edges_of(job).amount
    change_edges(job, wide=list(np.column_stack([draw.normal(size=(len(amount), 140)), amount])))
    change_nodes(job, features=list(np.column_stack([draw.normal(size=(120, 140)), np.eye(6)[np.arange(120) // 20]])))
    assert metrics_of(job)["trees"]["test"]["micro_f1"] > 0.8

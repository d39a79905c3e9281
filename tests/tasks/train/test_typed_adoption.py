"""A model of related tables, or one that looks back in time, on other tables than those of its training."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import CARD, ModelCard
from halograph.storage.stages import StageStore
from halograph.tasks.predict_here import predict_here
from halograph.tasks.train import adoption
from halograph.tasks.train.model_card import ready_to_score
from support.few_nodes import train
from support.jobs import AS_AUTO, write_job
from support.pair_jobs import change_edges, write_edge_job, write_link_job
from support.tables import add_rows, change_table, read_table, write_shop

DATE = "2024-04-11"
QUICK = {"train": {"epochs": 2}}


def scored(trained, job_file, overrides=None):
    """The predictions and the warnings of `halograph predict`."""
    asked, card = load_job(job_file, overrides, DATE), ModelCard.open(trained.model)
    job, warnings = adoption.with_settings_of(card, asked), adoption.setting_warnings(card, asked)
    with StageStore(job_file.parent / "scoring") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(adoption.ingest_to_score(job, card, store, pool, warnings.append).folder)
        ready_to_score(trained.model, graph, job.data.fill)
        path = predict_here(graph, trained.model, job.predict, job_file.parent / "scoring", pool)
    return pq.read_table(path).to_pandas(), warnings + adoption.column_warnings(card, graph)


def assert_as_trained(found, trained):
    pd.testing.assert_frame_equal(found, trained.predictions.to_pandas(), atol=1e-4)


def write_nightly(folder):
    settings = {"model": AS_AUTO, "predict": {"as_of": "{date}"}, "train": {"epochs": 2, "fanouts": [3, 2]}}
    return write_shop(folder, task="node_regression", timed=True, **settings)


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    overrides = {"predict.as_of": DATE, "data.edge_types.rated.features": ["effort"]}
    overrides["data.edge_types.rated.relation"] = "channel"
    return train(write_nightly(tmp_path_factory.mktemp("nightly")), overrides)


def test_a_date_needs_no_target_table_and_the_model_says_how_tables_are_read(nightly, tmp_path):
    job = write_nightly(tmp_path)
    (tmp_path / "labels.parquet").unlink()
    shutil.move(tmp_path / "orders.parquet", tmp_path / f"{DATE}.parquet")
    moved = {"data.node_types.order.path": "{date}.parquet", "train.fanouts": [9, 9]}
    found, warnings = scored(nightly, job, moved)
    assert_as_trained(found, nightly)
    assert "train.fanouts [3, 2] (not [9, 9])" in warnings[0] and "Scoring without labels" in warnings[1]

    change_table(job, "users", label=np.arange(60.0))  # which is not what the model predicts
    found, warnings = scored(nightly, job, moved | {"target": {"type": "user"}, "train.fanouts": None})
    assert_as_trained(found, nightly)
    assert warnings == []


def test_new_nodes_and_relations_are_scored_and_named(nightly, tmp_path):
    job, when = write_nightly(tmp_path), [np.datetime64("2024-04-10", "us")]
    add_rows(job, "users", user_id=["new"], age=[0.0], taste=[[0.0, 1.0, 0.0]], joined_at=when)
    add_rows(job, "tagged", item_id=[3], tag=["fresh"])
    add_rows(job, "rated", user_id=["new"], item_id=[3], effort=[1.0], channel=["phone"], at=when)
    change_table(job, "items", stock=np.arange(30))
    found, warnings = scored(nightly, job)
    assert len(found) == 61 and "new" in set(found.id) and np.isfinite(found.prediction).all()
    assert "'rated: phone'" in warnings[0] and "'item.stock'" in warnings[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"predict.as_of": None, "target": {"type": "user"}}, r"none is given\. Set predict\.as_of"),
        ({"data.node_types.order.time": None}, r"trained with data\.node_types\.order\.time, .* 'ordered_at'"),
        ({"data.edge_types.follows.time": None}, r"trained with data\.edge_types\.follows\.time"),
        ({"data.node_types.item.time": "price"}, r"trained without data\.node_types\.item\.time"),
        ({"data.node_types.review.path": "gone.parquet"}, r"gone\.parquet"),
        ({"data.node_types.item.features": ["price"]}, r"'looks'.* data\.node_types\.item\.features"),
        ({"target": {"type": "item"}}, r"for the type 'user'"),
        ({"data": {"edges": {"path": "follows.parquet"}}, "target": None, "predict": {}}, r"on data\.node_types and"),
    ],
)
def test_tables_that_would_mean_something_else_are_refused(nightly, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        scored(nightly, write_nightly(tmp_path), overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "timed"), [("node_regression", False), ("edge_regression", False), ("edge_regression", True)]
)
def test_tables_without_their_labels_score_as_in_training(tmp_path, task, timed):
    job = write_shop(tmp_path, task=task, timed=timed, **QUICK)
    table, key = ("users", "node_types.user") if task.startswith("node") else ("rated", "edge_types.rated")
    named = {f"data.{key}.label": "label"}
    trained = train(job, named)
    change_table(job, table, label=None, split=None)
    found, [warning] = scored(trained, job, named)
    assert_as_trained(found, trained)
    assert "Scoring without labels" in warning and "label" not in read_table(job, table).column_names


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_link_job, write_edge_job])
def test_a_model_whose_edge_times_only_split_scores_as_it_did(tmp_path, write):
    job = write(tmp_path, nodes=60, **QUICK, **({"labels": "number"} if write is write_edge_job else {}))
    change_edges(job, split=None, at=pa.array(range(pq.read_metadata(tmp_path / "edges.parquet").num_rows)))
    trained = train(job, {"data.edges.split_time": "at"})
    stored = json.loads((trained.model / CARD).read_text())
    stored["data"]["edges"]["time"] = stored["data"]["edges"].pop("split_time")
    del stored["types"], stored["data"]["node_types"], stored["data"]["edge_types"]
    (trained.model / CARD).write_text(json.dumps(stored))
    found, warnings = scored(trained, job, {"data.edges.time": "at"})
    assert_as_trained(found, trained)
    assert len(warnings) == 1 and "name that column as data.edges.split_time" in warnings[0]
    assert scored(trained, job, {"data.edges.split_time": "at"})[1] == []


def test_a_plain_model_refuses_related_tables(tmp_path):
    trained = train(write_job(tmp_path / "plain", nodes=60, train={"epochs": 1}))
    with pytest.raises(InputError, match=r"trained on data\.nodes and data\.edges, unlike"):
        scored(trained, write_shop(tmp_path))

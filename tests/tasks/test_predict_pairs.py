"""The predictions of links and edges: their extra columns, their destinations, their drift, and a few nodes' rows."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.tasks.drift.compare import changes
from halograph.tasks.drift.measure import measure_features, measure_scores
from halograph.tasks.few_nodes.explain import explain
from halograph.tasks.few_nodes.predict import predict_rows
from halograph.tasks.predict import EMBEDDINGS, check_destination, embeddings_beside, predictions_schema, publish
from halograph.tasks.predict_columns import check_columns
from support.few_nodes import VERSION, train
from support.jobs import account_here, assign
from support.pair_jobs import change_edges, write_edge_job, write_link_job

QUICK = {"nodes": 40, "train": {"epochs": 2}}
WRITERS = {
    "links": (write_link_job, {"features": False, "relations": 2}, ["model_version"]),
    "edges": (write_edge_job, {}, ["label", "split", "class_scores", "model_version"]),
}


@pytest.fixture(scope="module", params=WRITERS)
def trained(request, tmp_path_factory):
    write, options, columns = WRITERS[request.param]
    predict = {"columns": columns, "embeddings": True}
    return train(write(tmp_path_factory.mktemp("job"), predict=predict, **QUICK, **options))


def test_the_columns_are_those_promised_before_training_and_the_embeddings_are_apart(trained):
    promised = predictions_schema(trained.graph, ModelCard.open(trained.model), trained.job.predict)
    assert (promised.names, promised.types) == (trained.predictions.column_names, trained.predictions.schema.types)
    assert set(trained.predictions["model_version"].to_pylist()) == {VERSION}
    embeddings = pq.read_table(trained.model.with_name(EMBEDDINGS))
    assert embeddings.column_names == ["id", "embedding"] and "embedding" not in promised.names
    assert embeddings["id"].to_pylist() == trained.graph.ids().to_pylist()


def test_a_few_nodes_get_their_rows_of_the_full_predictions_and_no_explanation(trained):
    whole, ids = trained.predictions.to_pandas(), ["n3", "n20"]
    expected = whole[whole.src.isin(ids) | (whole.dst.isin(ids) & (trained.graph.unit == "edges"))]
    found = predict_rows(trained.job, trained.graph, trained.model, VERSION, ids).to_pandas()
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), atol=1e-5)
    with pytest.raises(InputError, match=f"this model predicts {trained.graph.unit}"):
        explain(trained.graph, trained.model, "n3")


def test_a_table_of_predictions_is_replaced_and_the_users_table_of_edges_is_not(trained, tmp_path):
    url, path = f"sqlite:///{tmp_path}/shop.db", trained.model.with_name("predictions.parquet")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE ratings (src TEXT, dst TEXT, score REAL)")
        with pytest.raises(InputError, match="seems to hold something other than predictions"):
            check_destination(url, "ratings", trained.predictions.schema)
        for _ in range(2):
            publish(path, url)
            publish(path.with_name(EMBEDDINGS), *embeddings_beside(url, None))
        counts = [connection.execute(f"SELECT * FROM predictions{x}").fetchall() for x in ("", "_embeddings")]
    assert list(map(len, counts)) == [len(trained.predictions), trained.graph.num_nodes]


def test_links_take_no_columns_about_labels(trained):
    if trained.graph.unit == "links":
        with pytest.raises(InputError, match=r"predict\.columns has split, but a predicted link has no label"):
            check_columns(["model_version", "split"], trained.graph)
    else:
        edges = pd.read_parquet(trained.job.data.edges.path)
        assert trained.predictions["label"].to_pylist() == pa.array(edges.label).to_pylist()
        assert trained.predictions["split"].to_pylist() == pa.array(edges.split.where(edges.label.notna())).to_pylist()


@pytest.mark.parametrize(
    ("url", "beside"),
    [
        ("/a.b/2031-05-24.csv.gz", "/a.b/2031-05-24.embeddings.csv.gz"),
        ("/a/why?.parquet", "/a/why?.embeddings.parquet"),
        ("/a/links", "/a/links.embeddings"),
        ("abfs://box/v1.links.jsonl?sig=a/b.c", "abfs://box/v1.links.embeddings.jsonl?sig=a/b.c"),
    ],
)
def test_embeddings_are_published_beside_the_predictions_in_their_format(url, beside):
    assert embeddings_beside(url, None) == (beside, None)


def test_no_new_links_still_make_a_file_with_a_header(tmp_path):
    pq.write_table(pa.schema({"src": pa.string(), "score": pa.float32()}).empty_table(), tmp_path / "none.parquet")
    publish(tmp_path / "none.parquet", str(tmp_path / "none.csv"))
    assert list(pd.read_csv(tmp_path / "none.csv").columns) == ["src", "score"]


def test_edges_features_and_predictions_are_watched_for_drift(tmp_path, pool):
    job = write_edge_job(tmp_path, **QUICK)
    assignment = assign(job, 1)
    account_here(assignment)
    graph = StoredGraph.open(assignment.graph)
    assert measure_scores(assignment, pool)["prediction"][""].rows == graph.num_pairs
    change_edges(job, amount=100 * pd.read_parquet(tmp_path / "edges.parquet").amount)
    found = changes(measure_features(graph, pool), measure_features(StoredGraph.open(assign(job, 1).graph), pool))
    assert {name: change.drift > 0.3 for name, change in found.items()} == {
        "features": False,
        "edges.amount": True,
        "edges.channel": False,
    }


def test_neither_degrees_nor_top_k_are_a_drift_of_links_between_nodes_without_features(tmp_path, pool):
    assignment = assign(write_link_job(tmp_path, features=False, **QUICK), 1)
    account_here(assignment)
    assert measure_features(StoredGraph.open(assignment.graph), pool, assignment.card().inputs) == {}
    then, more = measure_scores(assignment, pool), replace(assignment, train=None, top_k=25)
    account_here(more)
    assert then["score"]["at rank 1"].rows == 40 and changes(then, measure_scores(more, pool))["score"].drift == 0

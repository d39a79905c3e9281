"""Links and labelled edges through every command, with real Prefect, Dask and MLflow."""

import sqlite3
from contextlib import closing

import httpx
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from sklearn import metrics as sklearn

from support.cli import halograph
from support.pair_jobs import write_edge_job, write_link_job
from support.services import Prefect, Service

pytestmark = pytest.mark.slow

TOP_K = 5
GONE, NEW = ["n10", "n11"], "newcomer"


def registry_of(result):
    return MlflowClient(result["mlflow"]["tracking_uri"], result["mlflow"]["tracking_uri"])


def load(client, version, **options):
    return mlflow.pyfunc.load_model(client.get_model_version("tiny", str(version)).source, **options)


def assert_are_new_links(predicted, edges):
    known = {*zip(edges.src, edges.dst, strict=True), *zip(edges.dst, edges.src, strict=True)}
    assert not known & set(zip(predicted.src, predicted.dst, strict=True))
    assert set(predicted.src) == {*edges.src, *edges.dst} >= set(predicted.dst)
    assert all(ranks == [*range(1, TOP_K + 1)] for ranks in predicted.groupby("src")["rank"].agg(list))


def assert_same_links(found, expected):
    assert list(found.src) == list(expected.src)
    np.testing.assert_allclose(found.score, expected.score, atol=1e-4)
    assert (found.dst.to_numpy() == expected.dst.to_numpy()).mean() > 0.98  # rounding may swap two that nearly tie


def test_two_nights_of_a_link_job_with_learned_vectors(tmp_path, prefect):
    predict = {"top_k": TOP_K, "embeddings": True, "path": "links.csv", "columns": ["model_version"]}
    settings = {
        "model": {"type": "lightgcn", "hidden": 16},
        "train": {"epochs": 4, "lr": 0.05, "warm_start": "tiny@champion"},
        "predict": predict | {"from": "champion"},
        "drift": {"action": "stop"},
    }
    job = write_link_job(tmp_path, features=False, **settings)
    without_nodes = yaml.safe_load(job.read_text())
    del without_nodes["data"]["nodes"]
    job.write_text(yaml.safe_dump(without_nodes))
    edges = pd.read_parquet(tmp_path / "edges.parquet")

    first = halograph("run", job, "--workers", 2, "--json", cwd=tmp_path).json()
    names = {
        f"{split}_{name}" for split in ("val", "test") for name in ("mrr", "hits_at_10", "recall_at_5", "ndcg_at_5")
    }
    assert names <= first["metrics"].keys() and first["baselines"].keys() == {"popularity", "adamic_adar"}
    assert first["metrics"]["test_mrr"] > first["baselines"]["popularity"]["test_mrr"]
    assert (first["ranking"]["against"], first["search"]["method"]) == ("all nodes", "exact")
    assert first["graph"]["edges"] == len(edges) and first["model"]["champion"]
    predicted = pd.read_csv(first["predictions"])
    assert list(predicted.columns) == ["src", "dst", "rank", "score", "model_version"]
    assert_are_new_links(predicted, edges)
    assert first["embeddings"] == str(tmp_path / "links.embeddings.csv")
    assert set(pd.read_csv(first["embeddings"]).id) == set(predicted.src)
    client, run_id = registry_of(first), first["mlflow"]["run_id"]
    logged = client.get_run(run_id).data.metrics
    assert {"Scores/val_recall_at_5", "epoch/val_mrr", "baseline/adamic_adar/test_mrr"} <= logged.keys()
    assert "plots/learning-curves.png" in [each.path for each in client.list_artifacts(run_id, "plots")]

    # The second night is scheduled, on one worker. It barely learns, so after a warm start it ties with the champion.
    arrived = pd.DataFrame({"src": NEW, "dst": ["n1", "n2", "n4"], "split": "test"})
    edges = pd.concat([edges[~(edges.src.isin(GONE) | edges.dst.isin(GONE))], arrived])
    edges.to_parquet(tmp_path / "edges.parquet", index=False)
    server = Prefect(prefect.url.removesuffix("/api"))
    with Service("schedule", job, "--cron", "0 2 1 * *", "--name", "links", "--workers", 1, cwd=tmp_path) as service:
        service.says("Serving links")
        flow_run = server.start(server.deployment("halograph-run/links"), epochs="1", lr="1e-9")
        ended = service.until(lambda: server.ended(flow_run))
        assert ended["state_type"] == "COMPLETED", ended["state"]["message"]
        service.stop()
    second = client.get_model_version("tiny", "2")
    assert "for version 1 on the same links" in second.description
    metrics = client.get_run(second.run_id).data.metrics
    assert f"val_mrr {metrics['val_mrr']:.4f} against {metrics['val_mrr']:.4f}" in second.description
    assert metrics["val_mrr"] > 0.8 * first["metrics"]["val_mrr"] and "test_new_mrr" in metrics
    report = server.artifacts(flow_run)["result"]
    assert "New nodes" in report and "against all nodes" in report and "Baseline adamic" in report
    assert_are_new_links(pd.read_csv(tmp_path / "links.csv"), edges)

    # The first night's model, on the second night's graph.
    database = ("--set", "predict.path=sqlite:///links.db")
    scored = halograph("predict", job, "--model", "tiny/1", "--workers", 2, *database, "--json", cwd=tmp_path).json()
    assert scored["metrics"]["val_mrr"] == pytest.approx(metrics["val_mrr"], abs=1e-3)
    with closing(sqlite3.connect(tmp_path / "links.db")) as connection:
        stored = pd.read_sql("SELECT * FROM predictions", connection)
        assert NEW in set(pd.read_sql("SELECT id FROM predictions_embeddings", connection).id)
    assert_are_new_links(stored, edges)
    assert set(stored.model_version) == {1}
    model = load(client, 1)
    assert_same_links(model.predict({"edges": edges}), stored)
    asked = model.predict({"edges": edges, "target": stored[["src", "dst"]][::7]})
    np.testing.assert_allclose(asked.score, stored.score[::7], atol=1e-4)
    assert load(client, 1, model_config={"top_k": 2}).predict({"edges": edges})["rank"].max() == 2


def test_edge_classification(tmp_path, prefect):
    settings = {
        "model": {"type": "gatv2"},
        "train": {"epochs": 30, "lr": 0.03},
        "predict": {"columns": ["label", "split", "class_scores"], "embeddings": True},
        "drift": {"action": "stop"},
    }
    job = write_edge_job(tmp_path, **settings)
    edges = pd.read_parquet(tmp_path / "edges.parquet")
    result = halograph("run", job, "--workers", 2, "--json", cwd=tmp_path).json()
    predicted = pd.read_parquet(result["predictions"])
    pd.testing.assert_frame_equal(predicted[["src", "dst", "label"]], edges[["src", "dst", "label"]], check_dtype=False)
    tested = predicted[predicted.split == "test"]
    accuracy = sklearn.accuracy_score(tested.label, tested.prediction)
    assert result["metrics"]["test_accuracy"] == pytest.approx(accuracy)
    assert accuracy > result["baselines"]["constant"]["test_accuracy"] and "ranking" not in result
    assert len(pd.read_parquet(result["embeddings"])) == result["graph"]["nodes"]
    artifacts = httpx.post(f"{prefect.url}/artifacts/filter", json={}).raise_for_status().json()
    assert any(each["key"] == "tiny-result" and "Baseline ends" in each["data"] for each in artifacts)

    tables = {"edges": edges.drop(columns=["label", "split"]), "nodes": str(tmp_path / "nodes.parquet")}
    served = load(registry_of(result), 1).predict(tables)
    np.testing.assert_allclose(np.stack(served.probabilities)[:, 0], predicted.score_fraud, atol=1e-4)

    edges.assign(amount=edges.amount * 100).to_parquet(tmp_path / "edges.parquet")
    stopped = halograph("predict", job, "--model", "tiny@champion", "--ids", "n3", cwd=tmp_path, status=2)
    assert "drifted" in stopped.stderr and "'edges.amount'" in stopped.stderr

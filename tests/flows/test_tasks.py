"""Regression and multi-label classification through every command, with real Prefect, Dask and MLflow."""

import httpx
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn import metrics as sklearn

from support.cli import halograph
from support.jobs import write_job

pytestmark = pytest.mark.slow


def champion_of(result):
    uri = result["mlflow"]["tracking_uri"]
    source = MlflowClient(uri, uri).get_model_version_by_alias(result["model"]["name"], "champion").source
    return mlflow.pyfunc.load_model(source)


def test_regression_on_labels_in_their_own_table(tmp_path, prefect):
    def command(name, *arguments, **options):
        return halograph(name, "job.yaml", *arguments, cwd=tmp_path, **options)

    settings = {"model": {"type": "sage"}, "train": {"mode": "sampled", "epochs": 15}, "target": {"path": "spend.csv"}}
    write_job(tmp_path, labels="number", **settings)
    nodes = pd.read_parquet(tmp_path / "nodes.parquet")
    nodes[["id", "features"]].to_parquet(tmp_path / "nodes.parquet")
    spend = nodes[["id", "label", "split"]].rename(columns={"label": "spend"})[::-1][:200].reset_index(drop=True)
    spend.to_csv(tmp_path / "spend.csv", index=False)

    result = command("run", "--workers", 2, "--json").json()
    predicted, tested = pd.read_parquet(result["predictions"]), (spend.split == "test") & spend.spend.notna()
    assert list(predicted.columns) == ["id", "prediction"] and list(predicted.id) == list(spend.id)
    error = sklearn.mean_absolute_error(spend.spend[tested], predicted.prediction[tested])
    assert result["metrics"]["test_mae"] == pytest.approx(error, rel=1e-4)
    assert error < result["baselines"]["constant"]["test_mae"]
    uri, run_id = result["mlflow"]["tracking_uri"], result["mlflow"]["run_id"]
    client = MlflowClient(uri, uri)
    assert {"val_r2", "epoch/val_rmse", "baseline/constant/val_rmse"} <= set(client.get_run(run_id).data.metrics)
    assert "plots/learning-curves.png" in [each.path for each in client.list_artifacts(run_id, "plots")]
    artifacts = httpx.post(f"{prefect.url}/artifacts/filter", json={}).raise_for_status().json()
    [artifact] = [each for each in artifacts if each["key"] == "tiny-result" and "RMSE" in each["data"]]
    assert artifact["description"].startswith("val_rmse ")

    untrained = command("run", "--workers", 2, "--set", "train.epochs=1", "--set", "train.lr=1e-9").stdout
    assert "not the champion: val_rmse" in untrained

    tables = {name: str(tmp_path / f"{name}.parquet") for name in ("edges", "nodes")}
    served = champion_of(result).predict(tables).set_index("id").prediction
    np.testing.assert_allclose(served[predicted.id], predicted.prediction, atol=0.01)

    spend.assign(spend="soon")[:5].to_csv(tmp_path / "spend.csv", index=False)
    assert "holds 'soon', which is not a number" in command("validate", status=2).stderr
    scored = command("predict", "--model", "tiny@champion", "--workers", 2, "--json").json()
    np.testing.assert_allclose(pd.read_parquet(scored["predictions"]).prediction, predicted.prediction[:5], atol=0.01)


def test_multilabel_from_a_first_job(tmp_path, prefect):
    write_job(tmp_path, labels="list").unlink()
    halograph("init", "edges.parquet", "nodes.parquet", cwd=tmp_path)
    assert "of them on average" in halograph("validate", "job.yaml", cwd=tmp_path).stdout
    result = halograph("run", "job.yaml", "--set", "train.epochs=40", "--json", cwd=tmp_path).json()
    assert result["metrics"]["test_micro_f1"] > result["baselines"]["constant"]["test_micro_f1"]

    tables = {name: str(tmp_path / f"{name}.parquet") for name in ("edges", "nodes")}
    served, predicted = champion_of(result).predict(tables), pd.read_parquet(result["predictions"])
    np.testing.assert_allclose(np.stack(served.probabilities), np.stack(predicted.probabilities), atol=1e-5)
    assert max(map(len, predicted.prediction)) > 1
    assert "val micro F1" in halograph("compare", "job.yaml", "--vary", "train.epochs=2", cwd=tmp_path).stdout

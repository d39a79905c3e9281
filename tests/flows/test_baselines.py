"""Baselines, withheld promotion and a threshold, through real runs of one job."""

import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

from support.cli import halograph
from support.jobs import write_job

pytestmark = pytest.mark.slow


def test_a_useless_model_is_flagged_and_withheld_and_a_good_one_keeps_its_threshold(tmp_path, prefect):
    sections = {"registry": {"weak_model": "withhold"}, "predict": {"threshold": "f1"}}
    job = write_job(tmp_path, nodes=600, classes=2, model={"type": "sage"}, **sections)

    def run(command, *options):
        return halograph(command, job, "--json", *options, cwd=tmp_path).json()

    useless = run("run", "--set", "train.lr=1e-9", "--set", "predict.threshold=0.99", "--workers", 2)
    assert list(useless["baselines"]) == ["constant", "trees", "trees_with_neighbours"] and useless["graph_helped"]
    warned = [warning.partition(":")[0] for warning in useless["warnings"]]
    assert {"The model does not beat the best baseline", "The model predicts nearly one value"} <= set(warned)
    assert not useless["model"]["champion"] and "registry.weak_model" in useless["model"]["reason"]

    good = run("run", "--set", "train.epochs=40", "--set", "train.seed=1", "--set", "registry.weak_model=promote")
    assert good["stages"]["baselines"]["reused"] and good["model"]["champion"]
    assert good["baselines"]["trees"] == useless["baselines"]["trees"]
    client = MlflowClient(good["mlflow"]["tracking_uri"])
    recorded = client.get_run(run_id := good["mlflow"]["run_id"]).data
    assert recorded.metrics["baseline/trees/val_roc_auc"] == good["baselines"]["trees"]["val_roc_auc"]
    assert recorded.metrics["threshold"] == good["threshold"]["probability"]
    assert "The graph helped" in recorded.tags["mlflow.note.content"]
    plots = {f"plots/{name}.png" for name in ("precision-recall", "calibration", "confusion")}
    assert plots <= {artifact.path for artifact in client.list_artifacts(run_id, "plots")}

    scored = run("predict", "--model", "tiny@champion", "--set", "predict.threshold=0.99")
    assert scored["threshold"] == good["threshold"] and any("trained with 'f1'" in x for x in scored["warnings"])
    assert pq.read_table(scored["predictions"])["prediction"] == pq.read_table(good["predictions"])["prediction"]

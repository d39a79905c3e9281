"""Today's code on the release's tables, job files and workspace, against what the release made of them."""

import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from release import archive
from release.observe import COMMANDS, mlflow_client, observe

from support.cli import Command, halograph

pytestmark = pytest.mark.slow

RELEASED = archive.recorded("outcomes")
# Another CPU sums in another order. That shows a little in one pass over stored weights, and more after training.
SCORING, TRAINING = 1e-5, 2e-4
MODELS = {
    "full@champion": RELEASED["full"],
    "sampled@champion": RELEASED["sampled"],
    "own@champion": RELEASED["own"],
    **{f"others/{outcome['model']['version']}": outcome for outcome in RELEASED["others"].values()},
}
PYFUNC_SCRIPT = """
import sys, mlflow, pandas

mlflow.set_tracking_uri("sqlite:///.halograph/mlflow/mlflow.db")
for number, name in enumerate(sys.argv[1:]):
    tables = {"edges": "edges.parquet", "nodes": pandas.read_parquet("nodes.parquet")}
    if name.startswith("full"):
        tables = {"edges": "edges.csv", "nodes": "nodes.csv"}
    mlflow.pyfunc.load_model(f"models:/{name}").predict(tables).to_parquet(f"scores-{number}.parquet")
"""


@pytest.fixture
def project(tmp_path):
    """The release's folder, with its workspace."""
    return archive.unpack(tmp_path.resolve() / "project")


def run_as_released(name, root, arguments=None, tolerance=TRAINING):
    """Run a command, and check its result and its MLflow run against the release's. Today's may have more in them."""
    result = halograph(*(arguments or COMMANDS[name]), "--json", cwd=root).json()
    today, released = observe(result, root), RELEASED[name]
    assert set(released["keys"]) - set(today["keys"]) == set()
    for part in {"graph", "metrics"} & set(released):
        assert {key: today[part][key] for key in released[part]} == pytest.approx(released[part], rel=tolerance)
    if "loss" in released:
        np.testing.assert_allclose(today["loss"], released["loss"], rtol=tolerance)
    if "mlflow" in released:
        then, now = released["mlflow"], today["mlflow"]
        for part in ("metrics", "tags"):
            assert set(then[part]) - set(now[part]) == set()
        assert {key: now["params"].get(key) for key in then["params"]} == then["params"]
    return result


def assert_same_scores(today, released, tolerance):
    assert today["id"].to_pylist() == released["id"].to_pylist()
    assert today["prediction"].to_pylist() == released["prediction"].to_pylist()
    for column in {"probabilities", "embedding"} & set(today.column_names):
        np.testing.assert_allclose(today[column].to_pylist(), released[column].to_pylist(), tolerance, tolerance)


def assert_same_predictions(result, released_file, tolerance):
    today, released = pq.read_table(result["predictions"]), pq.read_table(released_file)
    assert today.schema.equals(released.schema), f"{today.schema}\nwas\n{released.schema}"
    assert today.schema.metadata[b"classes"] == released.schema.metadata[b"classes"]
    assert_same_scores(today, released, tolerance)


def champion_version(root, name):
    return int(mlflow_client(root).get_model_version_by_alias(name, "champion").version)


@pytest.mark.parametrize("job", ["full", "sampled"])
def test_a_released_job_gives_the_same_losses_and_predictions_from_scratch(job, project, tmp_path, prefect):
    fresh = archive.unpack(tmp_path.resolve() / "fresh", workspace=False)
    measured_workers = ("run", "full.yaml", "--workers", 2) if job == "full" else None
    result = run_as_released(job, fresh, measured_workers)
    assert len(result["workers"]) == 2 and not result["stages"]["ingest"]["reused"]
    assert result["model"]["champion"] and champion_version(fresh, job) == 1
    assert_same_predictions(result, project / RELEASED[job]["predictions"], TRAINING)


def test_predict_gives_the_stored_champions_scores(project, prefect):
    result = run_as_released("predict", project, tolerance=SCORING)
    assert (result["model"]["name"], result["model"]["version"]) == ("full", 1)
    assert_same_predictions(result, project / RELEASED["full"]["predictions"], SCORING)


def test_predict_uses_the_class_stored_with_a_model(project, prefect):
    (project / "gated.py").unlink()
    result = halograph("predict", "own.yaml", "--model", "own@champion", "--json", cwd=project).json()
    assert_same_predictions(result, project / RELEASED["own"]["predictions"], SCORING)


def test_mlflow_loads_every_type_of_stored_model_and_gives_its_scores(project):
    (project / "gated.py").unlink()
    with Command("-c", PYFUNC_SCRIPT, *MODELS, cwd=project, program=sys.executable) as command:
        command.finish()
    for number, outcome in enumerate(MODELS.values()):
        today = pq.read_table(project / f"scores-{number}.parquet")
        assert today.column_names == ["id", "prediction", "probabilities"]
        assert_same_scores(today, pq.read_table(project / outcome["predictions"]), SCORING)


def test_a_warm_start_from_the_stored_champion_trains_as_released(project, prefect):
    model, released = run_as_released("warm", project)["model"], RELEASED["warm"]["model"]
    assert (model["version"], model["champion"]) == (released["version"], released["champion"])
    assert champion_version(project, "full") == (2 if released["champion"] else 1)


def test_a_challenger_reuses_the_stored_stages_and_loses_to_the_rescored_champion(project, prefect):
    result = run_as_released("challenger", project)
    stages = ("ingest", "reorder", "map", "partition", "cache")
    assert [name for name in stages if not result["stages"][name]["reused"]] == []
    model = result["model"]
    assert (model["version"], model["champion"], champion_version(project, "sampled")) == (2, False, 1)
    quoted = [float(number) for number in re.findall(r"\d\.\d+", model["reason"])]
    assert pytest.approx(RELEASED["sampled"]["metrics"]["val_roc_auc"], abs=1e-3) in quoted, model["reason"]


def test_a_killed_run_is_closed_and_continues_to_the_losses_of_an_uninterrupted_one(project, prefect):
    client = mlflow_client(project)
    (killed,) = client.search_runs([client.get_experiment_by_name("resumed").experiment_id])
    assert killed.info.status == "RUNNING"
    result = run_as_released("resumed", project)
    tags = client.get_run(result["mlflow"]["run_id"]).data.tags
    assert tags.get("resumed_from", "it started afresh").endswith(RELEASED["resumed"]["checkpoint"])
    assert client.get_run(killed.info.run_id).info.status == "KILLED"


def test_compare_reports_as_released(project, prefect):
    (run,) = run_as_released("compare", project, ("compare", "others.yaml", "--vary", "model.type=transformer"))["runs"]
    np.testing.assert_allclose(run["loss"], RELEASED["others"]["transformer"]["loss"], rtol=TRAINING)


def test_a_job_that_sets_nothing_gets_the_released_defaults(project, prefect):
    assert run_as_released("plan", project)["stages"]["ingest"]["reused"]


def test_validate_reuses_the_graph_ingested_from_text(project):
    assert run_as_released("validate", project)["stages"]["ingest"]["reused"]


def test_doctor_reports_as_released(project):
    assert run_as_released("doctor", project)["problems"] == []


def test_gc_finds_every_stored_stage_and_checkpoint(project):
    workspace = project / ".halograph"
    stored = {
        str(path.relative_to(workspace)) for at in ("stages/*/*/", "checkpoints/*/") for path in workspace.glob(at)
    }
    assert {garbage["path"] for garbage in run_as_released("gc", project)["removed"]} == stored

"""`predict --ids` and `explain` as commands, on the model of one real run."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.quick_fetch import fetch_by_client, quick_fetch
from halograph.flows.tracking.registry import NotRegistered, Unusable
from support.cli import halograph
from support.few_nodes import assert_same_rows
from support.jobs import change_nodes, write_job

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model" / "gated.py"
IDS = ["n100", "n3", "n239"]


@pytest.fixture(scope="module")
def nightly(tmp_path_factory, prefect_server):
    folder = tmp_path_factory.mktemp("few nodes é%")
    model = {"type": "gated:GatedSage", "head": True, "label_inputs": True}
    job = write_job(folder, model=model, predict={"path": "scores.parquet", "columns": ["model_version"]})
    shutil.copy(EXAMPLE, folder)
    halograph("run", job, cwd=folder, env={"PREFECT_API_URL": prefect_server.url})
    (folder / EXAMPLE.name).unlink()  # the registered model has it
    published = folder / "scores.parquet"
    return SimpleNamespace(job=job, workspace=Workspace(folder / ".halograph"), whole=pq.read_table(published))


def predict(nightly, *options, job=None, ids=IDS, **more):
    arguments = ("--model", "tiny@champion", "--ids", ",".join(ids), "--workspace", nightly.workspace.root)
    return halograph("predict", job or nightly.job, *arguments, *options, **more)


def copy_of_tables(nightly, folder):
    for name in ("job.yaml", "edges.parquet", "nodes.parquet"):
        shutil.copy(nightly.job.with_name(name), folder)
    return folder / "job.yaml"


def test_the_rows_come_without_the_platform_and_the_published_scores_stay(nightly):
    command = predict(nightly, "--ids", "n3", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    result, imported = command.json(), set(re.findall(r"\| +(\w+)$", command.stderr, re.MULTILINE))
    assert "pyarrow" in imported and not imported & {"prefect", "mlflow", "distributed"}
    rows = pq.read_table(result["predictions"])
    assert_same_rows(rows, nightly.whole, IDS)
    assert result["rows"] == rows.to_pylist() and result["classes"] == ["ant", "bee", "cat"]
    assert result["model"] == {"name": "tiny", "version": 1} and result["stages"]["ingest"]["reused"]
    assert "warnings" not in result and pq.read_table(nightly.job.with_name("scores.parquet")) == nightly.whole
    assert "'n240', 'x'" in predict(nightly, ids=["n1", "n240", "x"], status=2).stderr


def test_a_damaged_stage_is_made_again_on_the_workers_that_are_asked_for(nightly):
    [piece] = nightly.workspace.root.glob("stages/ingest/*/features/00000.parquet")
    content = bytearray(piece.read_bytes())
    content[len(content) // 2] ^= 0x40
    piece.write_bytes(content)
    result = predict(nightly, "--json", "--workers", 1).json()
    assert "has changed since it was written" in result["warnings"][0] and not result["stages"]["ingest"]["reused"]
    assert_same_rows(pq.read_table(result["predictions"]), nightly.whole, IDS)


def test_changed_tables_are_read_again_with_the_guard_against_drift(nightly, tmp_path):
    job, nodes = copy_of_tables(nightly, tmp_path), pq.read_table(nightly.job.with_name("nodes.parquet"))
    change_nodes(job, features=list(np.array(nodes["features"].to_pylist()) * 86400))
    result = predict(nightly, "--json", job=job).json()
    assert "'features'" in result["warnings"][0] and not result["stages"]["ingest"]["reused"]
    with pytest.raises(AssertionError):
        assert_same_rows(pq.read_table(result["predictions"]), nightly.whole, IDS, tolerance=0.01)
    assert "have drifted" in predict(nightly, "--set", "drift.action=stop", job=job, status=2).stderr


def test_tables_without_labels_score_as_in_training_and_print_as_a_table(nightly, tmp_path):
    job, nodes = copy_of_tables(nightly, tmp_path), pq.read_table(nightly.job.with_name("nodes.parquet"))
    pq.write_table(nodes.select(["id", "features"]), tmp_path / "nodes.parquet")
    command = predict(nightly, "--set", "data.nodes.label=label", job=job)
    assert "Scoring without labels" in command.stderr
    assert [line.split()[0] for line in command.stdout.splitlines()[:4]] == ["id", *IDS]
    assert_same_rows(pq.read_table(command.stdout.rpartition("Predictions")[2].strip()), nightly.whole, IDS)


def test_explain_gives_the_published_score_and_a_picture(nightly, tmp_path):
    arguments = ("explain", nightly.job, "--model", "tiny/1", "--id", "n100", "--workspace", nightly.workspace.root)
    result = halograph(*arguments, "--class", "cat", "--top", 3, "--json").json()
    [row] = [row for row in nightly.whole.to_pylist() if row["id"] == "n100"]
    assert result["score"] == pytest.approx(row["probabilities"][2], abs=1e-5)
    assert (result["class"], result["prediction"], len(result["causes"])) == ("cat", row["prediction"], 3)
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")
    assert "--output" in halograph(*arguments, "--output", tmp_path / "why.docx", status=2).stderr


def test_the_short_cuts_follow_the_registry_and_refuse_damage(nightly, tmp_path_factory):
    workspace = nightly.workspace
    own, client = workspace.tracking_uri, MlflowClient(workspace.tracking_uri, workspace.tracking_uri)

    def fetch(reference, uri=own):
        return quick_fetch(workspace, uri, reference, tmp_path_factory.mktemp("fetched"))

    copy = shutil.copytree(fetch("tiny/1").code.parent, tmp_path_factory.mktemp("second") / "model")
    client.create_model_version("tiny", copy.as_uri())
    for version in ("1", "2"):
        client.set_registered_model_alias("tiny", "trial", version)
        assert fetch("tiny@trial").version == version
    by_child = fetch("tiny@trial", own.replace("mlflow.db", "./mlflow.db"))
    assert by_child.version == "2" and (by_child.code / EXAMPLE.name).exists()

    (copy / "data" / "model" / "weights.safetensors").write_bytes(b"")
    with pytest.raises(Unusable, match=r"weights\.safetensors has changed"):
        fetch("tiny/2")
    client.delete_model_version("tiny", "2")
    assert [fetch(reference) for reference in ("tiny/2", "tiny@trial", "other/1")] == [None] * 3
    with pytest.raises(NotRegistered):
        fetch_by_client(workspace, own, "tiny/2", tmp_path_factory.mktemp("fetched"))

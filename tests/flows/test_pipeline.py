"""The command from end to end, with real Prefect, Dask, MLflow and gloo."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from support.cli import Command, halograph, wait_until
from support.jobs import CLASSES, account_of, assign, losses, write_job
from support.servers import free_port

STAGES = ["ingest", "reorder", "profile", "map", "partition", "cache", "baselines", "train", "predict"]


@pytest.fixture(scope="module")
def first(tmp_path_factory, prefect_server):
    """A finished run on three workers, in a folder with an awkward name."""
    folder = tmp_path_factory.mktemp("team é")
    job = write_job(folder, model={"type": "sage"}, train={"mode": "sampled", "fanouts": [4, 3]}, reorder="rcm")
    (folder / "random.py").write_text("raise SystemExit('a script of the user has shadowed a module')")

    def command(name, *arguments, **options):
        return halograph(name, job, *arguments, cwd=folder, env={"PREFECT_API_URL": prefect_server.url}, **options)

    ran = command("run", "--workers", 3, "--set", "train.lr=2e-2", "--json")
    uri = ran.json()["mlflow"]["tracking_uri"]
    return SimpleNamespace(job=job, command=command, ran=ran, result=ran.json(), mlflow=MlflowClient(uri, uri), uri=uri)


def reused(result):
    return [name for name, stage in result["stages"].items() if stage["reused"]]


def leaves(branch):
    found = [leaf for child in branch["children"] for leaf in leaves(child)]
    return sorted(found, key=lambda leaf: leaf["name"]) or [branch]


def test_the_result_is_that_of_one_worker_and_the_terminal_is_quiet(first):
    result = first.result
    assert (list(result["stages"]), reused(result)) == (STAGES, [])
    assert [worker["name"] for worker in result["workers"]] == ["w0", "w1", "w2"]
    assert [branch["share"] for branch in leaves(result["plan"]["tree"])] == [
        w["nodes"] / 240 for w in result["workers"]
    ]
    assert sum(worker["nodes"] for worker in result["workers"]) == result["graph"]["nodes"] == 240
    alone = account_of(assign(first.job, 1, {"train.lr": 0.02}), 1)
    np.testing.assert_allclose(result["loss"], losses(alone), rtol=1e-3)
    assert result["metrics"]["test_accuracy"] == alone.test["accuracy"] > 0.6
    lines = [
        line for line in first.ran.stderr.splitlines() if not line.startswith("Warning: ") and "so far" not in line
    ]
    epochs, stages = [["epoch", f"{number}/10,"] for number in range(1, 11)], [[name, "done"] for name in STAGES]
    assert [line.split()[:2] for line in lines] == [["Starting..."], *stages[:7], *epochs, *stages[7:]]


def test_predictions_are_under_the_users_ids_and_classes(first):
    table = pq.read_table(first.result["predictions"])
    assert table.column_names == ["id", "prediction", "probabilities"]
    assert sorted(table["id"].to_pylist()) == sorted(f"n{number}" for number in range(240))
    assert json.loads(table.schema.metadata[b"classes"]) == list(CLASSES)
    assert table["prediction"].to_pylist() == [CLASSES[np.argmax(row)] for row in table["probabilities"].to_pylist()]


def test_it_is_one_mlflow_run_and_one_flow_run_with_a_task_a_stage(first, prefect_server, tmp_path):
    run = first.mlflow.get_run(first.result["mlflow"]["run_id"])
    assert run.info.status == "FINISHED"
    assert first.result["metrics"].items() <= run.data.metrics.items()
    history = sorted(first.mlflow.get_metric_history(run.info.run_id, "loss"), key=lambda metric: metric.step)
    assert [(metric.step, metric.value) for metric in history] == list(enumerate(first.result["loss"], start=1))
    curve = {each.step: each.value for each in first.mlflow.get_metric_history(run.info.run_id, "epoch/val_accuracy")}
    assert curve[run.data.metrics["best_epoch"]] == run.data.metrics["val_accuracy"]
    assert sorted(run.data.metrics)[0] == "Scores/test_accuracy"  # the order of MLflow's Compare
    assert run.data.metrics["Scores/val_accuracy"] == run.data.metrics["val_accuracy"]
    assert (
        f"**Accuracy:** validation {run.data.metrics['val_accuracy']:.4f}, test "
        in run.data.tags["mlflow.note.content"]
    )
    by_epoch = "val_accuracy sample_seconds fetch_seconds compute_seconds wait_seconds bytes_sent cache_hit_rate"
    names = [f"epoch/{name}" for name in (*by_epoch.split(), "peak_memory_bytes")]
    assert all(run.data.metrics[name] > 0 for name in [*names, "stage/map_seconds", "partition/edge_cut"])
    for rate in ("", "/device", "/host", "/owner_0", "/owner_2"):
        measured = run.data.metrics[f"epoch/cache_hit_rate{rate}"]
        assert run.data.metrics[f"predicted_cache_hit_rate{rate}"] == pytest.approx(measured, abs=0.2)
    assert [size["share"] for size in first.result["plan"]["cache_by_size"]] == [0, 0.05, 0.1, 0.2, 0.4]
    assert run.data.params["train.lr"] == "0.02" and len(run.data.params["data.fingerprint"]) == 32
    assert run.data.tags["hardware"].startswith("3 x ")
    with open(download_artifacts(f"{run.info.artifact_uri}/job.yaml", dst_path=str(tmp_path))) as resolved:
        assert yaml.safe_load(resolved)["train"]["lr"] == 0.02

    flow_run = run.data.tags["prefect.flow_run_id"]
    assert prefect_server.flow_run(flow_run)["state_name"] == "Completed"
    wait_until(lambda: prefect_server.tasks(flow_run) == [(name, "Completed") for name in STAGES], 30)


def test_a_new_learning_rate_reuses_every_earlier_stage_and_a_worse_model_is_not_promoted(first, prefect_server):
    second = first.command("run", "--workers", 3, "--set", "train.lr=1e-6")
    assert [line.split()[0] for line in second.stderr.splitlines() if " reused " in line] == STAGES[:7]
    assert "version 2, not the champion: val_accuracy" in second.stdout
    assert f"against {first.result['metrics']['val_accuracy']:.4f} for version 1" in second.stdout
    assert "predictions.parquet" in second.stdout and "halograph ui" in second.stdout
    run = first.mlflow.get_run(first.mlflow.get_model_version("tiny", "2").run_id)
    expected = ["Reused"] * 7 + ["Completed"] * 2
    wait_until(
        lambda: [state for _, state in prefect_server.tasks(run.data.tags["prefect.flow_run_id"])] == expected, 30
    )


def test_changed_data_at_the_same_path_is_ingested_again_and_scored_by_the_champion(first):
    """Tomorrow's table has a new, unconnected node, its columns in another order, and no labels."""
    path = first.job.with_name("nodes.parquet")
    before = path.read_bytes()
    nodes = pq.read_table(path).select(["features", "id"])
    pq.write_table(pa.concat_tables([nodes, nodes.slice(0, 1).set_column(1, "id", [["new"]])]), path)
    try:
        options = [
            "--set",
            "predict.embeddings=true",
            "--set",
            "model.hidden=5",
            "--set",
            "predict.path=out/{date}.parquet",
            "--date",
            "2031-05-24",
        ]
        result = first.command("predict", "--model", "tiny@champion", *options, "--json").json()
    finally:
        path.write_bytes(before)
    assert "ingest" not in reused(result) and result["graph"]["nodes"] == 241
    assert result["predictions"] == str(first.job.parent / "out" / "2031-05-24.parquet")
    today, tomorrow = (pq.read_table(r["predictions"]).to_pandas().set_index("id") for r in (first.result, result))
    np.testing.assert_allclose(np.stack(tomorrow.probabilities[today.index]), np.stack(today.probabilities), atol=1e-5)
    assert tomorrow.embedding["new"].shape == (8,)
    assert first.mlflow.get_run(result["mlflow"]["run_id"]).data.params["model.hidden"] == "8"
    assert any("model.hidden 8 (not 5)" in warning for warning in result["warnings"])


def test_a_bad_setting_gives_status_2_and_one_line(first):
    refused = first.command("run", "--set", "train.epoch=3", status=2)
    assert (refused.stdout, refused.stderr) == (
        "",
        "Error: job.yaml: Unknown key train.epoch. Did you mean train.epochs?\n",
    )


@pytest.mark.slow
def test_bad_data_gives_status_2_before_any_rank_starts(first):
    first.job.with_name("dangling.csv").write_text("src,dst\nn1,n2\nn1,nobody\n")
    refused = first.command("run", "--set", "data.edges.path=dangling.csv", status=2)
    assert "nobody" in refused.stderr and "dangling.csv" in refused.stderr and "Traceback" not in refused.stderr
    assert not list(max((first.job.parent / ".halograph" / "runs").iterdir()).rglob("*rank*"))


@pytest.mark.slow
def test_the_registered_model_loads_through_pyfunc_in_a_fresh_process(first, tmp_path):
    script = f"""
import mlflow, pandas
model = mlflow.pyfunc.load_model("models:/tiny@champion")
nodes = pandas.read_parquet({str(first.job.with_name("nodes.parquet"))!r})[["features", "id"]]
model.predict({{"edges": {str(first.job.with_name("edges.parquet"))!r}, "nodes": nodes}}).to_parquet("out.parquet")
"""
    halograph("-c", script, program=sys.executable, cwd=tmp_path, env={"MLFLOW_TRACKING_URI": first.uri})
    loaded, trained = (
        pq.read_table(path).to_pandas() for path in (tmp_path / "out.parquet", first.result["predictions"])
    )
    assert loaded.id.equals(trained.id) and loaded.prediction.equals(trained.prediction)
    np.testing.assert_allclose(np.stack(loaded.probabilities), np.stack(trained.probabilities), atol=1e-5)


@pytest.mark.slow
def test_a_script_with_no_main_guard_warm_starts_on_a_real_dask_cluster(first, prefect, tmp_path):
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    (tmp_path / "script.py").write_text(f"""
import json, halograph.flows
overrides = {{"train.warm_start": "tiny@champion", "train.lr": 1e-9, "train.epochs": 1}}
workspace = {str(first.job.parent / ".halograph")!r}
cluster = {{"scheduler": {address!r}, "workers": 2}}
print(json.dumps(halograph.flows.run({str(first.job)!r}, overrides=overrides, workspace=workspace, **cluster)))
""")
    scheduler = ["-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", port]
    with (
        Command(*scheduler, "--dashboard-address", "127.0.0.1:0", program=sys.executable),
        Command("worker", address, "--name", "left", "--host", "127.0.0.1", "--threads", 1) as left,
        Command("worker", address, "--name", "right", "--device", "cpu", "--threads", 1),
    ):
        result = halograph("script.py", program=sys.executable, cwd=tmp_path).json()
        assert left.process.poll() is None and left.processes("trainer.rank") == []
    assert {worker["name"] for worker in result["workers"]} <= {"left", "right"}
    assert result["metrics"]["val_accuracy"] == first.result["metrics"]["val_accuracy"]
    assert result["model"]["champion"]

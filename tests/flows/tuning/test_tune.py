"""`halograph tune` from end to end."""

import re
import signal
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

from halograph.flows.config.job_file import load_job
from halograph.flows.tuning.flow import check_validation
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from support.cli import Command, halograph, wait_until
from support.jobs import account_here, assign, change_nodes, write_job

pytestmark = pytest.mark.slow

OPTIONS = ("--trials", 3, "--workers", 2, "--set", "model.hidden=6", "--json")
SECTIONS = {"model": {"type": "auto"}, "predict": {"path": "scores.csv"}}


@pytest.fixture(scope="module")
def search(tmp_path_factory, prefect_server):
    """Stopped by Ctrl-C once a trial has finished, and started again."""
    job = write_job(tmp_path_factory.mktemp("tune"), **SECTIONS)
    tuned, where = job.with_name("job.tuned.yaml"), {"cwd": job.parent, "env": {"PREFECT_API_URL": prefect_server.url}}
    with Command("tune", job, *OPTIONS, **where) as stopped:
        wait_until(lambda: tuned.exists() or stopped.process.poll() is not None, 300)
        stopped.process.send_signal(signal.SIGINT)
        stopped.finish(130).assert_nothing_left()
    early = load_job(tuned)
    resumed = halograph("tune", job, *OPTIONS, **where)
    result = resumed.json()
    mlflow = MlflowClient(*[result["mlflow"]["tracking_uri"]] * 2)
    parent = mlflow.get_run(result["mlflow"]["run_id"])
    return SimpleNamespace(**locals())


def test_ctrl_c_keeps_the_best_so_far_and_the_same_command_goes_on(search):
    assert search.early.name == "tiny" and "The same command goes on" in search.stopped.stderr
    assert "Resuming" in search.resumed.stderr and search.result["study"]["earlier_trials"] in (1, 2)
    assert [trial["state"] for trial in search.result["trials"]] == ["finished"] * 3
    assert {tuple(trial["workers"]) for trial in search.result["trials"]} == {("w0",), ("w1",)}
    assert search.result["stages"]["ingest"]["reused"] and search.result["stages"]["partition"]["reused"]


def test_the_tuned_job_reproduces_the_best_trial(search):
    result, job = search.result, load_job(search.tuned)
    assert result["tuned_job"] == str(search.tuned)
    assert result["best"]["metrics"]["val_accuracy"] == max(x["metrics"]["val_accuracy"] for x in result["trials"])
    assert result["trials"][0]["settings"]["model.type"] == result["chosen"]["model.type"]
    assert job.model.hidden == 6 and job.train.lr == result["best"]["settings"]["train.lr"]
    found = account_here(assign(search.tuned, 1)).val
    assert {f"val_{name}": value for name, value in found.items()} == pytest.approx(result["best"]["metrics"], 1e-4)
    assert set(result["baselines"]) > {"constant"}


def test_trials_are_nested_runs_and_tasks_that_publish_nothing(search, prefect_server):
    mlflow, parent = search.mlflow, search.parent
    runs = mlflow.search_runs([parent.info.experiment_id])
    parents = {run.info.run_id: run.info.status for run in runs if "mlflow.parentRunId" not in run.data.tags}
    assert sorted(parents.values()) == ["FINISHED", "KILLED"]
    assert not [run for run in runs if run.info.status == "RUNNING"]
    for trial in search.result["trials"]:
        run = mlflow.get_run(trial["mlflow_run_id"])
        assert run.data.tags["mlflow.parentRunId"] in parents and run.data.tags["state"] == "finished"
        assert float(run.data.params["train.lr"]) == trial["settings"]["train.lr"]
        assert run.data.metrics["val_accuracy"] == trial["metrics"]["val_accuracy"]
        assert len(mlflow.get_metric_history(run.info.run_id, "epoch/val_accuracy")) == trial["epochs"]
    flow_run = parent.data.tags["prefect.flow_run_id"]
    assert prefect_server.flow_run(flow_run)["state_name"] == "Completed"
    wait_until(lambda: ("trial 3", "Completed") in prefect_server.tasks(flow_run), 30)
    assert not mlflow.search_registered_models() and not search.job.with_name("scores.csv").exists()
    shown = [search.resumed.stdout, search.tuned.read_text(), *(key for run in runs for key in run.data.metrics)]
    assert not [text for text in shown if re.search(r"\btest_(accuracy|loss|macro)", text)]


def test_other_test_labels_make_a_new_study_with_the_same_trials_and_file(search):
    before, nodes = search.tuned.read_bytes(), pq.read_table(search.job.with_name("nodes.parquet")).to_pylist()
    labels = ["ant" if node["split"] == "test" and node["label"] else node["label"] for node in nodes]
    change_nodes(search.job, label=pa.array(labels))
    search.tuned.unlink()
    result = halograph("tune", search.job, *OPTIONS, **search.where).json()

    def trials(found):
        return [(trial["settings"], trial["metrics"], trial["best_epoch"]) for trial in found["trials"]]

    assert result["study"]["earlier_trials"] == 0 and result["study"]["name"] != search.result["study"]["name"]
    assert trials(result) == trials(search.result) and search.tuned.read_bytes() == before


def test_a_job_too_large_for_one_worker_takes_the_cluster_and_bad_trials_fail_alone(tmp_path, prefect):
    usual = ["train.weight_decay", "model.dropout", "model.input_dropout", "model.type", "model.label_inputs"]
    tune = {"space": {"train.lr": [1e30], "model.hidden": [64, 10**6]}, "fixed": [*usual, "model.layers"]}
    job = write_job(tmp_path, nodes=6000, model={"hidden": 64}, tune=tune, baselines={"trees": False})
    (tmp_path / "site.yaml").write_text("{workers: 2, memory: 7MB}")  # it needs 7.9 alone, 6.5 shared
    command = halograph("tune", job, "--site", "site.yaml", "--json", cwd=tmp_path)
    own, *others = command.json()["trials"]
    assert own["workers"] == ["w0", "w1"] and command.json()["best"] == own
    errors = {trial["settings"]["model.hidden"]: trial["error"] for trial in others}
    assert "Lower train.lr" in errors[64] and "does not fit" in errors[10**6]
    assert "no other settings left" in command.stderr


def test_minutes_that_are_too_few_for_any_trial_write_nothing(tmp_path, prefect):
    command = halograph("tune", write_job(tmp_path, train={"epochs": 10**7}), "--minutes", 0.01, cwd=tmp_path, status=1)
    assert "No trial finished within 0.01 minutes" in command.stderr and not (tmp_path / "job.tuned.yaml").exists()


def test_a_job_without_validation_examples_is_refused(tmp_path):
    job = write_job(tmp_path)
    change_nodes(job, split=pa.array(["train", "test"] * 120))
    with pytest.raises(InputError, match="there are no validation nodes"):
        check_validation(load_job(job), StoredGraph.open(assign(job, 1).graph))

"""Each fault ends in bounded time, with the true status in both systems, no process left and no earlier output hurt."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

import support
from halograph.flows.services.prefect_server import answers
from support.cli import Command, wait_until
from support.jobs import write_job
from support.servers import free_port

pytestmark = pytest.mark.slow


class Team:
    """A job with one good run behind it, whose Prefect server is the session's unless `env` says otherwise."""

    def __init__(self, folder, prefect, workspace=None):
        train = {"checkpoint_seconds": 0, "timeout": 60}
        self.job = write_job(folder, model={"type": "faulty:Model"}, train=train, predict={"path": "latest.parquet"})
        shutil.copy(Path(support.__file__).with_name("faulty.py"), folder)
        self.folder, self.prefect, self.workspace = folder, prefect, workspace or folder / "workspace"
        self.uri = f"sqlite:///{self.workspace}/mlflow/mlflow.db"

    @property
    def mlflow(self):
        return MlflowClient(self.uri, self.uri)

    def start(self, faults, *settings, workers=2, env=None):
        (self.folder / "faults.json").write_text(json.dumps(faults))
        (self.folder / "held").unlink(missing_ok=True)
        options = [word for setting in settings for word in ("--set", setting)]
        env = {"PREFECT_API_URL": self.prefect.url, **(env or {})}
        return Command(
            "run", self.job, "--workspace", self.workspace, "--workers", workers, "--json", *options, env=env
        )

    def run(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as command:
            command.finish(status, timeout=400).assert_nothing_left()
        return command

    def await_hold(self, command):
        wait_until(lambda: (self.folder / "held").exists() or command.process.poll() is not None, 300)
        assert command.process.poll() is None, command.process.stderr.read()

    def release(self):
        (self.folder / "held").unlink()

    def outputs(self):
        versions = self.mlflow.search_model_versions("name = 'tiny'")
        champion = self.mlflow.get_model_version_by_alias("tiny", "champion").version
        published = self.folder / "latest.parquet"
        return len(versions), champion, published.stat().st_mtime_ns, published.read_bytes()

    def newest(self):
        experiment = self.mlflow.get_experiment_by_name("tiny").experiment_id
        return self.mlflow.search_runs([experiment], order_by=["start_time DESC"], max_results=1)[0]

    def statuses(self, run):
        return run.info.status, self.prefect.flow_run(run.data.tags["prefect.flow_run_id"])["state_name"]

    def state_in_own_prefect(self, run):
        with closing(sqlite3.connect(self.workspace / "prefect" / "prefect.db")) as database:
            query = "select state_name from flow_run where id = ?"
            return database.execute(query, [run.data.tags["prefect.flow_run_id"]]).fetchone()[0]

    def logged_losses(self, run_id):
        return [m.value for m in sorted(self.mlflow.get_metric_history(run_id, "loss"), key=lambda m: m.step)]


OWN_SERVER = {"PREFECT_API_URL": ""}


@pytest.fixture(scope="module")
def team(tmp_path_factory, prefect_server):
    """Begins with two runs at once in a new workspace, each with its own temporary Prefect server."""
    team = Team(tmp_path_factory.mktemp("team"), prefect_server)
    with team.start({}, env=OWN_SERVER) as one, team.start({}, env=OWN_SERVER) as other:
        team.twins = [command.finish(timeout=500).json() for command in (one, other)]
        one.assert_nothing_left()
        other.assert_nothing_left()
    team.losses = team.twins[0]["loss"]
    return team


@pytest.fixture
def unharmed(team):
    shutil.rmtree(team.workspace / "checkpoints", ignore_errors=True)
    before = team.outputs()
    return lambda: team.outputs() == before


def test_two_runs_at_once_share_their_stages_and_both_finish(team):
    one, other = team.twins
    assert one["loss"] == other["loss"] and len(one["loss"]) == 10
    assert sorted(twin["stages"]["ingest"]["reused"] for twin in team.twins) == [False, True]
    assert sorted(twin["model"]["version"] for twin in team.twins) == [1, 2]
    for run in (team.mlflow.get_run(twin["mlflow"]["run_id"]) for twin in team.twins):
        assert (run.info.status, team.state_in_own_prefect(run)) == ("FINISHED", "Completed")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "Error: Rank 1 on worker w1 failed: ValueError: the model's own complaint"),
        ("nan", "the training loss is nan in epoch 4"),
        ("always kill rank", "Error: Rank 1 on worker w1 was killed by SIGKILL"),
    ],
)
def test_a_rank_that_fails_ends_the_run_with_its_own_error(team, unharmed, fault, message):
    command = team.run({3: fault}, "train.restarts=1", status=1)
    assert message in command.stderr and "Traceback" not in command.stderr
    assert command.stderr.count("Restarting on") == fault.startswith("always")
    run = team.newest()
    assert team.statuses(run) == ("FAILED", "Failed")
    assert (
        message.removeprefix("Error: ")
        in team.prefect.flow_run(run.data.tags["prefect.flow_run_id"])["state"]["message"]
    )
    assert unharmed()


def test_a_killed_rank_a_stopped_rank_and_a_killed_worker_cost_only_time(team, unharmed):
    faults = {2: "kill rank", 4: "stop rank", 6: "kill worker"}
    result = team.run(faults, "train.restarts=3", "train.timeout=15").json()
    causes = ["Rank 1 on worker w1 was killed", "Rank 1 on worker w1 made no progress", "Worker w1 died"]
    restarts = [warning for warning in result["warnings"] if "Restarting" in warning]
    assert [warning[: len(cause)] for warning, cause in zip(restarts, causes, strict=True)] == causes
    assert [worker["name"] for worker in result["workers"]] == ["w0"]
    np.testing.assert_allclose(result["loss"], team.losses, rtol=1e-3)
    np.testing.assert_allclose(team.logged_losses(result["mlflow"]["run_id"]), team.losses, rtol=1e-3)
    assert team.statuses(team.newest()) == ("FINISHED", "Completed")


def test_a_killed_flow_is_closed_and_continued_by_the_next_from_the_last_whole_checkpoint(team, unharmed):
    with team.start({5: "hold"}, env=OWN_SERVER) as command:
        team.await_hold(command)
        wait_until(lambda: len(team.logged_losses(team.newest().info.run_id)) == 5)
        command.process.kill()
        command.assert_nothing_left()
    lost = team.newest()
    assert lost.info.status == "RUNNING" and unharmed()
    newest = max(team.workspace.glob("checkpoints/*/*.safetensors"))
    os.truncate(newest, newest.stat().st_size // 2)

    result = team.run({}, workers=3, env=OWN_SERVER).json()
    assert "epoch-00000004" in team.newest().data.tags["resumed_from"]
    np.testing.assert_allclose(result["loss"], team.losses, rtol=1e-3)
    assert team.logged_losses(result["mlflow"]["run_id"]) == result["loss"]
    assert (team.mlflow.get_run(lost.info.run_id).info.status, team.state_in_own_prefect(lost)) == ("KILLED", "Crashed")
    assert list(team.workspace.glob("checkpoints/*/*")) == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_says_so(team, unharmed, number, status):
    with team.start({2: "hold"}) as command:
        team.await_hold(command)
        command.process.send_signal(number)
        command.finish(status, timeout=60).assert_nothing_left()
    assert "Traceback" not in command.stderr
    assert team.statuses(team.newest()) == ("KILLED", "Crashed")
    assert unharmed()


def test_a_full_disk_fails_the_run_and_still_records_that(team, unharmed, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    try:
        small = Team(team.folder, team.prefect, shutil.copytree(team.workspace, disk / "workspace"))
        before = small.outputs()
        with small.start({3: "hold"}, env=OWN_SERVER) as command:
            small.await_hold(command)
            with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
                while filler.write(bytes(1 << 16)):
                    pass
            small.release()
            command.finish(1, timeout=120).assert_nothing_left()
        assert "No space left on device" in command.stderr and "Traceback" not in command.stderr
        run = small.newest()
        assert (run.info.status, small.state_in_own_prefect(run)) == ("FAILED", "Failed")
        assert small.outputs() == before
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_an_mlflow_outage_neither_stalls_training_nor_loses_a_metric(team, unharmed):
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def mlflow_server():
        options = ["--backend-store-uri", team.uri, "--host", "127.0.0.1", "--port", port, "--workers", 1]
        env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_LOGGING_LEVEL": "CRITICAL"}
        # With its lifespan on, the server would look for containers of its own on the machine's Docker engine.
        quiet = ["--uvicorn-opts", "--log-level critical --lifespan off"]
        server = Command("-m", "mlflow", "server", *options, *quiet, program=sys.executable, env=env, cwd=team.folder)
        wait_until(lambda: answers(f"{url}/health"), 240)
        return server

    published = team.folder / "latest.parquet"
    before = published.stat().st_mtime_ns
    with mlflow_server() as server, team.start({3: "hold"}, env={"MLFLOW_TRACKING_URI": url}) as command:
        team.await_hold(command)
        server.__exit__()
        team.release()
        wait_until(lambda: published.stat().st_mtime_ns != before)
        result = command.finish(timeout=120).json()
        command.assert_nothing_left()
    assert "the next run delivers them" in result["warnings"][-1]
    assert len(team.logged_losses(result["mlflow"]["run_id"])) < 10

    with mlflow_server():
        team.run({}, "train.epochs=1", workers=1)
    late = team.mlflow.get_run(result["mlflow"]["run_id"])
    assert team.statuses(late) == ("FINISHED", "Completed")
    assert team.logged_losses(late.info.run_id) == result["loss"]
    assert len(team.mlflow.search_model_versions(f"run_id = '{late.info.run_id}'")) == 1

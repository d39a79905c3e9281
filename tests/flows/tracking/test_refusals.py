"""Stores that will never take a run, against those that are only down; and journals that are damaged."""

import random
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config
from mlflow.store.tracking.dbmodels.initial_models import Base as FirstSchema

from halograph.flows.run.lost_runs import OPEN, close_lost_runs
from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking import journal_file, store
from halograph.flows.tracking.champion import Verdict
from halograph.flows.tracking.journal import JOURNAL, REFUSAL_TAG, STATE, Tracker
from halograph.flows.tracking.probe import mlflow_problem
from halograph.flows.tracking.refusals import Refused
from halograph.storage.files import write_json
from halograph.storage.settings.site import Site
from support.gateways import answering, write_certificates
from support.servers import free_port

BEFORE_MLFLOW_3 = "0584bdc529eb"  # the schema of MLflow 2.22


@pytest.fixture(scope="module")
def old_database(tmp_path_factory):
    """With one experiment in it."""
    path = tmp_path_factory.mktemp("old") / "mlflow.db"
    config = Config()
    config.set_main_option("script_location", str(Path(mlflow.__file__).parent / "store" / "db_migrations"))
    config.set_main_option("sqlalchemy.url", f"sqlite:///{path}")
    with sqlalchemy.create_engine(f"sqlite:///{path}", poolclass=sqlalchemy.NullPool).begin() as connection:
        FirstSchema.metadata.create_all(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, BEFORE_MLFLOW_3)
        connection.exec_driver_sql("insert into experiments (name, lifecycle_stage) values ('kept', 'active')")
    return path


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.create(Site(workspace=str(tmp_path_factory.mktemp("workspace"))))


@pytest.fixture(scope="module")
def client(workspace):
    return store.mlflow_client(workspace, workspace.tracking_uri)


@pytest.fixture(autouse=True)
def no_earlier_runs(workspace):
    shutil.rmtree(workspace.runs)
    workspace.runs.mkdir()


def verdicts(workspace, uri):
    """What a run is refused with as it starts, if it is, and what `doctor` says."""
    refused = None
    with Tracker(workspace, workspace.new_run(), uri) as tracker:
        tracker.try_once()
        tracker.start("job", "a run", {})
    try:
        tracker.check()
    except Refused as error:
        refused = str(error)
    assert tracker.problem and tracker.delivered == bool(refused)
    return refused, mlflow_problem(workspace, uri)


def assert_refused(workspace, uri, remedy):
    by_run, by_doctor = verdicts(workspace, uri)
    assert remedy in by_run and remedy in by_doctor and "hunter2" not in by_run + by_doctor


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        (403, "Invalid Host header - possible DNS rebinding attack detected", "--allowed-hosts"),
        (401, "You are not authenticated.", "MLFLOW_TRACKING_PASSWORD"),
        (403, '{"error_code": "PERMISSION_DENIED", "message": "no"}', "an account that may write"),
        (404, "<html>Not Found</html>", "That is no MLflow server"),
        (200, "<html>Sign in</html>", "a login page"),
        (407, "", "the proxy's user and password"),
    ],
)
def test_a_server_that_says_no_is_reported_with_the_remedy(workspace, status, body, remedy):
    with answering(status, body) as server:
        assert_refused(workspace, server.url.replace("//", "//me:hunter2@"), remedy)


@pytest.mark.parametrize("status", [None, 429, 500, 503])
def test_a_server_that_is_down_or_busy_stops_no_run(workspace, status):
    with answering(status or 200) as server:
        uri = server.url if status else f"http://127.0.0.1:{free_port()}"
        by_run, by_doctor = verdicts(workspace, uri)
    assert by_run is None and f"No MLflow server answers at {uri}" in by_doctor


def test_other_stores_that_can_never_work(workspace, tmp_path, monkeypatch):
    assert_refused(workspace, "databricks://profile", "Databricks names experiments by path")
    (tmp_path / "notes.db").write_text("some notes " * 100)
    assert_refused(workspace, f"sqlite:///{tmp_path}/notes.db", "The database is damaged")
    write_certificates(tmp_path)
    with answering(200, "{}", tmp_path) as server:
        assert_refused(workspace, server.url, "MLFLOW_TRACKING_SERVER_CERT_PATH")
    monkeypatch.setitem(sys.modules, "pymysql", None)
    assert_refused(workspace, "mysql+pymysql://me:hunter2@127.0.0.1:1/mlflow", "Install the package")


def test_a_shared_database_of_another_version_is_refused_and_left_as_it_is(workspace, old_database, tmp_path):
    shared = shutil.copy(old_database, tmp_path / "team.db")
    assert_refused(workspace, f"sqlite:///{shared}", "If all its users agree")
    assert shared.read_bytes() == old_database.read_bytes()
    with closing(sqlite3.connect(shared)) as database, database:
        database.execute("update alembic_version set version_num = 'ffffffffffff'")
    assert_refused(workspace, f"sqlite:///{shared}", "a newer MLflow")


@pytest.mark.slow
def test_the_workspaces_own_old_database_is_backed_up_and_upgraded(old_database, tmp_path):
    workspace = Workspace.create(Site(workspace=str(tmp_path / "work space é")))
    own = shutil.copy(old_database, workspace.root / "mlflow" / "mlflow.db")
    assert mlflow_problem(workspace, workspace.tracking_uri) is None
    assert own.read_bytes() == old_database.read_bytes()
    assert store.mlflow_client(workspace, workspace.tracking_uri).get_experiment_by_name("kept")
    [backup] = own.parent.glob("*.backup")
    with closing(sqlite3.connect(backup)) as database:
        assert database.execute("select * from alembic_version").fetchall() == [(BEFORE_MLFLOW_3,)]


def trained(workspace, name, uri=None):
    """A run that has ended, with a model to register."""
    folder = workspace.new_run()
    (folder / "model").mkdir(parents=True)
    (folder / "model" / "weights").write_text("1 2 3")
    write_json(folder / OPEN, {"flow_run_id": None})
    with Tracker(workspace, folder, uri or workspace.tracking_uri) as tracker:
        tracker.try_once()
        tracker.start(name, "a run", {})
        tracker.metrics({"loss": 1.5})
        tracker.artifact(folder / "model")
        tracker.end("FINISHED")
        tracker.register(name, Verdict(True, "it is the first", None))
    return folder, tracker


def test_a_refused_model_fails_its_run_and_is_registered_once_the_cause_is_gone(workspace, client, tmp_path):
    (tmp_path / "mount").write_text("a file, where the artifacts' folder should be")
    client.create_experiment("unmounted", str(tmp_path / "mount" / "artifacts"))
    _, tracker = trained(workspace, "unmounted")
    run = client.get_run(tracker.state["run_id"])
    assert run.info.status == "FAILED" and "Mount it" in run.data.tags[REFUSAL_TAG] == str(tracker.refusal)
    assert "Mount it" in close_lost_runs(workspace)[0]

    (tmp_path / "mount").unlink()
    assert close_lost_runs(workspace) == []
    run = client.get_run(run.info.run_id)
    assert run.info.status == "FINISHED" and REFUSAL_TAG not in run.data.tags
    assert client.get_model_version_by_alias("unmounted", "champion").run_id == run.info.run_id


def test_artifacts_on_s3_without_boto3_name_the_extra(workspace, client, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", "http://127.0.0.1:1")
    client.create_experiment("in a bucket", "s3://bucket/artifacts")
    assert "install Halograph with its `s3` extra" in str(trained(workspace, "in a bucket")[1].refusal)


def test_a_password_is_not_stored_and_a_later_run_lends_its_own(workspace):
    with answering(503) as server:
        uri = server.url.replace("//", "//me:hunter2@")
        folder, _ = trained(workspace, "secret", uri)
    assert not any("hunter2" in (folder / name).read_text() for name in (STATE, JOURNAL))
    assert Tracker.recover(workspace, folder, uri).state["uri"] == uri
    assert "password is not stored" in close_lost_runs(workspace)[0]


def test_no_changed_byte_of_a_journal_passes_for_a_record(tmp_path):
    records = [{"op": "batch", "number": n, "time": 5, "metrics": {"loss": n + 0.5}} for n in range(4)]
    for record in records:
        journal_file.append(tmp_path / JOURNAL, record)
    sound, draw = (tmp_path / JOURNAL).read_bytes(), random.Random(0)
    for at in range(len(sound)):
        for byte in (0xFF, ord("7"), draw.randrange(256)):
            (tmp_path / JOURNAL).write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
            found, _ = journal_file.read(tmp_path / JOURNAL)
            assert len(found) >= len(records) - 2 and all(r.items() >= records[r["number"]].items() for r in found)


@pytest.mark.parametrize(
    ("file", "near", "loss", "registered"),
    [
        (JOURNAL, b"loss", None, True),
        (JOURNAL, b"artifact", 1.5, False),
        (JOURNAL, b"start", None, False),
        (STATE, b"delivered", 1.5, True),
        (OPEN, b"flow_run_id", 1.5, True),
    ],
)
def test_a_bad_byte_in_a_dead_runs_files_costs_one_record_and_one_warning_at_most(
    workspace, client, file, near, loss, registered
):
    name = near.decode().upper()
    experiment = client.create_experiment(name, str(workspace.artifacts / name))
    client.delete_experiment(experiment)  # so that the run delivers nothing itself
    folder, _ = trained(workspace, name)
    client.restore_experiment(experiment)
    (folder / file).write_bytes((folder / file).read_bytes().replace(near, b"\xff" + near[1:], 1))

    warnings = close_lost_runs(workspace)
    assert ["damaged" in warning for warning in warnings] == [True] * (file == JOURNAL)
    assert close_lost_runs(workspace) == [] and not (folder / OPEN).exists()
    found = [(run.info.status, run.data.metrics.get("loss")) for run in client.search_runs([experiment])]
    assert found == ([] if near == b"start" else [("FINISHED", loss)])
    assert bool(client.search_model_versions(f"name = '{name}'")) == registered

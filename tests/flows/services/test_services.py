"""What `schedule` and `ui` refuse, and how quickly the command starts. Their real work is in test_nightly.py."""

import socket
import subprocess
import sys

import pytest

from halograph.flows.run.request import Request
from halograph.flows.services.schedule import checked_schedule
from halograph.flows.services.servers import without_user
from halograph.storage.errors import InputError
from support.cli import halograph


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {edges: {path: '{date}/edges.csv'}}")
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"timezone": "Paris"}, "IANA name"), ({"model": "job"}, "job@champion"), ({"name": "a/b"}, "--name is 'a/b'")],
)
def test_a_schedule_is_checked_before_it_is_served(job, options, message):
    with pytest.raises(InputError, match=message):
        checked_schedule(Request.of(job), "0 2 * * *", **{"timezone": None, "model": None, "name": None} | options)


@pytest.mark.parametrize(("setting", "zone"), [("Asia/Tokyo", "Asia/Tokyo"), (":/usr/share/zoneinfo/CET", "CET")])
def test_the_time_zone_is_the_machines_unless_given(job, monkeypatch, setting, zone):
    monkeypatch.setenv("TZ", setting)
    assert checked_schedule(Request.of(job), "0 2 * * *", None, None, None).timezone == zone


def test_a_bad_cron_expression_starts_no_server(job):
    ports = "--prefect-port", 0, "--mlflow-port", 0
    stderr = halograph("schedule", job, "--cron", "0 25 * * *", *ports, cwd=job.parent, status=2).stderr
    assert stderr.startswith("Error: --cron is '0 25 * * *'")


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        stderr = halograph("ui", "--prefect-port", 0, "--mlflow-port", port, cwd=tmp_path, status=2).stderr
    assert f"--mlflow-port is {port}: Address already in use" in stderr


def test_an_address_is_shown_without_its_password():
    assert without_user("https://me:p@ss@mlflow.example/a@b/") == "https://mlflow.example/a@b"
    assert without_user("postgresql://localhost/x?password=s3cret") == "postgresql://localhost/x?password=***"


def test_help_imports_no_heavy_library():
    script = "import sys, halograph.flows.cli; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert "typer" in loaded
    assert not loaded & {"torch", "prefect", "mlflow", "distributed", "numpy", "pyarrow", "matplotlib", "pydantic"}

"""`halograph doctor` against a real scheduler that speaks only TLS, set up as docs/guides/nightly.md says."""

import socket
import sys
from pathlib import Path

import pytest

from support.cli import halograph
from support.gateways import write_certificates
from support.servers import free_port
from support.services import Service

pytestmark = pytest.mark.slow


def write_site(folder, address, more=""):
    folder.mkdir(exist_ok=True)
    if not (folder / "ca.pem").exists():
        write_certificates(folder)
    tls = "{ca: ca.pem, cert: node.pem, key: node.key}"
    (folder / "site.yaml").write_text(f"workspace: workspace\nscheduler: {address}\ntls: {tls}\n{more}")
    return folder / "site.yaml"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address and the site's folder, with two sound workers."""
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    address = f"tls://127.0.0.1:{port}"
    site = write_site(folder, address)
    tls = "--tls-ca-file", "ca.pem", "--tls-cert", "node.pem", "--tls-key", "node.key"
    options = "--host", "tls://127.0.0.1", "--port", port, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with Service("scheduler", *options, *tls, program=Path(sys.executable).with_name("dask"), cwd=folder) as scheduler:
        scheduler.says("Scheduler at")
        with worker(address, site, "a"), worker(address, site, "b"):
            yield address, folder


def worker(address, site, name, **options):
    return Service("worker", address, "--site", site, "--name", name, "--device", "cpu", "--threads", 1, **options)


def test_sound_workers_pass_every_check_over_tls(cluster):
    address, folder = cluster
    report = halograph("doctor", "--site", write_site(folder, address), "--workers", 2, "--json").json()
    assert report["problems"] == []
    passed = dict.fromkeys(("versions", "device", "interface", "workspace", "kernel", "collective"), "ok")
    assert {found["name"]: found["checks"] for found in report["workers"]} == {"a": passed, "b": passed}


def test_another_version_and_a_dead_server_are_named_and_the_rest_still_checked(cluster, tmp_path):
    address, folder = cluster
    (tmp_path / "torch-1.0.dist-info").mkdir()
    (tmp_path / "torch-1.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        mlflow = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        site = write_site(folder, address, f"tracking_uri: {mlflow}")
        with worker(address, site, "old", env={"PYTHONPATH": str(tmp_path)}):
            command = halograph("doctor", "--site", site, "--workers", 3, status=1)
    assert "Worker old has torch 1.0, not" in command.stderr
    assert f"No MLflow server answers at {mlflow}" in command.stderr
    rows = {line.split()[0]: line.split()[-6:] for line in command.stdout.splitlines()}
    assert rows["old"] == ["failed", "ok", "ok", "ok", "skipped", "skipped"]
    assert rows["a"] == ["ok"] * 6


def test_a_site_file_with_the_wrong_certificates_gets_a_message(cluster, tmp_path):
    stderr = halograph("doctor", "--site", write_site(tmp_path, cluster[0]), status=1).stderr
    assert f"Cannot reach a Dask scheduler at {cluster[0]}" in stderr
    assert "Traceback" not in stderr

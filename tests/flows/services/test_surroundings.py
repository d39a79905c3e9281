"""Proxies, private authorities, and servers that a team runs itself."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import support
from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import answers, client_environment, prefect_problem
from halograph.flows.services.proxies import loopback_exemption, proxy_hint
from halograph.flows.tracking.probe import mlflow_problem
from halograph.storage.settings.site import Site
from support.cli import Command, wait_until
from support.dask_site import dask_scheduler, dask_worker
from support.gateways import answering, write_certificates
from support.jobs import write_job
from support.s3 import s3, s3_endpoint  # noqa: F401
from support.servers import free_port
from support.services import Mlflow, Service

PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    for name in PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return Workspace.create(Site(workspace=str(tmp_path / "workspace")))


@pytest.mark.parametrize(
    ("given", "exempt"),
    [
        ({"NO_PROXY": "intranet"}, None),
        ({"http_proxy": "http://127.0.0.1:1", "no_proxy": "*"}, None),
        ({"HTTPS_PROXY": "http://127.0.0.1:1"}, "127.0.0.1,localhost,::1"),
        ({"ALL_PROXY": "http://127.0.0.1:1", "NO_PROXY": "localhost, intranet"}, "localhost,intranet,127.0.0.1,::1"),
    ],
)
def test_loopback_is_added_to_the_sites_own_exemptions(workspace, monkeypatch, given, exempt):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert loopback_exemption() == ({"no_proxy": exempt, "NO_PROXY": exempt} if exempt else {})


@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http"), ("all_proxy", "socks5")])
def test_a_server_on_loopback_is_reached_past_any_proxy(workspace, monkeypatch, variable, scheme):
    with answering(502) as proxy, answering(200, "[]") as server:
        monkeypatch.setenv(variable, proxy.url.replace("http", scheme))
        assert "add 127.0.0.1 to NO_PROXY" in proxy_hint(server.url)
        with client_environment(workspace):
            assert prefect_problem(f"{server.url}/api") is None and proxy_hint(server.url) == ""
    assert server.asked and not proxy.asked and "no_proxy" not in os.environ


def test_prefect_behind_a_private_authority_follows_prefects_own_settings(workspace, tmp_path):
    write_certificates(tmp_path)
    with client_environment(workspace), answering(200, "[]", tmp_path) as server:
        from prefect import settings

        assert "PREFECT_API_SSL_CERT_FILE" in prefect_problem(f"{server.url}/api")
        trusting = {settings.PREFECT_API_SSL_CERT_FILE: str(tmp_path / "ca.pem")}
        for setting in (trusting, {settings.PREFECT_API_TLS_INSECURE_SKIP_VERIFY: True}):
            with settings.temporary_settings(setting):
                assert prefect_problem(f"{server.url}/api") is None


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [(401, "", "PREFECT_API_AUTH_STRING"), (405, "", "ends in /api"), (200, "<html>", "/api"), (503, "", "Start it")],
)
def test_a_prefect_that_says_no_is_reported_with_the_remedy(workspace, status, body, remedy):
    with client_environment(workspace), answering(status, body) as server:
        problem = prefect_problem(server.url.replace("//", "//me:hunter2@"))
    assert remedy in problem and "hunter2" not in problem


FROM_A_NOTEBOOK = """
import asyncio, json, sys
from halograph.flows import run

async def cell():
    print(json.dumps(run("job.yaml", site="site.yaml")))

asyncio.run(cell())
"""


@pytest.mark.slow
def test_a_run_at_a_teams_site_registers_its_model(workspace, tmp_path, prefect, s3):  # noqa: F811
    """From an event loop, behind a proxy, with MLflow's artifacts on S3 and a scheduler that restarts meanwhile."""
    write_job(tmp_path, model={"type": "faulty:Model"}, train={"checkpoint_seconds": 0}, mapping={"strategy": "equal"})
    shutil.copy(Path(support.__file__).with_name("faulty.py"), tmp_path)
    (tmp_path / "faults.json").write_text(json.dumps({3: "hold"}))
    port, dask_port = free_port(), free_port()
    url, address = f"http://127.0.0.1:{port}", f"tcp://127.0.0.1:{dask_port}"
    (tmp_path / "site.yaml").write_text(f"{{tracking_uri: '{url}', scheduler: '{address}', workers: 2}}")
    server = [
        *("-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"),
        *("--backend-store-uri=sqlite:///team.db", f"--default-artifact-root={s3.url}", "--no-serve-artifacts"),
        *(f"--allowed-hosts=127.0.0.1:{port}", "--uvicorn-opts=--lifespan off"),
    ]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    with ExitStack() as running:
        running.enter_context(Service(*server, program=sys.executable, env=quiet, cwd=tmp_path))
        scheduler = running.enter_context(dask_scheduler(dask_port))
        workers = [running.enter_context(dask_worker(dask_port, name)) for name in "ab"]
        wait_until(lambda: answers(f"{url}/health"), 240)

        assert mlflow_problem(workspace, url) is None
        assert "--allowed-hosts" in mlflow_problem(workspace, f"http://localhost:{port}")

        proxy = running.enter_context(answering(502))
        env = {"HTTP_PROXY": proxy.url, "https_proxy": proxy.url}
        with Command("-c", FROM_A_NOTEBOOK, program=sys.executable, cwd=tmp_path, env=env) as command:
            wait_until(lambda: (tmp_path / "held").exists() or command.process.poll() is not None, 300)
            assert command.process.poll() is None, command.process.stderr.read()
            scheduler.process.kill()
            scheduler.process.wait()
            running.enter_context(dask_scheduler(dask_port))
            result = command.finish().json()

        assert not proxy.asked and "never awaited" not in command.stderr
        [restart] = [warning for warning in result["warnings"] if "Restarting on a, b" in warning]
        assert restart.startswith(f"The Dask scheduler at {address} has stopped or restarted")
        assert len(result["loss"]) == 10 and all(worker.process.poll() is None for worker in workers)
        team = Mlflow(url)
        record = team.run(result["mlflow"]["run_id"])
        assert record["status"] == "FINISHED" and team.aliases("tiny") == {"champion": 1}
        source = httpx.URL(team.get("model-versions/get", name="tiny", version=1)["model_version"]["source"])
        assert source.scheme == "s3" and s3.files.exists(f"{source}/data/model/model.json")
        assert prefect.flow_run(record["tags"]["prefect.flow_run_id"])["state_name"] == "Completed"

"""The workspace's own Prefect and MLflow servers, on loopback, over the databases that its runs write anyway."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from halograph.flows.prefect_server import START_SECONDS, answers
from halograph.flows.workspace import Workspace
from halograph.storage.errors import InputError, RunError
from halograph.storage.files import locked, write_json
from halograph.tasks.processes import end, log_tail, spawn_python

USUAL_PORTS = {"prefect": 4200, "mlflow": 5000}
TITLES = {"prefect": "Prefect", "mlflow": "MLflow"}


@dataclass(frozen=True)
class Servers:
    urls: dict[str, str]
    started: dict[str, tuple[subprocess.Popen[bytes], Path]] = field(default_factory=dict)  # by us: process and log

    def check(self) -> None:
        for name, (process, log) in self.started.items():
            if process.poll() is not None:
                raise RunError(f"The {TITLES[name]} server stopped. The end of {log}:\n{log_tail(log)}")


def without_user(url: str) -> str:
    """A server's address, fit to be shown and to have a path put after it."""
    return re.sub(r"(?<=://)[^/]*@", "", url).rstrip("/")


@contextmanager
def workspace_servers(workspace: Workspace, prefect_port: int | None, mlflow_port: int | None) -> Iterator[Servers]:
    """The servers that another command is running, or else new ones, which end with the block."""
    while True:
        with locked(workspace.lock("servers"), wait=False) as ours:
            if ours:
                with _started(workspace, {"prefect": prefect_port, "mlflow": mlflow_port}) as servers:
                    yield servers
                return
        if urls := workspace.running_servers():
            yield Servers(urls)
            return
        time.sleep(0.2)  # another command is starting or stopping them


@contextmanager
def _started(workspace: Workspace, ports: dict[str, int | None]) -> Iterator[Servers]:
    workspace.servers_file.unlink(missing_ok=True)  # a killed command leaves it
    with ExitStack() as stack:
        listeners = {name: stack.enter_context(_listen(name, port)) for name, port in ports.items()}
        servers = Servers({name: f"http://127.0.0.1:{sock.getsockname()[1]}" for name, sock in listeners.items()})
        print("Starting Prefect and MLflow...", file=sys.stderr)

        def spawn(name: str, arguments: list[str], env: dict[str, str]) -> None:
            log = workspace.logs / f"{name}-server.log"
            with listeners[name] as listener:
                process = spawn_python([*arguments, str(listener.fileno())], log, env, [listener.fileno()])
            stack.callback(end, process, grace_seconds=5)
            servers.started[name] = process, log

        spawn("mlflow", ["-m", "halograph.flows.mlflow_server", str(workspace.root)], _MLFLOW_SETTINGS)
        with locked(workspace.lock("prefect-start")):
            spawn("prefect", _PREFECT_COMMAND, _prefect_settings(workspace, servers.urls["prefect"]))
            _await(servers, "prefect", "api/health")
        _await(servers, "mlflow", "health")
        write_json(workspace.servers_file, servers.urls)
        stack.callback(workspace.servers_file.unlink, missing_ok=True)
        yield servers


_MLFLOW_SETTINGS = {
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",  # a list of language models, fetched from the internet
}
_PREFECT_COMMAND = ["-m", "uvicorn", "--factory", "prefect.server.api.server:create_app", "--log-level=warning", "--fd"]


def _prefect_settings(workspace: Workspace, url: str) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(workspace.prefect_home),
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_SERVER_UI_API_URL": "/api",  # right also at the far end of an ssh tunnel
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(workspace.prefect_home / "ui"),  # site-packages may be read-only
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url,  # by default, any page open in the browser could start a run
    }


def _listen(name: str, port: int | None) -> socket.socket:
    """On `port`; without one, on the usual port if it is free and else on any."""
    try:
        listener = socket.create_server(("127.0.0.1", USUAL_PORTS[name] if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(name, 0)
        reason = (error.strerror or "").partition(" (")[0]
        raise InputError(f"--{name}-port is {port}: {reason}. Give another, or 0 for any free port.") from error
    # uvicorn takes an inherited socket for a Unix one, and so leaves on the delay that costs each answer 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _await(servers: Servers, name: str, health: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not answers(f"{servers.urls[name]}/{health}"):
        servers.check()
        if time.monotonic() > deadline:
            tail = log_tail(servers.started[name][1])
            raise RunError(f"The {TITLES[name]} server did not answer within {START_SECONDS} s:\n{tail}")
        time.sleep(0.1)

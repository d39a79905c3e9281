"""The workspace's own Prefect and MLflow servers, on loopback, over the databases that its runs write anyway."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import APP, START_SECONDS, answers
from halograph.storage.checksums import write_sealed
from halograph.storage.errors import InputError, RunError
from halograph.storage.files import locked
from halograph.storage.quoting import for_terminal
from halograph.storage.secrets import without_secrets
from halograph.tasks.cluster.processes import end, log_tail, spawn_python

USUAL_PORTS = {"prefect": 4200, "mlflow": 5000}
RESTARTS = 5  # of each server, in the life of a command


class _Server:
    """We keep its socket, so that callers wait in the queue while it starts again."""

    def __init__(
        self, title: str, listener: socket.socket, log: Path, database: Path, arguments: list[str], env: dict[str, str]
    ) -> None:
        self._title, self._descriptor, self._log = title, listener.fileno(), log
        self._arguments, self._env = arguments, env
        self._database = database
        self._opened: BinaryIO | None = None  # the file that the server works on, which deleting does not take from it
        self._restarts = 0
        self._process = self._spawn()

    def await_answer(self, health_url: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not answers(health_url, seconds=2):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.1)
        self._database_is_gone()

    def tend(self) -> None:
        if self._database_is_gone():
            self.close()
            self._database.parent.mkdir(exist_ok=True)
            _warn(f"{self._database} was deleted or replaced. {self._title} is starting again, on what is there now.")
            self._process = self._spawn()
        if self._process.poll() is None:
            return
        if self._restarts == RESTARTS:
            raise self._failure("keeps stopping")
        _warn(f"the {self._title} server stopped, and is starting again. See {self._log}")
        self._restarts += 1
        self._process = self._spawn()

    def close(self) -> None:
        end(self._process, grace_seconds=5)
        if self._opened:
            self._opened.close()
        self._opened = None

    def _database_is_gone(self) -> bool:
        """Since it was first seen."""
        try:
            self._opened = self._opened or self._database.open("rb")
            return not os.path.samestat(os.fstat(self._opened.fileno()), self._database.stat())
        except FileNotFoundError:
            return self._opened is not None

    def _spawn(self) -> subprocess.Popen[bytes]:
        return spawn_python([*self._arguments, str(self._descriptor)], self._log, self._env, [self._descriptor])

    def _failure(self, what: str) -> RunError:
        return RunError(f"The {self._title} server {what}. The end of {self._log}:\n{log_tail(self._log)}")


@dataclass(frozen=True)
class Servers:
    urls: dict[str, str]
    started: tuple[_Server, ...] = ()  # by this command
    announcement: Path | None = None  # the file by which runs find those

    def tend(self) -> None:
        """Start again one that has died: a night's run must not end because a UI did."""
        if self.announcement and not self.announcement.exists():
            raise RunError(f"The workspace {self.announcement.parent} was deleted or moved, so its servers stop.")
        for server in self.started:
            server.tend()


def _warn(message: str) -> None:
    print(for_terminal(f"Warning: {message}"), file=sys.stderr)


def without_user(url: str) -> str:
    """A server's address, fit to be shown and to have a path put after it."""
    return without_secrets(re.sub(r"(?<=://)[^/]*@", "", url)).rstrip("/")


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
        sockets = {name: stack.enter_context(_listen(name, port)) for name, port in ports.items()}
        urls = {name: f"http://127.0.0.1:{listener.getsockname()[1]}" for name, listener in sockets.items()}
        print("Starting Prefect and MLflow...", file=sys.stderr)

        def start(title: str, arguments: list[str], env: dict[str, str]) -> _Server:
            name = title.lower()
            log, database = workspace.logs / f"{name}-server.log", workspace.root / name / f"{name}.db"
            return stack.enter_context(closing(_Server(title, sockets[name], log, database, arguments, env)))

        mlflow = start(
            "MLflow", ["-m", "halograph.flows.services.mlflow_server", str(workspace.root)], _MLFLOW_SETTINGS
        )
        with locked(workspace.lock("prefect-start")):
            prefect = start("Prefect", _PREFECT_COMMAND, _prefect_settings(workspace, urls["prefect"]))
            prefect.await_answer(f"{urls['prefect']}/api/health")
        mlflow.await_answer(f"{urls['mlflow']}/health")
        write_sealed(workspace.servers_file, urls)
        stack.callback(workspace.servers_file.unlink, missing_ok=True)
        yield Servers(urls, (prefect, mlflow), workspace.servers_file)


_MLFLOW_SETTINGS = {
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",  # a list of language models, fetched from the internet
}
_PREFECT_COMMAND = ["-m", "uvicorn", "--factory", APP, "--log-level=warning", "--fd"]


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

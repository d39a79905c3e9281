"""A team's machines, on loopback: the Prefect and MLflow servers, a Dask scheduler and two workers."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from benchmarks.commands import HALOGRAPH

MARK = "HALOGRAPH_SOAK"  # in the environment of all that we start, and so of all that those start
WORKERS = ("w0", "w1")
JOB = {
    "name": "soak",
    "data": {"edges": {"path": "edges.parquet"}, "nodes": {"path": "nodes.parquet"}, "max_shrink": 0.2},
    "mapping": {"strategy": "equal"},  # `auto` would rightly give so small a graph to one worker
    "model": {"type": "sage", "hidden": 16, "dropout": 0.1},
    "train": {"epochs": 40, "lr": 0.02, "checkpoint_seconds": 0},
    "predict": {"path": "latest.parquet"},
}


def wait_until(condition: Callable[[], object], seconds: float, step: float = 0.2) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(step)
    return True


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder, self.workspace, self.temporary = folder, folder / "workspace", folder / "tmp"
        self.urls: dict[str, str] = {}
        self._mark = uuid.uuid4().hex
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]

    def __enter__(self) -> Self:
        for folder in (self.temporary, self.folder / "output"):
            folder.mkdir(parents=True)
        try:
            self.revive()
            announced = self.workspace / "servers.json"
            if not wait_until(announced.exists, 300):
                sys.exit(f"The servers did not start:\n{self.output('ui')}")
        except BaseException:
            self.stop()
            raise
        self.urls = json.loads(announced.read_text())
        site = {"workspace": "workspace", "scheduler": self._scheduler, "workers": len(WORKERS)}
        (self.folder / "site.yaml").write_text(json.dumps(site | {"tracking_uri": self.urls["mlflow"]}))
        (self.folder / "job.yaml").write_text(json.dumps(JOB))
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def revive(self) -> None:
        """Start each service that is not running, as a service manager would."""
        dask = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--no-dashboard"]
        worker = [HALOGRAPH, "worker", self._scheduler, "--host", "127.0.0.1", "--device", "cpu", "--threads", "1"]
        commands = {
            "ui": [HALOGRAPH, "ui", "--workspace", "workspace", "--prefect-port", "0", "--mlflow-port", "0"],
            "scheduler": [*dask, "--port", str(self._port), "--dashboard-address", "127.0.0.1:0"],
            **{name: [*worker, "--name", name] for name in WORKERS},
        }
        for name, command in commands.items():
            if name not in self._services or self._services[name].poll() is not None:
                self._services[name] = self.start(name, command)

    def dead_services(self) -> list[str]:
        return [name for name, service in self._services.items() if service.poll() is not None]

    def kill(self, service: str) -> None:
        self._services[service].kill()
        self._services[service].wait()

    def start(self, name: str, command: list[str]) -> subprocess.Popen[bytes]:
        env = {key: value for key, value in os.environ.items() if key not in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL")}
        env |= {MARK: f"{self._mark} {name}", "TMPDIR": str(self.temporary)}
        with (self.folder / "output" / f"{name}.log").open("ab") as log:
            return subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)

    def output(self, name: str) -> str:
        return (self.folder / "output" / f"{name}.log").read_text(errors="replace")

    def processes(self, started_by: str = "", running: str = "") -> list[psutil.Process]:
        """Ours only: those that descend from a command whose name starts so, and have `running` in their arguments."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get(MARK, "").startswith(f"{self._mark} {started_by}")
                if ours and running in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def ranks(self) -> list[psutil.Process]:
        return self.processes(running="halograph.trainer.rank")

    def stop(self) -> list[str]:
        """Ask each service to stop. Returns the commands of the processes that then had to be killed."""
        for service in reversed(self._services.values()):
            service.terminate()
        wait_until(lambda: len(self.dead_services()) == len(self._services) and not self.processes(), 60)
        left = []
        for process in self.processes():
            with suppress(psutil.Error):
                left.append(" ".join(process.cmdline()))
                process.kill()
        return left

    @property
    def _scheduler(self) -> str:
        return f"tcp://127.0.0.1:{self._port}"

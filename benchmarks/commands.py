"""Runs the `halograph` command as a user would."""

import compileall
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HALOGRAPH = str(Path(sys.executable).with_name("halograph"))
SOURCES = ("flows", "tasks", "trainer", "storage", "kernels")


def compile_sources() -> None:
    """As pip does for a plain install. An editable one under PYTHONDONTWRITEBYTECODE would compile them in each run."""
    for name in SOURCES:
        compileall.compile_dir(Path(__file__).parents[1] / name, quiet=1)


def halograph(*arguments: str, folder: str | Path, program: str | Path = HALOGRAPH) -> str:
    """What the command prints. If it fails, the benchmark ends with its message."""
    done = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


@contextmanager
def servers_up(folder: str | Path, program: str | Path = HALOGRAPH) -> Iterator[None]:
    """Within this, runs in `folder` report to Prefect and MLflow servers of the benchmark's own."""
    for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
        os.environ.pop(name, None)
    command = [program, "ui", "--prefect-port", "0", "--mlflow-port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as servers:
        try:
            if not (servers.stdout and servers.stdout.readline()):
                sys.exit("The servers did not start.")
            yield
        finally:
            servers.terminate()

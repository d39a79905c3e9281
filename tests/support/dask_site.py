"""A Dask scheduler and workers that are started apart from any run, as a team starts its own."""

import sys
from pathlib import Path

from support.services import Service


def dask_scheduler(port, env=None):
    options = "--host", "127.0.0.1", "--port", port, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    return Service("scheduler", *options, program=Path(sys.executable).with_name("dask"), env=env)


def dask_worker(port, name, env=None):
    return Service("worker", f"tcp://127.0.0.1:{port}", "--name", name, "--device", "cpu", "--threads", 1, env=env)

"""A real scheduler that pauses, restarts and goes away. The limits are shortened, and the pause outlasts them all."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from halograph.storage.errors import RunError
from halograph.storage.settings.site import Site
from halograph.tasks.cluster import launcher, scheduler
from halograph.tasks.cluster.connection import open_cluster
from halograph.tasks.cluster.gpus import Gpu, Gpus
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.cluster.scheduler import RanksLost
from halograph.tasks.cluster.worker import command_for
from halograph.trainer.requests import CallFunction
from support.cli import wait_until
from support.dask_site import dask_scheduler, dask_worker
from support.servers import free_port
from support.services import Service

pytestmark = pytest.mark.slow

LIMIT_SECONDS = 5
IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": f"{LIMIT_SECONDS}s"}
HOLD = """
import os, time
from pathlib import Path

def hold(arguments, transport):
    Path(arguments["mark"]).touch()
    while Path(arguments["mark"]).exists():
        time.sleep(0.05)
    return {name: os.environ[name] for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    (folder / "holding.py").write_text(HOLD)
    site = SimpleNamespace(folder=folder, port=port, address=f"tcp://127.0.0.1:{port}")
    site.scheduler = dask_scheduler(port, IMPATIENT)
    site.settings = Site(workspace=str(folder), scheduler=site.address, workers=1)
    try:
        with dask_worker(port, "a", {**IMPATIENT, "NCCL_SOCKET_IFNAME": "ib0"}) as site.worker:
            yield site
            site.worker.stop(signal.SIGTERM)
    finally:
        site.scheduler.__exit__()


def hold_a_rank(site, cluster, thread, on_event=lambda event: None):
    mark = site.folder / "mark"
    mark.unlink(missing_ok=True)
    ranks = Launcher(cluster, site.folder, 600, (str(site.folder),), on_event)
    held = thread.submit(ranks.run, "hold", CallFunction("holding:hold", {"mark": str(mark)}))
    wait_until(lambda: mark.exists() or held.done())
    return held, mark


def test_a_pause_costs_neither_a_rank_nor_a_task(site, monkeypatch):
    monkeypatch.setattr(scheduler, "ANSWER_SECONDS", LIMIT_SECONDS)
    monkeypatch.setattr(launcher, "PAUSE_SECONDS", LIMIT_SECONDS)
    lifeline = "import halograph.tasks.cluster.supervisor as s; s.LIFELINE_SECONDS = {}".format
    events = []
    with open_cluster(site.settings, site.folder) as cluster, ThreadPoolExecutor(1) as thread:
        [member] = cluster.members
        cluster.pool.submit(exec, lifeline(LIMIT_SECONDS)).result()
        held, mark = hold_a_rank(site, cluster, thread, events.append)
        site.scheduler.process.send_signal(signal.SIGSTOP)
        task = cluster.pool.submit(abs, -3)
        time.sleep(LIMIT_SECONDS + 3)
        site.scheduler.process.send_signal(signal.SIGCONT)
        mark.unlink()
        assert held.result(60) == [{"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "lo"}]
        assert task.result(60) == 3 and cluster.addresses() == [member.address]
    assert [event["message"].partition(". ")[0] for event in events] == [
        f"The Dask scheduler at {site.address} stopped answering"
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_is_named_and_the_worker_comes_back(site, number):
    with open_cluster(site.settings, site.folder) as cluster:
        task = cluster.pool.submit(time.sleep, 3)
        site.scheduler.process.send_signal(number)
        with pytest.raises(RanksLost, match=f"The Dask scheduler at {site.address} has stopped or restarted"):
            task.result(60)
        site.scheduler.process.wait(60)
        site.scheduler = dask_scheduler(site.port, IMPATIENT)
        cluster.survey()
        assert [member.name for member in cluster.members] == ["a"]
        assert cluster.pool.submit(abs, -3).result(60) == 3
    assert "waits to rejoin" in site.worker.output


def test_a_scheduler_that_stays_silent_is_named_and_not_waited_for_again(site, monkeypatch):
    with open_cluster(site.settings, site.folder) as cluster:
        monkeypatch.setattr(scheduler, "SCHEDULER_SECONDS", 2)
        site.scheduler.process.send_signal(signal.SIGSTOP)
        with pytest.raises(RunError, match=f"scheduler at {site.address} has not answered for 2 s") as raised:
            cluster.pool.submit(abs, -3).result(60)
        site.scheduler.process.send_signal(signal.SIGCONT)
    assert not isinstance(raised.value, RanksLost)


def test_one_command_serves_each_gpu(site):
    """Until a rank starts, nothing touches the cards, so these need not exist."""
    cards = [Gpu(f"cuda:{number}", "A100", f"GPU-{number}", 40 << 30) for number in range(2)]
    command = command_for(site.address, Gpus(tuple(cards)), name="g", device="all")
    with Service(*command, program=sys.executable) as workers:
        with open_cluster(Site(**asdict(site.settings) | {"workers": 3}), site.folder) as cluster:
            cluster.check()
            found = [(member.name, member.worker.gpu, member.gpu_bytes) for member in cluster.members]
        assert found == [("a", None, None), ("g-cuda0", "GPU-0", 40 << 30), ("g-cuda1", "GPU-1", 40 << 30)]
        workers.stop(signal.SIGTERM)

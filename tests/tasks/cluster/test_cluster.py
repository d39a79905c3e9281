"""What is checked of the workers before a run."""

import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from halograph.storage.errors import InputError, RunError
from halograph.storage.profile import Worker
from halograph.storage.settings.site import Site
from halograph.tasks.cluster import hardware
from halograph.tasks.cluster.connection import Cluster, Member, open_cluster
from halograph.tasks.cluster.worker import serve


def member(name, address, device="cpu", versions=None, **changes):
    worker = Worker(name, "box", "a processor", device, 1, {**hardware.versions(), **(versions or {})})
    return replace(Member(worker, f"tcp://{address}:1", 1 << 30, "eth0", True), **changes)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (member("odd", "10.0.0.2", versions={"torch": "1.0"}), "has torch 1.0, not "),
        (member("odd", "127.0.0.1"), "listens on 127.0.0.1, which other machines cannot reach"),
        (member("odd", "10.0.0.2", interface=None), "has no network interface with address 10.0.0.2"),
        (member("odd", "10.0.0.2", shares_workspace=False), "cannot read and write /shared"),
        (member("odd", "10.0.0.2", device="cuda:0"), "shares cuda:0 with fine"),
    ],
)
def test_a_worker_that_cannot_take_part_is_named_with_the_cause(odd, message):
    cluster = Cluster(Mock(), Path("/shared"))
    cluster.members = (member("fine", "10.0.0.1", device="cuda:0"),)
    cluster.check()
    cluster.members += (odd,)
    with pytest.raises(InputError, match=f"Worker odd {message}"):
        cluster.check()


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="has only: cpu"):
        serve("tcp://127.0.0.1:1", device="cuda:99")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "25000 100000"}, 0.25),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "2000", "cpu,cpuacct/a/cpu.cfs_period_us": "4000"},
            0.5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "4000"}, len(os.sched_getaffinity(0))),
    ],
)
def test_cpu_quotas_count(tmp_path, groups, files, cores):
    for name, text in {**files, "groups": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert hardware.usable_cores(tmp_path / "groups", tmp_path) == cores


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_only_and_work_fails_once_its_workers_are_gone(tmp_path):
    import concurrent.futures

    import psutil

    with open_cluster(Site(workspace=str(tmp_path), workers=1), tmp_path) as cluster:
        worker = psutil.Process(cluster.pool.submit(os.getpid).result())
        sockets = [
            s for process in (psutil.Process(), worker) for s in process.net_connections() if s.status == "LISTEN"
        ]
        assert {listener.laddr.ip for listener in sockets} == {"127.0.0.1"}
        with pytest.raises(concurrent.futures.CancelledError):
            cluster.pool.submit(os._exit, 1).result(timeout=60)
        with pytest.raises(RunError, match="No worker is left"):
            cluster.survey()

"""What is checked of the workers before a run."""

import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from halograph.storage.errors import InputError, RunError
from halograph.storage.profile import Worker
from halograph.storage.settings.site import Site
from halograph.tasks.cluster import hardware, scheduler
from halograph.tasks.cluster.connection import Cluster, Member, open_cluster
from halograph.tasks.cluster.launcher import Launcher
from halograph.tasks.cluster.local import local_machine
from halograph.tasks.cluster.rank_server import defaults_for
from halograph.tasks.cluster.worker import serve
from halograph.trainer.requests import CallFunction


def member(name, address, gpu=None, versions=None, machine="box", **changes):
    device = "cuda:0" if gpu else "cpu"
    worker = Worker(name, machine, "a processor", device, 1, {**hardware.versions(), **(versions or {})}, gpu)
    return replace(Member(worker, f"tcp://{address}:1", 1 << 30, "eth0", True), **changes)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (member("odd", "10.0.0.2", versions={"torch": "1.0"}), "has torch 1.0, not "),
        (member("odd", "127.0.0.1"), "listens on 127.0.0.1, which other machines cannot reach"),
        (member("odd", "10.0.0.2", interface=None), "has no network interface with address 10.0.0.2"),
        (member("odd", "10.0.0.2", shares_workspace=False), "cannot read and write /shared"),
        (member("odd", "10.0.0.2", gpu="GPU-a", machine="container"), "shares GPU-a with fine"),
    ],
)
def test_a_worker_that_cannot_take_part_is_named_with_the_cause(odd, message):
    cluster = Cluster(Mock(), Path("/shared"))
    cluster.members = (member("fine", "10.0.0.1", gpu="GPU-a"),)
    cluster.check()
    cluster.members += (odd,)
    with pytest.raises(InputError, match=f"Worker odd {message}"):
        cluster.check()


def test_workers_that_each_call_their_own_gpu_cuda0_pass_and_those_in_separate_containers_are_warned():
    cluster = Cluster(Mock(), Path("/shared"))
    cluster.members = (member("a", "10.0.0.1", "GPU-a", host_id="1"), member("b", "10.0.0.1", "GPU-b", host_id="1"))
    cluster.members += (member("c", "10.0.0.2", "GPU-c", machine="far", host_id="2"), member("d", "10.0.0.2"))
    cluster.check()
    assert cluster.warnings() == []
    cluster.members += (member("e", "10.0.0.3", "GPU-e", machine="container", host_id="1"),)
    cluster.members += (member("f", "10.0.0.4", gpu_problem="it needs driver 580"),)
    apart, idle = cluster.warnings()
    assert "Worker e is on the same host as a but in another container" in apart and "--device all" in apart
    assert "Worker f runs on the CPU" in idle and "it needs driver 580" in idle


def test_a_rank_keeps_the_sites_own_settings():
    ours = defaults_for("eth1", {"NCCL_SOCKET_IFNAME": ""})
    assert (ours["NCCL_SOCKET_IFNAME"], ours["GLOO_SOCKET_IFNAME"]) == ("=eth1", "eth1")
    assert ours["OMP_WAIT_POLICY"] == "passive"
    site = {"NCCL_SOCKET_IFNAME": "ib", "OMP_WAIT_POLICY": "active"}
    assert set(defaults_for("eth1", site)) == set(ours) - set(site)


@pytest.mark.parametrize(
    ("limits", "shares"),
    [
        ([{"host": 60}] * 3, [20, 20, 20]),  # containers without limits
        ([{"host": 60, "a": 6}, {"host": 60}, {"host": 60, "b": 50}], [6, 27, 27]),
        ([{"host": 60, "job": 20}] * 2 + [{"host": 60}, {"far": 7}], [10, 10, 40, 7]),
    ],
)
def test_workers_share_the_memory_of_their_host_and_of_their_container(limits, shares):
    assert hardware.memory_shares(limits) == shares


def test_containers_on_one_host_share_its_memory_whatever_they_are_called(tmp_path, monkeypatch):
    def limits_in(container):
        monkeypatch.setattr("socket.gethostname", lambda: container)
        return hardware.memory_limits(tmp_path / "no groups", tmp_path)

    assert hardware.memory_shares([limits_in("a"), limits_in("b")]) == [psutil.virtual_memory().total // 2] * 2


def test_a_memory_limit_counts_at_any_depth_and_is_shared_by_the_groups_below_it(tmp_path):
    for name, limit in {"job": "4096", "job/task0": "max", "job/task1": "1024"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
        (tmp_path / name / "groups").write_text(f"0::/{name}\n")
    limits = [hardware.memory_limits(tmp_path / "job" / task / "groups", tmp_path) for task in ("task0", "task1")]
    assert hardware.memory_shares(limits) == [3072, 1024]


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
def test_a_local_cluster_listens_on_loopback_only_and_work_fails_once_its_workers_are_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "REJOIN_SECONDS", 1)

    with open_cluster(Site(workspace=str(tmp_path), workers=1), tmp_path) as cluster:
        worker = psutil.Process(cluster.pool.submit(os.getpid).result())
        sockets = [
            s for process in (psutil.Process(), worker) for s in process.net_connections() if s.status == "LISTEN"
        ]
        assert {listener.laddr.ip for listener in sockets} == {"127.0.0.1"}
        with pytest.raises(RunError, match="Every worker has left"):
            cluster.pool.submit(os._exit, 1).result(timeout=60)
        with pytest.raises(RunError, match="No worker is left"):
            cluster.survey()


WHO = """
import os

def am_i(arguments, transport):
    return {{"parent": os.getppid(), "rank": os.environ["RANK"], "size": transport.size, "code": {!r}}}
"""


@pytest.mark.slow
def test_all_ranks_of_a_machines_clusters_come_from_one_server_and_load_a_users_code_afresh(tmp_path):
    site, answers = Site(workspace=str(tmp_path), workers=2), []
    with local_machine(site) as machine:
        for code in ("old", "newer"):
            (tmp_path / "who.py").write_text(WHO.format(code))
            with open_cluster(site, tmp_path, machine) as cluster:
                answers += Launcher(cluster, tmp_path, 120, (str(tmp_path),)).run("who", CallFunction("who:am_i", {}))
    [server] = {answer.pop("parent") for answer in answers}
    assert answers == [{"rank": rank, "size": 2, "code": code} for code in ("old", "newer") for rank in "01"]
    assert not psutil.pid_exists(server)

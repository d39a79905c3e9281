"""Jobs that are refused before the profile, and a profile that stays within the memory of its workers."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.profile import Worker
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.site import Site
from halograph.tasks.cluster.connection import Member
from halograph.tasks.feasibility import check_backend, check_memory
from halograph.trainer.cost.probes import for_timing_orderings, for_timing_speeds
from halograph.trainer.cost.workload import Workload
from support.jobs import write_job

GB = 10**9


def member(name, memory=16 * GB, gpu_bytes=None):
    worker = Worker(name, "box", "a processor", "cuda:0" if gpu_bytes else "cpu", 1, {})
    return Member(worker, f"tcp://127.0.0.1:{len(name)}", memory, "lo", True, gpu_bytes=gpu_bytes)


@pytest.fixture(scope="module")
def job_file(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


HUGE = {"model.hidden": 20000, "model.layers": 3}
SAMPLED = {"train.mode": "sampled"}
CPUS, GPUS = [member("a"), member("b")], [member("a", 512 * GB, gpu_bytes=8 * GB)]
SMALL_DECLARED = Site(profile=DeclaredProfile(workers={"far": {"memory": "2GB"}}))


@pytest.mark.parametrize(
    ("settings", "features", "nodes", "site", "members", "message"),
    [
        (HUGE, 12, 240, Site(memory="1GB"), CPUS, r"needs 12.8 GB .* a, has 1.00 GB.* 20,000 by 20,000: lower model.h"),
        (HUGE, 12, 240, Site(), GPUS, "The model does not fit.* has 8.00 GB"),
        (HUGE, 12, 240, SMALL_DECLARED, CPUS, "The model does not fit.* far, has 2.00 GB"),
        (HUGE, 12, 240, Site(memory={"a": "1GB"}), CPUS, None),  # the plan can leave that one out
        ({"model.hidden": 256}, 10**7, 240, Site(), CPUS, "use fewer than 10,000,000 features"),
        ({"model.hidden": 1000}, 100, 10**7, Site(), CPUS, "hidden rows of its 10,000,000 nodes take 44.0 GB"),
        ({"model.hidden": 1000, **SAMPLED}, 100, 10**7, Site(), CPUS, None),
        (SAMPLED, 1000, 10**7, Site(), CPUS, None),  # its features are mapped from files
        (SAMPLED, 1000, 10**7, Site(), GPUS, None),
    ],
)
def test_only_a_job_that_cannot_fit_is_refused_and_with_the_true_cause(
    job_file, settings, features, nodes, site, members, message
):
    job = load_job(job_file, {"model.type": "gcn", "train.mode": "full", **settings})
    arguments = job, Workload.of(job, features, 3), nodes, site, members
    if message is None:
        return check_memory(*arguments)
    with pytest.raises(InputError, match=message):
        check_memory(*arguments)


def test_a_model_is_timed_narrower_only_where_its_timings_would_not_fit(job_file):
    usual = Workload.of(load_job(job_file, {"model.hidden": 256}), 1433, 7)
    assert for_timing_speeds(usual, 40 << 20, on_gpu=False) == for_timing_speeds(usual, 8 * GB, on_gpu=True) == usual
    assert for_timing_orderings(usual, 16 * GB, 10**6) == usual
    assert for_timing_orderings(usual, 16 * GB, 10**8).model.hidden == 2

    huge = Workload.of(load_job(job_file, {"model.type": "gcn", **HUGE}), 12, 3)
    assert for_timing_speeds(huge, GB, on_gpu=False) == replace(huge, model=replace(huge.model, hidden=5000))


def test_a_dgl_without_cuda_is_refused_for_gpu_workers(job_file, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "dgl", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "dgl").mkdir()
    (tmp_path / "dgl" / "__init__.py").touch()
    job = load_job(job_file, {"train.backend": "dgl"})

    def check(members, library):
        (tmp_path / "dgl" / "libdgl.so").write_bytes(library)
        check_backend(job, SimpleNamespace(members=members, call=lambda _, function, *given: function(*given)))

    check(CPUS, b"malloc")
    check(GPUS, b"malloc cudaMalloc")
    with pytest.raises(InputError, match="worker a trains on cuda:0, and its DGL is built without CUDA"):
        check(GPUS, b"malloc")

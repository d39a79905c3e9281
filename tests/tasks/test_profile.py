"""What the profile stage measures, what it reuses, and how real epochs correct it."""

from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from halograph.storage.profile import Worker
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import ModelSettings
from halograph.storage.settings.site import Site
from halograph.storage.stages import StageStore
from halograph.tasks import profile as stage
from halograph.tasks.cluster.connection import Member
from halograph.tasks.replan import Misreading, with_slowness
from halograph.trainer.cost.workload import Workload

JOINED = Site(scheduler="tcp://127.0.0.1:1")  # never connected to


def member(name, host_id="", threads=1, gpu_bytes=None):
    worker = Worker(name, "machine", "processor", "cuda:0" if gpu_bytes else "cpu", threads, {})
    return Member(worker, f"tcp://127.0.0.1:{ord(name[-1])}", 8 << 30, "lo", True, host_id, gpu_bytes)


class Ranks:
    """Stands in for the launcher, and keeps the requests."""

    def __init__(self, *members):
        answers = {stage.quick_check: 1.0, stage.processors: (2.0, {0, 1})}
        self.cluster = SimpleNamespace(members=members, call=lambda address, function: answers[function])
        self.requests, self.rate = [], "1Gbit"

    def run(self, purpose, request):
        self.requests.append(request)
        workers = {each.name: {} for each in self.cluster.members}
        found = asdict(DeclaredProfile(workers=workers, links={"default": {"rate": self.rate}}).cluster())
        links = {name: found[name] for name in ("links", "shared")} if request.links else {}
        speed = {name: found["workers"][0][name] for name in stage.SPEEDS}
        return [{"speed": speed, "gpu_bytes": each.gpu_bytes, **links} for each in self.cluster.members]


@pytest.fixture
def store(tmp_path):
    with StageStore(tmp_path) as opened:
        yield opened


def measure(store, ranks, hidden=16, site=JOINED):
    workload = Workload(ModelSettings(hidden=hidden), 16, 4, "float32", "native")
    orderings = SimpleNamespace(manifest={"seconds": {"none": 0.0}})
    return stage.profile(SimpleNamespace(reorder="auto", mode="full"), workload, site, None, orderings, store, ranks)


def test_a_lone_cpu_worker_is_not_timed_but_keeps_its_memory_and_a_lone_gpu_is_timed(store):
    ranks = Ranks(member("a"))
    first, capped = measure(store, ranks), measure(store, ranks, 32, Site(memory="1GB"))
    assert (first.source, ranks.requests) == ("assumed", [])
    assert [each.cluster.workers[0].memory_bytes for each in (first, capped)] == [8 << 30, 10**9]
    assert measure(store, Ranks(member("a", gpu_bytes=4 << 30))).cluster.workers[0].memory_bytes == 4 << 30


def test_a_new_model_has_its_speeds_timed_and_takes_the_links_as_they_were(store):
    ranks = Ranks(member("a"), member("b"))
    first = measure(store, ranks)
    wider, again = measure(store, ranks, 32), measure(store, ranks)
    assert [request.links for request in ranks.requests] == [True, False]
    assert wider.cluster.links == first.cluster.links != ()
    assert (wider.reused, again.reused) == (False, True)


def test_links_that_are_measured_anew_reach_every_model(store):
    ranks = Ranks(member("a"), member("b"))
    measure(store, ranks, 32)
    ranks.rate = "100Mbit"
    measure(store, ranks, site=replace(JOINED, profile_days=0))
    assert measure(store, ranks, 32).cluster.links[0].bytes_per_second == 100e6 / 8


def test_a_correction_stands_for_later_runs_and_near_equals_become_equal(store):
    ranks = Ranks(member("a"), member("b"), member("c"))
    first = measure(store, ranks)
    corrected = stage.store_correction(first, with_slowness(first.cluster, {"a": 2.0, "b": 1.0, "c": 1.1}), store)
    later = measure(store, ranks)
    assert later.cluster == corrected.cluster and later.speeds.are_corrected and len(ranks.requests) == 1
    a, b, c = (worker.dense_speed for worker in later.cluster.workers)
    assert b == c and a == first.cluster.workers[0].dense_speed / 2
    stage.undo_correction(first, store)
    undone = measure(store, ranks)
    assert undone.cluster == first.cluster and not undone.speeds.are_corrected and len(ranks.requests) == 1


@pytest.mark.parametrize(
    ("hosts", "threads", "usable", "distinct"),
    [("xxxx", 1, 0.4, 4), ("xxxx", 1, 2.0, 1), ("xxyz", 1, 2.0, 4), ("xxyz", 2, 2.0, 3)],
)
def test_only_workers_that_compete_for_cores_take_turns(hosts, threads, usable, distinct):
    members = [member(name, host, threads) for name, host in zip("abcd", hosts, strict=True)]
    assert len(set(stage.rivals_for_cores(members, [(usable, {0, 1})] * 4))) == distinct


def epochs(*busy, seconds=None):
    ranks = {"compute_seconds": [0.75 * each for each in busy], "sample_seconds": [0.25 * each for each in busy]}
    return [{"seconds": seconds or max(busy), "ranks": ranks}] * 5


def test_a_worker_that_was_overestimated_is_found():
    found = Misreading.found_in(epochs(1.5, 1, 1), {"a": 1, "b": 1, "c": 1})
    assert found.slowness == {"a": 1.5, "b": 1, "c": 1}
    assert found.gain_seconds == pytest.approx(1.5 - 3.5 / 3)
    assert "worker a takes 1.5 times as long" in str(found)


@pytest.mark.parametrize(
    "seen",
    [
        epochs(3, 3, 3),  # all are slower alike
        epochs(1.2, 1, 1),
        epochs(1.5, 1, 1, seconds=10),  # the links are the bottleneck
        epochs(1, 1, 1)[:3] + epochs(9, 1, 1)[:2],  # a passing disturbance
    ],
)
def test_a_plan_that_another_would_not_beat_stands(seen):
    assert Misreading.found_in(seen, {"a": 1, "b": 1, "c": 1}) is None

"""Plans for declared clusters: who takes part, with what share, on which routes, and when a plan is reused."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.mapping import Mapping
from halograph.storage.settings.data import DataSettings, EdgeSettings
from halograph.storage.settings.job import CacheSettings, Job, MappingSettings, ModelSettings, TrainSettings
from halograph.tasks.map import stage
from halograph.tasks.map.adjacency import undirected
from halograph.tasks.map.estimator import Estimator
from halograph.tasks.map.search import search
from halograph.tasks.map.stage import EQUAL_GAIN, check_fit, place
from halograph.trainer.cost.memory import MemoryModel
from halograph.trainer.cost.workload import CompactRow, Workload
from support.clusters import declared, two_sites
from support.memory_graph import MemoryGraph, awkward_graphs, planted

JOB = Job(name="job", data=DataSettings(edges=EdgeSettings(path="e")), model=ModelSettings(type="sage", layers=3))
SAMPLED = replace(JOB, train=TrainSettings(mode="sampled", batch_size=128, fanouts=(5, 5, 5)))
SLOW = {"dense": 0.5, "sparse": 0.05}  # so that a small graph is worth spreading
NARROW = replace(JOB.model, hidden=16)  # or a slow worker would spend its time on the gradients' sum


@pytest.fixture(scope="module")
def graph():
    community, src, dst = planted(8, 150, noise=0.05)
    return MemoryGraph.of(1200, src, dst, seeds=np.flatnonzero(community < 3))


@pytest.fixture
def plan(graph, store, pool):
    def plan(cluster, job=JOB, graph=graph, **options):
        return place(job, graph, Workload.of(job, 32, 4), cluster, store, pool, **{"keep_all": False, **options})

    return plan


def sizes(placement, among=slice(None)):
    owner = Mapping.open(placement.mapping.folder).owner[among]
    return np.bincount(owner, minlength=len(placement.ranks)) / len(owner)


def test_faster_workers_get_more_and_no_plain_plan_is_better(plan):
    cluster = declared({"fast": {"count": 2, "dense": 1.5, "sparse": 0.15}, "slow": {"count": 2, **SLOW}})
    placement = plan(cluster, replace(JOB, model=NARROW))
    assert placement.ranks == (0, 1, 2, 3)
    np.testing.assert_allclose(sizes(placement), [0.375, 0.375, 0.125, 0.125], atol=0.04)
    rivals = {name: rival.epoch_seconds for name, rival in placement.forecast.rivals.items()}
    assert placement.forecast.epoch_seconds <= min(rivals.values())
    assert rivals["equal"] > 1.5 * placement.forecast.epoch_seconds


def test_a_strong_worker_behind_a_slow_link_is_left_out_unless_all_are_wanted(plan):
    workers = {"near": {"count": 3, "site": "home", **SLOW}, "far": {"site": "away", "dense": 1, "sparse": 0.1}}
    cluster = declared(workers, {"home/away": {"rate": "1Mbit"}})
    assert plan(cluster).ranks == (0, 1, 2)
    assert plan(cluster, keep_all=True).ranks == (0, 1, 2, 3)


def test_memory_caps_force_a_third_worker_in(plan):
    free = plan(two_sites("1Mbit", **SLOW))
    assert len(free.ranks) == 2
    cap = int(0.8 * max(free.forecast.memory_bytes))
    placement = plan(two_sites("1Mbit", memory=f"{cap}B", **SLOW))
    assert placement.forecast.fits and max(placement.forecast.memory_bytes) <= cap
    assert len(placement.ranks) >= 3


def test_a_mapping_is_searched_for_again_if_new_costs_leave_it_no_room(plan, monkeypatch):
    cap = int(0.8 * max(plan(two_sites("1Mbit", **SLOW)).forecast.memory_bytes))
    cluster, peak_bytes = two_sites("1Mbit", memory=f"{cap}B", **SLOW), MemoryModel.peak_bytes
    with monkeypatch.context() as earlier:
        earlier.setattr(stage, "FORECAST_VERSION", stage.FORECAST_VERSION - 1)
        earlier.setattr(MemoryModel, "peak_bytes", lambda *given: tuple(0.7 * x for x in peak_bytes(*given)))
        assert len(plan(cluster).ranks) == 2
    now = plan(cluster)
    assert now.forecast.fits and len(now.ranks) >= 3 and not now.reused
    assert plan(cluster).reused


def test_a_graph_that_cannot_fit_is_refused_with_both_figures(plan):
    cluster = two_sites(memory="500kB")
    with pytest.raises(InputError, match=r"needs [\d.]+ MB in all, and the workers have 2.00 MB: .* has 500.0 kB"):
        check_fit(JOB, plan(cluster), cluster)


def test_migration_halves_the_bytes_on_a_slow_link_and_none_turns_it_off(plan):
    def slow_bytes(migration):
        job = replace(JOB, mapping=MappingSettings(strategy="equal", migration=migration))
        forecast = plan(two_sites("10Mbit"), job).forecast
        traffic = np.add(forecast.row_bytes, forecast.gradient_bytes)
        return traffic[:2, 2:].sum() + traffic[2:, :2].sum(), forecast.routes.techniques()

    (direct, unused), (migrated, used) = slow_bytes("none"), slow_bytes("auto")
    assert unused == [] and "grouped gradient sums" in used
    assert migrated < direct / 2


def test_sampled_mode_shares_out_the_seeds(plan, graph):
    cluster = declared({"fast": {"dense": 1.5, "sparse": 0.15}, "slow": SLOW})
    by_speed = plan(cluster, replace(SAMPLED, mapping=MappingSettings(strategy="proportional")))
    np.testing.assert_allclose(sizes(by_speed, graph.seeds), [0.75, 0.25], atol=0.03)
    # Fewer seeds share fewer neighbours, and some work is the same for any number, so the search gives less than that.
    few_neighbours = replace(SAMPLED.train, batch_size=450, fanouts=(1, 1, 1))  # or any seeds reach all the others
    placement = plan(cluster, replace(SAMPLED, model=NARROW, train=few_neighbours), keep_all=True)
    assert 0 < sizes(placement, graph.seeds)[1] < 0.25
    assert min(placement.forecast.busy_seconds) > 0.9 * max(placement.forecast.busy_seconds)
    assert set(placement.forecast.routes.techniques()) <= {"grouped gradient sums"}


def test_equal_parts_are_left_only_for_more_than_a_misread_worker_would_promise(plan):
    def strategy(speed):
        workers = {"a": {"dense": 0.5 * speed, "sparse": 0.05 * speed}, "b": {"count": 3, **SLOW}}
        return plan(declared(workers), measured=False, techniques=()).strategy

    assert strategy(1.5) == "equal" != strategy(3)


def test_a_sampled_plan_is_priced_on_the_rows_that_its_caches_miss(plan):
    def forecast(size):
        job = replace(SAMPLED, cache=CacheSettings(size=size), mapping=MappingSettings(strategy="equal"))
        return plan(two_sites("1Mbit"), job).forecast

    none, some, whole = map(forecast, ("0%", "10%", "100%"))
    assert none.epoch_seconds > some.epoch_seconds > whole.epoch_seconds
    missed = np.divide(some.row_bytes[0][1:], none.row_bytes[0][1:])
    assert missed[1:].max() < missed[0]  # the far workers spend more of their caches on this one's rows


def test_noise_or_a_learning_rate_keeps_the_mapping_and_a_slowed_worker_does_not(plan):
    def cluster(first):
        return declared({"a": {"dense": first, "sparse": first / 10}, "b": SLOW})

    first = plan(cluster(1.5))
    again = plan(cluster(1.75), replace(JOB, train=TrainSettings(lr=0.5, seed=3)))
    assert again.reused and again.mapping.key == first.mapping.key
    assert again.forecast.rivals["one worker"].epoch_seconds < first.forecast.rivals["one worker"].epoch_seconds
    assert sizes(plan(cluster(0.3)))[0] < 0.5 < sizes(first)[0]


def test_compact_rows_that_change_a_little_keep_the_mapping(graph, store, pool):
    job = replace(SAMPLED, cache=CacheSettings(size="10kB"), mapping=MappingSettings(migration="none"))

    def plan(row, speed):
        workload = replace(Workload.of(job, 2000, 4), compact=(row,))
        cluster = declared({"a": {"dense": speed, "sparse": 0.05}, "b": SLOW})
        return place(job, graph, workload, cluster, store, pool, keep_all=True)

    first, again = plan(CompactRow(120, 0.11), 1.5), plan(CompactRow(131, 0.13), 1.6)
    assert again.reused and again.mapping.key == first.mapping.key
    assert not plan(CompactRow(2000, 0.9), 1.6).reused


@pytest.mark.parametrize("name", awkward_graphs())
@pytest.mark.parametrize("job", [JOB, SAMPLED], ids=["full", "sampled"])
def test_awkward_graphs_get_a_plan(plan, name, job):
    graph = awkward_graphs()[name]
    placement = plan(declared({"a": {"dense": 0.002}, "b": {"count": 2, "dense": 0.001}}), job, graph)
    assert len(sizes(placement)) == len(placement.ranks) == len(placement.forecast.memory_bytes)
    rivals = {name: rival.epoch_seconds for name, rival in placement.forecast.rivals.items()}
    assert 0 < placement.forecast.epoch_seconds <= rivals["equal"]
    assert placement.forecast.epoch_seconds * (1 - EQUAL_GAIN) <= min(rivals.values())  # or equal parts would not stay


@pytest.mark.slow
def test_the_search_comes_near_the_exhaustive_optimum(store, pool, tmp_path):
    """Workers so slow, and links so fast, that the optimum is seldom a single worker. Routes are direct."""
    random, gaps, spread = np.random.default_rng(0), [], 0
    for nodes, size in [(10, 2), (7, 3), (9, 2)] * 3:
        graph = MemoryGraph.of(nodes, *random.integers(nodes, size=(2, 2 * nodes)))
        speeds = random.uniform(1, 4, size).tolist()
        workers = {f"w{r}": {"dense": s / 10, "sparse": s / 1e6, "site": r % 2} for r, s in enumerate(speeds)}
        cluster = declared(workers, {"0/1": {"rate": f"{random.integers(1000, 20000)}kbit"}})
        estimator = Estimator(graph.topology(), graph.keys(), Workload.of(JOB, 32, 4), cluster, techniques=())
        every = (estimator(np.array(owner, np.int32)) for owner in itertools.product(range(size), repeat=nodes))
        optimum = min(every, key=lambda candidate: candidate.estimate.seconds)
        found = search(estimator, undirected(graph, store, pool).open(), [estimator.alone()], tmp_path, keep_all=False)
        gaps.append(found.estimate.seconds / optimum.estimate.seconds - 1)
        spread += len(optimum.ranks) > 1
    print(f"gaps: median {np.median(gaps):.1%}, largest {max(gaps):.1%}; {spread} optima use several workers")
    assert spread >= 7 and min(gaps) >= 0
    assert np.median(gaps) <= 0.1

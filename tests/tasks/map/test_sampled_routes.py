"""Sampled plans: who computes which node, what the cache then ranks, and the price of compact and mapped features."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from halograph.storage.routes import LayerRoutes, Routes
from halograph.storage.settings.data import DataSettings, EdgeSettings
from halograph.storage.settings.job import CacheSettings, Job, MappingSettings, ModelSettings, TrainSettings
from halograph.storage.topology import Topology
from halograph.tasks.cache_needs import first_layer_chances
from halograph.tasks.map.loads import Sampling
from halograph.tasks.map.sampled_loads import SampledLoads
from halograph.tasks.map.stage import place
from halograph.trainer.cost.workload import CompactRow, Workload
from halograph.trainer.full.routing import Router, links_at_owner
from halograph.trainer.sampled.affinity import affinity
from support.clusters import declared, two_sites
from support.memory_graph import MemoryGraph, planted

JOB = Job(
    name="job",
    data=DataSettings(edges=EdgeSettings(path="e")),
    model=ModelSettings(type="sage", layers=3, hidden=32),
    train=TrainSettings(mode="sampled", batch_size=128, fanouts=(5, 5, 5)),
    mapping=MappingSettings(strategy="equal"),
    cache=CacheSettings(size="0%"),
)
GROUPS = (0, 0, 1)
BETWEEN, INSIDE, ONE_WAY = frozenset({(0, 1), (1, 0)}), frozenset({(0, 0)}), frozenset({(1, 0)})
CHOICES = [(frozenset(),) * 2, (BETWEEN | INSIDE,) * 2, (ONE_WAY, INSIDE), (frozenset(), BETWEEN)]


def routes_of(choice):
    return Routes(GROUPS, (*(LayerRoutes(at_owner=links) for links in choice), LayerRoutes()))


def by_definition(topology, owner, seeds, routes):
    """With all neighbours, input layer first: each rank's sources, its targets, and the targets that it asks for."""
    needed, layers = [set(seeds[owner[seeds] == rank].tolist()) for rank in range(3)], []
    for layer in reversed(routes.layers):
        asked = [
            {v for v in mine if owner[v] != rank and (GROUPS[owner[v]], GROUPS[rank]) in layer.at_owner}
            for rank, mine in enumerate(needed)
        ]
        targets = [(needed[r] - asked[r]) | {v for theirs in asked for v in theirs if owner[v] == r} for r in range(3)]
        rows = np.split(topology.sources, topology.offsets[1:-1])
        needed = [mine.union(*(rows[v].tolist() for v in mine)) for mine in targets]
        layers.insert(0, (needed, targets, asked))
    return layers


@pytest.fixture(scope="module")
def small():
    """Each rank owns a third of the nodes, in a row."""
    sources = np.random.default_rng(0).integers(300, size=600, dtype=np.int32)
    return Topology(np.arange(301) * 2, sources), np.arange(300, dtype=np.int32) // 100, np.arange(0, 300, 20)


@pytest.mark.parametrize("choice", CHOICES)
def test_a_step_is_counted_as_the_routes_define_it(small, choice):
    topology, owner, seeds = small
    sampling, routes = Sampling(np.isin(np.arange(300), seeds), (-1,) * 3, 100, 0), routes_of(choice)
    load = SampledLoads(topology, sampling).of(Router(topology, owner, np.arange(300)), 3)(routes)
    expected = by_definition(topology, owner, seeds, routes)

    def by_owner(sets):
        return np.array([np.bincount(owner[list(nodes)], minlength=3) for nodes in sets]).T

    for counts, (sources, targets, asked) in zip(load.layers, expected, strict=True):
        assert counts.sources.tolist() == list(map(len, sources))
        assert counts.targets.tolist() == list(map(len, targets)) == (counts.edges / 2).tolist()
        np.testing.assert_array_equal(0 if counts.shared is None else counts.shared, by_owner(asked))
    np.testing.assert_array_equal(load.fetches.rows, by_owner(expected[0][0]) * (1 - np.eye(3)))


@pytest.mark.parametrize("choice", CHOICES)
def test_the_cache_ranks_the_rows_that_still_cross(small, choice):
    topology, owner, seeds = small
    routes, chance = routes_of(choice), np.isin(np.arange(300), seeds).astype(np.float64)
    for rank, sources in enumerate(by_definition(topology, owner, seeds, routes)[0][0]):
        arguments = chance, (-1,) * 3, np.arange(4) * 100, rank, links_at_owner(routes)
        ranked = set(np.flatnonzero(first_layer_chances(partial(affinity, topology), *arguments)[1] > 1e-6).tolist())
        assert ranked >= sources
        assert ranked == sources or choice in CHOICES[2:]  # where only some ranks ask an owner, any of them might


@pytest.fixture(scope="module")
def graph():
    _, src, dst = planted(8, 150, noise=0.1)
    return MemoryGraph.of(1200, src, dst, seeds=np.arange(0, 1200, 2))


@pytest.fixture
def forecast(graph, store, pool):
    def forecast(cluster, features, job=JOB, compact=()):
        workload = replace(Workload.of(job, features, 4), compact=compact)
        return place(job, graph, workload, cluster, store, pool, keep_all=True, measured=False).forecast

    return forecast


def at_owner(forecast):
    return links_at_owner(forecast.routes)


def test_owners_compute_where_features_are_wide_and_not_where_they_are_narrow(forecast):
    wide, narrow = forecast(two_sites(), 2000), forecast(two_sites(), 2)
    assert at_owner(wide)[0, :2, 2:].all() and not at_owner(wide)[-1].any()
    assert wide.epoch_seconds < 0.6 * wide.rivals["equal"].epoch_seconds
    assert not at_owner(narrow)[:, :2, 2:].any()


def test_a_link_with_a_long_delay_is_left_off_the_critical_path(forecast):
    workers = {site: {"count": 2, "site": site, "dense": 5} for site in ("east", "west")}
    near, far = (
        at_owner(forecast(declared(workers, {"east/west": {"rate": "10Gbit", "latency": delay}}), 2000))
        for delay in ("0.1ms", "50ms")
    )
    assert near[0, 0, 1:].all() and not far[:, :2, 2:].any()


@pytest.mark.parametrize(
    "change", [{"mapping": MappingSettings(migration="none")}, {"cache": CacheSettings(embedding_max_age=5)}]
)
def test_no_owner_computes_for_others_without_migration_or_with_kept_embeddings(forecast, change):
    assert not at_owner(forecast(two_sites(), 2000, replace(JOB, **change))).any()


@pytest.mark.parametrize("mode", ["full", "sampled"])
def test_compact_rows_take_less_memory_and_time_but_a_gpu_multiplies_them_dense(forecast, mode):
    job = replace(JOB, mapping=MappingSettings(strategy="equal", migration="none"))
    job = job if mode == "sampled" else replace(job, train=TrainSettings(mode="full"))
    cpus, gpus = (declared({"w": {"count": 2, "gpu": gpu}}) for gpu in (False, True))
    sparse, unpacked = ((CompactRow(76, share),) for share in (0.02, 1.0))
    dense, compact = forecast(cpus, 4000, job), forecast(cpus, 4000, job, sparse)
    assert max(compact.memory_bytes) < 0.8 * min(dense.memory_bytes)
    assert max(compact.busy_seconds) < 0.5 * min(dense.busy_seconds)
    assert forecast(gpus, 4000, job, sparse) == forecast(gpus, 4000, job, unpacked)
    if mode == "sampled":  # an id of 4 bytes asks for each row
        assert np.sum(compact.row_bytes) == pytest.approx(np.sum(dense.row_bytes) * 80 / 16004, rel=0.01)


def test_features_are_mapped_only_where_no_shares_would_hold_them(forecast):
    job = replace(JOB, train=TrainSettings(mode="sampled", batch_size=4, fanouts=(1, 1, 1)))
    job = replace(job, model=replace(JOB.model, hidden=4), mapping=MappingSettings(migration="none"))

    def workers(first, second):
        return declared({"a": {"memory": first}, "b": {"memory": second}})

    roomy, tight = (forecast(workers(size, size), 20_000, job) for size in ("1GB", "40MB"))
    assert not any(roomy.mapped_bytes) and tight.fits and sum(tight.mapped_bytes) >= 1200 * 80_000
    assert tight.epoch_seconds > roomy.epoch_seconds
    uneven = forecast(workers("1GB", "40MB"), 20_000, job)
    assert uneven.fits and not any(uneven.mapped_bytes)

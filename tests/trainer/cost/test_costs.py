"""The resource tree, the fit of a worker's speeds, and the cost model's time and memory."""

from dataclasses import replace

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.profile import ClusterProfile, Link
from halograph.storage.settings.job import ModelSettings
from halograph.tasks.map.stage import place
from halograph.tasks.profile import DRIFT, evened, is_near
from halograph.trainer.cost.costs import CostModel
from halograph.trainer.cost.resource_tree import resource_tree
from halograph.trainer.cost.workload import Workload
from halograph.trainer.measure.compute_probe import fit_costs
from halograph.trainer.measure.link_probe import _rounds
from support.clusters import declared, two_sites
from support.jobs import AS_AUTO, assign, write_job
from support.ranks import on_ranks


def noisy(cluster, seed):
    """Shuffled ranks, and links up to 30% off. Also gives each new rank's old one."""
    random = np.random.default_rng(seed)
    old = random.permutation(len(cluster.workers))
    cluster = cluster.subset(old.tolist())
    links = [replace(x, bytes_per_second=x.bytes_per_second * random.uniform(0.7, 1.3)) for x in cluster.links]
    return ClusterProfile(cluster.workers, tuple(links)), old


@pytest.mark.parametrize("seed", range(5))
def test_planted_sites_and_racks_are_found_through_noise(seed):
    workers = {name: {"count": 3, "site": name} for name in "abc"}
    cluster, old = noisy(declared(workers, {"default": {"rate": "100Mbit"}, "a/b": {"rate": "1Gbit"}} | FAST), seed)
    coarse, fine = (np.array(groups)[np.argsort(old)] for groups in resource_tree(cluster).sites())
    assert len(set(coarse[:6])) == len(set(coarse[6:])) == 1 and coarse[0] != coarse[6]
    assert [len(set(rack)) for rack in fine.reshape(3, 3)] == [1, 1, 1] and len(set(fine)) == 3


FAST = {name: {"rate": "10Gbit"} for name in "abc"}


def test_like_links_give_a_flat_tree_that_only_speed_divides():
    cluster, _ = noisy(declared({"w": {"count": 6}}), 0)
    assert [child.ranks for child in resource_tree(cluster, [1, 0.9] * 3).children] == [(rank,) for rank in range(6)]
    tree = resource_tree(cluster, [1, 0.3] * 3)
    assert [child.ranks for child in tree.children] == [(0, 2, 4), (1, 3, 5)]
    assert tree.sites() == []


def test_pairs_share_an_uplink_but_its_two_directions_do_not():
    workload = Workload(ModelSettings(), 8, 2, "float32", "native")
    traffic = np.zeros((4, 4))
    traffic[0, 2] = traffic[1, 3] = traffic[2, 0] = 12.5e6
    cluster = two_sites()
    np.testing.assert_allclose(CostModel(workload, cluster).wire_seconds(traffic), 2, rtol=1e-3)
    np.testing.assert_allclose(CostModel(workload, replace(cluster, shared=())).wire_seconds(traffic), 1, rtol=1e-3)


def test_the_fit_recovers_costs_and_gives_no_negative_one():
    sizes = np.array([[1, 4, 1], [64, 128, 1], [32, 3072, 1], [32, 512, 1]])
    np.testing.assert_allclose(fit_costs(sizes, sizes @ [3, 0.1, 7]), [3, 0.1, 7])
    assert fit_costs(sizes, sizes @ [3, -0.01, 7])[1] == 0


def test_noise_between_like_workers_is_evened_and_a_real_difference_is_not():
    cluster = declared({name: {"dense": speed} for name, speed in zip("abcd", (100, 85, 30, 95), strict=True)})
    speeds = [worker.dense_speed / 1e9 for worker in evened(cluster, ["x", "x", "x", "y"]).workers]
    assert speeds == [92.5, 92.5, 30, 95]


def test_a_profile_stands_while_the_quick_check_is_near_what_it_was_before_and_after():
    assert [is_near(seconds, [1.0, 1.3], DRIFT) for seconds in (0.8, 0.85, 1.55, 1.6)] == [False, True, True, False]


@pytest.mark.parametrize("size", [3, 9, 16])
def test_each_pair_is_timed_once_and_no_rank_twice_at_a_time(size):
    rounds = _rounds(size)
    assert len({pair for pairs in rounds for pair in pairs}) == sum(map(len, rounds)) == size * (size - 1) // 2
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)


def test_a_subset_keeps_its_links():
    subset = two_sites().subset([1, 3])
    assert subset.links == (Link(0, 1, 1e-4, 12.5e6),)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "sampled"])
@pytest.mark.parametrize("model", ["gcn", "sage", "sage-max", "gin", "gat", "transformer", "sage+", "gat+"])
def test_predicted_memory_covers_the_measured_peak(tmp_path, store_and_pool, mode, model):
    from benchmarks.clusters.ranks import peak_tensor_bytes

    kind, _, aggr = model.rstrip("+").partition("-")
    # A sampled plan counts some MB that the profiler cannot see, as they are NumPy's. Wide rows dwarf them.
    hidden = 256 if mode == "sampled" else 64
    settings = {"type": kind, "aggr": aggr or None, "layers": 3, "hidden": hidden} | (AS_AUTO if "+" in model else {})
    train, more = {"mode": mode, "batch_size": 512}, {"mapping": {"strategy": "equal"}, "cache": {"size": "0%"}}
    file = write_job(tmp_path, nodes=3000, model=settings, train=train, **more)
    job, assignment = load_job(file), assign(file, 2)
    cluster = declared({"w": {"count": 2}}, {"default": {"rate": "100Mbit"}})
    graph, workload = StoredGraph.open(assignment.graph), Workload.of(job, 12, 3)
    forecast = place(job, graph, workload, cluster, *store_and_pool, keep_all=True).forecast
    peaks = on_ranks(2, lambda transport: peak_tensor_bytes(replace(assignment, routes=forecast.routes), transport))
    ratios = np.array(peaks) / forecast.memory_bytes
    assert (ratios > 0.5).all() and (ratios <= 1).all(), ratios


@pytest.fixture
def store_and_pool(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    from halograph.storage.stages import StageStore

    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(2) as pool:
        yield store, pool

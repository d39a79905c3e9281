import dataclasses

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.mapping import Mapping
from halograph.storage.stages import StageStore
from halograph.tasks.map import limits
from halograph.tasks.map.shares import map_nodes
from halograph.trainer.objectives.node_classification import NodeClassification
from support.memory_graph import MemoryGraph, awkward_graphs, planted

GRAPHS = awkward_graphs()
COMMUNITY, SRC, DST = planted(24, 100)
# All seeds are in two communities of 24, which a partitioner that counts only nodes keeps on one or two workers.
PLANTED = MemoryGraph.of(2400, SRC, DST, seeds=np.flatnonzero(COMMUNITY < 2))


def run(graph, speeds, strategy, store, pool, seeds=False, prefix="w"):
    shares = {f"{prefix}{rank}": speed for rank, speed in enumerate(speeds)}
    return map_nodes(graph, shares, strategy, store, pool, balance=NodeClassification if seeds else None)


def owners(*arguments, **options):
    return Mapping.open(run(*arguments, **options).folder).owner


@pytest.mark.parametrize("strategy", ["equal", "random"])
@pytest.mark.parametrize("seeds", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_graphs_get_balanced_parts(name, seeds, strategy, store, pool):
    graph = GRAPHS[name]
    owner = owners(graph, [1, 2, 3, 4], strategy, store, pool, seeds)
    sizes = np.bincount(owner, minlength=4)
    assert owner.dtype == np.int32 and len(owner) == graph.num_nodes and len(sizes) == 4
    assert np.count_nonzero(sizes) == min(4, graph.num_nodes)
    assert np.abs(sizes - graph.num_nodes / 4).max() < 1 + (0.1 if seeds else 0.03) * graph.num_nodes / 4
    if seeds:
        assert np.ptp(np.bincount(owner[graph.seeds], minlength=4)) <= 1


def test_one_worker_owns_everything(store, pool):
    mapping = Mapping.open(run(PLANTED, [7], "proportional", store, pool, seeds=True).folder)
    assert mapping.shares == (1.0,)
    assert mapping.owner.tolist() == [0] * 2400


@pytest.mark.parametrize(
    ("strategy", "sizes", "least_cut", "most_cut"),
    [("equal", [800] * 3, 0, 0.02), ("proportional", [300, 600, 1500], 0, 0.02), ("random", [800] * 3, 0.6, 0.7)],
)
def test_sizes_and_cut(strategy, sizes, least_cut, most_cut, store, pool):
    owner = owners(PLANTED, [1, 2, 5], strategy, store, pool)
    np.testing.assert_allclose(np.bincount(owner), sizes, rtol=0.03)
    assert least_cut < PLANTED.cut_share(owner) < most_cut


def test_a_very_slow_worker_still_gets_a_node(store, pool):
    assert np.bincount(owners(GRAPHS["star"], [1e-9, 1], "proportional", store, pool)).tolist() == [1, 200]


def test_clustered_seeds_follow_speed_and_keep_their_neighbours(store, pool):
    community, src, dst = planted(64, 40)
    # Eight communities hold the seeds and are tied together, so that METIS alone gives them all to one worker.
    seeds = np.flatnonzero(community < 8)
    ties = np.random.default_rng(0).choice(seeds, (2, 200))
    graph = MemoryGraph.of(2560, np.append(src, ties[0]), np.append(dst, ties[1]), seeds=seeds)
    assert np.bincount(owners(graph, [1, 3], "proportional", store, pool)[seeds]).max() > 0.95 * len(seeds)
    owner = owners(graph, [1, 3], "proportional", store, pool, seeds=True)
    np.testing.assert_allclose(np.bincount(owner[seeds]), [80, 240], rtol=0.03)
    np.testing.assert_allclose(np.bincount(owner), [640, 1920], rtol=0.1)
    into_seeds = graph.seeds[graph.dst]
    assert np.mean(owner[graph.src[into_seeds]] != owner[graph.dst[into_seeds]]) < 0.06


@pytest.mark.parametrize("strategy", ["equal", "random"])
def test_the_same_input_gives_the_same_owners(strategy, store, pool, tmp_path):
    with StageStore(tmp_path / "other") as other:
        first, second = (owners(PLANTED, [1, 1, 1], strategy, place, pool, seeds=True) for place in (store, other))
    assert np.array_equal(first, second)


def test_what_makes_a_new_mapping(store, pool):
    graph = GRAPHS["star"]
    relabelled = dataclasses.replace(graph, seeds=~graph.seeds, features=graph.features + 1)
    assert set(run(graph, [1, 3], "proportional", store, pool).manifest["files"]) == {"owner.npy"}
    assert run(relabelled, [0.1, 0.3], "proportional", store, pool, prefix="host").reused
    assert not run(graph, [3, 1], "proportional", store, pool).reused
    assert not run(graph, [1, 3], "equal", store, pool).reused
    assert run(graph, [5, 1], "equal", store, pool).reused
    assert not run(graph, [1, 3], "random", store, pool).reused
    assert not run(graph, [1, 3], "random", store, pool, seeds=True).reused
    assert not run(relabelled, [1, 3], "random", store, pool, seeds=True).reused


@pytest.mark.parametrize(
    ("speeds", "strategy", "message"),
    [
        ([], "equal", "no worker"),
        ([1, 0], "proportional", "w1 has speed 0"),
        ([float("nan"), 1], "proportional", "w0 has speed nan"),
        ([1], "metis", "mapping.strategy is 'metis'"),
    ],
)
def test_bad_arguments_are_refused(speeds, strategy, message, store, pool):
    with pytest.raises(InputError, match=message):
        run(PLANTED, speeds, strategy, store, pool)


@pytest.mark.parametrize("strategy", ["equal", "random"])
def test_a_graph_beyond_a_workers_memory_is_refused_before_it_is_read(strategy, store, pool, monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 8 * 10**9)
    huge = dataclasses.replace(PLANTED, num_nodes=2 * 10**9)
    with pytest.raises(InputError, match=r"2,000,000,000 nodes .* needs about \d+\.\d GB of memory .* has 8.0 GB"):
        run(huge, [1, 1], strategy, store, pool)

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.settings.job import ORDERINGS
from halograph.tasks import reorder as stage
from halograph.tasks.reorder import candidates, load_order, positions_of, reorder
from support.memory_graph import MemoryGraph, awkward_graphs, planted

GRAPHS = awkward_graphs()


def order_of(graph, method, store, pool):
    return load_order(reorder(graph, [method], store, pool).folder, method)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_ordering_is_a_permutation(name, store, pool):
    graph = GRAPHS[name]
    ordered = reorder(graph, ORDERINGS, store, pool)
    assert set(ordered.manifest["seconds"]) == set(ORDERINGS)
    assert set(ordered.manifest["files"]) == {"degree.npy", "rcm.npy", "community.npy"}
    assert load_order(ordered.folder, "none").tolist() == list(range(graph.num_nodes))
    for method in ORDERINGS:
        order = load_order(ordered.folder, method)
        assert order.dtype == np.int32
        assert sorted(order) == list(range(graph.num_nodes))


def test_degree_puts_the_best_connected_first_in_either_direction(store, pool):
    graph = MemoryGraph.of(5, [3, 3, 3, 0], [0, 1, 2, 1])
    assert order_of(graph, "degree", store, pool).tolist() == [3, 0, 1, 2, 4]


def test_rcm_recovers_the_band_of_a_shuffled_grid(store, pool):
    grid = np.random.default_rng(0).permutation(2000).reshape(200, 10)
    graph = MemoryGraph.of(2000, np.append(grid[:-1], grid[:, :-1]), np.append(grid[1:], grid[:, 1:]))
    position = positions_of(order_of(graph, "rcm", store, pool))
    assert np.abs(position[graph.src] - position[graph.dst]).max() <= 11


def test_community_makes_runs_of_the_planted_communities(store, pool, monkeypatch):
    monkeypatch.setattr(stage, "COMMUNITY_SIZES", (128, 512))
    community, src, dst = planted(30, 100)
    order = order_of(MemoryGraph.of(3000, src, dst), "community", store, pool)
    assert np.count_nonzero(np.diff(community[order])) < 60  # 29 at best, and 2,900 unordered


def test_only_the_topology_and_the_set_of_methods_matter(store, pool):
    graph = GRAPHS["star"]
    reorder(graph, ["rcm", "degree"], store, pool)
    changed = dataclasses.replace(graph, features=graph.features + 1, seeds=~graph.seeds)
    assert reorder(changed, ["none", "degree", "rcm"], store, pool).reused
    assert not reorder(graph, ["rcm"], store, pool).reused
    assert not reorder(GRAPHS["no edges"], ["rcm", "degree"], store, pool).reused


def test_candidates_follow_the_size():
    assert candidates(SimpleNamespace(num_nodes=2_708, num_edges=10_556)) == ("none",)
    assert candidates(SimpleNamespace(num_nodes=325_557, num_edges=5_477_938)) == ORDERINGS


def test_an_unknown_ordering_is_refused(store, pool):
    with pytest.raises(InputError, match=r"'rabbit'.*rcm"):
        reorder(GRAPHS["star"], ["rabbit"], store, pool)

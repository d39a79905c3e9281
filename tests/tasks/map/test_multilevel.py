from collections import Counter
from itertools import product

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from halograph.storage.keys import mix
from halograph.tasks.map import adjacency, coarsen, multilevel
from halograph.tasks.map.adjacency import Adjacency, undirected
from halograph.tasks.map.coarsen import Level
from halograph.tasks.map.metis import metis
from halograph.tasks.map.multilevel import cut
from halograph.tasks.map.quotas import Quotas
from support.memory_graph import awkward_graphs, planted

GRAPHS = awkward_graphs()


def level_of(n, src, dst, seeds=None):
    matrix = sparse.csr_array((np.ones(len(src)), (dst, src)), (n, n))
    matrix = matrix + matrix.T
    loads = np.ones((n, 1)) if seeds is None or not seeds.any() else np.stack([seeds, ~seeds], axis=1)
    return Level(Adjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)), loads.astype(np.int64))


def dense(graph):
    weights = np.ones(graph.num_entries) if graph.weights is None else graph.weights
    return sparse.csr_array((weights, graph.neighbours, graph.offsets), (graph.num_nodes,) * 2).toarray()


def halo_rows(owner, src, dst):
    remote = owner[src] != owner[dst]
    return len(np.unique(src[remote] * 1024 + owner[dst[remote]]))


def assert_within_bounds(level, quotas, owner):
    lows, highs = quotas.bounds()
    held = level.loads_by(owner, len(lows))
    assert held.shape == lows.shape and (lows <= held).all() and (held <= highs).all()


@pytest.mark.parametrize("name", GRAPHS)
def test_the_undirected_form_has_each_neighbour_once(name, store, pool, monkeypatch):
    monkeypatch.setattr(adjacency, "CHUNK_EDGES", 5)
    graph = GRAPHS[name]
    expected = np.zeros((graph.num_nodes,) * 2)
    expected[graph.dst, graph.src] = 1
    edges = undirected(graph, store, pool)
    assert (edges.folder is None) == np.array_equal(expected, expected.T)
    off_diagonal = ~np.eye(graph.num_nodes, dtype=bool)
    assert np.array_equal(dense(edges.open())[off_diagonal], np.maximum(expected, expected.T)[off_diagonal])


def test_contraction_counts_the_edges_between_clusters(tmp_path, monkeypatch):
    monkeypatch.setattr(coarsen, "CHUNK_EDGES", 20)
    graph = GRAPHS["directed with loops and loners"]
    level = level_of(100, graph.src, graph.dst, graph.seeds)
    for depth, limits in enumerate([(1, 3), (4, 12)]):
        cluster = level.clusters(np.array(limits))
        coarse = level.contract(cluster, tmp_path / str(depth))
        member = np.eye(cluster.max() + 1)[cluster]
        expected = member.T @ dense(level.graph) @ member
        np.fill_diagonal(expected, 0)
        assert np.array_equal(dense(coarse.graph), expected)
        assert np.array_equal(coarse.loads, member.T @ level.loads)
        assert (coarse.loads <= limits).all() and coarse.graph.num_nodes < level.graph.num_nodes / 2
        level = coarse


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.integers(1, 120), st.lists(st.floats(1e-3, 1), min_size=1, max_size=9), st.floats(0, 1), st.integers(0, 99))
def test_any_start_is_repaired(n, shares, seed_share, seed):
    generator = np.random.default_rng(seed)
    seeds = generator.random(n) < seed_share
    level = level_of(n, *generator.integers(0, n, (2, seed * n // 20)), seeds)
    quotas = Quotas.of(np.array(shares), n, seeds.sum())
    start = generator.integers(0, 1 + seed % len(shares), n, dtype=np.int32)
    owner = multilevel._refine(level, quotas, start)
    assert_within_bounds(level, quotas, owner)
    assert len(set(owner)) == min(n, len(shares))


def shapes():
    generator, n = np.random.default_rng(0), 20_000
    return {
        "star": (n, np.zeros(n - 1, int), np.arange(1, n)),
        "no edges": (n, np.zeros(0, int), np.zeros(0, int)),
        "no structure": (n, *generator.integers(0, n, (2, 5 * n))),
        "clique": (150, *np.triu_indices(150)),
    }


@pytest.mark.parametrize("name", shapes())
def test_metis_never_gets_more_than_the_direct_size(name, tmp_path, monkeypatch):
    sizes = []

    def watched(graph, *arguments):
        sizes.append(graph.num_entries + 4 * graph.num_nodes)
        return metis(graph, *arguments)

    monkeypatch.setattr(multilevel, "metis", watched)
    level = level_of(*shapes()[name])
    quotas = Quotas.of(np.array([1.0, 2, 3, 4]), level.graph.num_nodes)
    assert_within_bounds(level, quotas, cut(level, quotas, tmp_path, direct_size=3000))
    assert 0 < max(sizes) <= 3000


def coarsened_over_plain(n, src, dst, parts, folder, **options):
    level, shares = level_of(n, src, dst), np.ones(parts)
    ours = cut(level, Quotas.of(shares, n), folder, **options)
    assert (folder / "level-1").exists()
    return halo_rows(ours, src, dst) / halo_rows(metis(level.graph, np.ones(n, np.int64), shares, folder), src, dst)


def test_coarsening_keeps_the_halo_of_planted_communities(tmp_path):
    _, src, dst = planted(48, 250)
    assert coarsened_over_plain(12_000, src, dst, 4, tmp_path, direct_size=10_000) < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("parts", [2, 4, 16])
def test_coarsening_keeps_the_halo_of_cnr_2000(parts, real_data, tmp_path):
    edges = pq.read_table(real_data / "graphs/cnr-2000/edges.parquet")
    src, dst = (edges[name].to_numpy().astype(np.int64) for name in ("src", "dst"))
    assert coarsened_over_plain(325_557, src, dst, parts, tmp_path) < 1.3


def test_quotas_hold_beyond_32_bits():
    targets = Quotas.of(np.array([1.0, 2.0]), 2**31 - 1, 2**30).targets
    assert targets.sum(axis=0).tolist() == [2**30, 2**30 - 1]
    assert np.abs(2 * targets[0] - targets[1]).max() <= 3
    assert adjacency.offsets_of(np.full(3, 2**30, np.int32))[-1] == 3 * 2**30


def many_nodes_and_a_hub():
    """Enough nodes that a row's groups are summed in a hash table, and a row too long for the smallest table."""
    generator, n = np.random.default_rng(0), 6000
    src, dst = generator.integers(0, n, (2, 2 * n))
    dst[:300], dst[300:900] = 0, 1
    return level_of(n, src, dst)


def test_a_sweep_takes_each_node_to_the_cluster_with_room_that_it_has_most_edges_to(monkeypatch):
    monkeypatch.setattr(coarsen, "ROUNDS", 3)
    level, limit = many_nodes_and_a_hub(), 12
    rows = np.split(level.graph.neighbours, level.graph.offsets[1:-1])
    label, sizes = np.arange(len(rows)), np.ones(len(rows), int)
    for sweep, (node, row) in product(range(3), enumerate(rows)):
        own, edges = label[node], Counter(label[row[row != node]].tolist())
        better = np.array([x for x in edges if edges[x] > edges[own] and sizes[x] < limit], np.uint64)
        if len(better):
            draws = mix(mix(np.array([sweep << 32 | node], np.uint64)) + better)
            label[node] = max(zip((edges[x] for x in better.tolist()), draws, better, strict=True))[2]
            sizes[[own, label[node]]] += [-1, 1]
    joined = sizes[label] > 1  # those left alone are gathered afterwards
    found = level.clusters(np.array([limit]))[joined]
    assert len(set(zip(found, label[joined], strict=True))) == len(set(found)) == len(set(label[joined]))
    assert sizes.max() == limit


def test_contraction_into_many_clusters(tmp_path):
    level = many_nodes_and_a_hub()
    fine, cluster = level.graph, np.arange(level.graph.num_nodes, dtype=np.int32) % 5000
    ends = np.repeat(cluster, np.diff(fine.offsets)), cluster[fine.neighbours]
    expected = Counter((a, b) for a, b in zip(*ends, strict=True) if a != b)
    coarse = level.contract(cluster, tmp_path).graph
    pairs = zip(np.repeat(np.arange(5000), np.diff(coarse.offsets)), coarse.neighbours, strict=True)
    assert sorted(zip(pairs, coarse.weights, strict=True)) == sorted(expected.items())


@pytest.mark.parametrize("parts", [256, 257])
def test_refining_keeps_apart_more_parts_than_a_byte_can_name(parts):
    nodes = np.arange(4 * parts)
    level, quotas = level_of(len(nodes), nodes, nodes ^ 1), Quotas.of(np.ones(parts), len(nodes))
    assert_within_bounds(level, quotas, multilevel._refine(level, quotas, np.full(len(nodes), parts - 1, np.int32)))

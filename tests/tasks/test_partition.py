import dataclasses

import numpy as np
import pytest

from halograph.storage import partition as layout
from halograph.storage.errors import InputError
from halograph.storage.mapping import Mapping
from halograph.storage.partition import PartitionedGraph
from halograph.storage.topology import Topology
from halograph.tasks import partition as stage
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.reorder import load_order, reorder
from support.memory_graph import MemoryGraph, awkward_graphs

GRAPHS = awkward_graphs()
DIRECTED = GRAPHS["directed with loops and loners"]


def build(graph, store, pool, workers=4, method="rcm", others=()):
    shares = {f"w{rank}": 1.0 for rank in range(workers)}
    mapped = map_nodes(graph, shares, "random", store, pool)
    ordered = reorder(graph, [method, *others], store, pool)
    return mapped, ordered, partition(graph, mapped, ordered, method, store, pool)


@pytest.fixture(params=[(name, workers) for name in GRAPHS for workers in (1, 4)], ids=str)
def case(request, store, pool, monkeypatch):
    monkeypatch.setattr(stage, "CHUNK_EDGES", 37)
    monkeypatch.setattr(layout, "CHUNK_BYTES", 60)
    graph = GRAPHS[request.param[0]]
    mapped, ordered, written = build(graph, store, pool, request.param[1])
    owner, order = Mapping.open(mapped.folder).owner, load_order(ordered.folder, "rcm")
    return graph, owner, order, PartitionedGraph.open(written.folder)


def test_each_rank_has_its_nodes_in_the_chosen_order_with_their_own_features(case):
    graph, owner, order, parts = case
    assert np.array_equal(parts.keys(), graph.keys()[parts.nodes()])
    for part in range(parts.num_parts):
        nodes = parts.nodes()[parts.bounds[part] : parts.bounds[part + 1]]
        assert nodes.tolist() == [node for node in order if owner[node] == part]
        seen = []
        for rows, raw in parts.feature_chunks(part):
            assert raw.dtype == np.float32 and raw.nbytes <= 60
            assert np.array_equal(raw, graph.features[nodes[rows]])
            seen += rows.tolist()
        assert sorted(seen) == list(range(len(nodes)))


def test_edges_keep_their_weights_and_come_in_key_order(case):
    graph, _, _, parts = case
    topology, keys = parts.topology(), graph.keys()
    assert (topology.weights is not None) == graph.weighted
    for position, node in enumerate(parts.nodes()):
        expected = sorted(np.flatnonzero(graph.dst == node), key=lambda edge: keys[graph.src[edge]])
        row = slice(*topology.offsets[position : position + 2])
        assert np.array_equal(parts.nodes()[topology.sources[row]], graph.src[expected])
        if graph.weighted:
            assert np.array_equal(topology.weights[row], graph.weights[expected])


def test_gcn_degrees_count_exactly_one_loop(case):
    graph, _, _, parts = case
    dense = np.eye(graph.num_nodes)
    dense[graph.dst, graph.src] = graph.weights if graph.weighted else 1
    np.testing.assert_allclose(parts.gcn_degrees(), dense.sum(axis=1)[parts.nodes()], rtol=1e-14)
    if graph.weighted:
        assert np.array_equal(parts.loop_weights(), dense.diagonal()[parts.nodes()])
    else:
        assert parts.loop_weights() is None


def test_quality_equals_a_count_by_sets(case):
    graph, owner, _, parts = case
    edges = list(zip(graph.src, graph.dst, strict=True))
    expected = [
        {
            "nodes": sum(owner == part),
            "edges": sum(owner[dst] == part for _, dst in edges),
            "halo_rows": len({src for src, dst in edges if owner[dst] == part != owner[src]}),
        }
        for part in range(parts.num_parts)
    ]
    assert parts.quality == {
        "parts": expected,
        "halo_rows": sum(part["halo_rows"] for part in expected),
        "edge_cut": pytest.approx(sum(owner[src] != owner[dst] for src, dst in edges) / max(len(edges), 1)),
        "imbalance": pytest.approx(max(part["nodes"] for part in expected) * parts.num_parts / graph.num_nodes),
    }


def test_what_makes_a_new_partition(store, pool):
    build(DIRECTED, store, pool)
    assert build(dataclasses.replace(DIRECTED, seeds=~DIRECTED.seeds), store, pool)[2].reused
    assert build(DIRECTED, store, pool, others=["degree"])[2].reused
    assert not build(DIRECTED, store, pool, method="degree")[2].reused
    assert not build(DIRECTED, store, pool, workers=3)[2].reused
    changed = dataclasses.replace(DIRECTED, features=DIRECTED.features + 1)
    assert [step.reused for step in build(changed, store, pool)] == [True, True, False]


def test_a_failed_piece_leaves_no_stage(store, pool, monkeypatch):
    def read_features(self, piece, rows):
        raise OSError("disk gone")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk gone"):
        patch.setattr(MemoryGraph, "read_features", read_features)
        build(DIRECTED, store, pool)
    assert not build(DIRECTED, store, pool)[2].reused


def test_features_beyond_the_disk_are_refused_with_the_estimate(store, pool, monkeypatch):
    monkeypatch.setattr(MemoryGraph, "raw_width", 10**14)
    with pytest.raises(InputError, match=r"100 nodes .* needs about 40,000,000.0 GB of disk.*halograph gc"):
        build(DIRECTED, store, pool)


@pytest.mark.parametrize("shared_bits", [0, 20, 32, 50])
def test_long_rows_come_in_key_order_however_many_upper_bits_the_keys_share(shared_bits):
    generator, n = np.random.default_rng(0), 3000
    keys = generator.integers(-(2**63), 2**63 - 1, n) >> shared_bits
    rows = [np.sort(generator.choice(n, size, replace=False)) for size in (0, 1, 7, 100, n)]
    sources, offsets = np.concatenate(rows).astype(np.int32), np.cumsum([0, *map(len, rows)])
    stored, positions = Topology(offsets, sources, sources.astype(np.float32)), generator.permutation(n)
    found = stage._permuted(stored, np.arange(5, dtype=np.int32)[::-1], keys >> 32 << 32 | positions, keys)
    expected = np.concatenate([row[np.argsort(keys[row], kind="stable")] for row in rows[::-1]])
    assert np.array_equal(found.sources, positions[expected]) and np.array_equal(found.weights, expected)

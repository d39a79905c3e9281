from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from halograph.storage.schema import ALWAYS, NEVER
from halograph.storage.topology import Topology
from halograph.trainer.sampled.hidden_edges import HiddenEdges
from halograph.trainer.sampled.sampler import ALL_NEIGHBOURS, Sampler
from halograph.trainer.sampled.typed_sampler import TypedSampler, sampler_for

WAYS = pytest.mark.parametrize("neighbours", ["latest", "uniform"])
MASK = 2**64 - 1


@dataclass(frozen=True)
class Edges:
    """A graph as a list of edges. An edge's id names it under any numbering."""

    keys: np.ndarray
    message_keys: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    types: np.ndarray
    moments: np.ndarray | None
    ids: np.ndarray

    def only(self, chosen):
        columns = {name: getattr(self, name) for name in ("src", "dst", "types", "moments", "ids")}
        return replace(self, **{name: values[chosen] for name, values in columns.items() if values is not None})

    def topology(self):
        moments = np.zeros(len(self.ids)) if self.moments is None else self.moments
        rows = self.only(np.lexsort((self.ids, self.keys[self.src], moments, self.types, self.dst)))
        offsets = np.searchsorted(rows.dst, np.arange(len(self.keys) + 1))
        weights = (rows.ids % 7 + 1).astype(np.float32)
        return Topology(
            offsets, rows.src.astype(np.int32), weights, rows.ids, rows.types.astype(np.int16), rows.moments
        )

    def sampler(self, neighbours="latest"):
        return TypedSampler(self.topology(), self.keys, self.message_keys, neighbours)


def random_edges(seed, nodes=30, edges=900, timed=True):
    """With hubs, loops, parallel edges and ties. Type 0 has no times, type 1 some, and type 3 no edges."""
    random = np.random.default_rng(seed)
    src, dst = random.integers(nodes, size=edges), (random.random(edges) ** 3 * (nodes - 2)).astype(int)
    types, moments = random.choice([0, 1, 2, 4], edges), random.integers(-3, 9, edges).astype(float)
    moments[(types == 0) | ((types == 1) & (random.random(edges) < 0.8))] = ALWAYS
    moments[random.random(edges) < 0.03] = NEVER
    keys = random.integers(-(2**63), 2**63 - 1, nodes + 5)
    return Edges(keys[5:], keys[:5], src, dst, types, moments if timed else None, np.arange(edges))


def star(degree, moments):
    zeros = np.zeros(degree, int)
    return Edges(np.arange(degree + 1), np.array([1]), np.arange(degree) + 1, zeros, zeros, moments, np.arange(degree))


def random_targets(seed, graph, count=40):
    random = np.random.default_rng(seed)
    choices = [ALWAYS, NEVER, 2.5, *range(-4, 10)]
    nodes, at = np.divmod(random.choice(len(graph.keys) * len(choices), count, replace=False), len(choices))
    return nodes.astype(np.int32), np.array(choices)[at]


def ids_by_row(block):
    return [row.tolist() for row in np.split(block.ids, block.offsets[1:-1])]


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def specified_row(graph, node, moment, fanout, stream, neighbours):
    """Each sampled edge, as its place in `graph` and the number of visible edges of its type."""
    moments = np.full(len(graph.ids), ALWAYS) if graph.moments is None else graph.moments
    for kind, message_key in enumerate(graph.message_keys.tolist()):
        visible = np.flatnonzero((graph.dst == node) & (graph.types == kind) & (moments < moment))
        visible = sorted(visible, key=lambda edge: (moments[edge], graph.keys[graph.src[edge]], graph.ids[edge]))
        count = len(visible) if fanout == ALL_NEIGHBOURS else min(fanout, len(visible))
        chosen = range(len(visible) - count, len(visible))
        if neighbours == "uniform" or all(moments[visible] == ALWAYS):
            state = mix(stream ^ mix(int(graph.keys[node]) & MASK))
            state = mix(mix(state ^ message_key & MASK) ^ int(np.float64(moment).view(np.uint64)))
            drawn = set()
            for last in chosen:  # Floyd's algorithm
                state = (state + 0x9E3779B97F4A7C15) & MASK
                place = mix(state) * (last + 1) >> 64
                drawn.add(last if place in drawn else place)
            chosen = sorted(drawn)
        yield from ((visible[place], len(visible)) for place in chosen)


def check_block(block, graph, targets, moments, fanout, stream, neighbours):
    assert (block.moments is None) == (moments is None) and (block.edge_moments is None) == (graph.moments is None)
    seen_from = np.full(len(block.nodes), NEVER) if moments is None else block.moments
    assert block.nodes[: block.num_dst].tolist() == targets.tolist()
    assert moments is None or seen_from[: block.num_dst].tolist() == moments.tolist()
    assert len(set(zip(block.nodes, seen_from, strict=True))) == len(block.nodes)
    assert set(block.sources) >= set(range(block.num_dst, len(block.nodes)))
    for row, node in enumerate(targets):
        expected = list(specified_row(graph, node, seen_from[row], fanout, stream, neighbours))
        edges, span = graph.only([edge for edge, _ in expected]), slice(*block.offsets[row : row + 2])
        assert block.ids[span].tolist() == edges.ids.tolist()
        assert block.nodes[block.sources[span]].tolist() == edges.src.tolist()
        assert (seen_from[block.sources[span]] == seen_from[row]).all()
        assert block.types[span].tolist() == edges.types.tolist()
        assert block.weights[span].tolist() == (edges.ids % 7 + 1).tolist()
        assert block.degrees[span].tolist() == [degree for _, degree in expected]
        assert graph.moments is None or block.edge_moments[span].tolist() == edges.moments.tolist()
        visible = (graph.dst == node) & (graph.moments is None or graph.moments < seen_from[row])
        scale = 1 if block.sampling_scale is None else block.sampling_scale[row]
        assert scale == max(visible.sum(), 1) / max(len(expected), 1)


@WAYS
@pytest.mark.parametrize("fanout", [0, 1, 3, 20, ALL_NEIGHBOURS])
def test_a_block_is_as_specified(fanout, neighbours):
    for seed in range(3):
        graph = random_edges(seed)
        sampler, (targets, moments) = graph.sampler(neighbours), random_targets(seed, graph)
        block = sampler.block(targets, fanout, seed, moments)
        check_block(block, graph, targets, moments, fanout, seed, neighbours)
        assert (block.sampling_scale is None) == (fanout == ALL_NEIGHBOURS) or fanout == 20
        targets = np.arange(30)[::-2]
        for each in (graph, random_edges(seed, timed=False)):
            block = each.sampler(neighbours).block(targets, fanout, seed)
            check_block(block, each, targets, None, fanout, seed, neighbours)


@WAYS
@pytest.mark.parametrize("timed", [False, True])
def test_hiding_edges_is_the_same_as_removing_them(timed, neighbours):
    for seed in range(3):
        graph = random_edges(seed, timed=timed)
        first, second = np.random.default_rng(seed).integers(30, size=(2, 150), dtype=np.int32)
        pairs = {frozenset(pair) for pair in zip(first, second, strict=True) if pair[0] != pair[1]}
        gone = np.array([frozenset(pair) in pairs for pair in zip(graph.src, graph.dst, strict=True)])
        topology, rest = graph.topology(), graph.only(~gone)
        hidden = HiddenEdges.between(topology, graph.keys, first, second)
        assert hidden.places.tolist() == np.flatnonzero(gone[topology.ids]).tolist()
        assert hidden.lost_by(np.arange(30)).tolist() == np.bincount(graph.dst, gone * (graph.ids % 7 + 1), 30).tolist()

        sampler = graph.sampler(neighbours).hiding(hidden)
        targets, moments = random_targets(seed, graph) if timed else (np.arange(30), None)
        for fanout in (2, ALL_NEIGHBOURS):
            check_block(sampler.block(targets, fanout, 5, moments), rest, targets, moments, fanout, 5, neighbours)
        assert sampler.in_degrees().tolist() == rest.topology().in_degrees().tolist()
        assert (sampler.visible_degrees(targets, moments) == rest.sampler().visible_degrees(targets, moments)).all()


def test_hiding_tells_apart_nodes_of_two_types_with_one_key_and_may_find_nothing():
    graph = Edges(np.array([1, 7, 7]), np.arange(2), np.array([1, 2]), np.zeros(2), np.arange(2), None, np.arange(2))
    for first, second, places in (([0], [2], [1]), ([1], [2], []), ([], [], [])):
        hidden = HiddenEdges.between(graph.topology(), graph.keys, np.array(first, "i4"), np.array(second, "i4"))
        assert hidden.places.tolist() == places
        assert len(graph.sampler().hiding(hidden).block(np.array([0])).sources) == 2 - len(places)


def test_visible_degrees_count_earlier_edges_from_other_nodes():
    graph = random_edges(0)
    nodes, moments = random_targets(0, graph, 300)
    visible = (graph.dst == nodes[:, None]) & (graph.moments < moments[:, None]) & (graph.src != graph.dst)
    assert graph.sampler().visible_degrees(nodes, moments).tolist() == visible.sum(1).tolist()


@WAYS
def test_what_lies_at_or_after_the_moment_changes_no_hop(neighbours):
    for seed in range(5):
        graph, other = random_edges(seed), random_edges(seed + 100)
        future = graph.moments >= 4
        changed = {
            name: np.where(future, getattr(other, name), getattr(graph, name)) for name in ("src", "dst", "types")
        }
        seeds, moments = np.tile(np.arange(6), 2), np.repeat([4.0, 1.0], 6)
        samples = [
            each.sampler(neighbours).blocks(seeds, [3, 2, 2], 0, seed, moments)
            for each in (graph, graph.only(~future), replace(graph, **changed))
        ]
        for blocks in samples[1:]:
            np.testing.assert_equal([vars(block) for block in blocks], [vars(block) for block in samples[0]])
        assert all((block.edge_moments < block.moments[block.sources]).all() for block in samples[0])


@WAYS
def test_the_numbers_of_nodes_and_types_change_nothing(neighbours):
    graph, random = random_edges(0), np.random.default_rng(1)
    node, kind = random.permutation(30), random.permutation(5)
    keys, message_keys = graph.keys[np.argsort(node)], graph.message_keys[np.argsort(kind)]
    moved = Edges(keys, message_keys, node[graph.src], node[graph.dst], kind[graph.types], graph.moments, graph.ids)
    seeds, moments = random_targets(0, graph)

    def sample(graph, seeds):
        block = graph.sampler(neighbours).blocks(seeds, [3, 2], 0, 0, moments)[0]
        rows = zip(graph.keys[block.nodes], block.moments, ids_by_row(block), strict=False)
        return {(key, moment): sorted(ids) for key, moment, ids in rows}

    assert sample(graph, seeds) == sample(moved, node[seeds])


@WAYS
def test_a_sample_depends_on_neither_its_batch_nor_the_thread_count(neighbours):
    graph = random_edges(0, nodes=6000, edges=150_000)
    sampler, (targets, moments) = graph.sampler(neighbours), random_targets(0, graph, 70_000)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 4):
            torch.set_num_threads(count)
            block = sampler.block(targets, 4, 3, moments)
            results.append([vars(block), sampler.visible_degrees(targets, moments)])
    finally:
        torch.set_num_threads(threads)
    assert len(block.sources) > 2**18  # with 2^16 targets, enough for threads to be used
    np.testing.assert_equal(*results)
    assert ids_by_row(sampler.block(targets[::-97], 4, 3, moments[::-97])) == ids_by_row(block)[::-97]


@pytest.mark.parametrize(("neighbours", "past"), [("uniform", [1, 2, 3, 4, 5]), ("latest", [ALWAYS] * 5)])
def test_every_subset_of_the_visible_edges_is_equally_likely(neighbours, past):
    sampler, draws = star(7, np.array([*past, 1e6, NEVER])).sampler(neighbours), 5000
    by_moment = ids_by_row(sampler.block(np.zeros(draws), 2, 0, 10.0 + np.arange(draws)))
    by_stream = [sampler.block([0], 2, stream, [10.0]).ids for stream in range(draws)]
    for subsets in (by_moment, by_stream):
        counts = np.array(list(Counter(map(tuple, subsets)).values()))
        assert len(counts) == 10
        assert np.abs(counts - draws / 10).max() < 4 * np.sqrt(draws * 0.1 * 0.9)


def test_an_edge_at_the_very_moment_is_not_seen():
    sampler = star(6, np.array([ALWAYS, -1, 0, 0, 1, NEVER])).sampler()
    block = sampler.block(np.zeros(5), 2, 0, np.array([ALWAYS, -1, 0, np.nextafter(0, 1), NEVER]))
    assert ids_by_row(block) == [[], [0], [0, 1], [2, 3], [3, 4]]


@WAYS
@pytest.mark.parametrize("fanout", [5, 300])
def test_a_hub_is_sampled_as_specified(fanout, neighbours):
    graph, targets, moments = star(40_000, np.arange(40_000.0) // 3), np.zeros(4, int), np.array([1, 101, 2e3, 1e9])
    block = graph.sampler(neighbours).block(targets, fanout, 9, moments)
    check_block(block, graph, targets, moments, fanout, 9, neighbours)


def test_a_stored_topology_without_weights_or_ids_gives_the_same_edges(tmp_path):
    graph = random_edges(0)
    replace(graph.topology(), weights=None, ids=None).save(tmp_path)
    schema = SimpleNamespace(message_keys=lambda: graph.message_keys)
    targets, moments = random_targets(0, graph, 300)
    block = sampler_for(Topology.open(tmp_path), graph.keys, schema, "uniform").block(targets, 3, 1, moments)
    expected = graph.sampler("uniform").block(targets, 3, 1, moments)
    np.testing.assert_equal(vars(block), vars(replace(expected, weights=None, ids=None)))


def test_renumbering_a_block_keeps_each_sources_moment():
    graph = random_edges(0)
    sampler, (targets, moments) = graph.sampler(), random_targets(0, graph)
    block, whole = sampler.block(targets, 2, 0, moments), sampler.block(targets, moments=moments)
    for moved in (block.with_sorted_sources(), block.over(whole.nodes, whole.moments)):
        assert (moved.sources != block.sources).any()
        assert (moved.nodes[moved.sources] == block.nodes[block.sources]).all()
        assert (moved.moments[moved.sources] == block.moments[block.sources]).all()
        assert moved.types is block.types and moved.degrees is block.degrees
    with pytest.raises(ValueError, match="need moments too"):
        block.over(whole.nodes)


@pytest.mark.parametrize(("count", "highest"), [(0, 1), (50, 9), (20_000, 5000), (5000, 2**31)])
def test_distinct_nodes_come_in_order_of_first_appearance(count, highest):
    random = np.random.default_rng(0)
    nodes = random.choice(random.integers(highest, size=count), count)
    found, places = TypedSampler.distinct(nodes)
    assert found.tolist() == list(dict.fromkeys(nodes.tolist()))
    assert found[places].tolist() == nodes.tolist()


def test_no_seeds_or_no_edges_give_empty_blocks():
    graph = random_edges(0)
    blocks = graph.sampler().blocks(np.empty(0, np.int32), [2, 2], 0, 0, np.empty(0))
    assert [(len(block.nodes), len(block.moments), len(block.types)) for block in blocks] == [(0, 0, 0)] * 2
    block = graph.only([]).sampler().block([3, 3], 2, 0, [1.0, 2.0])
    assert (block.nodes.tolist(), block.offsets.tolist(), block.sampling_scale) == ([3, 3], [0, 0, 0], None)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"targets": [30]}, IndexError, "between 0 and 29"),
        ({"targets": [-1]}, IndexError, "between 0 and 29"),
        ({"targets": [2**32]}, IndexError, "between 0 and 29"),
        ({"targets": [1], "fanout": -2}, ValueError, "not -2"),
        ({"targets": [1, 2], "moments": [1.0]}, ValueError, "need 2 moments"),
        ({"targets": [1], "moments": [np.nan]}, ValueError, "NaN"),
        ({"targets": [1, 1]}, ValueError, "distinct"),
        ({"targets": [1, 2, 1], "moments": [0.0, 3.0, -0.0]}, ValueError, "distinct"),
    ],
)
def test_bad_arguments_are_refused_and_leave_the_sampler_usable(arguments, error, message):
    graph = random_edges(0)
    sampler = graph.sampler()
    with pytest.raises(error, match=message):
        sampler.block(**arguments)
    np.testing.assert_equal(vars(sampler.block([0, 5])), vars(graph.sampler().block([0, 5])))


def test_a_sampler_refuses_a_graph_or_a_moment_that_it_cannot_honour():
    graph = random_edges(0, timed=False)
    typed, keys, message_keys = graph.topology(), graph.keys, graph.message_keys
    plain = replace(typed, types=None)
    assert type(sampler_for(plain, keys, None)) is Sampler
    for message, attempt in {
        "has no types": lambda: TypedSampler(plain, keys, message_keys),
        "needs the graph's schema": lambda: sampler_for(typed, keys, None),
        "not 'last'": lambda: graph.sampler("last"),
        "a key for each node": lambda: TypedSampler(typed, keys[:-1], message_keys),
        "there is no key": lambda: TypedSampler(typed, keys, message_keys[:-1]).block([0]),
        "have no moments": lambda: graph.sampler().block([0], moments=[1.0]),
        "cannot honour moments": lambda: Sampler(plain, keys).blocks([0], [2], 0, 0, [1.0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()

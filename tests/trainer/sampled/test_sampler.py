import numpy as np
import pytest
import torch

from halograph.storage.topology import Topology
from halograph.trainer.sampled.affinity import affinity, most_valuable
from halograph.trainer.sampled.sampler import Sampler


def random_graph(nodes, mean_degree, seed=0):
    random = np.random.default_rng(seed)
    keys = random.integers(-(2**63), 2**63 - 1, nodes)
    degrees = np.minimum(random.geometric(1 / mean_degree, nodes) - 1, nodes)
    rows = [random.choice(nodes, degree, replace=False) for degree in degrees]
    sources = np.concatenate([row[np.argsort(keys[row])] for row in rows]).astype(np.int32)
    return Topology(np.concatenate([[0], np.cumsum(degrees)]), sources, random.random(len(sources), np.float32)), keys


def neighbours(block):
    rows = np.split(block.nodes[block.sources], block.offsets[1:-1])
    return dict(zip(block.nodes[: block.num_dst].tolist(), (row.tolist() for row in rows), strict=True))


def test_a_block_holds_distinct_true_edges_in_key_order_with_their_weights():
    topology, keys = random_graph(300, 8)
    targets = np.random.default_rng(1).permutation(300)[:100]
    block = Sampler(topology, keys).block(targets, 5, stream=7)
    assert block.nodes[:100].tolist() == targets.tolist()
    assert len(set(block.nodes)) == len(block.nodes)
    for row, (node, chosen) in enumerate(neighbours(block).items()):
        span = slice(*topology.offsets[node : node + 2])
        weight_of = dict(zip(topology.sources[span], topology.weights[span], strict=True))
        assert len(set(chosen)) == len(chosen) == min(5, len(weight_of))
        assert list(keys[chosen]) == sorted(keys[chosen])
        assert block.weights[slice(*block.offsets[row : row + 2])].tolist() == [weight_of[v] for v in chosen]
        assert block.sampling_scale[row] == max(1, len(weight_of) / 5)
    assert neighbours(block.with_sorted_sources()) == neighbours(block)


def test_every_subset_of_neighbours_is_equally_likely():
    topology = Topology(np.array([0, 5, 5, 5, 5, 5]), np.arange(5, dtype=np.int32))
    sampler, draws = Sampler(topology, np.arange(5)), 5000
    subsets = [tuple(neighbours(sampler.block(np.array([0]), 2, stream))[0]) for stream in range(draws)]
    counts = np.array([subsets.count(subset) for subset in set(subsets)])
    assert len(counts) == 10
    assert np.abs(counts - draws / 10).max() < 4 * np.sqrt(draws * 0.1 * 0.9)


def test_a_nodes_sample_depends_on_neither_its_batch_nor_the_thread_count():
    topology, keys = random_graph(6000, 20)
    sampler, threads = Sampler(topology, keys), torch.get_num_threads()
    try:
        torch.set_num_threads(8)
        together = neighbours(sampler.block(np.arange(6000), 10, stream=3))
    finally:
        torch.set_num_threads(threads)
    for node in (0, 17, 5999):
        assert neighbours(sampler.block(np.array([node]), 10, stream=3)) == {node: together[node]}


def test_no_seeds_give_empty_blocks_and_a_wrong_seed_an_error():
    sampler = Sampler(*random_graph(20, 3))
    assert [len(block.nodes) for block in sampler.blocks(np.empty(0, np.int32), [2, 2], 0, 0)] == [0, 0]
    with pytest.raises(IndexError):
        sampler.block(np.array([20]))


def predicted_and_seen(fanouts):
    topology, keys = random_graph(200, 6)
    sampler, random = Sampler(topology, keys), np.random.default_rng(2)
    chance, seen = np.where(np.arange(200) < 60, 0.2, 0), np.zeros(200)
    for step in range(2500):
        seen[sampler.blocks(np.flatnonzero(random.random(200) < chance), fanouts, 0, step)[0].nodes] += 1 / 2500
    return affinity(topology, chance, fanouts), seen


@pytest.mark.parametrize("fanout", [3, -1])
def test_for_one_hop_affinity_is_how_often_the_sampler_needs_a_node(fanout):
    np.testing.assert_allclose(*predicted_and_seen([fanout]), atol=0.04)


def test_for_more_hops_it_ranks_nodes_as_their_frequencies_do():
    """Paths that share an edge are not independent, so the chances themselves are high."""
    predicted, seen = predicted_and_seen([3, 2])
    assert np.corrcoef(predicted, seen)[0, 1] > 0.97
    assert seen[most_valuable(predicted, 40)].sum() > 0.98 * seen[most_valuable(seen, 40)].sum()


def test_among_rows_of_equal_value_the_first_are_taken():
    value = np.random.default_rng(0).integers(4, size=50).astype(np.float32)
    for size in range(np.count_nonzero(value)):
        assert most_valuable(value, size).tolist() == sorted(np.argsort(-value, kind="stable")[:size])


def test_the_most_valuable_rows_include_no_worthless_one():
    value = np.array([0, 0, 0.1, 0, 0.7, 0.3])
    assert [most_valuable(value, size).tolist() for size in (0, 2, 12)] == [[], [4, 5], [2, 4, 5]]

"""The rows that cross, against sets and brute force."""

import itertools

import numpy as np
import pytest

from halograph.storage.routes import EVERY_DEGREE, LayerRoutes, Routes
from halograph.trainer.distributed.reduction import reduction_rounds
from halograph.trainer.full.routing import NO_COPIES, Router
from support.memory_graph import MemoryGraph

SITES, BETWEEN = (0, 0, 1, 1), frozenset([(0, 1), (1, 0)])


def random_case(seed, nodes, edges):
    random = np.random.default_rng(seed)
    graph = MemoryGraph.of(nodes, *random.integers(nodes, size=(2, edges)))
    owner = random.integers(4, size=nodes).astype(np.int32)
    return graph, owner, Router(graph.topology(), owner, graph.keys())


@pytest.mark.parametrize("seed", range(5))
def test_direct_and_relayed_rows_are_the_distinct_remote_sources(seed):
    graph, owner, router = random_case(seed, 60, 200)
    needed = {(owner[u], owner[v], u) for u, v in zip(graph.src, graph.dst, strict=True) if owner[u] != owner[v]}
    direct = router.crossing(SITES, LayerRoutes(), NO_COPIES)
    assert sorted(zip(*direct.cross, strict=True)) == sorted(needed)
    assert direct.far_edges.sum() == np.count_nonzero(owner[graph.src] != owner[graph.dst])

    relayed = router.crossing(SITES, LayerRoutes(relay=BETWEEN), NO_COPIES)
    over_slow = [u for i, j, u in zip(*relayed.cross, strict=True) if SITES[i] != SITES[j]]
    assert sorted(over_slow) == sorted({u for i, j, u in needed if SITES[i] != SITES[j]})
    assert len(relayed.spread.items) == len(needed) - len(relayed.cross.items) > 0


@pytest.mark.parametrize("seed", range(20))
def test_partial_sums_take_as_few_rows_as_any_cover(seed):
    graph, owner, router = random_case(seed, 14, 50)
    site = np.array(SITES)[owner]
    cut = [(u, v) for u, v in zip(graph.src, graph.dst, strict=True) if (site[u], site[v]) == (0, 1)]
    sources = sorted({u for u, _ in cut})
    choices = itertools.chain.from_iterable(itertools.combinations(sources, n) for n in range(len(sources) + 1))
    fewest = min(len(sent) + len({v for u, v in cut if u not in sent}) for sent in choices)
    crossing = router.crossing(SITES, LayerRoutes(BETWEEN, BETWEEN), NO_COPIES)
    assert crossing.cross.counts(4)[:2, 2:].sum() == fewest


def test_recomputing_every_neighbour_holds_two_hops_and_sends_nothing():
    graph, owner, router = random_case(0, 80, 160)
    everywhere = frozenset((link, EVERY_DEGREE) for link in itertools.product((0, 1), repeat=2))
    held, recomputed = router.copies(Routes(SITES, (LayerRoutes(),) * 2, everywhere))
    for rank in range(4):
        one_hop = set(graph.src[owner[graph.dst] == rank])
        two_hops = one_hop | set(graph.src[np.isin(graph.dst, list(one_hop))])
        assert recomputed.of(rank).tolist() == sorted(u for u in one_hop if owner[u] != rank)
        assert held.of(rank).tolist() == sorted(u for u in two_hops if owner[u] != rank)
    assert len(router.crossing(SITES, LayerRoutes(), recomputed).cross.items) == 0


@pytest.mark.parametrize("groups", [(0, 0, 1, 1), (0, 1, 1, 1, 1), (0, 0, 1, 1, 1, 2)])
def test_a_gradient_crosses_between_groups_as_seldom_as_it_can(groups):
    pieces = [piece for step in reduction_rounds(groups, 600) for piece in step.pieces]
    crossing = sum(p.stop - p.start for p in pieces if groups[p.sender] != groups[p.receiver])
    assert crossing == 2 * max(groups) * 600

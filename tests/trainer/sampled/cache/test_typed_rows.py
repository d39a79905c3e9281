"""Rows of unlike widths: each is held, sent and cached as its own bytes, whatever the workers and the policy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halograph.storage.cache_plan import CachePlan, RankCache, TypeCache
from halograph.storage.graph import StoredGraph
from halograph.tasks.cache import Room
from halograph.tasks.cache_types import Ranking
from halograph.trainer.distributed.features import feature_table
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.distributed.type_index import TypeIndex
from halograph.trainer.events import Events
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.sampled.cache.feature_cache import FeatureCache
from halograph.trainer.sampled.cache.policy import CachePolicy
from halograph.trainer.sampled.prefetch import Prefetcher
from halograph.trainer.work import prepare
from support.clusters import two_sites
from support.jobs import account_here, assign, losses
from support.ranks import on_ranks
from support.rehearsing import in_turn
from support.typed_jobs import with_owners
from support.wide_shop import write_wide_shop

WIDTHS = np.array([201, 1, 1, 0, 4])  # item, order, review, tag, user
POLICIES = ("none", "degree", "lru", "affinity", "lookahead", "auto")
LACKING = {"item": 0, "order": 1, "tag": 1}
SAMPLED = {"mode": "sampled", "epochs": 2, "batch_size": 12, "fanouts": [3, 2]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_wide_shop(tmp_path_factory.mktemp("shop"), train=SAMPLED, mapping={"strategy": "random"})


def assert_are_rows_of(features, nodes, part):
    """Against the stored graph, without a partition."""
    graph, seen = part.stored, []
    assert [rows.shape[1] for rows in features.rows] == WIDTHS.tolist() and len(features) == len(nodes)
    for table, transform, rows, places in zip(
        graph.schema.nodes, part.card.node_transforms, features.rows, features.places, strict=True
    ):
        seen += places.tolist()
        stored = part.nodes[nodes[places.numpy()]] - table.start
        assert len(rows) == len(stored) and ((stored >= 0) & (stored < table.count)).all()
        if table.columns:
            raw = np.concatenate([table.read_features(piece) for piece in range(len(table.feature_pieces))])
            np.testing.assert_array_equal(rows.numpy(), transform.bind(table)(raw)[stored])
    assert sorted(seen) == list(range(len(nodes)))


def check_table(transport, assignment):
    part = Part(assignment, transport)
    draw = np.random.default_rng(transport.rank)
    everyone = draw.permutation(len(part.nodes)).astype(np.int32)
    copies = everyone[~part.owns(everyone)][:90]
    table = feature_table(part, part.card, copies)
    assert_are_rows_of(table.held(), np.concatenate([part.owned, copies]), part)
    for span in (slice(7, 40), slice(0, 0), slice(100, 10**6)):
        assert_are_rows_of(table.owned_rows(span), part.owned[span], part)
    for nodes in (everyone, everyone[: 50 * transport.rank], copies):
        assert_are_rows_of(table.fetch(nodes), nodes, part)


def check_steps(transport, assignment):
    """Returns the bytes that it sent, and those that it should have caused without a cache, and its hits."""
    part = Part(assignment, transport)
    batches, cache = Batches(part, assignment.train, 2), FeatureCache.load(part, part.card)
    workload = prepare(assignment, assignment.train, part)[0].workload
    steps, uncached = range(4 * batches.steps_per_epoch), 0
    prefetcher = Prefetcher(part, workload, batches.sample, steps, cache)
    transport.bytes_to[:] = 0
    for step in steps:
        sample, _, features = prefetcher.take(step)
        assert_are_rows_of(features, sample.nodes, part)
        widths = WIDTHS[part.node_types[sample.nodes[~part.owns(sample.nodes)]]]
        uncached += 4 * (widths.sum() + np.count_nonzero(widths)) + 8 * (transport.size - 1)  # rows, ids and counts
    prefetcher.close()
    sent, everyone = transport.bytes_to.sum(), np.arange(len(part.nodes), dtype=np.int32)
    assert_are_rows_of(cache.store.fetch(everyone), everyone, part)
    return sent, uncached, cache.store.tally()["hits"].sum()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_every_way_to_a_row_gives_the_stored_one_and_sends_its_own_bytes(job, workers):
    policies = POLICIES if workers == 3 else ("none", "auto")
    lacking = LACKING if workers > 1 else {}
    assignments = [with_owners(job, workers, {"cache.policy": policy}, lacking) for policy in policies]
    assignments.append(assign(job, workers, room=Room(2500, 1 << 20)))  # in two tiers

    def check(transport):
        check_table(transport, assignments[0])
        return [check_steps(transport, each) for each in assignments]

    by_rank = on_ranks(workers, check) if workers > 1 else [check(Transport(torch.device("cpu"), Events()))]
    (sent, uncached, hits), *cached = np.sum(by_rank, axis=0)
    assert sent == uncached and hits == 0
    for sent, uncached, hits in cached if workers > 1 else ():
        assert 8 * hits <= uncached - sent <= 808 * hits and hits > 0


@pytest.mark.slow
@pytest.mark.parametrize("timed", [False, True])
def test_no_policy_changes_a_bit_of_the_loss(tmp_path, timed):
    job = write_wide_shop(tmp_path, timed=timed, train={**SAMPLED, "precision": "float64", "batch_size": 32})
    alone = account_here(assign(job, 1))
    policies = ("none", "auto") if timed else POLICIES
    assignments = [with_owners(job, 3, {"cache.policy": policy}, LACKING) for policy in policies]
    uncached, *cached = on_ranks(3, in_turn, assignments)[0]
    np.testing.assert_allclose(losses(uncached), losses(alone), rtol=1e-9)
    for account in cached:
        assert losses(account) == losses(uncached) and account.test == uncached.test
        assert np.sum(account.history[1]["row_bytes"]) < np.sum(uncached.history[1]["row_bytes"])


@pytest.mark.slow
def test_the_approximate_caches_serve_a_typed_graph(job):
    """Where the weights stand still and nothing is drawn, a kept row is the one that would be computed."""
    still = {"train.lr": 1e-12, "model.dropout": 0, "train.fanouts": [-1, -1], "data.node_types.tag.embedding": 0}
    settings = [{}, {"cache.lossy_below": "500Mbit"}, {"cache.embedding_max_age": 4}]
    settings += [still, still | settings[2]]
    assignments = [assign(job, 4, changes, cluster=two_sites()) for changes in settings]
    rescoring = replace(assignments[1], train=None)
    exact, rounded, stale, computed, kept, rescored = on_ranks(4, in_turn, [*assignments, rescoring])[0]
    assert rounded.history[0]["row_bytes"][0][2] < 0.7 * exact.history[0]["row_bytes"][0][2]
    assert rounded.val == rescored.val
    assert all(rank.embedding_rows for rank in CachePlan.open(assignments[2].cache).ranks)
    assert losses(rounded) != losses(exact) != losses(stale)
    np.testing.assert_allclose(losses(rounded), losses(exact), rtol=0.05)
    assert losses(stale)[-1] < losses(stale)[0]
    np.testing.assert_allclose(losses(kept), losses(computed), rtol=1e-6)
    assert np.sum(kept.history[-1]["ranks"]["cache_hits"]) < np.sum(computed.history[-1]["ranks"]["cache_hits"])


@pytest.mark.parametrize("size", ["10%", "3kB"])
def test_a_cache_takes_the_bytes_that_it_was_given(job, size):
    assignment = assign(job, 2, {"cache.size": size})
    counts = [table.count for table in StoredGraph.open(assignment.graph).schema.nodes]
    budget = 3000 if size == "3kB" else 0.1 * 4 * WIDTHS @ counts
    for rank in CachePlan.open(assignment.cache).ranks:
        rows = np.array([share.rows for share in rank.types])
        assert budget - 804 < 4 * WIDTHS @ rows <= budget and rows[WIDTHS == 0] == 0
        assert rank.device_elements(201, 8) == WIDTHS @ rows


def test_room_goes_to_the_likeliest_rows_and_narrow_ones_fill_what_a_wide_one_leaves():
    types, widths = np.array([0, 0, 1, 1, 1, 1, 2], np.int16), np.array([100, 2, 0])
    ranking = Ranking(np.array([0.9, 0.5, 0.6, 0.1, 0.2, 0, 1]), types, widths)
    assert [ranking.best(room).tolist() for room in (0, 3, 105, 1000)] == [[], [2], [0, 2, 4], [0, 2, 1, 4, 3]]


def test_each_types_slots_go_to_the_owner_whose_link_has_become_slow():
    bounds, types = np.array([0, 0, 400, 800]), np.tile(np.array([0, 1], np.int16), 400)
    shares = TypeCache(1000, 50, 50), TypeCache(10, 100, 100)
    plan = RankCache(150, 150, 0, (4000,) * 3, (0.0, 2e-7, 1e-7), (0.0, 1e-4, 1e-4), (False,) * 3, types=shares)
    policy = CachePolicy("auto", plan, np.full(800, 0.5, np.float32), bounds, TypeIndex(types, 2, bounds))
    draw, held = np.random.default_rng(0), np.full(150, -1)
    for step in range(30):
        rows = np.flatnonzero(draw.random(800) < 0.5).astype(np.int32)
        policy.announce(rows)
        change = policy.step(rows)
        held[change.slots] = rows[change.missed[change.kept]]
        if step == 9:
            assert (held < 400).all()
        policy.transferred([0, 100.0, 100.0], {1: 0.08, 2: 0.04 if step < 10 else 4.0}, 1000)
    assert (held >= 400).all() and (types[held] == np.repeat([0, 1], [50, 100])).all()
    assert any(decision.startswith("Re-divided") for decision in policy.decisions())

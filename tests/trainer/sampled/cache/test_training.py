"""Caches in real training on several ranks."""

import itertools
import threading
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.cache_plan import CachePlan
from halograph.storage.errors import InputError
from halograph.storage.graph import VAL
from halograph.storage.partition import PartitionedGraph
from halograph.tasks.cache import Room
from halograph.trainer.cost.memory import MOST_ASKED
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.sampled import prefetch
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.sampled.cache.directory import MOST_AHEAD
from halograph.trainer.sampled.cache.embeddings import Ages
from halograph.trainer.sampled.fetcher import FeatureFetcher
from halograph.trainer.work import carry_out, prepare
from support.clusters import two_sites
from support.jobs import assign, losses, write_job
from support.ranks import on_ranks

ROW = 12 * 4
POLICIES = ("degree", "lru", "affinity", "lookahead", "auto")


@pytest.fixture
def job(tmp_path):
    train = {"mode": "sampled", "epochs": 3, "fanouts": [4, 3], "batch_size": 64}
    return write_job(tmp_path, nodes=600, model={"type": "sage"}, train=train, mapping={"strategy": "random"})


def accounts_of(assignments, workers):
    """One group of ranks serves them all."""

    def one(transport, assignment):
        transport.barrier()  # it may read the weights that rank 0 wrote for the one before
        return carry_out(assignment, transport)

    return on_ranks(workers, lambda transport: [one(transport, each) for each in assignments])[0]


def total(account, name):
    return sum(np.sum(record["ranks"][name]) for record in account.history)


def part_of(transport, assignment):
    return Part(assignment, transport)


def test_no_policy_size_or_tier_changes_a_bit_of_the_loss_and_each_hit_saves_its_bytes(job):
    settings = [("none", "20%"), *itertools.product(POLICIES, ("0%", "48B", "20%", "200%"))]
    assignments = [assign(job, 3, {"cache.policy": policy, "cache.size": size}) for policy, size in settings]
    tiers = [assign(job, 3, room=Room(2 * ROW * on_device, 1 << 30)) for on_device in (0, 30)]
    plain, *cached = accounts_of(assignments + tiers, 3)
    assert total(plain, "cache_hits") == 0
    for account in cached:
        assert losses(account) == losses(plain) and account.test == plain.test
        assert total(plain, "bytes_sent") - total(account, "bytes_sent") == total(account, "cache_hits") * (ROW + 4)
    hits = {key: total(account, "cache_hits") for key, account in zip(settings[1:], cached, strict=False)}
    assert hits["lookahead", "20%"] > hits["affinity", "20%"] > hits["lru", "20%"] > 0
    assert len({hits[policy, "200%"] for policy in POLICIES}) == 1

    assert [(r.rows, r.device_rows) for x in tiers for r in CachePlan.open(x.cache).ranks[:1]] == [(120, 0), (120, 30)]
    on_host = [total(account, "cache_host_hits") / total(account, "cache_hits") for account in cached[-3:]]
    assert on_host[:2] == [0, 1] and 0 < on_host[2] < 0.75


def test_the_replay_fetches_what_the_ranks_do_and_slow_owners_get_more_of_the_cache(job):
    from benchmarks.sampled.replay import missed_rows

    assignment = assign(job, 4, {"cache.policy": "lookahead"}, cluster=two_sites())

    def trained_and_sampled(transport):
        batches = Batches(part_of(transport, assignment), assignment.train, 2)
        return carry_out(assignment, transport), [
            batches.sample(n).remote_nodes for n in range(3 * batches.steps_per_epoch)
        ]

    accounts, traces = zip(*on_ranks(4, trained_and_sampled), strict=True)
    plan, bounds = CachePlan.open(assignment.cache), np.asarray(PartitionedGraph.open(assignment.partition).bounds)
    replayed = np.array([missed_rows(plan, rank, bounds, traces[rank], MOST_AHEAD).sum(axis=0) for rank in range(4)])
    history = accounts[0].history
    assert (np.sum([record["cache_misses"] for record in history], axis=0) == replayed).all()
    counts = 8 * len(traces[0]) * (1 - np.eye(4))
    assert (
        np.sum([record["row_bytes"] for record in history], axis=0) == replayed.T * ROW + replayed * 4 + counts
    ).all()
    held = np.array(history[1]["cache_rows"])
    assert held.sum(axis=1).tolist() == [120] * 4 and held[0, 2:].min() > 2 * held[0, 1]
    measured = np.sum(history[1]["cache_hits"]) / np.sum([history[1]["cache_hits"], history[1]["cache_misses"]])
    assert plan.predicted_hit_rate == pytest.approx(measured, abs=0.08)
    assert [size.epoch_bytes for size in plan.by_size] == sorted((x.epoch_bytes for x in plan.by_size), reverse=True)


def test_work_runs_ahead_by_a_bounded_number_of_steps_and_ends_with_training(job):
    assignment = assign(job, 2, {"train.epochs": 50})

    def ahead(transport):
        sampled, original = [], Batches.sample
        Batches.sample = lambda self, step: sampled.append(step) or original(self, step)
        _, mode = prepare(assignment, assignment.train, part_of(transport, assignment))
        steps = mode.steps(2)
        next(steps)
        with pytest.raises(ValueError, match="the next of"):
            next(mode.steps(7))
        mode.finish()
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith(("sample", "fetch"))]
        return np.array(sampled) - 2 * mode.steps_per_epoch, threads

    for sampled, threads in on_ranks(2, ahead):
        assert sampled.tolist() == list(range(len(sampled))) and not threads
        assert MOST_AHEAD + MOST_ASKED < len(sampled) <= MOST_AHEAD + 2 * MOST_ASKED


def test_one_fetch_serves_several_steps_and_is_started_by_the_step_that_waits(job):
    assignment = assign(job, 2, {"train.epochs": 5, "cache.policy": "lookahead"})

    def trained(transport, depth, room):
        part, served, fetch = part_of(transport, assignment), [], FeatureFetcher.fetch
        _, mode = prepare(assignment, assignment.train, part, depth)
        side = transport.side_channel()
        transport.bytes_to[:] = side.bytes_to[:] = 0
        with (
            patch.object(prefetch, "DELIVERY_BYTES", room),
            patch.object(FeatureFetcher, "fetch", lambda self, steps: served.append(len(steps)) or fetch(self, steps)),
        ):
            rows = [step.embeddings.detach() for epoch in range(5) for step in mode.steps(epoch)]
            mode.finish()
            agreeing = 8 * (depth > 0)  # on how many steps a fetch serves
            assert transport.bytes_to.sum() == side.bytes_to.sum() - agreeing
            whole = served.copy()

            served.clear()
            _, mode = prepare(assignment, assignment.train, part, depth)
            next(mode.steps(0)).before_waiting()
            mode.finish()
        return torch.cat(rows), whole, sum(served)

    def in_three_ways(transport):
        # One rank's lack of room holds for both.
        return [trained(transport, *way) for way in ((0, 1 << 20), (2, (1 << 20) * transport.rank), (2, 1 << 20))]

    for by_way in on_ranks(2, in_three_ways):
        rows, served, started = zip(*by_way, strict=True)
        assert torch.equal(rows[0], rows[1]) and torch.equal(rows[0], rows[2])
        assert served == ([1] * 25, [1] * 25, [8, 8, 8, 1]) and started == (1, 4, 16)


def test_a_failure_ahead_ends_all_fetching_and_is_raised_even_if_training_stops_before_it(job):
    """The other ranks would be left waiting for that fetch, or take the next one's messages for it."""
    assignment, fetch = assign(job, 1), FeatureFetcher.fetch
    for stops_early in (False, True):
        calls = []

        def failing(fetcher, steps, calls=calls):
            calls.append(steps)
            if len(calls) == 2:
                raise MemoryError("no room for the rows")
            return fetch(fetcher, steps)

        _, mode = prepare(assignment, assignment.train, Part(assignment, Transport(torch.device("cpu"), Events())))
        with patch.object(FeatureFetcher, "fetch", failing), patch.object(prefetch, "MOST_ASKED", 1):
            steps = mode.steps(0)
            next(steps)
            if not stops_early:
                with pytest.raises(MemoryError, match="no room"):
                    next(steps)
            with pytest.raises(MemoryError, match="no room"):
                mode.finish()
        assert len(calls) == 2


def test_stopping_early_leaves_the_ranks_in_step(job):
    stopping = {"train.epochs": 500, "train.patience": 1, "train.lr": 0.3}
    cached, plain = accounts_of([assign(job, 2, stopping), assign(job, 2, {**stopping, "cache.size": "0%"})], 2)
    assert len(cached.history) < 100 and losses(cached) == losses(plain) and cached.test == plain.test


def test_lossy_rows_halve_the_bytes_on_slow_links_only_and_never_reach_inference(job):
    lossy = {"cache.lossy_below": "500Mbit"}
    settings = [{"cache.size": "0%"}, {"cache.size": "0%", **lossy}, {"cache.size": "200%", **lossy}]
    assignments = [assign(job, 4, changes, cluster=two_sites()) for changes in settings]
    rescoring = replace(assignments[2], train=None)
    exact, rounded, cached, rescored = accounts_of([*assignments, rescoring], 4)
    ratios = np.divide(rounded.history[0]["row_bytes"][0][1:], exact.history[0]["row_bytes"][0][1:])
    np.testing.assert_allclose(ratios, [1, 0.54, 0.54], atol=0.02)  # the ids keep their four bytes
    assert losses(cached) == losses(rounded) != losses(exact)
    np.testing.assert_allclose(losses(rounded), losses(exact), rtol=0.01)
    assert cached.val == rescored.val


def test_kept_embeddings_save_bytes_and_never_reach_inference(job):
    stale = assign(job, 3, {"cache.embedding_max_age": 8})
    exact, approximate, rescored = accounts_of([assign(job, 3), stale, replace(stale, train=None)], 3)
    for rank in CachePlan.open(stale.cache).ranks:
        assert rank.embedding_rows > 0 and rank.rows * ROW + rank.embedding_rows * 8 * 4 <= 120 * ROW
    lookups = [total(account, "cache_hits") + total(account, "cache_misses") for account in (exact, approximate)]
    assert lookups[1] < lookups[0] and losses(approximate) != losses(exact)
    np.testing.assert_allclose(losses(approximate), losses(exact), rtol=0.05)
    assert approximate.val == rescored.val


def test_with_frozen_weights_and_no_randomness_kept_embeddings_are_the_computed_ones(job):
    frozen = {"model.dropout": 0, "train.fanouts": [-1, -1]}

    def logits(transport, assignment):
        part = part_of(transport, assignment)
        _, mode = prepare(assignment, assignment.train, part)
        found = torch.cat([step.embeddings for epoch in range(3) for step in mode.steps(epoch)]).detach()
        tally = mode.features.tally()
        return torch.cat([found, *mode.embed(part.owned_in(VAL))]), tally["hits"].sum() + tally["misses"].sum()

    exact, stale = (
        on_ranks(2, logits, assign(job, 2, {**frozen, "cache.embedding_max_age": age}))[0] for age in (0, 3)
    )
    torch.testing.assert_close(stale[0], exact[0])
    assert stale[1] < exact[1]


def test_an_embedding_serves_for_its_age_and_no_longer():
    ages, nodes = Ages(np.array([5]), 8, max_age=2), np.array([3, 5])
    assert [ages.divide(nodes, step).computed.tolist() for step in range(5)] == [[0, 1], [0], [0], [0, 1], [0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache.lossy_below": "500"}, "a rate such as 500Mbit"),
        ({"cache.embedding_max_age": -1}, "a number of steps"),
        ({"cache.embedding_max_age": 4, "cache.policy": "none"}, "cache.policy is none"),
        ({"cache.embedding_max_age": 4, "model.layers": 1, "train.fanouts": [3]}, "no hidden layer"),
    ],
)
def test_settings_that_cannot_work_are_refused(job, changes, message):
    with pytest.raises(InputError, match=message):
        load_job(job, changes)

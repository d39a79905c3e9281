"""Caches under batches of links, whose seeds are both ends and the negatives."""

from dataclasses import replace

import numpy as np
import pytest

from halograph.storage.cache_plan import CachePlan
from halograph.storage.settings.job import CacheSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.loop import train_epoch
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.pair_jobs import write_edge_job, write_link_job
from support.planned import pair_job, plan
from support.ranks import on_ranks

ROW = 12 * 4
POLICIES = ("none", "degree", "lru", "affinity", "lookahead", "auto")
TRAIN = {"mode": "sampled", "epochs": 2, "fanouts": (2, 2), "batch_size": 24, "edge_share": 0.1}


def two_epochs_each(transport, assignments):
    histories = []
    for assignment in assignments:
        part = Part(assignment, transport)
        model, mode = prepare(assignment, assignment.train, part)
        optimiser = Optimiser(model, part, assignment.train)
        histories.append([train_epoch(part, mode, optimiser, epoch) for epoch in range(2)])
        mode.finish()
    return histories


def total(history, name):
    return sum(np.sum(record["ranks"][name]) for record in history)


def losses(history):
    return [record["loss"] for record in history]


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_link_job, write_edge_job])
def test_no_policy_changes_a_bit_of_the_loss_and_vectors_are_never_cached(tmp_path, write):
    train = TRAIN | ({"negatives": 4} if write is write_link_job else {})
    job = pair_job(write, tmp_path, {"hidden": 8}, train, vectors=4, nodes=600)
    plans = [plan(replace(job, cache=CacheSettings(policy=x)), tmp_path, 2, gpu=False) for x in POLICIES]
    by_policy = dict(zip(POLICIES, on_ranks(2, two_epochs_each, [x.assignment for x in plans])[0], strict=True))
    [[alone]] = on_ranks(1, two_epochs_each, [plan(job, tmp_path, 1, gpu=False).assignment])

    plain, hits = by_policy["none"], {policy: total(history, "cache_hits") for policy, history in by_policy.items()}
    np.testing.assert_allclose(losses(plain), losses(alone), rtol=1e-4)
    for policy, history in by_policy.items():
        assert losses(history) == losses(plain)
        assert total(plain, "bytes_sent") - total(history, "bytes_sent") == hits[policy] * (ROW + 4)
    assert hits["lookahead"] > hits["affinity"] > hits["lru"] > hits["none"] == 0

    last = by_policy["lookahead"][1:]
    measured = total(last, "cache_hits") / (total(last, "cache_hits") + total(last, "cache_misses"))
    predicted = CachePlan.open(plans[POLICIES.index("lookahead")].assignment.cache).predicted_hit_rate
    assert predicted == pytest.approx(measured, abs=0.08)


def test_without_features_nothing_is_cached_or_fetched(tmp_path):
    job = pair_job(write_link_job, tmp_path, {"type": "lightgcn", "hidden": 8}, TRAIN, features=False)
    assignment = plan(job, tmp_path, 2, gpu=False).assignment
    cache = CachePlan.open(assignment.cache)
    assert cache.predicted_hit_rate is None and [rank.rows for rank in cache.ranks] == [0, 0]
    [history] = on_ranks(2, two_epochs_each, [assignment])[0]
    assert total(history, "cache_misses") == 0 < total(history, "bytes_sent")

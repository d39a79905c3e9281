"""How `auto` follows links and stalls, on made-up timings."""

import numpy as np
import pytest

from halograph.storage.cache_plan import RankCache
from halograph.trainer.sampled.cache.policy import CachePolicy
from halograph.trainer.sampled.cache.tuning import Bandit, LinkWatch, Stall

BOUNDS = np.array([0, 0, 1000, 2000])  # this is rank 0
PLAN = RankCache(600, 600, 0, (4000,) * 3, (0.0, 1e-7, 1e-7), (0.0, 1e-4, 1e-4), (False,) * 3)
NEED = np.random.default_rng(0).uniform(0.05, 0.6, 2000).astype(np.float32)


def share_of_owner_2(policy, slowdown):
    """Of the hits in each step. `slowdown(step)` is that of the link to owner 2."""
    caching, random, shares = CachePolicy(policy, PLAN, NEED, BOUNDS), np.random.default_rng(1), []
    steps = [np.flatnonzero(random.random(2000) < NEED) for _ in range(100)]
    for rows in steps[:10]:
        caching.announce(rows)
    for number, rows in enumerate(steps[:-10]):
        caching.announce(steps[number + 10])
        missed = np.diff(np.searchsorted(rows[caching.step(rows).missed], BOUNDS))
        seconds = missed * PLAN.row_seconds() * [0, 1, slowdown(number)] * random.uniform(1, 1.3, 3)
        caching.transferred(missed.tolist(), {r: seconds[r] for r in (1, 2) if missed[r]}, 1000)
        hits = np.diff(np.searchsorted(rows, BOUNDS)) - missed
        shares.append(hits[2] / max(hits.sum(), 1))
    return np.array(shares), caching.decisions()


def test_the_cache_moves_to_a_slowed_link_and_back_and_a_frozen_one_does_not():
    def slowdown(step):
        return 10 if 30 <= step < 60 else 1

    shares, decisions = share_of_owner_2("auto", slowdown)
    assert shares[20:30].mean() == pytest.approx(0.5, abs=0.05) == shares[75:].mean()
    assert shares[40:60].min() > 0.65
    assert len(decisions) == 2 and all(text.startswith("Re-divided") and "rank 2" in text for text in decisions)
    shares, decisions = share_of_owner_2("lookahead", slowdown)
    assert shares[40:60].max() < 0.6 and not decisions


def test_a_passing_disturbance_decides_nothing():
    assert share_of_owner_2("auto", lambda step: 30 if step % 20 in (5, 6, 7) else 1)[1] == []


@pytest.mark.parametrize(
    ("seconds", "steps_left", "outcome"),
    [({1: 0.04, 2: 0.4}, 100, "Re-divided"), ({1: 0.04, 2: 0.4}, 2, "Kept"), ({1: 0.4, 2: 0.4}, 100, "Kept")],
    ids=["repays", "too late", "all alike"],
)
def test_a_new_division_must_repay_its_refill(seconds, steps_left, outcome):
    watch = LinkWatch(PLAN, NEED, BOUNDS)
    [decision] = filter(None, (watch.transferred([0, 100, 100], seconds, steps_left) for _ in range(10)))
    assert decision.startswith(outcome)
    assert (watch.costs[2] > 5 * watch.costs[1]) == (outcome == "Re-divided")


def test_tiny_transfers_do_not_make_a_link_look_slow():
    watch = LinkWatch(PLAN, NEED, BOUNDS)
    assert not any(watch.transferred([0, 1, 1], {1: 0.0005, 2: 0.015}, 100) for _ in range(10))


def rules_played(stalls, steps=1000):
    """`stalls(step)` has each rule's waiting and upkeep, in a step that computes for a second."""
    bandit, played = Bandit(), []
    for step in range(steps):
        played.append(bandit.rule)
        waiting, upkeep = stalls(step)[bandit.rule]
        bandit.stalled(Stall(bandit.rule, waiting, upkeep, 1 + waiting + upkeep))
    return np.array(played)


SLOW_LINKS = {"lookahead": (1.0, 0.01), "affinity": (1.5, 0.0)}
SLOW_COPIES = {"lookahead": (0.01, 0.3), "affinity": (0.02, 0.0)}
BOTH = {"lookahead": (0.3, 0.2), "affinity": (1.0, 0.0)}


def test_the_bandit_finds_the_rule_that_stalls_least():
    assert set(rules_played(lambda step: SLOW_LINKS)) == {"lookahead"}
    assert (rules_played(lambda step: SLOW_COPIES) == "affinity").mean() > 0.95
    assert 0.9 < (rules_played(lambda step: BOTH) == "lookahead").mean() < 1


def test_the_bandit_returns_when_the_links_slow_down():
    played = rules_played(lambda step: SLOW_COPIES if step < 300 else SLOW_LINKS)
    assert played[299] == "affinity" and (played[400:] == "lookahead").mean() > 0.95

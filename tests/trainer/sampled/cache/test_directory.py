"""The rules, against exhaustive search and the linear programme."""

import functools
import itertools

import numpy as np
import pytest

from benchmarks.sampled.optimum import least_cost
from halograph.trainer.sampled.cache.directory import MOST_AHEAD, Directory
from halograph.trainer.sampled.cache.forecast import Simulation


def drawn(seed, nodes, steps):
    random = np.random.default_rng(seed)
    need = (random.random(nodes) ** 2 * 0.8 + 0.02).astype(np.float32)
    return need, [np.flatnonzero(random.random(nodes) < need) for _ in range(steps)]


def replay(need, steps, rule, costs, capacity, near=None):
    """The cost, and the directory. Two owners have half of the nodes each."""
    bounds = np.array([0, len(need) // 2, len(need)])
    directory, cost, held = Directory(need, bounds, capacity, capacity if near is None else near), 0.0, {}
    for rows in steps[:MOST_AHEAD]:
        directory.announce(rows)
    for number, rows in enumerate(steps):
        if number + MOST_AHEAD < len(steps):
            directory.announce(steps[number + MOST_AHEAD])
        change = directory.step(rows, rule, np.array(costs, float))
        missed = rows[change.missed]
        assert set(missed) == set(rows) - set(held.values())
        held |= dict(zip(change.slots, missed[change.kept], strict=True))
        assert len(set(held.values())) == len(held) <= capacity
        cost += np.repeat(costs, np.diff(bounds))[missed].sum()
    return cost, directory


def exhaustive(steps, cost, capacity):
    @functools.cache
    def least(number, held):
        if number == len(steps):
            return 0
        pool = held | set(steps[number].tolist())
        choices = map(frozenset, itertools.combinations(pool, min(capacity, len(pool))))
        return sum(cost[row] for row in pool - held) + min(least(number + 1, choice) for choice in choices)

    return least(0, frozenset())


@pytest.mark.parametrize("seed", range(20))
def test_at_equal_costs_lookahead_is_optimal_and_the_programme_always_is(seed):
    need, steps = drawn(seed, 8, 12)
    capacity = 1 + seed % 3
    assert replay(need, steps, "lookahead", [1, 1], capacity)[0] == exhaustive(steps, [1] * 8, capacity)
    cost = np.repeat([1.0, 10.0], 4)
    assert least_cost(steps, cost, capacity) == pytest.approx(exhaustive(steps, cost, capacity))


@pytest.mark.parametrize("capacity", [20, 80, 200])
def test_lookahead_is_the_cheapest_rule_and_near_the_optimum(capacity):
    need, steps = drawn(0, 400, 100)  # more steps than the window has bits
    costs = {
        rule: replay(need, steps, rule, [1, 10], capacity)[0] for rule in ("lookahead", "affinity", "degree", "lru")
    }
    optimum = least_cost(steps, np.repeat([1.0, 10.0], 200), capacity)
    assert costs["lookahead"] < costs["affinity"] < min(costs["degree"], costs["lru"])
    assert optimum - 1e-6 <= costs["lookahead"] <= 1.1 * optimum


def test_affinity_settles_on_the_best_fixed_set():
    need, steps = drawn(1, 10, 400)
    value = need * np.repeat([1, 4], 5)
    best = max(itertools.combinations(range(10), 3), key=lambda rows: value[list(rows)].sum())
    assert sorted(replay(need, steps, "affinity", [1, 4], 3)[1].rows) == list(best)


def test_lru_keeps_the_latest_rows():
    steps = [np.array([row]) for row in (0, 1, 0, 2, 0, 1)]
    cost, directory = replay(np.ones(4, np.float32), steps, "lru", [1, 1], 2)
    assert (cost, sorted(directory.rows)) == (4, [0, 1])


@pytest.mark.parametrize(("capacity", "fetches"), [(0, sum), (500, lambda uses: np.count_nonzero(uses))])
def test_no_slot_and_a_slot_for_everything(capacity, fetches):
    need, steps = drawn(2, 100, 20)
    assert replay(need, steps, "lookahead", [1, 1], capacity)[0] == fetches(np.bincount(np.concatenate(steps)))


def test_the_likeliest_rows_get_the_faster_tier():
    need, steps = drawn(3, 100, 200)
    rows = replay(need, steps, "affinity", [1, 1], 60, near=15)[1].rows
    assert set(rows[:15]) == set(np.argsort(need)[-15:])


def test_looking_too_far_ahead_is_refused():
    directory = Directory(np.ones(2, np.float32), np.array([0, 2]), 1, 1)
    with pytest.raises(ValueError, match="31 steps ahead"):
        for _ in range(33):
            directory.announce(np.array([0]))


@pytest.mark.parametrize("rule", ["lru", "affinity", "lookahead"])
def test_a_forecast_from_some_rows_gives_the_hit_rate_of_all(rule):
    need, steps = drawn(4, 20000, 80)
    first, both = (replay(need, part, rule, [1, 1], 7000)[0] for part in (steps[:20], steps))
    hits = Simulation(need, need, np.array([0, 10000, 20000])).hits(rule, np.ones(2), 7000, 7000)
    assert hits.by_owner.sum() / need.sum() == pytest.approx(1 - (both - first) / sum(map(len, steps[20:])), abs=0.03)
    assert hits.on_device == pytest.approx(hits.by_owner.sum())

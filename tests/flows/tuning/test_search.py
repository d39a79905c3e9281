import math
import statistics
from dataclasses import replace

import pytest

from halograph.flows.tuning.dimensions import Choice, Range
from halograph.flows.tuning.search import RANDOM_TRIALS, Pruning, next_settings
from halograph.flows.tuning.space import Space
from halograph.flows.tuning.study import Trial
from halograph.storage.settings.data import DataSettings, EdgeSettings
from halograph.storage.settings.job import Job

JOB = Job(name="job", data=DataSettings(edges=EdgeSettings(path="edges.csv")))
RATES = Space(JOB, {"train.lr": Range(1e-5, 1.0, log=True)})


def search(space, count, score, accepts=lambda settings: True):
    """A `score` of None fails the trial."""
    trials = []
    while len(trials) < count and (settings := next_settings(space, trials, accepts)) is not None:
        found = score(settings)
        trials.append(Trial(len(trials) + 1, settings, *(("failed", []) if found is None else ("finished", [found]))))
    return [trial.settings for trial in trials]


def distance(settings):
    return abs(math.log10(settings["train.lr"]) + 4)


def test_it_starts_with_the_jobs_own_settings_and_closes_in_on_the_best():
    tried = search(RATES, 30, lambda settings: -distance(settings))
    assert tried[0] == {"train.lr": JOB.train.lr}
    assert statistics.median(map(distance, tried[-12:])) < statistics.median(map(distance, tried[:RANDOM_TRIALS])) / 2


def test_it_learns_to_avoid_what_fails():
    tried = search(RATES, 30, lambda settings: None if settings["train.lr"] > 1e-4 else 1.0)
    assert sum(settings["train.lr"] <= 1e-4 for settings in tried[-10:]) >= 6  # chance would give 2


def test_the_jobs_seed_decides_the_trials():
    reseeded = Space(replace(JOB, train=replace(JOB.train, seed=1)), RATES.dimensions)
    assert search(RATES, 4, distance) == search(RATES, 4, distance) != search(reseeded, 4, distance)


def test_nothing_is_tried_twice_or_against_a_veto_and_a_small_space_runs_out():
    space = Space(JOB, {"model.hidden": Choice([8, 16, 32, 128])})  # without the job's own 64
    tried = search(space, 10, lambda settings: 1.0, lambda settings: settings["model.hidden"] < 100)
    assert sorted(settings["model.hidden"] for settings in tried) == [8, 16, 32, 64]
    assert search(Space(JOB, {}), 10, lambda settings: 1.0) == [{}]


def rising(top, epochs=100, pace=10):
    return [top * (1 - math.exp(-epoch / pace)) for epoch in range(epochs)]


def pruned_at(curve, finished=3, length=100, sign=1):
    usual = [min(score, 0.8) + sign - 1 for score in rising(0.9, length)]
    pruning = Pruning([Trial(1, {}, "finished", usual)] * finished, len(curve))
    return next((epoch for epoch, score in enumerate(curve) if pruning.gives_up(epoch, score + sign - 1)), None)


@pytest.mark.parametrize("sign", [1, -1], ids=["scores", "errors"])
def test_a_trial_that_is_behind_and_stuck_is_pruned_after_the_warm_up(sign):
    assert pruned_at([0.5] * 100, sign=sign) == 20
    assert pruned_at(rising(0.6, 50) + [0.55] * 50, sign=sign) == 60


def test_a_slow_learner_and_a_leader_are_kept():
    assert pruned_at(rising(0.9, pace=200)) is None
    assert pruned_at([0.85] + [0.1] * 99) is None  # its best epoch is what counts


def test_pruning_waits_for_enough_trials_and_remembers_those_that_stopped_early():
    assert pruned_at([0.5] * 100, finished=2) is None
    assert pruned_at(rising(0.6, 70) + [0.55] * 30, length=40) > 70

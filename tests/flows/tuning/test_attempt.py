"""A trial whose job validates only some epochs."""

import pytest

from halograph.flows.tuning.attempt import Attempt, _Pruned
from halograph.flows.tuning.search import Pruning
from halograph.flows.tuning.study import Trial
from halograph.storage.errors import InputError


def test_its_curve_has_a_score_for_each_epoch_and_it_can_be_pruned():
    finished = [Trial(number, {}, state="finished", curve=[0.9] * 100) for number in range(3)]
    attempt, pruning = Attempt(None, Trial(3, {}), InputError()), Pruning(finished, 100)
    for epoch, score in ((4, 0.2), (9, 0.5), (14, 0.4)):
        attempt._judge(epoch, {"accuracy": score}, score, pruning)
    assert attempt.trial.curve == [0.2] * 5 + [0.5] * 5 + [0.4] * 5
    assert (attempt.trial.best_epoch, attempt.trial.val) == (10, {"accuracy": 0.5})
    with pytest.raises(_Pruned):
        for epoch in range(19, 95, 5):
            attempt._judge(epoch, {"accuracy": 0.4}, 0.4, pruning)


def test_one_that_improves_at_each_validation_goes_on_however_far_apart_they_are():
    finished = [Trial(number, {}, state="finished", curve=[0.9] * 100) for number in range(3)]
    attempt, pruning = Attempt(None, Trial(3, {}), InputError()), Pruning(finished, 100)
    for epoch in range(19, 100, 20):
        attempt._judge(epoch, {"accuracy": epoch / 200}, epoch / 200, pruning)
    assert attempt.trial.best_epoch == 100

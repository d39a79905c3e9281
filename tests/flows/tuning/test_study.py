import json
import os
import threading
import time

import pytest

from halograph.flows.run.garbage import DAY, collect
from halograph.flows.run.workspace import Workspace
from halograph.flows.tuning.budget import DEFAULT_MINUTES, DEFAULT_TRIALS, Budget, OutOfTime
from halograph.flows.tuning.study import TRIALS, Trial, open_study
from halograph.storage.errors import InputError
from halograph.storage.settings.site import Site


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(Site(workspace=str(tmp_path)))


def finished(number, score=0.5, loss=1.0):
    return Trial(number, {"train.lr": number}, "finished", [0.1, score, 0.2], {"loss": loss})


def stored(workspace, *trials):
    with open_study(workspace, "name", pytest.fail) as study:
        for trial in trials:
            study.record(trial)
    return study


def test_trials_outlast_the_command_and_only_finished_ones_are_ranked(workspace):
    trials = [finished(1), Trial(2, {}, "pruned", [0.9]), finished(3, loss=0.5), Trial(4, {}), finished(5, 0.6, 9.0)]
    stored(workspace, Trial(1, {}), *trials)
    study = stored(workspace)
    assert study.trials == trials
    assert [trial.number for trial in study.ranking()] == [5, 3, 1]


def test_where_all_failed_all_are_tried_again(workspace):
    stored(workspace, Trial(1, {"train.lr": 1}, "failed", error="no module"))
    assert stored(workspace).trials == [Trial(1, {"train.lr": 1})]


def test_a_damaged_study_starts_afresh_and_a_later_releases_is_refused(workspace):
    path, warnings = stored(workspace, finished(1)).folder / TRIALS, []
    path.write_text(path.read_text().replace("0.5", "0.9"))
    with open_study(workspace, "name", warnings.append) as study:
        assert study.trials == [] and str(path) in warnings[0]
    path.write_text(json.dumps({"format_version": 99, "trials": []}))
    with pytest.raises(InputError, match="Upgrade Halograph"):
        stored(workspace)


def test_a_second_command_waits_and_then_has_the_firsts_trials(workspace):
    waiting, seen = threading.Event(), []

    def second():
        with open_study(workspace, "name", lambda message: waiting.set()) as study:
            seen.extend(study.trials)

    thread = threading.Thread(target=second)
    with open_study(workspace, "name", pytest.fail) as study:
        thread.start()
        assert waiting.wait(60)
        study.record(finished(1))
    thread.join()
    assert seen == [finished(1)]


def test_gc_frees_a_study_by_its_last_use_and_never_one_in_use(workspace):
    def age():
        os.utime(folder, (time.time() - 8 * DAY,) * 2)

    folder = stored(workspace, finished(1)).folder
    age()
    stored(workspace)
    assert collect(workspace, 7) == []
    with open_study(workspace, "name", pytest.fail):
        age()
        assert collect(workspace, 7) == []
    assert [garbage.kind for garbage in collect(workspace, 7)] == ["study"] and not folder.exists()


def test_one_limit_lifts_the_others_default():
    budgets = [Budget.of(None, None), Budget.of(3, None), Budget.of(None, 2)]
    assert [(x.trials, x.minutes) for x in budgets] == [(DEFAULT_TRIALS, DEFAULT_MINUTES), (3, None), (None, 2)]


@pytest.mark.parametrize(("trials", "minutes"), [(0, None), (-1, 5), (None, 0), (5, float("nan")), (5, float("inf"))])
def test_a_budget_that_allows_nothing_is_refused(trials, minutes):
    with pytest.raises(InputError, match=r"--(trials|minutes) is"):
        Budget.of(trials, minutes)


def test_the_minutes_interrupt_whatever_is_waited_for():
    with pytest.raises(OutOfTime), Budget.of(None, 0.001).enforced():
        threading.Event().wait(60)

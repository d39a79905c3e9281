"""When a run is planned again, and that it then gives the same model."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import halograph.flows
from halograph.flows.steps import replan
from halograph.storage.checksums import read_sealed, write_sealed
from halograph.storage.errors import InputError
from halograph.tasks.replan import Misreading
from support.cli import halograph as command
from support.dask_site import dask_scheduler, dask_worker
from support.jobs import account_of, assign, losses, write_job
from support.servers import free_port

EPOCHS = 40


class Training:
    """Stands in for a run whose worker `a` takes three times as long as planned."""

    def __init__(self, monkeypatch, epochs, *, resumed=0, fits=True, scheduler="tcp://127.0.0.1:1"):
        self.profile, self.fitted, self.stopped_at = SimpleNamespace(speeds=Mock(), cluster=None), [], []
        self.store, self.undo = Mock(return_value="corrected"), Mock()
        for name, stand_in in {"store_correction": self.store, "undo_correction": self.undo}.items():
            monkeypatch.setattr(replan, name, stand_in)
        monkeypatch.setattr(replan, "with_slowness", lambda cluster, slowness: slowness)
        monkeypatch.setattr(replan, "time", SimpleNamespace(monotonic=lambda: 0.0))
        self.run = Mock(site=SimpleNamespace(scheduler=scheduler))
        self.run.job.mapping.strategy, self.run.job.train = "auto", SimpleNamespace(epochs=epochs, patience=None)
        self.run.monitor.stages = dict.fromkeys(replan.PLANNING_STAGES, SimpleNamespace(seconds=1.0))
        self._resumed, self._fits, self._check = resumed, fits, replan.PlanCheck(self.run)
        self.last_plan = self._check.replanning(self._fit, self._train)

    def _fit(self, measured):
        self.fitted.append(measured)
        if measured == "corrected" and not self._fits:
            raise InputError("The graph does not fit.")
        workers = [SimpleNamespace(name=name, predicted_busy_seconds=1.0) for name in "ab"]
        return SimpleNamespace(measured=measured or self.profile, summary=SimpleNamespace(workers=workers))

    def _train(self, plan):
        if self._resumed:
            self._check.on_event({"kind": "resume", "checkpoint": f"epoch-{self._resumed:08d}-0.safetensors"})
        ranks = {"compute_seconds": [3.0, 1.0], "sample_seconds": [0.0, 0.0]}
        try:
            for epoch in range(self.run.job.train.epochs):
                self._check.on_event({"kind": "epoch", "epoch": epoch, "seconds": 3.0, "ranks": ranks})
        finally:
            self.stopped_at.append(epoch)
        return plan


@pytest.mark.parametrize("resumed", [0, 20])
def test_a_long_run_is_planned_again_once_by_its_own_epochs_after_the_first(monkeypatch, resumed):
    training = Training(monkeypatch, 100, resumed=resumed)
    assert (training.fitted, training.stopped_at) == ([None, "corrected"], [resumed + 5, 99])
    training.store.assert_called_once_with(training.profile, {"a": 3.0, "b": 1.0}, training.run.store)


def test_a_short_run_leaves_the_gain_to_the_next(monkeypatch):
    training = Training(monkeypatch, 10)
    assert training.fitted == [None] and training.store.call_count == 1


def test_local_workers_are_never_corrected(monkeypatch):
    training = Training(monkeypatch, 100, scheduler=None)
    assert training.fitted == [None] and not training.store.called


def test_a_corrected_plan_that_does_not_fit_fails_neither_this_run_nor_the_next(monkeypatch):
    training = Training(monkeypatch, 100, fits=False)
    assert training.last_plan.measured is training.profile and training.stopped_at == [5, 99]
    training.undo.assert_called_once_with(training.profile, training.run.store)
    assert "does not fit" in training.run.monitor.warn.call_args.args[0]


def overestimate_first_worker(workspace):
    [path] = (path for path in workspace.glob("stages/profile/*/manifest.json") if "check_seconds" in path.read_text())
    manifest = read_sealed(path)
    slow = {"dense_speed": 1e7, "sparse_speed": 1e6, "sample_speed": 1e5}  # so that the measured links hardly count
    for worker, factor in zip(manifest["workers"], (6, 1), strict=True):
        worker |= {name: factor * speed for name, speed in slow.items()}
        worker |= dict.fromkeys(("fixed_seconds", "plain_seconds"), 1e-4 / factor)
    write_sealed(path, manifest | {"check_seconds": [[0, 1]] * 2})  # so that no quick check ends this profile


def found_in_steady_timings(epochs, predicted):
    """The ranks' own records, with the times that like workers would have on an idle machine."""
    busy = np.array(list(predicted.values())) * [6, 1]
    steady = []
    for epoch in epochs:
        ranks = epoch["ranks"]
        assert min(ranks["compute_seconds"]) > 0
        steady.append(epoch | {"seconds": busy.max(), "ranks": ranks | {"compute_seconds": busy}})
    return Misreading.found_in(steady, predicted)


@pytest.mark.slow
def test_a_misread_worker_has_the_run_planned_again_with_the_same_result(tmp_path, prefect, monkeypatch):
    monkeypatch.setattr(replan, "MARGIN", 0)  # in so short a run, starting again would not pay
    monkeypatch.setattr(replan, "Misreading", SimpleNamespace(found_in=found_in_steady_timings))
    job = write_job(
        tmp_path,
        nodes=3000,
        model={"type": "sage", "layers": 3, "hidden": 32},
        train={"epochs": EPOCHS, "precision": "float64", "checkpoint_seconds": 0},
        mapping={"strategy": "proportional"},
        baselines={"trees": False},
    )
    port = free_port()
    address, workspace = f"tcp://127.0.0.1:{port}", tmp_path / ".halograph"
    with dask_scheduler(port), dask_worker(port, "a"), dask_worker(port, "b"):
        command("plan", job, "--scheduler", address, "--workers", 2, cwd=tmp_path)
        overestimate_first_worker(workspace)
        result = halograph.flows.run(job, workspace=workspace, scheduler=address, workers=2)
        next_plan = command("plan", job, "--scheduler", address, "--workers", 2, "--json", cwd=tmp_path).json()

    timelines = [path.read_text().splitlines() for path in workspace.glob("runs/*/stages.jsonl")]
    started = [event["stage"] for event in map(json.loads, max(timelines, key=len)) if event["event"] == "start"]
    assert [started.count(name) for name in ("profile", "map", "train")] == [1, 2, 2]
    assert result["workers"][0]["share"] == pytest.approx(0.5, abs=0.02)  # it was 6 of 7
    assert next_plan["workers"][0]["share"] == result["workers"][0]["share"]
    np.testing.assert_allclose(result["loss"], losses(account_of(assign(job, 1), 1)), rtol=1e-7)

"""Whose scores a run publishes under `predict.from: champion`, and under which number."""

from types import SimpleNamespace

import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.run.workspace import Workspace
from halograph.flows.steps import predict as step
from halograph.flows.steps.drift import DriftGuard
from halograph.flows.tracking import journal
from halograph.flows.tracking.champion import Champion, Verdict
from halograph.flows.tracking.registry import Registered
from halograph.storage.errors import RunError
from halograph.storage.settings.site import Site
from support.jobs import assign, write_job
from support.servers import free_port

WINS, LOSES = Verdict(True, "it is better", "1"), Verdict(False, "it is worse", "1")


@pytest.fixture(scope="module")
def assignment(tmp_path_factory):
    job = write_job(tmp_path_factory.mktemp("job"), nodes=30, predict={"from": "champion"})
    return job, assign(job, 1)


@pytest.fixture
def publish(assignment, monkeypatch):
    """Gives the version of each delivery, None standing for the new model, and the warnings."""
    job, assigned = assignment

    def after(verdict, champion, judged=None, overrides=None, score=lambda *arguments: None):
        delivered, warnings = [], []
        stored = Registered("tiny", champion, assigned.model, job.parent) if isinstance(champion, str) else None
        monkeypatch.setattr(step, "fetch_champion", lambda *_: (stored, None if stored else champion))
        monkeypatch.setattr(step.task, "score", score)
        monkeypatch.setattr(step, "_deliver", lambda run, scored, version: delivered.append(version) or "there")
        run = SimpleNamespace(
            job=load_job(job, overrides),
            job_folder=job.parent,
            cluster=SimpleNamespace(members=()),
            launcher=lambda code_paths: None,
            with_restarts=lambda attempt: attempt(),
            monitor=SimpleNamespace(warn=warnings.append, stage=lambda name, work: work()),
        )
        trained = SimpleNamespace(assignment=assigned, champion=judged, plan=SimpleNamespace(workers=[]))
        published = step.predict(run, None, trained, verdict, DriftGuard(None, {}))
        assert bool(published.where) == bool(delivered)
        return delivered, warnings

    return after


def test_the_scores_are_those_of_whoever_is_champion_after_the_verdict(publish):
    assert publish(WINS, "1") == publish(Verdict(True, "it is the first", None), None) == ([None], [])
    assert publish(WINS, Champion("1", {}, "it is damaged")) == ([None], [])
    assert publish(LOSES, "1") == ([1], [])
    assert publish(WINS, "5") == ([5], [])  # another run moved the alias meanwhile
    assert publish(LOSES, "1", overrides={"predict.from": "run"}) == ([None], [])


def crash(*arguments):
    raise RunError("rank 0 failed")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((Verdict(False, "it is weak", None), None), "there is none, and the new model does not become it: it is weak"),
        ((WINS, Champion(None, {}, "it could not be fetched")), "it could not be fetched"),
        ((LOSES, Champion("1", {}, "a column is gone")), "version 1 cannot score this data: a column is gone"),
        ((LOSES, "1", Champion("1", {}, "its classes are gone")), "version 1 cannot score this data: its classes"),
        ((LOSES, "1", None, {"data.edges.undirected": True}), "trained with data.edges.undirected: false"),
        ((LOSES, "1", None, None, crash), "version 1 failed to score: rank 0 failed"),
    ],
)
def test_without_a_champions_scores_nothing_is_published_and_the_run_says_why(publish, arguments, reason):
    delivered, [warning] = publish(*arguments)
    assert delivered == [] and "the earlier ones stay" in warning and reason in warning


def test_while_mlflow_is_down_the_version_is_null_and_never_guessed(assignment, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "PATIENCE_SECONDS", 0)
    workspace, warnings = Workspace.create(Site(workspace=str(tmp_path))), []
    with journal.Tracker(workspace, workspace.new_run(), f"http://127.0.0.1:{free_port()}") as tracker:
        tracker.start("tiny", "a run", {})
        job = load_job(assignment[0], {"predict.columns": ["model_version"]})
        run = SimpleNamespace(job=job, tracker=tracker, monitor=SimpleNamespace(warn=warnings.append))
        assert step._new_version(run) is None
    assert "model_version is null" in warnings[0]

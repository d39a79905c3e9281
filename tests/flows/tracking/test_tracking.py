"""The journal and the champion's rule, against a real MLflow store."""

import pytest

from halograph.flows.run.lost_runs import OPEN, close_lost_runs
from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking import registry
from halograph.flows.tracking.champion import Champion, Verdict, decide
from halograph.flows.tracking.journal import JOURNAL, Tracker
from halograph.flows.tracking.store import mlflow_client
from halograph.storage.files import write_json
from halograph.storage.settings.job import RegistrySettings
from halograph.storage.settings.site import Site
from halograph.trainer.objectives.node_classification import ACCURACY, ROC_AUC
from halograph.trainer.objectives.node_regression import MAE


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.create(Site(workspace=str(tmp_path_factory.mktemp("work space é"))))


@pytest.fixture(scope="module")
def client(workspace):
    return mlflow_client(workspace, workspace.tracking_uri)


def finished(workspace, name, verdict):
    with Tracker(workspace, workspace.new_run(), workspace.tracking_uri) as tracker:
        tracker.start(name, "a run", {})
        tracker.register(name, verdict)
        tracker.end("FINISHED")
    return tracker.state["model"]


def test_records_that_mlflow_would_not_take_are_delivered_by_a_later_run(workspace, client):
    experiment = client.create_experiment("late")
    client.delete_experiment(experiment)
    folder = workspace.new_run()
    with Tracker(workspace, folder, workspace.tracking_uri) as tracker:
        tracker.try_once()
        tracker.start("late", "a run", {})
        for step in range(1500):
            tracker.metrics({"loss": step / 2}, step)
        tracker.end("FINISHED")
    assert "is deleted" in tracker.problem and not tracker.delivered

    write_json(folder / OPEN, {"flow_run_id": None})
    client.restore_experiment(experiment)
    assert close_lost_runs(workspace) == []
    [run] = client.search_runs([experiment])
    assert run.info.status == "FINISHED" and not (folder / OPEN).exists()
    assert sorted(m.value for m in client.get_metric_history(run.info.run_id, "loss")) == [s / 2 for s in range(1500)]


def test_whoever_waits_for_a_delivery_does_not_wait_for_the_next_batch(workspace, client, monkeypatch):
    monkeypatch.setattr("halograph.flows.tracking.journal.BATCH_SECONDS", 3600)
    with Tracker(workspace, workspace.new_run(), workspace.tracking_uri) as tracker:
        tracker.start("awaited", "a run", {})
        for step in range(2):
            tracker.metrics({"loss": 1.5}, step)
            tracker.check()
            assert tracker.delivered


def test_a_journal_cut_in_mid_line_ends_as_killed(workspace, client):
    folder = workspace.new_run()
    with Tracker(workspace, folder, workspace.tracking_uri) as tracker:
        tracker.start("cut", "a run", {})
        tracker.metrics({"loss": 1.5})
    with (folder / JOURNAL).open("a") as journal:
        journal.write('\n{"op": "batch", "num')
    write_json(folder / OPEN, {"flow_run_id": None})
    assert "died without ending" in close_lost_runs(workspace)[0]
    run = client.get_run(tracker.state["run_id"])
    assert (run.info.status, run.data.metrics) == ("KILLED", {"loss": 1.5})


def test_one_refused_record_holds_back_no_other(workspace, client):
    with Tracker(workspace, workspace.new_run(), workspace.tracking_uri) as tracker:
        tracker.start("refused", "a run", {})
        tracker.metrics({"before": 1})
        tracker.metrics({"hits@10": 1})
        tracker.metrics({"after": 2})
        tracker.end("FINISHED")
    run = client.get_run(tracker.state["run_id"])
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"before": 1, "after": 2})
    assert len(tracker.rejected) == 1 and "hits@10" in tracker.rejected[0]


def test_the_alias_moves_only_on_a_verdict_against_its_present_holder(workspace, client):
    verdicts = [Verdict(True, "first", None), Verdict(False, "worse", "1"), Verdict(True, "better", "1")]
    outcomes = [finished(workspace, "gate", verdict) for verdict in [*verdicts, Verdict(True, "better than 1", "1")]]
    assert [(model["version"], model["champion"]) for model in outcomes] == [
        (1, True),
        (2, False),
        (3, True),
        (4, False),
    ]
    assert str(client.get_model_version_by_alias("gate", registry.CHAMPION).version) == "3"
    assert client.get_model_version("gate", "2").description == "Did not become champion: worse."


@pytest.mark.parametrize(
    ("new", "score", "champion", "tolerance", "promote"),
    [
        ({"accuracy": 0.1}, ACCURACY, None, 0, True),
        ({"accuracy": 0.8}, ACCURACY, Champion("1", {"accuracy": 0.8}), 0, True),
        ({"accuracy": 0.79}, ACCURACY, Champion("1", {"accuracy": 0.8}), 0, False),
        ({"accuracy": 0.79}, ACCURACY, Champion("1", {"accuracy": 0.8}), 0.02, True),
        ({"accuracy": 0.9, "roc_auc": 0.6}, ROC_AUC, Champion("1", {"accuracy": 0.8, "roc_auc": 0.7}), 0, False),
        ({"accuracy": float("nan")}, ACCURACY, Champion("1", {"accuracy": 0.8}), 1, False),
        ({"accuracy": 0.9}, ACCURACY, Champion("1", {}, "a column is gone"), 0, False),
        ({}, "there are no validation nodes", Champion("1", {}), 0, False),
        ({"mae": 3.0}, MAE, Champion("1", {"mae": 4.0}), 0, True),
        ({"mae": 4.5}, MAE, Champion("1", {"mae": 4.0}), 0, False),
        ({"mae": 4.5}, MAE, Champion("1", {"mae": 4.0}), 1, True),
    ],
)
def test_the_champions_rule(new, score, champion, tolerance, promote):
    assert decide(new, score, champion, RegistrySettings(tolerance=tolerance)).promote is promote

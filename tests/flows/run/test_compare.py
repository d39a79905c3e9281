from types import SimpleNamespace

import pytest

from halograph.flows.run.compare import Trial, table_of, variants_of
from halograph.flows.run.request import Request
from halograph.flows.run.result import Evaluation, SplitMetrics, StageOutcome
from halograph.storage.errors import InputError
from halograph.trainer.objectives.node_classification import ACCURACY
from support.cli import halograph


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {edges: {path: absent.csv}}")
    return tmp_path / "job.yaml"


def test_every_combination_is_made_and_wins_over_set(job):
    request = Request.of(job, ["train.lr=5", "model.hidden=3"])
    variants = variants_of(request, ["train.lr=1e-5, 0.1", "train.fanouts=[5,5],[10,-1]"])
    jobs = [variant.request.load_job() for variant in variants]
    assert [(job.train.lr, job.fanouts, job.model.hidden) for job in jobs] == [
        (lr, fanouts, 3) for lr in (1e-5, 0.1) for fanouts in ((5, 5), (10, -1))
    ]
    assert variants[-1].label == "train.lr=0.1 train.fanouts=[10,-1]"


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["train.lr"], "takes KEY=A,B"),
        (["train.lr="], "takes KEY=A,B"),
        (["=1,2"], "takes KEY=A,B"),
        (["train.fanouts=[5,5"], "--vary train.fanouts"),
        (["train.lr=1", "train.lr=2"], "names train.lr twice"),
        (["name=a,b"], "cannot change name"),
        (["train.epoch=1,2"], "Did you mean train.epochs"),
        (["model.type=gat,gcn", "model.heads=1,2"], "With model.type=gcn model.heads=2"),
    ],
)
def test_a_mistake_in_any_combination_is_refused_before_the_first_runs(job, vary, message):
    with pytest.raises(InputError, match=message):
        variants_of(Request.of(job), vary)


def test_the_table_has_a_row_for_a_failed_run_and_no_empty_column():
    stages = {"ingest": StageOutcome(True, 0), "train": StageOutcome(False, 1)}
    evaluation = Evaluation(SplitMetrics({"accuracy": 0.5}, {}), {}, (ACCURACY,), ACCURACY)
    done = SimpleNamespace(evaluation=evaluation, metrics={"val_accuracy": 0.5, "epoch_bytes": 0}, stages=stages)
    assert table_of([Trial({"train.lr": 9}, error="NaN"), Trial({"train.lr": 0.1}, done)]) == (
        ["train.lr", "val accuracy", "stages reused"],
        [["9", "-", "failed"], ["0.1", "0.5000", "1 of 2"]],
    )


@pytest.mark.slow
def test_one_failure_does_not_stop_the_other_runs(job, prefect):
    command = halograph("compare", job, "--vary", "data.edges.path=a/x.csv,b.csv", "--json", cwd=job.parent, status=2)
    first, second = command.json()["runs"]
    assert "x.csv" in first["error"] and "b.csv" in second["error"]
    assert "2 of 2 runs failed" in command.stderr

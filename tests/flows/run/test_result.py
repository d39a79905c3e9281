import json
import math

from halograph.flows.reports.summary import score_list
from halograph.flows.run.result import Evaluation, GraphCounts, Outcome, Result, SplitMetrics, TrainingSummary
from halograph.storage.assignment import Account
from halograph.trainer.objectives.base import Score
from support.plans import plan_for


def test_the_loss_on_a_class_that_the_model_lacks_is_null():
    evaluation = Evaluation(SplitMetrics({"loss": math.inf, "accuracy": 0.5}, {}), {}, (), None)
    outcome = Outcome(GraphCounts(4, 4, 1, 3), plan_for("a"), evaluation)
    result = Result(**vars(outcome), stages={}, warnings=[], tracking_uri="", mlflow_run_id=None).to_json()
    assert json.loads(json.dumps(result, allow_nan=False))["metrics"] == {"val_loss": None, "val_accuracy": 0.5}


def test_mlflows_description_has_each_score_beside_its_baseline():
    model, constant = SplitMetrics({"mae": 2.0}, {"mae": 3.0}), SplitMetrics({"mae": 5.0}, {"mae": 6.0})
    assert score_list(Evaluation(model, {"constant": constant}, (Score("mae", "MAE"),), None)) == (
        "- **MAE:** validation 2.0000, test 3.0000 (constant baseline: validation 5.0000, test 6.0000)"
    )


def test_an_epoch_with_validation_has_its_share_of_a_steady_one():
    def summary(*epochs):
        common = {"loss": 1.0, "seconds": 2.0, "ranks": {"bytes_sent": [0], "peak_memory_bytes": [0]}}
        common["ranks"] |= {name: [0] for name in ("cache_hits", "cache_misses", "cache_host_hits")}
        return TrainingSummary.of(Account(val={}, test={}, history=[common | each for each in epochs]))

    skipped, untimed = {"val": {}}, {"val": {"loss": 1.0}}  # the second as an earlier release's checkpoint has it
    first, later = (untimed | {"validation_seconds": seconds} for seconds in (9.0, 1.0))
    assert str(summary(skipped, first, skipped, later)) == "4 epochs of 2 s (2.5 s with validation); kept epoch 1"
    assert summary(untimed, first, later).metrics()["epoch_with_validation_seconds"] == 3.0
    assert "epoch_with_validation_seconds" not in summary(untimed).metrics()

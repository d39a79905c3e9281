import json
import math

from halograph.flows.reports.summary import score_list
from halograph.flows.run.result import Evaluation, GraphCounts, Outcome, Result, SplitMetrics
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

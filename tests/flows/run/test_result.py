import json
import math

from halograph.flows.run.result import Evaluation, GraphCounts, Outcome, Result, SplitMetrics
from support.plans import plan_for


def test_the_loss_on_a_class_that_the_model_lacks_is_null():
    evaluation = Evaluation(SplitMetrics({"loss": math.inf, "accuracy": 0.5}, {}), {}, (), None)
    outcome = Outcome(GraphCounts(4, 4, 1, 3), plan_for("a"), evaluation)
    result = Result(**vars(outcome), stages={}, warnings=[], tracking_uri="", mlflow_run_id=None).to_json()
    assert json.loads(json.dumps(result, allow_nan=False))["metrics"] == {"val_loss": None, "val_accuracy": 0.5}

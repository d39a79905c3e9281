"""One rank's share of a trial: training, judged on the validation examples. No other node is scored."""

from typing import Any

from halograph.storage.assignment import Assignment
from halograph.storage.graph import VAL
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.examples import examples_in
from halograph.trainer.loop import fit
from halograph.trainer.work import prepare


def train_trial(assignment: Assignment, transport: Transport) -> dict[str, Any]:
    """The epoch that a run would keep, from 1; its validation metrics; and the objective's baselines' by name."""
    assert assignment.train is not None
    part = Part(assignment, transport)
    model, mode = prepare(assignment, assignment.train, part)
    progress = fit(model, part, mode, assignment.train, assignment.checkpoints, assignment.resume)
    by_split = examples_in(part.stored)(model, part).baselines({"val": VAL})
    baselines = {name: metrics["val"] for name, metrics in by_split.items()}
    best = progress.history[progress.best_epoch]
    return {"best_epoch": best["epoch"] + 1, "val": best["val"], "baselines": baselines}

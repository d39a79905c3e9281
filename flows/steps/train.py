"""The train step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from halograph.flows.reports import presentation
from halograph.flows.run.context import Run
from halograph.flows.run.plan_summary import PlanSummary
from halograph.flows.run.result import Evaluation, TrainingSummary
from halograph.flows.steps.baselines import baselines
from halograph.flows.steps.champion import fetch_champion, warn_if_unscored
from halograph.flows.steps.model import Draft
from halograph.flows.steps.plan import Plan
from halograph.flows.steps.replan import FarOff, PlanCheck
from halograph.flows.tracking import records
from halograph.flows.tracking.champion import Champion
from halograph.storage.assignment import Account, Assignment
from halograph.storage.graph import StoredGraph
from halograph.tasks.cluster.launcher import Event
from halograph.tasks.train import stage as task
from halograph.trainer.objectives import objective_of


@dataclass(frozen=True)
class Trained:
    assignment: Assignment
    plan: PlanSummary
    evaluation: Evaluation
    summary: TrainingSummary
    champion: Champion | None  # on the same validation examples; None if there is none, or none was sought


@contextmanager
def checkpoints(run: Run, graph: StoredGraph, draft: Draft) -> Iterator[Path]:
    identity = task.training_identity(run.job, graph, draft.card, draft.warm_start)
    with task.checkpoint_folder(run.workspace.checkpoints / identity, run.scratch("checkpoints")) as folder:
        yield folder


def train(
    run: Run, graph: StoredGraph, draft: Draft, plan: Plan, checkpoints: Path, check: PlanCheck, *, challenge: bool
) -> Trained:
    """With `challenge`, the ranks also score the champion. Raises `FarOff` if the check of the plan does."""
    trees = baselines(run, graph, draft.card.target)
    stored, champion = fetch_champion(run, graph) if challenge else (None, None)
    assignment = replace(
        plan.assignment(run, graph, run.scratch("model")),
        train=run.job.train,
        checkpoints=checkpoints,
        warm_start=draft.warm_start,
        champion=stored.folder if stored else None,
    )
    draft.card.save(assignment.model)
    code_paths = [*draft.code_paths, *([str(stored.code)] if stored and stored.code.exists() else [])]
    account = _run_ranks(run, assignment, plan, code_paths, check)

    objective = objective_of(assignment.card().target)  # the ranks may have added a threshold
    evaluation = Evaluation.of(account, objective).compared(trees, objective, graph)
    summary = TrainingSummary.of(account)
    for warning in evaluation.warnings():
        run.monitor.warn(warning)
    _record(run, account, evaluation, summary, plan.summary)
    if stored:
        champion = Champion(stored.version, account.champion_val or {}, account.champion_error)
    warn_if_unscored(run, champion)
    return Trained(assignment, plan.summary, evaluation, summary, champion)


def _run_ranks(run: Run, assignment: Assignment, plan: Plan, code_paths: list[str], check: PlanCheck) -> Account:
    objective = objective_of(assignment.card().target)

    def on_event(event: Event) -> None:
        run.monitor.on_training_event(run.job.train.epochs, objective, event)
        check.on_event(event)

    def work() -> Account | FarOff:
        try:
            return task.train(assignment, run.launcher(code_paths, on_event), plan.members)
        except FarOff as far_off:  # which is no failure of the stage
            return far_off

    outcome = run.monitor.stage("train", work)
    if isinstance(outcome, FarOff):
        raise outcome
    return outcome


def _record(run: Run, account: Account, evaluation: Evaluation, summary: TrainingSummary, plan: PlanSummary) -> None:
    run.tracker.metrics(evaluation.model.flat() | summary.metrics())
    for name, metrics in evaluation.baselines.items():
        run.tracker.metrics({f"baseline/{name}/{key}": value for key, value in metrics.flat().items()})
    if evaluation.comparison and evaluation.comparison.graph_helped is not None:
        run.tracker.metrics({"graph_helped": evaluation.comparison.graph_helped})
    run.tracker.metrics({f"plan/{name}": error for name, error in summary.errors_of(plan).items()})
    records.log_json(run.tracker, run.folder / "history.json", account.history)
    if run.monitor.decisions.exists():
        run.tracker.artifact(run.monitor.decisions)
    presentation.show_training(run, account, evaluation, summary, plan)

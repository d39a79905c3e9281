"""The predict step."""

from halograph.flows.reports import presentation
from halograph.flows.run.context import Run
from halograph.flows.run.result import Evaluation
from halograph.flows.run.workspace import PREDICTIONS
from halograph.flows.steps.model import Adopted
from halograph.flows.steps.plan import Plan
from halograph.storage.assignment import Assignment
from halograph.storage.graph import StoredGraph
from halograph.storage.secrets import without_secrets
from halograph.tasks import predict as task
from halograph.trainer.objectives import objective_of


def check_destination(destination: str | None) -> None:
    if destination:
        task.check_destination(destination)


def predict(run: Run, assignment: Assignment, destination: str | None) -> str:
    """Gather the scores that training left, and return where the predictions are."""
    return run.monitor.stage("predict", lambda: _deliver(run, assignment, destination))


def score_and_predict(run: Run, graph: StoredGraph, plan: Plan, model: Adopted) -> tuple[Evaluation, str]:
    assignment = plan.assignment(run, graph, model.folder)

    def work() -> tuple[Evaluation, str]:
        account = task.score(assignment, run.launcher(model.code_paths), plan.members)
        evaluation = Evaluation.of(account, objective_of(model.card.target))
        run.tracker.metrics(evaluation.model.flat())
        presentation.show_scores(run, evaluation)
        return evaluation, _deliver(run, assignment, run.job.predict.path)

    return run.monitor.stage("predict", work)


def _deliver(run: Run, assignment: Assignment, destination: str | None) -> str:
    path = run.folder / PREDICTIONS
    task.gather_predictions(assignment, path, run.cluster.pool)
    if destination:
        task.publish(path, destination)
    where = destination or str(path)
    run.tracker.tags({"predictions": without_secrets(where)})
    return where

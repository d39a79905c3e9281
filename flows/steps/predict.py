"""The predict step: whose scores go out, and where."""

from dataclasses import replace
from typing import NamedTuple

from halograph.flows.reports import presentation
from halograph.flows.run.context import Run
from halograph.flows.run.result import Evaluation, ModelOutcome
from halograph.flows.run.workspace import PREDICTIONS
from halograph.flows.steps.champion import fetch_champion
from halograph.flows.steps.drift import DriftGuard, check_scores
from halograph.flows.steps.model import Adopted
from halograph.flows.steps.plan import Plan
from halograph.flows.steps.train import Trained
from halograph.flows.tracking.champion import Verdict
from halograph.flows.tracking.registry import Registered
from halograph.storage.assignment import Assignment
from halograph.storage.errors import InputError, RunError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.secrets import without_secrets
from halograph.tasks import predict as task
from halograph.tasks.predict_columns import check_columns
from halograph.trainer.objectives import objective_of


class Published(NamedTuple):
    where: str | None  # None if the earlier predictions stay
    champion: ModelOutcome | None = None  # the standing one, if the predictions are its and not the new model's


class _NoChampionScores(Exception):
    """With the reason."""


def as_trial(run: Run) -> Run:
    """The run of a model that is never registered. It publishes nothing, and is held against no champion."""
    columns = tuple(name for name in run.job.predict.columns if name != "model_version")
    settings = replace(run.job.predict, path=None, from_="run", columns=columns)
    return replace(run, job=replace(run.job, predict=settings, drift=replace(run.job.drift, action="off")))


def check_destination(run: Run, graph: StoredGraph, card: ModelCard) -> None:
    settings = run.job.predict
    check_columns(settings.columns, graph)
    if settings.path:
        task.check_destination(settings.path, settings.table, task.predictions_schema(graph, card, settings))
        if task.has_embeddings_apart(graph, settings.embeddings):
            schema = task.embeddings_schema(graph)
            task.check_destination(*task.embeddings_beside(settings.path, settings.table), schema)


def embeddings_at(run: Run, graph: StoredGraph) -> str | None:
    """Where a run that has published its predictions has put the embeddings, unless they are a column of those."""
    settings = run.job.predict
    if not task.has_embeddings_apart(graph, settings.embeddings):
        return None
    if not settings.path:
        return str(run.folder / task.EMBEDDINGS)
    return without_secrets(task.embeddings_beside(settings.path, settings.table)[0])


def predict(run: Run, graph: StoredGraph, trained: Trained, verdict: Verdict, guard: DriftGuard) -> Published:
    """Publish the scores that training left, or with `predict.from: champion`, those of the champion to be."""

    def work() -> Published:
        try:
            standing = _standing_champion(run, graph, trained, verdict) if run.job.predict.from_ == "champion" else None
            scored = _score_with(standing, run, trained) if standing else trained.assignment
        except _NoChampionScores as reason:
            run.monitor.warn(
                f"No predictions are published, and the earlier ones stay: predict.from is champion, but {reason}."
            )
            return Published(None)
        champion = ModelOutcome(standing.name, int(standing.version)) if standing else None
        version = champion.version if champion else None
        check_scores(run, guard, scored, version)
        return Published(_deliver(run, scored, version or _new_version(run)), champion)

    return run.monitor.stage("predict", work)


def score_and_predict(
    run: Run, graph: StoredGraph, plan: Plan, model: Adopted, guard: DriftGuard
) -> tuple[Evaluation, str]:
    assignment = plan.assignment(run, graph, model.folder)

    def work() -> tuple[Evaluation, str]:
        account = task.score(assignment, run.launcher(model.code_paths), plan.members)
        evaluation = Evaluation.of(account, objective_of(model.card.target))
        run.tracker.metrics(evaluation.model.flat())
        presentation.show_scores(run, evaluation)
        check_scores(run, guard, assignment, model.version.version)
        return evaluation, _deliver(run, assignment, model.version.version)

    return run.monitor.stage("predict", work)


def _standing_champion(run: Run, graph: StoredGraph, trained: Trained, verdict: Verdict) -> Registered | None:
    """The champion, ready to score, or None if the new model is to take its place.

    MLflow is asked again, as the alias may have moved during the training, which overrules the verdict.
    """
    stored, unusable = fetch_champion(run, graph)
    if unusable and unusable.version is None:
        raise _NoChampionScores(unusable.error)
    version = stored.version if stored else unusable.version if unusable else None
    if verdict.promote and version == verdict.against:
        return None
    if version is None:
        raise _NoChampionScores(f"there is none, and the new model does not become it: {verdict.reason}")
    judged = unusable or trained.champion
    if stored is None or (judged and judged.version == version and judged.error):
        raise _NoChampionScores(f"version {version} cannot score this data: {judged and judged.error}")
    trained_on, edges = ModelCard.open(stored.folder).data["edges"], run.job.data.edges
    if trained_on and edges and trained_on["undirected"] != edges.undirected:
        undirected = str(trained_on["undirected"]).lower()
        raise _NoChampionScores(f"version {version} was trained with data.edges.undirected: {undirected}")
    return stored


def _score_with(champion: Registered, run: Run, trained: Trained) -> Assignment:
    """On the parts and workers that training used."""
    assignment = replace(trained.assignment, model=champion.folder, train=None, champion=None, checkpoints=None)
    launcher = run.launcher([str(champion.code), str(run.job_folder)])

    def attempt() -> None:
        present = {member.name: member for member in run.cluster.members}
        if gone := [worker.name for worker in trained.plan.workers if worker.name not in present]:
            raise RunError(f"the worker {gone[0]} has gone")
        task.score(assignment, launcher, [present[worker.name] for worker in trained.plan.workers])

    try:
        run.with_restarts(attempt)
    except (InputError, RunError) as error:  # the new model is sound, and is still to be registered
        raise _NoChampionScores(f"version {champion.version} failed to score: {str(error).rstrip('.')}") from error
    return assignment


def _new_version(run: Run) -> int | None:
    """Only MLflow can number a model. It is asked ahead of the run's end only where the predictions need that."""
    if "model_version" not in run.job.predict.columns:
        return None
    version = run.tracker.reserve_version(run.job.name)
    if version is None:
        run.monitor.warn("The predictions' model_version is null, as MLflow has not yet given the model a number.")
    return version


def _deliver(run: Run, assignment: Assignment, version: int | None) -> str:
    path, settings = run.folder / PREDICTIONS, run.job.predict
    task.gather_predictions(assignment, path, run.cluster.pool, settings.columns, version)
    if settings.path:
        if (embeddings := run.folder / task.EMBEDDINGS).exists():  # first, so that a failure leaves the earlier scores
            task.publish(embeddings, *task.embeddings_beside(settings.path, settings.table))
        task.publish(path, settings.path, settings.table)
    where = without_secrets(settings.path or str(path))
    run.tracker.tags({"predictions": where} | ({"predictions.model_version": version} if version else {}))
    return where

"""The steps of a run that concern its model: settling it, training it, scoring with it and registering it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halograph.flows.pyfunc import package_model
from halograph.flows.reports import presentation
from halograph.flows.run import results
from halograph.flows.run.context import Run
from halograph.flows.steps.planning import Plan, compare_with_plan
from halograph.flows.tracking import records, registry
from halograph.flows.tracking.journal import mlflow_client
from halograph.storage.assignment import Assignment
from halograph.storage.files import write_json
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.job import MODEL_TYPES, CacheSettings
from halograph.tasks import predict as predict_stage
from halograph.tasks.ingest.guard import row_counts
from halograph.tasks.train import model_card
from halograph.tasks.train import stage as train_stage


@dataclass(frozen=True)
class Draft:
    """A model that has yet to be trained."""

    card: ModelCard
    warm_start: Path | None


@dataclass(frozen=True)
class Trained:
    assignment: Assignment
    verdict: registry.Verdict


def draft_model(run: Run, graph: StoredGraph, *, to_train: bool) -> Draft:
    """Everything that can be refused about the model is refused here, before any rank starts."""
    warm = None
    if to_train:
        model_card.check_trainable(run.job, graph)
        warm = _warm_start(run)
    card = model_card.draft_card(run.job, graph, run.cluster.pool, ModelCard.open(warm) if warm else None)
    _check_code_and_destination(run, card)
    return Draft(card, warm)


def adopt_model(run: Run, reference: str) -> tuple[ModelCard, Path]:
    """Fetch a registered model, whose settings replace the job's."""
    model = _fetch(run, reference, "model")
    card = ModelCard.open(model.folder)
    # Inference goes chunk by chunk as sampled mode's does, and fetches each row too seldom for a cache to help.
    train = replace(run.job.train, mode="sampled", fanouts=None, precision=card.precision)  # type: ignore[arg-type]
    run.job = replace(run.job, model=card.settings, train=train, cache=CacheSettings(policy="none"))
    run.code_paths.append(str(model.code))
    run.result["model"] = {"name": model.name, "version": int(model.version)}
    run.tracker.tags({"model": f"{model.name}/{model.version}"})
    _check_code_and_destination(run, card)
    return card, model.folder


def check_scorable(run: Run, graph: StoredGraph, card: ModelCard) -> None:
    run.cluster.pool.submit(model_card.check_scorable, card, graph).result()


@contextmanager
def checkpoints(run: Run, graph: StoredGraph, draft: Draft) -> Iterator[Path]:
    identity = train_stage.training_identity(run.job, graph, draft.card, draft.warm_start)
    with train_stage.checkpoint_folder(run.workspace.checkpoints / identity, _scratch(run, "checkpoints")) as folder:
        yield folder


def train(run: Run, graph: StoredGraph, draft: Draft, plan: Plan, checkpoints: Path) -> Trained:
    champion, unreachable = _champion(run) if run.caller.promote else (None, None)
    if champion and champion.code.exists():
        run.code_paths.append(str(champion.code))
    assignment = replace(
        _scoring(run, graph, plan, _scratch(run, "model")),
        train=run.job.train,
        checkpoints=checkpoints,
        warm_start=draft.warm_start,
        champion=champion.folder if champion else None,
    )
    draft.card.save(assignment.model)
    account = run.stage("train", lambda: train_stage.train(assignment, run.launcher, plan.members))
    run.result["loss"] = [record["loss"] for record in account["history"]]
    _record_metrics(run, account)
    records.log_json(run.tracker, run.folder / "history.json", account["history"])
    if run.decisions.exists():
        run.tracker.artifact(run.decisions)
    compare_with_plan(run, plan)
    presentation.show_training(run, account["history"])
    if not run.caller.promote:
        return Trained(assignment, registry.Verdict(False, "it was trained for a comparison", None))
    rescored = unreachable or account.get("champion")
    against = champion.version if champion else None
    return Trained(assignment, registry.judge(account["val"], rescored, against, run.job.registry.tolerance))


def predict(run: Run, assignment: Assignment) -> None:
    run.stage("predict", lambda: _deliver_predictions(run, assignment))


def score_and_predict(run: Run, graph: StoredGraph, plan: Plan, model: Path) -> None:
    assignment = _scoring(run, graph, plan, model)

    def work() -> None:
        _record_metrics(run, predict_stage.score(assignment, run.launcher, plan.members))
        _deliver_predictions(run, assignment)

    run.stage("predict", work)


def register(run: Run, graph: StoredGraph, trained: Trained) -> None:
    source = model_card.model_source(run.job.model)
    package_model(trained.assignment.model, run.folder / "model", source, run.job_folder)
    if run.caller.promote:
        write_json(run.workspace.last_good(run.job.name), row_counts(graph))
    run.tracker.artifact(run.folder / "model")
    run.verdict = trained.verdict


def _scratch(run: Run, name: str) -> Path:
    return run.folder / "scratch" / name


def _scoring(run: Run, graph: StoredGraph, plan: Plan, model: Path) -> Assignment:
    return Assignment(
        graph=graph.folder,
        model=model,
        scores=_scratch(run, "scores"),
        backend=run.job.train.backend,
        embeddings=run.job.predict.embeddings,
        **plan.assignment_fields(),
    )


def _check_code_and_destination(run: Run, card: ModelCard) -> None:
    if card.settings.type not in MODEL_TYPES:
        run.code_paths.append(str(run.job_folder))
    for warning in model_card.check_code(card, run.job.train.backend, run.code_paths):
        run.warn(warning)
    if run.job.predict.path and run.caller.promote:
        predict_stage.check_destination(run.job.predict.path)


def _fetch(run: Run, reference: str, purpose: str) -> registry.Registered:
    client = mlflow_client(run.workspace, run.tracker.state["uri"])
    return registry.fetch(client, reference, _scratch(run, purpose))


def _warm_start(run: Run) -> Path | None:
    reference = run.job.train.warm_start
    try:
        return _fetch(run, reference, "warm").folder if reference else None
    except registry.NotRegistered:
        if reference != f"{run.job.name}@{registry.CHAMPION}":
            raise
    run.warn(f"There is no {reference} yet, so training starts afresh.")  # a nightly job's first night
    return None


def _champion(run: Run) -> tuple[registry.Registered | None, dict[str, str] | None]:
    """The champion, if there is one, or else why that could not be found out. Training goes on either way."""
    try:
        client = mlflow_client(run.workspace, run.tracker.state["uri"])
        return registry.fetch_champion(client, run.job.name, _scratch(run, "champion")), None
    except Exception as error:
        return None, {"error": f"it could not be fetched from MLflow ({str(error)[:200]})"}


def _record_metrics(run: Run, account: dict[str, Any]) -> None:
    run.result["metrics"] = results.final_metrics(account)
    run.tracker.metrics(run.result["metrics"])


def _deliver_predictions(run: Run, assignment: Assignment) -> None:
    path, destination = run.folder / "predictions.parquet", run.job.predict.path if run.caller.promote else None
    predict_stage.gather_predictions(assignment, path, run.cluster.pool)
    if destination:
        predict_stage.publish(path, destination)
    run.result["predictions"] = destination or str(path)
    run.tracker.tags({"predictions": records.without_password(run.result["predictions"])})

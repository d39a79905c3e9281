"""Settles a run's model: one to train, or a registered one to score with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halograph.flows.config.task_keys import check_task_keys
from halograph.flows.run.context import Run
from halograph.flows.run.result import ModelOutcome
from halograph.flows.run.workspace import DOWNLOADS
from halograph.flows.steps.profile import check_feasible
from halograph.flows.tracking import records, registry
from halograph.flows.tracking.store import mlflow_client
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.job import MODEL_TYPES, AutoJob, CacheSettings, Job
from halograph.tasks.train import adoption, model_card, recipe, typed_card
from halograph.trainer.features.survey import is_surveyed, layouts_of


@dataclass(frozen=True)
class Draft:
    """A model that has yet to be trained."""

    card: ModelCard
    warm_start: Path | None
    code_paths: tuple[str, ...]  # where a user's class may be imported from


@dataclass(frozen=True)
class Adopted:
    """A registered model, downloaded."""

    card: ModelCard
    folder: Path
    code_paths: tuple[str, ...]
    version: ModelOutcome
    job: Job  # the run's job, with the model's task and settings in place of its own


def settle(run: Run, graph: StoredGraph) -> tuple[Run, dict[str, Any]]:
    """The run with all that `model.type: auto` leaves open decided, and those choices by dotted key."""
    if not isinstance(run.job, AutoJob):
        return run, {}
    warm = _warm_start(run)
    job, chosen = recipe.settled(run.job, graph, ModelCard.open(warm) if warm else None)
    check_task_keys(job)  # again, now that the head is known
    records.log_job(run.tracker, job, run.folder)
    return replace(run, job=job), chosen


def draft_model(run: Run, graph: StoredGraph, *, to_train: bool) -> Draft:
    """Everything that can be refused about the model is refused here, before any rank starts."""
    warm = None
    if to_train:
        model_card.check_trainable(run.job, graph)
        for warning in model_card.validation_warnings(run.job, graph):
            run.monitor.warn(warning)
        warm = _warm_start(run)
    card = model_card.draft_card(run.job, graph, run.cluster.pool, ModelCard.open(warm) if warm else None)
    for warning in [*model_card.input_warnings(card), *typed_card.message_warnings(card, graph)]:
        run.monitor.warn(warning)
    survey_features(run, graph, card)
    check_feasible(run, graph, card)  # first, as checking a user's class builds its weights
    return Draft(card, warm, _checked_code_paths(run, card))


def adopt_model(run: Run, reference: str) -> Adopted:
    model = _fetch(run, reference, "model")
    card = ModelCard.open(model.folder)
    as_trained = adoption.with_settings_of(card, run.job)
    records.log_job(run.tracker, as_trained, run.folder)
    for warning in adoption.setting_warnings(card, run.job):
        run.monitor.warn(warning)
    # Inference goes chunk by chunk as sampled mode's does, and fetches each row too seldom for a cache to help.
    train = replace(as_trained.train, mode="sampled", fanouts=as_trained.train.fanouts if card.inputs.timed else None)
    job = replace(as_trained, train=train, cache=CacheSettings(policy="none"))
    run.tracker.tags({"model": f"{model.name}/{model.version}"})
    code_paths = _checked_code_paths(run, card, str(model.code))
    return Adopted(card, model.folder, code_paths, ModelOutcome(model.name, int(model.version)), job)


def ready_to_score(run: Run, graph: StoredGraph, model: Adopted) -> Adopted:
    """The model as the ranks will load it. It may have gained a rule for gaps."""
    run.cluster.pool.submit(model_card.ready_to_score, model.folder, graph, run.job.data.fill).result()
    card = ModelCard.open(model.folder)
    survey_features(run, graph, card)
    check_feasible(run, graph, card)
    for warning in adoption.column_warnings(model.card, graph):
        run.monitor.warn(warning)
    return replace(model, card=card)


def survey_features(run: Run, graph: StoredGraph, card: ModelCard) -> None:
    """On a worker, as the driver would otherwise read every feature when it describes the workload."""
    if not is_surveyed(graph, card):
        run.cluster.pool.submit(layouts_of, graph, card).result()


def _checked_code_paths(run: Run, card: ModelCard, *stored: str) -> tuple[str, ...]:
    code_paths = stored if card.settings.type in MODEL_TYPES else (*stored, str(run.job_folder))
    for warning in model_card.check_code(card, run.job.train.backend, code_paths):
        run.monitor.warn(warning)
    return code_paths


def _fetch(run: Run, reference: str, purpose: str) -> registry.Registered:
    client = mlflow_client(run.workspace, run.tracker.state["uri"])
    return registry.fetch(client, reference, run.scratch(purpose), run.scratch(DOWNLOADS))


def _warm_start(run: Run) -> Path | None:
    reference = run.job.train.warm_start
    try:
        return _fetch(run, reference, "warm").folder if reference else None
    except registry.Unusable as error:
        raise InputError(f"train.warm_start: {error} Or run once with --set train.warm_start=null.") from error
    except registry.NotRegistered:
        if reference != f"{run.job.name}@{registry.CHAMPION}":
            raise
    run.monitor.warn(f"There is no {reference} yet, so training starts afresh.")  # a nightly job's first night
    return None

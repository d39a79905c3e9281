"""The flows: ingest -> reorder -> profile -> map -> partition -> cache -> train -> predict."""

from pathlib import Path
from typing import Any

from prefect import Flow, flow
from prefect.runtime import flow_run

from halograph.flows.run.context import Run, open_run
from halograph.flows.run.request import Request
from halograph.flows.steps import planning, training


def retrain(run: Run) -> None:
    graph = planning.ingest(run)
    draft = training.draft_model(run, graph, to_train=True)
    orderings = planning.reorder(run, graph)
    with training.checkpoints(run, graph, draft) as checkpoints:
        for attempt in run.attempts():
            with attempt:  # made again, on the workers that remain, if a rank is lost
                fitted = planning.fit_to_cluster(run, graph, draft.card, orderings)
                trained = training.train(run, graph, draft, fitted, checkpoints)
        training.predict(run, trained.assignment)
        training.register(run, graph, trained)


def plan(run: Run) -> None:
    graph = planning.ingest(run)
    draft = training.draft_model(run, graph, to_train=False)
    orderings = planning.reorder(run, graph)
    for attempt in run.attempts():
        with attempt:
            planning.fit_to_cluster(run, graph, draft.card, orderings)


def score(run: Run, reference: str) -> None:
    card, model = training.adopt_model(run, reference)
    graph = planning.ingest(run, to_score=card)
    training.check_scorable(run, graph, card)
    orderings = planning.reorder(run, graph)
    for attempt in run.attempts():
        with attempt:
            fitted = planning.fit_to_cluster(run, graph, card, orderings)
            training.score_and_predict(run, graph, fitted, model)


def _run_name() -> str:
    started = flow_run.scheduled_start_time.astimezone()
    # The time comes first, as MLflow's table shows only the start of a name.
    return f"{started:%Y-%m-%d %H.%M.%S} {Path(flow_run.parameters['job']).stem}".translate(dict.fromkeys(b"/%&><"))


@flow(name="halograph-run", flow_run_name=_run_name, persist_result=False)
def run_flow(
    job: str,
    overrides: list[str] | None = None,
    date: str | None = None,
    workspace: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    site: str | None = None,
) -> dict[str, Any]:
    """Train a model on a job's tables, score every node, and register the model."""
    with open_run("run", Request.of(job, overrides, date, workspace, workers, scheduler, site)) as run:
        retrain(run)
    return run.result


@flow(name="halograph-plan", flow_run_name=_run_name, persist_result=False)
def plan_flow(
    job: str,
    overrides: list[str] | None = None,
    date: str | None = None,
    workspace: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    site: str | None = None,
) -> dict[str, Any]:
    """Go through every stage before training."""
    with open_run("plan", Request.of(job, overrides, date, workspace, workers, scheduler, site)) as run:
        plan(run)
    return run.result


@flow(name="halograph-predict", flow_run_name=_run_name, persist_result=False)
def predict_flow(
    job: str,
    model: str,
    overrides: list[str] | None = None,
    date: str | None = None,
    workspace: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    site: str | None = None,
) -> dict[str, Any]:
    """Score a job's tables with a registered model."""
    with open_run("predict", Request.of(job, overrides, date, workspace, workers, scheduler, site)) as run:
        score(run, model)
    return run.result


FLOWS: dict[str, Flow[..., dict[str, Any]]] = {"run": run_flow, "plan": plan_flow, "predict": predict_flow}

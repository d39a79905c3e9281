"""The flows: ingest -> reorder -> profile -> map -> partition -> cache -> baselines -> train -> predict."""

from collections.abc import Callable
from dataclasses import replace

from halograph.flows.run.context import Run
from halograph.flows.run.result import GraphCounts, Outcome
from halograph.flows.steps.drift import guard_scoring, guard_training, store_profile
from halograph.flows.steps.ingest import ingest
from halograph.flows.steps.model import adopt_model, draft_model, ready_to_score, settle
from halograph.flows.steps.plan import fit_to_cluster
from halograph.flows.steps.predict import as_trial, check_destination, embeddings_at, predict, score_and_predict
from halograph.flows.steps.register import register, remember_counts
from halograph.flows.steps.reorder import reorder
from halograph.flows.steps.replan import PlanCheck
from halograph.flows.steps.train import Trained, checkpoints, train


def retrain(run: Run, *, trial: bool = False) -> Outcome:
    """Train a model on a job's tables, predict with it, and register the model."""
    graph = ingest(run)
    run, chosen = settle(run, graph)
    run = as_trial(run) if trial else run
    draft = draft_model(run, graph, to_train=True)
    check_destination(run, graph, draft.card)
    guard = guard_training(run, graph, draft.card)
    orderings = reorder(run, graph)
    check = PlanCheck(run)

    def plan_and_train() -> Trained:  # done again, on the workers that remain, if a rank is lost
        return check.replanning(
            lambda measured: fit_to_cluster(run, graph, draft.card, orderings, measured),
            lambda fitted: train(run, graph, draft, fitted, checkpoint_folder, check, challenge=not trial),
        )

    with checkpoints(run, graph, draft) as checkpoint_folder:
        trained = run.with_restarts(plan_and_train)
        store_profile(run, guard, trained.assignment)
        verdict = register(run, graph, trained, trial=trial)
        predictions, scorer = predict(run, graph, trained, verdict, guard)
    if not trial:
        remember_counts(run, graph)
    made = Outcome(GraphCounts.of(graph), trained.plan, trained.evaluation, trained.summary, predictions, scorer)
    return replace(made, verdict=verdict, chosen=chosen, embeddings=predictions and embeddings_at(run, graph))


def plan(run: Run) -> Outcome:
    """Go through every stage before training."""
    graph = ingest(run)
    run, chosen = settle(run, graph)
    draft = draft_model(run, graph, to_train=False)
    check_destination(run, graph, draft.card)
    orderings = reorder(run, graph)
    fitted = run.with_restarts(lambda: fit_to_cluster(run, graph, draft.card, orderings))
    return Outcome(GraphCounts.of(graph), fitted.summary, chosen=chosen)


def score(run: Run, *, model: str) -> Outcome:
    """Score a job's tables with a registered model."""
    adopted = adopt_model(run, model)
    scoring = replace(run, job=adopted.job)
    graph = ingest(scoring, to_score=adopted.card)
    adopted = ready_to_score(scoring, graph, adopted)
    check_destination(scoring, graph, adopted.card)
    guard = guard_scoring(scoring, graph, adopted)
    orderings = reorder(scoring, graph)

    def plan_and_score() -> Outcome:
        fitted = fit_to_cluster(scoring, graph, adopted.card, orderings)
        evaluation, predictions = score_and_predict(scoring, graph, fitted, adopted, guard)
        made = Outcome(GraphCounts.of(graph), fitted.summary, evaluation, None, predictions, adopted.version)
        return replace(made, embeddings=embeddings_at(scoring, graph))

    return scoring.with_restarts(plan_and_score)


FLOWS: dict[str, Callable[..., Outcome]] = {"run": retrain, "plan": plan, "predict": score}

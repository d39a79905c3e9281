"""What a run adds to the two UIs as it goes, beyond its metrics."""

import base64
from collections.abc import Sequence

from prefect.logging import get_run_logger

from halograph.flows.reports.data_report import report_markdown
from halograph.flows.reports.plan_picture import plan_svg
from halograph.flows.reports.plan_report import outcome_markdown, plan_markdown
from halograph.flows.reports.summary import result_markdown, score_list
from halograph.flows.reports.training_plots import TrainingPlots
from halograph.flows.run.context import Run
from halograph.flows.run.plan_summary import PlanSummary
from halograph.flows.run.result import Evaluation, GraphCounts, Result, TrainingSummary
from halograph.flows.tracking import records
from halograph.storage.assignment import Account
from halograph.storage.graph import StoredGraph
from halograph.storage.quoting import for_terminal

DRAWING_WORKERS = 3  # at most; a run has about as many pictures


def show_data(run: Run, graph: StoredGraph, warnings: Sequence[str]) -> None:
    counts, text = GraphCounts.of(graph), report_markdown(graph, warnings)
    run.artifacts.markdown("data", text, f"{counts.nodes:,} nodes, {counts.edges:,} edges")
    if graph.schema:  # data.json cannot show how the tables hang together
        (run.folder / "data.md").write_text(text, encoding="utf-8")
        run.tracker.artifact(run.folder / "data.md")


def show_plan(run: Run, graph: GraphCounts, plan: PlanSummary) -> None:
    text, picture = plan_markdown(graph, plan), plan_svg(plan)
    records.log_json(run.tracker, run.folder / "plan.json", plan.to_json())
    for name, content in (("plan.md", text), ("plan.svg", picture)):
        (run.folder / name).write_text(content, encoding="utf-8")
        run.tracker.artifact(run.folder / name)
    # Prefect stores no files, so the picture travels inside the text.
    inline = base64.b64encode(picture.encode()).decode()
    run.artifacts.markdown(
        "plan", f"{text}\n\n![The plan](data:image/svg+xml;base64,{inline})\n", "Shares, routes and memory"
    )
    rivals = {name.replace(" ", "_"): rival.epoch_seconds for name, rival in plan.alternatives.items()}
    run.tracker.metrics({"predicted_epoch_seconds": plan.predicted_epoch_seconds})
    run.tracker.metrics({f"plan/{name}_epoch_seconds": seconds for name, seconds in rivals.items()})


def show_training(
    run: Run, account: Account, evaluation: Evaluation, summary: TrainingSummary, plan: PlanSummary
) -> None:
    """Called once training has ended."""
    history, threshold = account.history, evaluation.threshold
    show_scores(run, evaluation)
    run.artifacts.markdown("plan-outcome", outcome_markdown(plan, summary), "Predicted and measured")
    if len(history) < run.job.train.epochs:
        run.artifacts.progress(1, f"stopped early, after {len(history)} epochs")
    names = [worker.name for worker in plan.workers]
    cut = threshold.probability if threshold else None
    plots = TrainingPlots(
        history, evaluation.shown, names, plan.predicted_hit_rate, evaluation.unit, account.curves, cut
    )
    shares = min(len(run.cluster.members), DRAWING_WORKERS)
    try:
        for drawn in [run.cluster.pool.submit(plots.draw, run.folder / "plots", n, shares) for n in range(shares)]:
            drawn.result()
    except Exception as error:  # hours of training must not be lost for a picture
        run.monitor.warn(f"The plots could not be drawn: {error}")
    else:
        run.tracker.artifact(run.folder / "plots")


def show_scores(run: Run, evaluation: Evaluation) -> None:
    asked, stored = run.job.predict.threshold, evaluation.threshold
    if stored:
        run.tracker.metrics({"threshold": stored.probability})
    if asked is not None and asked != (stored and stored.rule):
        had = repr(stored.rule) if stored else "none"
        run.monitor.warn(f"predict.threshold is {asked!r}, but the model was trained with {had}, and keeps to that.")
    if evaluation.shown:
        found = evaluation.model.flat()
        names = [f"{split}_{score.name}" for score in evaluation.shown for split in ("val", "test")]
        records.log_scores(run.tracker, {name: found[name] for name in names if name in found})
    if text := score_list(evaluation):
        records.describe(run.tracker, text)
    if evaluation.ranking:
        records.log_json(run.tracker, run.folder / "ranking.json", evaluation.ranking)
    if evaluation.search and (recall := evaluation.search.get("recall")) is not None:
        run.tracker.metrics({"search_recall": recall})


def show_result(run: Run, result: Result) -> None:
    """Called last in a run that succeeded, when the tracker has closed."""
    description = "What the run made"
    if result.evaluation and (score := result.evaluation.headline):
        description = f"val_{score.name} {score.text(result.evaluation.model.val[score.name])}"
    run.artifacts.markdown("result", result_markdown(result), description)
    if result.model:
        get_run_logger().info(for_terminal(f"{result.model}."))

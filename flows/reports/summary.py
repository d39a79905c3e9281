"""A run's result for people: on a terminal, and as Markdown for Prefect."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from halograph.flows.reports import markdown
from halograph.flows.run.result import Evaluation, Result, SplitMetrics
from halograph.storage.assignment import Metrics
from halograph.storage.quoting import for_line
from halograph.trainer.objectives.base import Score


def print_summary(result: Result, workspace: Path, servers: Mapping[str, str]) -> None:
    lines = {"Graph": str(result.graph), "Workers": _workers(result), "Training": str(result.training or "")}
    if evaluation := result.evaluation:
        lines |= {
            "Validation": _scores(evaluation, evaluation.model.val),
            "Test": _scores(evaluation, evaluation.model.test),
        }
        if score := evaluation.headline:
            rivals = (f"{name} {score.text(found.val[score.name])}" for name, found in evaluation.baselines.items())
            lines["Baselines"] = ", ".join(rivals) + f" (validation {score.name})" if evaluation.baselines else ""
    lines |= {"Model": str(result.model or ""), "Predictions": result.predictions or ""}
    option = "" if workspace == Path.cwd() / ".halograph" else f" --workspace {shlex.quote(str(workspace))}"
    where = f"Prefect {servers.get('prefect')}, MLflow {servers.get('mlflow')}"
    lines["UIs"] = where if servers else f"open Prefect and MLflow with `halograph ui{option}`"
    print()
    for title, text in lines.items():
        if text:
            print(f"{title:<12} {for_line(text)}")


def result_markdown(result: Result) -> str:
    facts = {
        "Model": str(result.model or ""),
        "Training": str(result.training or ""),
        "Workers": _workers(result),
        "Predictions": result.predictions or "",
    }
    stages = [[name, "reused" if x.reused else "done", f"{x.seconds:.1f}"] for name, x in result.stages.items()]
    sections = {
        "Result": markdown.facts(facts),
        "Scores": _score_table(result.evaluation) if result.evaluation else "",
        "Warnings": markdown.bullets(result.warnings),
        "Stages": markdown.table(["Stage", "Outcome", "Seconds"], stages),
    }
    return markdown.sections(sections)


def score_list(evaluation: Evaluation) -> str:
    """For MLflow, which draws a table with no room between its cells."""

    def by_split(score: Score, found: SplitMetrics) -> str:
        splits = {"validation": found.val, "test": found.test}
        return ", ".join(f"{split} {score.text(m[score.name])}" for split, m in splits.items() if score.name in m)

    def beside_baselines(score: Score) -> str:
        rivals = (f" ({name} baseline: {by_split(score, found)})" for name, found in evaluation.baselines.items())
        return by_split(score, evaluation.model) + "".join(rivals)

    return markdown.facts({_capitalised(score.title): beside_baselines(score) for score in evaluation.shown})


def _capitalised(title: str) -> str:
    return title[0].upper() + title[1:]


def _workers(result: Result) -> str:
    return ", ".join(f"{worker.name} ({worker.nodes:,} nodes)" for worker in result.plan.workers)


def _scores(evaluation: Evaluation, metrics: Metrics) -> str:
    return ", ".join(f"{x.name} {x.text(metrics[x.name])}" for x in evaluation.shown if x.name in metrics)


def _score_table(evaluation: Evaluation) -> str:
    columns = {"Validation": evaluation.model.val, "Test": evaluation.model.test}
    for name, baseline in evaluation.baselines.items():
        columns |= {f"Validation, {name} baseline": baseline.val, f"Test, {name} baseline": baseline.test}
    rows = [
        [_capitalised(x.title), *(x.text(m[x.name]) if x.name in m else "" for m in columns.values())]
        for x in evaluation.shown
    ]
    return markdown.table(["Score", *columns], rows) if rows else ""

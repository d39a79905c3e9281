"""A run's result for people: on a terminal, and as Markdown for Prefect."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from halograph.flows.reports import markdown
from halograph.flows.reports.links import link_facts
from halograph.flows.run.result import Evaluation, Result, SplitMetrics
from halograph.storage.assignment import Metrics
from halograph.storage.quoting import for_line
from halograph.trainer.objectives.base import Score


def print_summary(result: Result, workspace: Path, servers: Mapping[str, str]) -> None:
    lines = {"Graph": str(result.graph), "Workers": _workers(result), "Chosen": _chosen(result)}
    lines["Training"] = str(result.training or "")
    if evaluation := result.evaluation:
        lines |= {
            "Validation": _scores(evaluation, evaluation.model.val),
            "Test": _scores(evaluation, evaluation.model.test),
            "Threshold": _threshold(evaluation),
            **link_facts(evaluation),
        }
        if score := evaluation.headline:
            found = {name: x.val[score.name] for name, x in evaluation.baselines.items() if score.name in x.val}
            rivals = ", ".join(f"{name} {score.text(value)}" for name, value in found.items())
            lines["Baselines"] = rivals and f"{rivals} (validation {score.name})"
        lines["Finding"] = _about_graph(evaluation)
    lines |= {"Model": str(result.model or ""), "Predictions": result.predictions or ""}
    lines["Embeddings"] = result.embeddings or ""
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
        "Finding": _about_graph(result.evaluation) if result.evaluation else "",
        "Threshold": _threshold(result.evaluation) if result.evaluation else "",
        **(link_facts(result.evaluation) if result.evaluation else {}),
        "Chosen": _chosen(result),
        "Training": str(result.training or ""),
        "Workers": _workers(result),
        "Predictions": result.predictions or "",
        "Embeddings": result.embeddings or "",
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

    scores = {_capitalised(score.title): beside_baselines(score) for score in evaluation.shown}
    more = {"Threshold": _threshold(evaluation), **link_facts(evaluation)}
    return markdown.facts({"Finding": _about_graph(evaluation), **scores, **more})


def _about_graph(evaluation: Evaluation) -> str:
    return evaluation.comparison.about_graph if evaluation.comparison else ""


def _threshold(evaluation: Evaluation) -> str:
    if not (threshold := evaluation.threshold):
        return ""
    if threshold.label is None:
        return f"each class from a probability of {threshold.probability:.4g}"
    chosen = f", for the best validation {threshold.rule}" if isinstance(threshold.rule, str) else ""
    splits = {"validation": evaluation.model.val, "test": evaluation.model.test}
    return f"{threshold.label!r} from a probability of {threshold.probability:.4g}{chosen}" + "".join(
        f"; {split} precision {found['precision']:.4f}, recall {found['recall']:.4f}"
        for split, found in splits.items()
        if "precision" in found
    )


def _chosen(result: Result) -> str:
    """The keys by their last part, as the whole would fill several lines. The JSON result has them in full."""

    def item(key: str, value: object) -> str:
        name = key.rpartition(".")[2]
        return name if value is True else f"{name} {value if isinstance(value, str) else json.dumps(value)}"

    return ", ".join(item(key, value) for key, value in (result.chosen or {}).items() if value is not False)


def _capitalised(title: str) -> str:
    return title[0].upper() + title[1:]


def _workers(result: Result) -> str:
    return ", ".join(f"{worker.name} ({worker.nodes:,} nodes)" for worker in result.plan.workers)


def _scores(evaluation: Evaluation, metrics: Metrics) -> str:
    return ", ".join(f"{x.name} {x.text(metrics[x.name])}" for x in evaluation.shown if x.name in metrics)


def _score_table(evaluation: Evaluation) -> str:
    columns = {"Model": evaluation.model, **{f"Baseline {name}": x for name, x in evaluation.baselines.items()}}
    by_split = {"validation": [x.val for x in columns.values()], "test": [x.test for x in columns.values()]}
    rows = [
        [f"{_capitalised(x.title)}, {split}", *(x.text(m[x.name]) if x.name in m else "" for m in found)]
        for x in evaluation.shown
        for split, found in by_split.items()
        if x.name in found[0]
    ]
    return markdown.table(["Score", *columns], rows) if rows else ""

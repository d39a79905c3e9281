"""What a search found: for a terminal, for Prefect, and as JSON. Every score is of the validation examples."""

import json
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halograph.flows.reports import markdown
from halograph.flows.reports.terminal import print_table
from halograph.flows.tuning.study import Study, Trial
from halograph.storage.assignment import Metrics
from halograph.storage.quoting import for_line
from halograph.trainer.objectives.base import Objective, Score

SHOWN = 5  # of the best trials, on a terminal


@dataclass(frozen=True)
class Findings:
    """`best`, `score` and `baselines` need a trial that has finished."""

    study: Study
    earlier: int  # trials that had ended before this command
    objective: Objective
    trees: dict[str, Metrics]
    chosen: dict[str, Any]  # what `model.type: auto` decided
    tuned_job: Path

    @property
    def best(self) -> Trial:
        return self.study.ranking()[0]

    @property
    def score(self) -> Score:
        return self.objective.selects_by(self.best.val)

    @property
    def baselines(self) -> dict[str, Metrics]:
        return self.best.baselines | self.trees

    def text(self, val: Metrics) -> str:
        score = self.objective.selects_by(val)
        return f"validation {score.title} {score.text(val[score.name])}"

    def to_json(self) -> dict[str, Any]:
        return {
            "tuned_job": str(self.tuned_job),
            "metric": f"val_{self.score.name}",
            "best": _trial_json(self.best),
            "trials": list(map(_trial_json, self.study.trials)),
            "baselines": {name: _prefixed(metrics) for name, metrics in self.baselines.items()},
            "study": {"name": self.study.folder.name, "earlier_trials": self.earlier},
        }


def trial_line(findings: Findings, trial: Trial) -> str:
    if trial.state == "failed":
        return f"Trial {trial.number} failed: {trial.error}"
    if trial.state == "unfinished":
        return f"Trial {trial.number} was stopped after {len(trial.curve)} epochs."
    deed = "finished" if trial.state == "finished" else "was pruned"
    record = ", the best so far" if trial.state == "finished" and trial == findings.best else ""
    length = f"{len(trial.curve)} epochs and {trial.seconds:.0f} s"
    return f"Trial {trial.number} {deed} after {length}: {findings.text(trial.val)}{record}."


def print_findings(findings: Findings) -> None:
    shown, first = findings.study.ranking()[:SHOWN], findings.study.trials[0]
    print()
    print_table(*_table(findings, shown if first in shown else [*shown, first]))
    print()
    next_step = f"halograph run {shlex.quote(str(findings.tuned_job))}"
    for title, text in (_facts(findings) | {"Next": next_step}).items():
        print(f"{title:<12} {for_line(text)}")


def as_markdown(findings: Findings) -> str:
    ranking = findings.study.ranking()
    others = [trial for trial in findings.study.trials if trial.state != "finished"]
    table = markdown.table(*_table(findings, ranking + others))
    return markdown.sections({"Search": markdown.facts(_facts(findings)), "Trials": table})


def _facts(findings: Findings) -> dict[str, str]:
    best, first, score = findings.best, findings.study.trials[0], findings.score
    states = Counter(trial.state for trial in findings.study.trials)
    counts = ", ".join(f"{states[x]} {x}" for x in ("finished", "pruned", "failed", "unfinished") if states[x])
    rivals = ", ".join(f"{name} {score.text(found[score.name])}" for name, found in findings.baselines.items())
    return {
        "Trials": counts + (f" ({findings.earlier} from earlier)" if findings.earlier else ""),
        "Best": f"trial {best.number}, {findings.text(best.val)}",
        "Job's own": f"trial 1, {findings.text(first.val) if first.state == 'finished' else first.state}",
        "Baselines": f"{rivals} (validation {score.title})",
        "Settings": str(findings.tuned_job),
    }


def _table(findings: Findings, trials: list[Trial]) -> tuple[list[str], list[list[str]]]:
    score, keys = findings.score, list(findings.study.trials[0].settings)

    def row(trial: Trial) -> list[str]:
        result = score.text(trial.val[score.name]) if trial.state == "finished" else trial.state
        values = (trial.settings[key] for key in keys)
        return [str(trial.number), result, *(x if isinstance(x, str) else json.dumps(x) for x in values)]

    return ["trial", f"val {score.title}", *(key.partition(".")[2] for key in keys)], list(map(row, trials))


def _trial_json(trial: Trial) -> dict[str, Any]:
    return {
        "number": trial.number,
        "state": trial.state,
        "settings": trial.settings,
        "metrics": _prefixed(trial.val) if trial.state in ("finished", "pruned") else {},
        "best_epoch": trial.best_epoch,
        "epochs": len(trial.curve),
        "seconds": trial.seconds,
        "workers": trial.workers,
        "error": trial.error,
        "mlflow_run_id": trial.mlflow_run_id,
    }


def _prefixed(val: Metrics) -> Metrics:
    return {f"val_{name}": value for name, value in val.items()}

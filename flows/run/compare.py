"""One run for each combination of some settings, under one MLflow parent. Equal stages are made once, as always."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from halograph.flows.config.job_file import checked_date
from halograph.flows.config.settings_file import parse_yaml
from halograph.flows.reports import markdown
from halograph.flows.reports.terminal import progress_display
from halograph.flows.run.launch import serving
from halograph.flows.run.request import Caller, Request, assignments
from halograph.flows.run.workspace import Workspace
from halograph.storage.errors import InputError, RunError
from halograph.storage.quoting import for_line, for_run_name, for_terminal
from halograph.tasks.cluster.local import LocalMachine

if TYPE_CHECKING:
    from halograph.flows.run.result import Result
    from halograph.flows.tracking.journal import Tracker

_COSTS = {  # metric: heading, format; a column that no run has is left out
    "best_epoch": ("best epoch", "{:.0f}"),
    "epoch_seconds": ("s/epoch", "{:.3g}"),
    "epoch_bytes": ("bytes/epoch", "{:,.0f}"),
    "cache_hit_rate": ("cache hits", "{:.0%}"),
}


@dataclass(frozen=True)
class Variant:
    values: dict[str, Any]  # by dotted key
    request: Request

    @property
    def label(self) -> str:
        return " ".join(f"{key}={_shown(value)}" for key, value in self.values.items())


@dataclass(frozen=True)
class Trial:
    """A variant's result, or why it has none."""

    varied: dict[str, Any]
    result: "Result | None" = None
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"varied": self.varied, **(self.result.to_json() if self.result else {"error": self.error})}


def variants_of(request: Request, vary: Sequence[str]) -> list[Variant]:
    """Every combination, each checked, so that a mistake in the last does not wait for the others to train."""
    axes: dict[str, list[Any]] = {}
    for text in vary:
        key, _, inside = (piece.strip() for piece in text.partition("="))
        values = parse_yaml(f"[{inside}]", f"--vary {key}")
        if not key or not isinstance(values, list) or not values:
            raise InputError(f"--vary takes KEY=A,B, as in model.type=gcn,sage, not {text!r}.")
        if key in axes:
            raise InputError(f"--vary names {key} twice. Give all its values at once, as in {key}=A,B,C.")
        if key == "name":
            raise InputError("--vary cannot change name, as the runs share one MLflow experiment.")
        axes[key] = values
    request = replace(request, date=checked_date(request.date))  # the same data on both sides of midnight
    variants = []
    for combination in itertools.product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        variants.append(Variant(chosen, replace(request, overrides=[*request.overrides, *assignments(chosen)])))
        try:
            variants[-1].request.load_job()
        except InputError as error:
            raise InputError(f"With {variants[-1].label}: {error}") from None
    return variants


def compare(variants: Sequence[Variant]) -> tuple[list[Trial], Exception | None]:
    """Every variant's trial, as one failure does not stop the rest; and what to raise for those that failed."""
    print(f"Comparing {len(variants)} runs...", file=sys.stderr)
    trials, errors = [], {}
    with serving("compare", variants[0].request) as machine, _parent_run(variants) as parent:
        for number, variant in enumerate(variants, start=1):
            print(f"\nRun {number} of {len(variants)}: {for_line(variant.label)}", file=sys.stderr)
            try:
                trials.append(Trial(variant.values, _run(variant, parent.state["run_id"], machine)))
            except (InputError, RunError) as error:
                print(for_terminal(f"Error: {error}"), file=sys.stderr)
                trials.append(Trial(variant.values, error=str(error)))
                errors[variant.label] = error
        _describe(parent, trials)
        parent.end("FAILED" if errors else "FINISHED")
    if not errors:
        return trials, None
    kind = InputError if all(isinstance(error, InputError) for error in errors.values()) else RunError
    reasons = "".join(f"\n{label}: {error}" for label, error in errors.items())
    return trials, kind(f"{len(errors)} of {len(variants)} runs failed.{reasons}")


def table_of(trials: Sequence[Trial]) -> tuple[list[str], list[list[str]]]:
    results = [trial.result for trial in trials if trial.result]
    columns: dict[str, tuple[str, Callable[[float], str]]] = {}  # by metric: its heading, and how a value is written
    for evaluation in filter(None, (result.evaluation for result in results)):
        for score in evaluation.shown:
            if score in (evaluation.shown[0], evaluation.headline):  # more would not fit a terminal
                columns |= {f"{x}_{score.name}": (f"{x} {score.title}", score.text) for x in ("val", "test")}
    columns = {name: column for name, column in columns.items() if any(name in result.metrics for result in results)}
    for name, (heading, form) in _COSTS.items():
        if any(result.metrics.get(name) for result in results):
            columns[name] = heading, form.format

    def row(trial: Trial) -> list[str]:
        metrics, stages = (trial.result.metrics, trial.result.stages) if trial.result else ({}, {})
        figures = [write(metrics[name]) if name in metrics else "-" for name, (_, write) in columns.items()]
        reused = f"{sum(stage.reused for stage in stages.values())} of {len(stages)}" if trial.result else "failed"
        return [*map(_shown, trial.varied.values()), *figures, reused]

    headings = [*trials[0].varied, *(heading for heading, _ in columns.values()), "stages reused"]
    return headings, [row(trial) for trial in trials]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _run(variant: Variant, parent_id: str, machine: LocalMachine | None) -> "Result":
    from halograph.flows.run.prefect_flow import run_as_flow

    with progress_display() as display:
        caller = Caller(display, {"mlflow.parentRunId": parent_id}, variant.label, machine)
        return run_as_flow("run", variant.request, caller, trial=True)


def _describe(parent: "Tracker", trials: Sequence[Trial]) -> None:
    from halograph.flows.tracking import records

    headings, rows = table_of(trials)  # as a list, since MLflow draws a table with no room between its cells
    lines = (", ".join(f"{heading} {cell}" for heading, cell in zip(headings, row, strict=True)) for row in rows)
    records.describe(parent, markdown.bullets(lines))


@contextmanager
def _parent_run(variants: Sequence[Variant]) -> Iterator["Tracker"]:
    """Journalled like any run, so that the next run closes it if this process is killed."""
    from halograph.flows.run.lost_runs import open_record
    from halograph.flows.tracking.journal import PATIENCE_SECONDS, Tracker

    site, keys = variants[0].request.load_site(), ", ".join(variants[0].values)
    workspace = Workspace.create(site)
    folder = workspace.new_run()
    tracker = Tracker(workspace, folder, site.tracking_uri or workspace.tracking_uri)
    with open_record(workspace, folder, tracker), tracker:
        tracker.start(variants[0].request.load_job().name, for_run_name(f"compare {keys}"), {"command": "compare"})
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while tracker.state["run_id"] is None:
                tracker.check()
                if tracker.problem and time.monotonic() > deadline:
                    raise RunError(f"MLflow cannot open the comparison's parent run: {tracker.problem}")
                time.sleep(0.05)
            yield tracker
        except BaseException as error:
            tracker.end("FAILED" if isinstance(error, Exception) else "KILLED")
            tracker.try_once()
            raise

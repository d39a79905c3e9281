"""What a person at a terminal sees: progress on standard error, and a summary on standard output."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table


class Display:
    """Follows a run. This one shows nothing."""

    def stage_started(self, name: str) -> None: ...

    def stage_ended(self, name: str, seconds: float, outcome: str) -> None: ...

    def trained(self, epochs: float, total: int, note: str | None = None) -> None: ...

    def warn(self, message: str) -> None: ...


class Terminal(Display):
    """A live bar for the current stage, and a line for each finished one. A log file gets only the lines."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<10}"),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}"),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            disable=not self._console.is_terminal,
        )
        self._bar: TaskID = self._bars.add_task("starting", total=None, note="")

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def stage_started(self, name: str) -> None:
        self._show(name)

    def stage_ended(self, name: str, seconds: float, outcome: str) -> None:
        style = {"failed": "red", "reused": "dim"}.get(outcome)
        self._console.print(f"{name:<10} {outcome:<7} {seconds:6.1f} s", style=style)
        self._show("")

    def trained(self, epochs: float, total: int, note: str | None = None) -> None:
        self._bars.update(self._bar, completed=epochs, total=total)
        if note:
            self._bars.update(self._bar, note=note)

    def warn(self, message: str) -> None:
        self._console.print(f"Warning: {message}", style="yellow")

    def _show(self, description: str) -> None:
        self._bars.remove_task(self._bar)
        self._bar = self._bars.add_task(description, total=None, note="")


def print_summary(result: Mapping[str, Any], workspace: Path, servers: Mapping[str, str]) -> None:
    graph, metrics = result["graph"], result.get("metrics", {})
    lines = {"Graph": ", ".join(f"{count:,} {name}" for name, count in graph.items())}
    lines["Workers"] = ", ".join(f"{worker['name']} ({worker['nodes']:,} nodes)" for worker in result["workers"])
    if "loss" in result:
        lines["Training"] = (
            f"{len(result['loss'])} epochs of {metrics['epoch_seconds']:.3g} s; kept epoch {metrics['best_epoch']}"
        )
    for split, title in (("val", "Validation"), ("test", "Test")):
        shown = [name for name in ("accuracy", "macro_f1", "roc_auc", "pr_auc") if f"{split}_{name}" in metrics]
        lines[title] = ", ".join(f"{name} {metrics[f'{split}_{name}']:.4f}" for name in shown)
    if model := result.get("model"):
        lines["Model"] = f"{model['name']} version {model['version']}"
        if "champion" in model:
            lines["Model"] += f", {'now' if model['champion'] else 'not'} the champion: {model['reason']}"
    lines["Predictions"] = result.get("predictions", "")
    option = "" if workspace == Path.cwd() / ".halograph" else f" --workspace {shlex.quote(str(workspace))}"
    where = f"Prefect {servers.get('prefect')}, MLflow {servers.get('mlflow')}"
    lines["UIs"] = where if servers else f"open Prefect and MLflow with `halograph ui{option}`"
    print()
    for title, text in lines.items():
        if text:
            print(f"{title:<12} {text}")


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.print(table) if console.is_terminal else Console(markup=False, width=1000).print(table)

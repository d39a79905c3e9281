"""What a person at a terminal sees: progress on standard error, and tables on standard output."""

from typing import Self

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


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.print(table) if console.is_terminal else Console(markup=False, width=1000).print(table)

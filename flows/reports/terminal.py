"""What a person at a terminal sees: progress on standard error, and tables on standard output."""

import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table

from halograph.storage.quoting import for_line, for_terminal

SILENT_SECONDS = 10.0  # after which a log says what is going on; each further such line waits twice as long


class Display(AbstractContextManager["Display"]):
    """Follows a run. This one shows nothing."""

    def stage_started(self, name: str) -> None: ...

    def stage_ended(self, name: str, seconds: float, outcome: str) -> None: ...

    def trained(self, epochs: float, total: int, note: str | None = None) -> None: ...

    def log(self, line: str) -> None:
        """What a live bar shows anyway."""

    def tell(self, line: str) -> None:
        """What is to stay on the screen."""

    def warn(self, message: str) -> None: ...

    def __exit__(self, *error: object) -> None: ...


def progress_display() -> Display:
    """What suits standard error."""
    return Bars() if _console(stderr=True).is_terminal else Lines()


class Bars(Display):
    """A live bar for the current stage, and a line for each finished one."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<10}"),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=5,
        )
        self._bar: TaskID = self._bars.add_task("starting", total=None, note="")

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bars.stop()

    def stage_started(self, name: str) -> None:
        self._bars.remove_task(self._bar)
        self._bar = self._bars.add_task(name, total=None, note="")

    def stage_ended(self, name: str, seconds: float, outcome: str) -> None:
        style = {"failed": "red", "reused": "dim"}.get(outcome)
        self._console.print(_stage_line(name, seconds, outcome), style=style, soft_wrap=True)
        self.stage_started("")

    def trained(self, epochs: float, total: int, note: str | None = None) -> None:
        self._bars.update(self._bar, completed=epochs, total=total)
        if note:
            self._bars.update(self._bar, note=note)

    def tell(self, line: str) -> None:
        self._console.print(for_terminal(line), soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(for_terminal(f"Warning: {message}"), style="yellow", soft_wrap=True)


class Lines(Display):
    """For a pipe or a file, where a long silence cannot be told from a hang."""

    def __init__(self) -> None:
        self._doing: tuple[str, float] | None = ("Starting", time.monotonic())  # and since when
        self._spoke_at, self._patience = time.monotonic(), SILENT_SECONDS
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        self.log("Starting...")
        threading.Thread(target=self._break_silences, name="lines", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()

    def stage_started(self, name: str) -> None:
        self._spoke_at, self._patience = time.monotonic(), SILENT_SECONDS
        self._doing = f"In {name}", self._spoke_at

    def stage_ended(self, name: str, seconds: float, outcome: str) -> None:
        self._doing = None
        self.log(_stage_line(name, seconds, outcome))

    def log(self, line: str) -> None:
        self._spoke_at = time.monotonic()
        with suppress(OSError):  # a reader that has gone must not fail the run
            sys.stderr.write(f"{for_terminal(line)}\n")
            sys.stderr.flush()

    def tell(self, line: str) -> None:
        self.log(line)

    def warn(self, message: str) -> None:
        self.log(f"Warning: {message}")

    def _break_silences(self) -> None:
        while not self._ended.wait(SILENT_SECONDS / 10):
            if (doing := self._doing) and time.monotonic() - self._spoke_at >= self._patience:
                self._patience *= 2
                self.log(f"{doing[0]}, {time.monotonic() - doing[1]:.0f} s so far...")


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(*map(for_line, headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(for_line, row))
    _console(width=None if _console().is_terminal else 1000).print(table)


def _stage_line(name: str, seconds: float, outcome: str) -> str:
    return f"{name:<10} {outcome:<7} {seconds:6.1f} s"


def _console(*, stderr: bool = False, width: int | None = None) -> Console:
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)

"""One night: tonight's export, `halograph run` with whatever befalls it, and what must hold by the morning."""

import random
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import psutil

from benchmarks.commands import HALOGRAPH
from benchmarks.soak import exports
from benchmarks.soak.machines import Site, wait_until

RUN_SECONDS = 400  # "a run ends in bounded time"
STATUS_IN_MLFLOW = {0: "FINISHED", 1: "FAILED", 2: "FAILED", 128 + signal.SIGTERM: "KILLED", -signal.SIGKILL: "KILLED"}

Driver = subprocess.Popen[bytes]


@dataclass
class Night:
    number: int  # also the runs' `train.seed`, by which they are found in MLflow
    site: Site
    random: random.Random
    export: dict[str, pd.DataFrame]
    last_trained_on: dict[str, pd.DataFrame] | None  # the export of the last night that got as far as training
    exits: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def run(self, *, exits: int = 0, says: str = "", midway: Callable[[Driver], object] | None = None) -> None:
        """Run the job, and note each way in which it does not end as expected. `midway` strikes during training."""
        site, name = self.site, f"night-{self.number:02}-{len(self.exits)}"
        exports.write(self.export, site.folder)
        published, checkpoints = self._published(), set(self.checkpoints())
        driver = site.start(
            name, [HALOGRAPH, "run", "job.yaml", "--site", "site.yaml", "--set", f"train.seed={self.number}"]
        )
        if midway:
            wait_until(lambda: len(set(self.checkpoints()) - checkpoints) > 1 or driver.poll(), RUN_SECONDS, 0.01)
            with self._ranks_held() as held:
                midway(driver) if held else self.problems.append("training was over before the fault could strike")
        if not wait_until(lambda: driver.poll() is not None, RUN_SECONDS):
            self.problems.append(f"the run did not end within {RUN_SECONDS} s")
            driver.kill()
        self.exits.append(driver.wait())

        output = site.output(name)
        checks = {
            f"the exit status was {driver.returncode}, not {exits}": driver.returncode == exits,
            f"it did not say {says!r}": says in output,
            "it printed a traceback": "Traceback" not in output,
            "it left a process": wait_until(lambda: not site.processes(name) and not site.ranks(), 60, 1),
            "it ended well but published nothing": driver.returncode != 0 or self._published() != published,
            "it failed but changed the predictions": driver.returncode == 0 or self._published() == published,
        }
        self.problems += [f"{problem} (see output/{name}.log)" for problem, holds in checks.items() if not holds]

    def checkpoints(self) -> list[Path]:
        with suppress(FileNotFoundError):  # a run that ends takes its folder away
            return list(self.site.workspace.glob("checkpoints/*/epoch-*"))
        return []

    def damage(self, path: Path) -> None:
        content = bytearray(path.read_bytes())
        content[self.random.randrange(len(content))] ^= 1 << self.random.randrange(8)
        with path.open("r+b") as file:  # in place, as a rank may have it mapped
            file.write(content)

    @contextmanager
    def _ranks_held(self) -> Iterator[bool]:
        """Training takes a second, so it is made to wait for the fault."""
        ranks = self.site.ranks()
        _signal(ranks, signal.SIGSTOP)
        try:
            yield bool(ranks)
        finally:
            _signal(ranks, signal.SIGCONT)

    def _published(self) -> tuple[int, bytes] | None:
        path = self.site.folder / "latest.parquet"
        return (path.stat().st_mtime_ns, path.read_bytes()) if path.exists() else None


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)

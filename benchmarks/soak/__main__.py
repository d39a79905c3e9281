"""A month of nightly runs on real servers, with changing data and a fault on most nights.

python -m benchmarks.soak [--nights N] [--seed S] [--faults NAME...] [--keep FOLDER]

It exits with status 1 if a run misbehaves, a status is untrue, a process is left, a worse model becomes champion,
or the disk keeps filling.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.commands import halograph
from benchmarks.machine import summary
from benchmarks.soak import exports, faults, records
from benchmarks.soak.machines import Site
from benchmarks.soak.night import Night

KEPT_NIGHTS = 3  # by `gc`, which counts in days and so is given their real length
# What may be on disk, in first nights: those kept, twice over for restarts, repeated runs and a growing graph.
MOST_NIGHTS_ON_DISK = 2 * KEPT_NIGHTS
HISTORY = ("mlflow", "prefect")  # the record of every run, which `gc` leaves alone


@dataclass(frozen=True)
class Disk:
    bytes: int
    files: int

    @classmethod
    def of(cls, folders: Sequence[Path]) -> "Disk":
        files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
        return cls(sum(path.stat().st_size for path in files), len(files))


@dataclass(frozen=True)
class Morning:
    night: Night
    champion: int
    working: Disk  # the workspace and the temporary folder, without the history
    history: Disk


def live_through(site: Site, schedule: Sequence[faults.Fault], seed: int) -> Iterator[Morning]:
    starts: list[float] = []
    trained_on = None
    print("| night | fault | exit | seconds | champion | MB after gc | files after gc |\n" + "|---" * 7 + "|")
    for number, fault in enumerate(schedule, start=1):
        starts.append(time.time())
        night = Night(number, site, random.Random(f"{seed} {number}"), exports.tables(number), trained_on)
        fault(night)
        trained_on = night.export if night.exits[-1] != 2 else trained_on
        night.problems += [f"the {name} service ended by itself" for name in site.dead_services()]
        site.revive()

        days = str((time.time() - starts[-KEPT_NIGHTS:][0]) / 86400)
        halograph("gc", "--site", "site.yaml", "--days", days, "--run-days", days, folder=site.folder)
        working = [site.temporary, *(path for path in site.workspace.glob("*/") if path.name not in HISTORY)]
        history = [site.workspace / name for name in HISTORY]
        morning = Morning(night, int(records.champion(site).version), Disk.of(working), Disk.of(history))
        cells = [number, fault.__name__.replace("_", " "), ", then ".join(map(str, night.exits))]
        cells += [f"{time.time() - starts[-1]:.0f}", morning.champion]
        cells += [f"{morning.working.bytes / 1e6:.1f}", morning.working.files]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        for problem in night.problems:
            print(f"night {number}: {problem}", file=sys.stderr, flush=True)
        yield morning


def disk_problems(mornings: Sequence[Morning]) -> Iterator[str]:
    for unit in ("bytes", "files"):
        first, *later = (getattr(morning.working, unit) for morning in mornings)
        if max(later, default=0) > MOST_NIGHTS_ON_DISK * first:
            yield f"after gc there were up to {max(later):,} {unit}, against {first:,} after the first night"


def soak(folder: Path, schedule: Sequence[faults.Fault], seed: int) -> list[str]:
    with Site(folder) as site:
        mornings = list(live_through(site, schedule, seed))
        nights = [morning.night for morning in mornings]
        unseen, problems = records.judge_champions(site, nights, [morning.champion for morning in mornings])
        problems += [f"night {night.number}: {problem}" for night in nights for problem in night.problems]
        problems += [*records.status_problems(site, nights), *disk_problems(mornings)]
        problems += [f"a process outlived the services: {command}" for command in site.stop()]
    print("\n| champion | accuracy on an unseen graph |\n|---|---|")
    print("\n".join(f"| {version} | {accuracy:.4f} |" for version, accuracy in unseen.items()))
    growth = (mornings[-1].history.bytes - mornings[0].history.bytes) / max(len(mornings) - 1, 1)
    print(f"\nMLflow's and Prefect's records grew by {growth / 1e6:.2f} MB a night.")
    return problems


def main() -> None:
    by_name = {fault.__name__: fault for fault in (faults.none, *faults.FAULTS)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="+", choices=by_name, help="only these, between two quiet nights")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which stays afterwards")
    options = parser.parse_args()
    if options.nights < 2 or (options.keep and options.keep.exists()):
        parser.error("--nights must be at least 2, and the folder for --keep must not exist yet")
    chosen = [by_name[name] for name in ("none", *options.faults, "none")] if options.faults else None
    os.environ.update(MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false", MLFLOW_LOGGING_LEVEL="ERROR")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the services are stopped

    print(summary("torch", "prefect", "mlflow", "distributed") + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        problems = soak(folder, chosen or faults.schedule(options.nights, options.seed), options.seed)
    print("\n".join(["", *problems]) if problems else "\nEvery check holds.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

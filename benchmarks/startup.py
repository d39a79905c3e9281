"""What a run costs beyond its training: one epoch with every stage reused and the servers up, and `--help`.

python -m benchmarks.startup [FOLDER]

FOLDER holds edges.parquet and nodes.parquet. The default is cora, in $HALOGRAPH_DATA. The release and today's code
take turns, each in a workspace and with servers of its own.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.commands import HALOGRAPH, compile_sources, halograph, servers_up
from benchmarks.machine import summary
from benchmarks.release import release_python

PLANNING = ("ingest", "reorder", "profile", "map", "partition", "cache", "baselines")


@dataclass(frozen=True)
class Version:
    name: str
    program: Path
    folder: Path

    def timed(self, *arguments: str) -> tuple[float, str]:
        start = time.perf_counter()
        output = halograph(*arguments, folder=self.folder, program=self.program)
        return time.perf_counter() - start, output

    def run(self) -> float | None:
        """Seconds for one run of the job. None if it had to make a stage."""
        seconds, output = self.timed("run", "job.yaml", "--workers", "2", "--json")
        stages = json.loads(output)["stages"]
        made = [name for name in PLANNING if name in stages and not stages[name]["reused"]]
        split = ", ".join(f"{name} {stage['seconds']:.1f}" for name, stage in stages.items())
        outside = seconds - sum(stage["seconds"] for stage in stages.values())
        kind = f"made {', '.join(made)}" if made else "all reused"
        print(f"{self.name} ({kind}): {seconds:.1f} s = {split}, outside stages {outside:.1f}", flush=True)
        return None if made else seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("graph", nargs="?", default=Path(os.environ.get("HALOGRAPH_DATA", ""), "graphs", "cora"))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    tables = {name: Path(options.graph, f"{name}.parquet").absolute() for name in ("edges", "nodes")}
    if not all(path.exists() for path in tables.values()):
        parser.error(f"{options.graph} lacks edges.parquet or nodes.parquet. Name a folder, or set HALOGRAPH_DATA.")

    data = {name: {"path": str(path)} for name, path in tables.items()} | {"normalize": "row"}
    job = json.dumps({"data": data, "model": {"hidden": 16}, "train": {"epochs": 1}})
    programs = {"release": release_python().with_name("halograph"), "today": Path(HALOGRAPH)}
    compile_sources()

    print(summary("torch", "prefect", "mlflow", "distributed"))
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        versions = [Version(name, program, root / name) for name, program in programs.items()]
        for version in versions:
            version.folder.mkdir()
            (version.folder / "job.yaml").write_text(job)
            seconds = statistics.median(version.timed("--help")[0] for _ in range(5))
            print(f"{version.name} --help: {seconds:.2f} s", flush=True)
        for version in versions:
            stack.enter_context(servers_up(version.folder, version.program))
        rounds = [[version.run() for version in versions] for _ in range(options.repeats + 1)]

    counted = [[seconds for seconds in runs if seconds] for runs in zip(*rounds, strict=True)]
    if not all(counted):
        raise SystemExit("No run reused every stage. Is the machine busy with something else?")
    release, today = map(statistics.median, counted)
    print(f"Medians with all reused: release {release:.1f} s, today {today:.1f} s, or {today / release:.2f} of it")


if __name__ == "__main__":
    main()

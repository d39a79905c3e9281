"""What a run costs beyond its training: one epoch with every stage reused and the servers up, and `--help`.

python -m benchmarks.startup [FOLDER]

FOLDER holds edges.parquet and nodes.parquet. The default is cora, in $HALOGRAPH_DATA.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.commands import halograph, servers_up
from benchmarks.machine import summary

PLANNING = ("ingest", "reorder", "profile", "map", "partition", "cache")


def timed(*arguments: str, folder: str) -> tuple[float, str]:
    start = time.perf_counter()
    output = halograph(*arguments, folder=folder)
    return time.perf_counter() - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("graph", nargs="?", default=Path(os.environ.get("HALOGRAPH_DATA", ""), "graphs", "cora"))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    tables = {name: Path(options.graph, f"{name}.parquet").absolute() for name in ("edges", "nodes")}
    if not all(path.exists() for path in tables.values()):
        parser.error(f"{options.graph} lacks edges.parquet or nodes.parquet. Name a folder, or set HALOGRAPH_DATA.")

    print(summary("torch", "prefect", "mlflow", "distributed"))
    with tempfile.TemporaryDirectory() as folder:
        print(f"--help: {statistics.median(timed('--help', folder=folder)[0] for _ in range(5)):.2f} s", flush=True)
        data = {name: {"path": str(path)} for name, path in tables.items()} | {"normalize": "row"}
        Path(folder, "job.yaml").write_text(json.dumps({"data": data, "model": {"hidden": 16}, "train": {"epochs": 1}}))
        with servers_up(folder):
            for repeat in range(options.repeats + 1):
                seconds, output = timed("run", "job.yaml", "--workers", "2", "--json", folder=folder)
                stages = json.loads(output)["stages"]
                made = [name for name in PLANNING if not stages[name]["reused"]]
                split = ", ".join(f"{name} {stage['seconds']:.1f}" for name, stage in stages.items())
                outside = seconds - sum(stage["seconds"] for stage in stages.values())
                kind = f"made {', '.join(made)}" if made else "all reused"
                print(f"run {repeat} ({kind}): {seconds:.1f} s = {split}, outside stages {outside:.1f}", flush=True)


if __name__ == "__main__":
    main()

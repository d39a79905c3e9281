"""Test scores of the example jobs on public graphs, through `halograph run` on two workers.

python -m benchmarks.quality [CASE...]

The graphs are read from $HALOGRAPH_DATA. The exit status is 1 if a case misses its target.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.commands import halograph, servers_up
from benchmarks.machine import summary
from benchmarks.quality.cases import CASES, Case
from halograph.flows.reports.markdown import table

HEADINGS = ("case", "metric", "seeds", "mean", "lowest", "highest", "constant baseline", "target")


def measure(name: str, case: Case, data: Path, folder: Path) -> tuple[list[float], float]:
    """The test score of each seed, and that of the constant baseline, which no seed changes."""
    tables = [f"--set={key}={path}" for key, path in case.overrides(data, folder).items()]
    key, scores = f"test_{case.metric}", []
    for seed in range(case.seeds):
        arguments = ["run", str(case.job), "--workers=2", "--json", *tables, f"--set=train.seed={seed}"]
        result = json.loads(halograph(*arguments, folder=folder))
        scores.append(result["metrics"][key])
        print(f"{name}, seed {seed}: {key} {scores[-1]:.4f}", file=sys.stderr)
    return scores, result["baselines"]["constant"][key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"There is no case {unknown[0]}. Choose from {', '.join(CASES)}.")
    if not os.environ.get("HALOGRAPH_DATA"):
        parser.error("Set HALOGRAPH_DATA to the folder of real graphs.")
    data = Path(os.environ["HALOGRAPH_DATA"]).resolve()

    rows, missed = [], []
    with tempfile.TemporaryDirectory() as folder, servers_up(folder):
        for name in names:
            case = CASES[name]
            scores, constant = measure(name, case, data, Path(folder))
            figures = [f"{value:.3f}" for value in (mean(scores), min(scores), max(scores), constant)]
            rows.append([name, case.metric, case.seeds, *figures, f"{case.target:.3f}" if case.target else ""])
            if case.target and mean(scores) < case.target:
                missed.append(name)
    print(summary("torch"), table(HEADINGS, rows), sep="\n\n")
    if missed:
        sys.exit(f"Below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()

"""The example jobs, on two workers."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from benchmarks.commands import halograph, servers_up
from benchmarks.quality.cases import CASES, Case
from benchmarks.quality.report import Report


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


def examples(names: Sequence[str], data: Path, folder: Path) -> Report:
    report = Report(("case", "metric", "seeds", "mean", "lowest", "highest", "constant baseline", "target"))
    with servers_up(folder):
        for name in names:
            case = CASES[name]
            scores, constant = measure(name, case, data, folder)
            figures = [f"{value:.3f}" for value in (mean(scores), min(scores), max(scores), constant)]
            report.rows.append([name, case.metric, case.seeds, *figures, f"{case.target:.3f}" if case.target else ""])
            if case.target and mean(scores) < case.target:
                report.missed.append(f"the example {name} is below its target")
    return report

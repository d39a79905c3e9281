"""The job that `init` writes, unedited and then tuned, beside the baselines of the same runs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from benchmarks.commands import halograph
from benchmarks.quality.newcomer import SEEDS, TABLES, Run, run
from benchmarks.quality.report import Report

MOST_BEHIND = 1.0  # points, in any one run
MOST_SECONDS = 300
TUNED = ("tolokers", "twitch-de")
SCORES = ("metric", "mean", "lowest", "highest", "constant", "trees", "trees with neighbours", "lead")


def first_model(names: Sequence[str], data: Path, folder: Path) -> Report:
    """Each table's first run starts from an empty workspace, and every run starts its own services."""
    report, leads = Report(("tables", *SCORES, "slowest run (s)")), []
    for name in names:
        job = TABLES[name].init(data, folder / name)
        runs = [run(job, TABLES[name].metric, seed) for seed in SEEDS]
        slowest = max(each.seconds for each in runs)
        report.rows.append([name, *_scores(runs), f"{slowest:.0f}"])
        leads.append(mean(each.lead for each in runs))
        if min(each.lead for each in runs) < -MOST_BEHIND:
            report.missed.append(f"a run on {name} is more than {MOST_BEHIND:g} point under the best baseline")
        if slowest > MOST_SECONDS:
            report.missed.append(f"a run on {name} took over {MOST_SECONDS} s")
    report.rows.append(["mean", *[""] * (len(SCORES) - 1), f"{mean(leads):+.2f}", ""])
    if mean(leads) <= 0:
        report.missed.append("the first models are not ahead of the best baselines on average")
    return report


def tuned(names: Sequence[str], data: Path, folder: Path, minutes: float) -> Report:
    """One search, with a trial on each core, and then its job with each seed."""
    report = Report(("tables", *SCORES, "minutes", "trials"))
    cores = len(os.sched_getaffinity(0))
    for name in names:
        job = TABLES[name].init(data, folder / name)
        search = json.loads(
            halograph("tune", job.name, f"--minutes={minutes}", f"--workers={cores}", "--json", folder=job.parent)
        )
        runs = [run(Path(search["tuned_job"]), TABLES[name].metric, seed) for seed in SEEDS]
        report.rows.append([name, *_scores(runs), f"{minutes:g}", len(search["trials"])])
        if mean(each.lead for each in runs) <= 0:
            report.missed.append(f"the tuned job does not beat the best baseline on {name}")
    return report


def _scores(runs: Sequence[Run]) -> list[str]:
    scores, baselines = [each.score() for each in runs], runs[0].baselines()
    rivals = [baselines[name] for name in ("constant", "trees", "trees_with_neighbours")]
    figures = [f"{value:.2f}" for value in (mean(scores), min(scores), max(scores), *rivals)]
    return [runs[0].metric, *figures, f"{mean(each.lead for each in runs):+.2f}"]

"""Test scores on public graphs, through the `halograph` command.

python -m benchmarks.quality [CASE...] [--studies STUDY...] [--tune-minutes M]

The graphs are read from $HALOGRAPH_DATA. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.machine import summary
from benchmarks.quality.cases import CASES
from benchmarks.quality.examples import examples
from benchmarks.quality.first_model import TUNED, first_model, tuned
from benchmarks.quality.honesty import LEAKY, explanations, leaks
from benchmarks.quality.newcomer import TABLES
from benchmarks.quality.pairs import PAIR_CASES, pairs
from benchmarks.quality.race import RACED, race
from benchmarks.quality.tables import TABLE_CASES, tables
from halograph.flows.reports.markdown import table

CASES_BY_STUDY = {"first": TABLES, "leaks": LEAKY, "explain": ("planted",), "tune": TUNED, "examples": CASES}
CASES_BY_STUDY |= {"pairs": PAIR_CASES, "race": RACED, "tables": TABLE_CASES}


def main() -> None:
    known = list(dict.fromkeys(name for names in CASES_BY_STUDY.values() for name in names))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(known)}; default all")
    parser.add_argument("--studies", nargs="+", choices=CASES_BY_STUDY, default=list(CASES_BY_STUDY))
    parser.add_argument("--tune-minutes", type=float, default=30, metavar="M", help="for each search; default 30")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"There is no case {unknown[0]}. Choose from {', '.join(known)}.")
    chosen = {study: [x for x in CASES_BY_STUDY[study] if x in (options.cases or known)] for study in options.studies}
    if not any(chosen.values()):
        parser.error("None of those studies has any of those cases.")
    if not os.environ.get("HALOGRAPH_DATA"):
        parser.error("Set HALOGRAPH_DATA to the folder of real graphs.")
    data = Path(os.environ["HALOGRAPH_DATA"]).resolve()
    for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):  # so that no run reports to a site's servers
        os.environ.pop(name, None)

    search = partial(tuned, minutes=options.tune_minutes)
    studies = {"first": first_model, "leaks": leaks, "explain": explanations, "tune": search, "examples": examples}
    studies |= {"pairs": pairs, "race": race, "tables": tables}
    print(summary("torch", "scikit-learn"))
    missed = []
    for study, names in chosen.items():
        if names:
            with tempfile.TemporaryDirectory() as folder:
                report = studies[study](names, data, Path(folder))
            print(f"\n{study}\n\n{table(report.headings, report.rows)}", flush=True)
            missed += report.missed
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()

"""The benchmark's results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.clusters.cases import ALONE, AUTO, BASELINE, CLUSTERS, MISREAD, PLANS
from halograph.flows.reports.markdown import table

Cell = dict[str, Any]


def report(results: dict[str, Any]) -> str:
    cells = [cell for cell in results.get("cells", {}).values() if "train" in cell]
    if not cells:
        return "Nothing has been trained yet."
    heading = f"Emulated on {results['machine']}. Speed-ups are over equal METIS parts without migration."
    return "\n\n".join([heading, _summary(cells), _details(cells), _misread(cells), _techniques(cells), _checks(cells)])


def _speed_up(cell: Cell, plan: str) -> float:
    return float(cell["train"][BASELINE]["seconds"] / cell["train"][plan]["seconds"])


def _mean(cells: Iterable[Cell], plan: str) -> str:
    ratios = [_speed_up(cell, plan) for cell in cells if plan in cell["train"]]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""


def _where(cells: Sequence[Cell], **wanted: str) -> list[Cell]:
    return [cell for cell in cells if all(cell[key] == value for key, value in wanted.items())]


def _summary(cells: Sequence[Cell]) -> str:
    models = sorted({cell["model"] for cell in cells})
    rows = [
        [name, str(shape), *(_mean(_where(mine, model=m), AUTO) for m in models), _mean(mine, AUTO), _mean(mine, ALONE)]
        for name, shape in CLUSTERS.items()
        if (mine := _where(cells, cluster=name))
    ]
    return table(["cluster", "emulated as", *models, "all (geometric mean)", "one uncapped worker"], rows)


def _details(cells: Sequence[Cell]) -> str:
    rows = []
    for cell in sorted(cells, key=lambda cell: list(CLUSTERS).index(cell["cluster"])):
        plan = cell["plan"][AUTO]
        shares = dict(zip(plan["ranks"], plan["shares"], strict=True))
        times = [f"{cell['train'][name]['seconds'] * 1e3:.0f}" for name in (BASELINE, AUTO, ALONE)]
        times[0] += "" if cell["plan"][BASELINE]["forecast"]["fits"] else " (over the cap)"
        rows.append(
            [
                *(cell[key] for key in ("cluster", "graph", "model")),
                *times,
                f"{plan['forecast']['epoch_seconds'] * 1e3:.0f}",
                f"{_speed_up(cell, AUTO):.2f}x",
                "/".join(f"{100 * shares[rank]:.0f}" if rank in shares else "-" for rank in range(4)),
            ]
        )
    headings = ["equal, ms", "auto, ms", "one uncapped worker, ms", "auto predicted, ms", "speed-up", "nodes, %"]
    return table(["cluster", "graph", "model", *headings], rows)


def _misread(cells: Sequence[Cell]) -> str:
    rows = []
    for cell in _where(cells, cluster="uniform"):
        equal, row = cell["train"][BASELINE]["seconds"], [cell["graph"], cell["model"]]
        for run in (cell["train"][AUTO], cell["train"][MISREAD]):
            first = run.get("first_plan_seconds")
            row += [f"{equal / (first or run['seconds']):.2f}x", f"{equal / run['seconds']:.2f}x" if first else ""]
        rows.append(row)
    again = sum("first_plan_seconds" in cell["train"][AUTO] for cell in cells)
    headings = ["graph", "model", AUTO, "planned again", MISREAD, "planned again"]
    return f"Of {len(cells)} auto plans, {again} were made again. On the uniform cluster:\n\n{table(headings, rows)}"


def _techniques(cells: Sequence[Cell]) -> str:
    cells = [cell for cell in cells if set(PLANS) <= set(cell["train"])]
    names = [*(name for name in PLANS if name not in (BASELINE, AUTO)), AUTO]
    rows = [[name, *(_mean(_where(cells, cluster=cluster), name) for cluster in CLUSTERS)] for name in names]
    slow = [
        [cell["cluster"], cell["graph"], cell["model"], f"{cell['train'][BASELINE]['trunk_bytes'] / 1e6:.2f}"]
        + [
            f"{1 - cell['train'][n]['trunk_bytes'] / cell['train'][BASELINE]['trunk_bytes']:.0%}"
            for n in ("migration", AUTO)
        ]
        for cell in cells
        if CLUSTERS[cell["cluster"]].far
    ]
    headings = ["cluster", "graph", "model", "slow link, MB an epoch", "removed by migration alone", "by auto"]
    return table(["alone", *CLUSTERS], rows) + "\n\n" + table(headings, slow)


def _checks(cells: Sequence[Cell]) -> str:
    runs = [(run["forecast"], run) for cell in cells for name, run in cell["train"].items() if name != MISREAD]
    runs = list({(forecast["epoch_seconds"], run["seconds"]): (forecast, run) for forecast, run in runs}.values())
    errors = [abs(forecast["epoch_seconds"] / run["seconds"] - 1) for forecast, run in runs]
    exact = sum(forecast["row_bytes"] == run["row_bytes"] for forecast, run in runs)
    fitting = sum(cell["plan"][AUTO]["forecast"]["fits"] for cell in cells)
    lines = [
        f"Predicted epoch time is off by {statistics.median(errors):.0%} (median of {len(runs)} runs; "
        f"at most {max(errors):.0%}). Planned row bytes equal those sent in {exact} runs.",
        f"Of {len(cells)} auto plans, {fitting} fit their cap. "
        f"The fewest workers in one is {min(len(cell['plan'][AUTO]['ranks']) for cell in cells)}.",
    ]
    if measured := [cell for cell in cells if "memory" in cell]:
        pairs = [zip(cell["memory"], cell["plan"][AUTO]["forecast"]["memory_bytes"], strict=True) for cell in measured]
        ratios = [peak / predicted for pair in pairs for peak, predicted in pair]
        lines.append(
            f"Measured peaks of tensor bytes are {min(ratios):.0%} to {max(ratios):.0%} of the predicted, "
            f"and at most {max(max(cell['memory']) / cell['cap'] for cell in measured):.0%} of the cap."
        )
    return "\n".join(lines)

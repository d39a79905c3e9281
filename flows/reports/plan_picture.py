"""The plan as a picture. It is only labelled bars, and written as SVG it takes less time than importing matplotlib."""

from halograph.flows.reports.plan_report import branches, epoch_bars, label_of
from halograph.flows.run.plan_summary import PlanSummary
from halograph.storage.quoting import for_svg

WIDTH, ROW, INDENT, BAR = 860, 22, 18, 200  # pixels
FIRST_COLUMN, SECOND_COLUMN = 330, 600
STRONG, PALE, TRACK = "#2563a8", "#9db8d6", "#e8ebef"


def plan_svg(plan: PlanSummary) -> str:
    """The resource tree with each worker's busy time and memory, and the predicted epoch beside plainer plans'."""
    workers = {worker.name: worker for worker in plan.workers}
    epoch = plan.predicted_epoch_seconds
    headings = {10: "Resource tree", FIRST_COLUMN: "Busy, of an epoch", SECOND_COLUMN: "Memory in use"}
    rows = [[_text(x, text, bold=True) for x, text in headings.items()]]
    parents: dict[int, int] = {}  # by depth, the row of the latest branch
    for depth, branch in branches(plan.tree):
        parents[depth], x = len(rows), 10 + depth * INDENT
        row = [_text(x, label_of(branch))]
        if depth:
            top = (parents[depth - 1] - len(rows)) * ROW + 4
            row.append(f'<path d="M{x - INDENT + 4} {top}V-4H{x - 3}" fill="none" stroke="#888"/>')
        if worker := workers.get(branch.name or ""):
            busy, full = (
                worker.predicted_busy_seconds / epoch,
                worker.predicted_memory_bytes / worker.memory_bytes,
            )
            row += [_bar(FIRST_COLUMN, busy, f"{busy:.0%}", STRONG), _bar(SECOND_COLUMN, full, f"{full:.0%}", STRONG)]
        rows.append(row)

    rows += [[], [_text(10, "Predicted epoch", bold=True)]]
    bars = epoch_bars(plan)
    longest = max(seconds for _, seconds, _ in bars)
    for index, (name, seconds, fits) in enumerate(bars):
        note = f"{seconds:.3g} s" + ("" if fits else ", does not fit")
        rows.append([_text(10, name), _bar(FIRST_COLUMN, seconds / longest, note, PALE if index else STRONG)])
    rows += [[], [_text(10, f"Bottleneck: {plan.bottleneck}")]]

    body = "\n".join(f'<g transform="translate(0 {(y + 1) * ROW})">{"".join(row)}</g>' for y, row in enumerate(rows))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{(len(rows) + 1) * ROW}" '
        f'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>\n{body}\n</svg>\n'
    )


def _text(x: float, text: str, bold: bool = False) -> str:
    return f'<text x="{x}" font-weight="{"bold" if bold else "normal"}">{for_svg(text)}</text>'


def _bar(x: float, share: float, note: str, colour: str) -> str:
    track, filled = (
        f'<rect x="{x}" y="-12" width="{BAR * min(length, 1):.1f}" height="14" fill="{fill}"/>'
        for length, fill in ((1, TRACK), (share, colour))
    )
    return track + filled + _text(x + BAR + 6, note)

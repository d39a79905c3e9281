"""Turns measured cells into Markdown tables and a plot."""

from statistics import geometric_mean

from benchmarks.kernels.cases import LARGE_EDGES, LAYERS, STUDIES, TARGET_WIDTH
from halograph.flows.reports import markdown

SPEED_TARGETS = {"sum": 1.5, "gcn": 1.5, "sage-max": 2, "gat": 3, "gatv2": 8, "transformer": 4}
GATV2_MEMORY_TARGET = 8
SLOWEST_ALLOWED = 1 / 1.1


def _best(cell, libraries, measure="seconds"):
    runs = [run for run in cell["runs"] if run["library"] in libraries and measure in run]
    return min(runs, key=lambda run: run[measure], default=None)


def advantage(cell, measure="seconds"):
    """The best peer's figure over ours, or None if one side has none."""
    ours, peer = _best(cell, ["halograph"], measure), _best(cell, ["dgl", "pyg", "torch"], measure)
    return peer[measure] / max(ours[measure], 1e-9) if ours and peer else None


def _milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.01 else f"{seconds * 1e3:.2g}"


def _time(run):
    return run.get("failure") or _milliseconds(run["seconds"])


def _library_time(cell, libraries):
    run = _best(cell, libraries) or next((run for run in cell["runs"] if run["library"] in libraries), None)
    return _time(run) if run else ""


def _ratio(value):
    return "" if value is None else f"{value:.1f}x"


def progress_line(cell):
    times = "; ".join(f"{run['library']} ({run['config']}) {_time(run)}" for run in cell["runs"])
    return f"{cell['study']} {cell['graph']} {cell['layer']} {cell['width']}, ms: {times}  {_ratio(advantage(cell))}"


def _grid(cells, entry):
    """A row for each graph and a column for each layer."""
    layers = [layer for layer in LAYERS if any(cell["layer"] == layer for cell in cells)]
    entries = {(cell["graph"], cell["layer"]): entry(cell) for cell in cells}
    graphs = dict.fromkeys(cell["graph"] for cell in cells)
    return markdown.table(
        ["graph", *layers], [[graph, *(entries.get((graph, x), "") for x in layers)] for graph in graphs]
    )


def _comparison(cell):
    sides = (_library_time(cell, libraries) for libraries in (["halograph"], ["dgl"], ["pyg", "torch"]))
    times = " / ".join(side.replace("out of memory", "OOM") for side in sides if side)
    return times if advantage(cell) is None else f"**{_ratio(advantage(cell))}** {times}"


def _memory(cell):
    sides = (_best(cell, libraries, "peak") for libraries in (["halograph"], ["dgl", "pyg", "torch"]))
    return " / ".join(f"{run['peak'] / 1e6:,.0f}" if run else "OOM" for run in sides)


def _floor(cell):
    (run,) = cell["runs"]
    return (
        run.get("failure")
        or f"{_ratio(run['seconds'] / run['floor_seconds'])} of {_milliseconds(run['floor_seconds'])}"
    )


def _targets(cells):
    large = [cell for cell in cells if cell["width"] == TARGET_WIDTH and cell["edges"] >= LARGE_EDGES]
    goals = [(layer, "seconds", target) for layer, target in SPEED_TARGETS.items()]
    rows = []
    for layer, measure, target in [*goals, ("gatv2", "peak", GATV2_MEMORY_TARGET)]:
        ratios = [ratio for cell in large if cell["layer"] == layer and (ratio := advantage(cell, measure))]
        if ratios:
            mean, name = geometric_mean(ratios), f"{layer} {'speed' if measure == 'seconds' else 'peak memory'}"
            rows.append([name, len(ratios), _ratio(mean), _ratio(target), "met" if mean >= target else "MISSED"])
    compared = [cell for cell in cells if advantage(cell)]
    if compared:
        worst = min(compared, key=advantage)
        name = f"worst cell: {worst['graph']}, {worst['layer']}, {worst['width']}"
        verdict = "met" if advantage(worst) >= SLOWEST_ALLOWED else "MISSED"
        graphs = len({cell["graph"] for cell in compared})
        rows.append([name, graphs, f"{advantage(worst):.2f}x", f"{SLOWEST_ALLOWED:.2f}x", verdict])
    return markdown.table(["against the better peer", "graphs", "measured", "target", ""], rows)


def _layer_sections(cells):
    yield f"Geometric means at width {TARGET_WIDTH} over the graphs of {LARGE_EDGES:,} edges or more."
    yield _targets(cells)
    for width in sorted({cell["width"] for cell in cells}):
        yield f"Width {width}: **speed-up**, then milliseconds for Halograph / DGL / PyG (for sum, torch)."
        yield _grid([cell for cell in cells if cell["width"] == width], _comparison)
    large = [cell for cell in cells if cell["width"] == TARGET_WIDTH and cell["edges"] >= LARGE_EDGES]
    if large:
        yield f"Peak memory at width {TARGET_WIDTH}, in MB beyond the inputs: Halograph / the leanest peer."
        yield _grid(large, _memory)


def _sections(study, cells):
    if study == "layers":
        yield from _layer_sections(cells)
    elif study == "orderings":
        yield "Milliseconds: " + " / ".join(run["config"] for run in cells[0]["runs"]) + "."
        yield _grid(cells, lambda cell: " / ".join(map(_time, cell["runs"])))
    elif study == "floor":
        speeds = [run["bandwidth"] / 1e9 for cell in cells for run in cell["runs"] if "bandwidth" in run]
        yield f"Time as a multiple of the floor, in milliseconds. A copy ran at {geometric_mean(speeds):.0f} GB/s."
        yield _grid(cells, _floor)
    else:
        yield f"**Speed-up**, then milliseconds for Halograph / {'PyG' if study == 'plain' else 'DGL / PyG'}."
        yield _grid(cells, _comparison)


def _plot(cells, file):
    from matplotlib.figure import Figure

    widths = sorted({cell["width"] for cell in cells})
    graphs = list(dict.fromkeys(cell["graph"] for cell in cells))
    figure = Figure(figsize=(10, 1 + 2.6 * len(widths)), layout="constrained")
    bars = {}
    for axes, width in zip(figure.subplots(len(widths), squeeze=False)[:, 0], widths, strict=True):
        for cell in (cell for cell in cells if cell["width"] == width):
            index = graphs.index(cell["graph"])
            position = LAYERS.index(cell["layer"]) + 0.85 * ((index + 0.5) / len(graphs) - 0.5)
            if ratio := advantage(cell):
                bars[index] = axes.bar(position, ratio - 1, 0.85 / len(graphs), bottom=1, color=f"C{index}")
            else:
                axes.text(position, 1.05, "no peer ran", rotation=90, ha="center", va="bottom", size=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set_xticks(range(len(LAYERS)), LAYERS)
        axes.set(title=f"width {width}", ylabel="speed-up over the faster peer")
    figure.legend(
        [bars[index] for index in sorted(bars)], [graphs[index] for index in sorted(bars)], loc="outside right"
    )
    figure.savefig(file, dpi=90)


def write(cells, folder):
    """Writes kernels.md and kernels.png, and returns the Markdown."""
    cells = sorted(cells, key=lambda cell: cell["edges"])
    settings = sorted({(cell["huge_pages"], -cell["threads"]) for cell in cells})
    parts = []
    for huge_pages, threads in settings:
        group = [cell for cell in cells if (cell["huge_pages"], -cell["threads"]) == (huge_pages, threads)]
        parts.append(f"# {-threads} threads" + (", torch's huge pages on for every library" if huge_pages else ""))
        parts.extend(sorted({cell["machine"] for cell in group}))
        for study, title in STUDIES.items():
            if chosen := [cell for cell in group if cell["study"] == study]:
                parts.extend([f"## {title}", *_sections(study, chosen)])
                if study == "layers" and (huge_pages, threads) == settings[0]:
                    _plot(chosen, folder / "kernels.png")
    text = "\n\n".join(parts) + "\n"
    (folder / "kernels.md").write_text(text)
    return text

"""Turns measured cells into a plot and Markdown tables, with one figure in each of their cells."""

from statistics import geometric_mean

from benchmarks.kernels.cases import LARGE_EDGES, LAYERS, STUDIES, TARGET_WIDTH
from halograph.flows.reports import markdown

SPEED_TARGETS = {"sum": 1.5, "gcn": 2, "sage-max": 7, "gat": 7, "gatv2": 15, "transformer": 8}
GATV2_MEMORY_TARGET = 8
SLOWEST_ALLOWED = {"layers": 1 / 1.1, "epochs": 1}
ACCELERATE_TARGETS = {("tolokers", "gat"): 5, ("tolokers", "gatv2"): 5}
OURS, PEERS = ["halograph"], ["dgl", "pyg", "torch"]
NAMES = {"dgl": "DGL", "pyg": "PyG", "torch": "torch"}


def _best(cell, libraries, measure="seconds"):
    runs = [run for run in cell["runs"] if run["library"] in libraries and measure in run]
    return min(runs, key=lambda run: run[measure], default=None)


def advantage(cell, measure="seconds"):
    """The best peer's figure over ours, or None if one side has none."""
    ours, peer = _best(cell, OURS, measure), _best(cell, PEERS, measure)
    return peer[measure] / max(ours[measure], 1e-9) if ours and peer else None


def _milliseconds(seconds):
    return (
        f"{seconds * 1e3:,.0f}"
        if seconds >= 0.01
        else f"{seconds * 1e3:.1f}"
        if seconds >= 0.001
        else f"{seconds * 1e3:.2f}"
    )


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


def _speed_ups(cells):
    """A row for each graph and a column for each layer."""
    layers = [layer for layer in LAYERS if any(cell["layer"] == layer for cell in cells)]
    entries = {(cell["graph"], cell["layer"]): _ratio(advantage(cell)) for cell in cells}
    sizes = {cell["graph"]: [f"{cell['nodes']:,}", f"{cell['edges']:,}"] for cell in cells}
    rows = [[graph, *size, *(entries.get((graph, layer), "") for layer in layers)] for graph, size in sizes.items()]
    return markdown.table(["graph", "nodes", "edges", *layers], rows)


def _listing(cells, headings, entries):
    """A row for each graph and layer."""
    rows = [[cell["graph"], cell["layer"], *entries(cell)] for cell in cells]
    return markdown.table(["graph", "layer", *headings], rows)


def _times(cell):
    peer = _best(cell, PEERS)
    name = f"{NAMES[peer['library']]}, {peer['config']}" if peer else ""
    return [_library_time(cell, OURS), _library_time(cell, PEERS), name]


def _memory(cell):
    sides = (_best(cell, libraries, "peak") for libraries in (OURS, PEERS))
    return [f"{run['peak'] / 1e6:,.0f}" if run else "out of memory" for run in sides]


def _floor(cell):
    (run,) = cell["runs"]
    if "failure" in run:
        return [run["failure"], ""]
    return [_ratio(run["seconds"] / run["floor_seconds"]), _milliseconds(run["floor_seconds"])]


def _is_headline(cell):
    return cell["study"] == "layers" and cell["width"] == TARGET_WIDTH and cell["edges"] >= LARGE_EDGES


def _goals(cells):
    """Yields what is measured, the ratios that it covers, the one figure made of them, and its target."""
    means = [(layer, "seconds", "speed", target) for layer, target in SPEED_TARGETS.items()]
    for layer, measure, name, target in [*means, ("gatv2", "peak", "peak memory", GATV2_MEMORY_TARGET)]:
        chosen = [cell for cell in cells if _is_headline(cell) and cell["layer"] == layer]
        if ratios := [ratio for cell in chosen if (ratio := advantage(cell, measure))]:
            yield f"{layer} {name}", len(ratios), geometric_mean(ratios), target
    compared = [cell for cell in cells if advantage(cell)]
    for study, target in SLOWEST_ALLOWED.items():
        if chosen := [cell for cell in compared if cell["study"] == study]:
            worst, graphs = min(chosen, key=advantage), {cell["graph"] for cell in chosen}
            yield f"worst of the {study}: {worst['layer']} on {worst['graph']}", len(graphs), advantage(worst), target
    for cell in compared:
        if cell["study"] == "accelerate" and (target := ACCELERATE_TARGETS.get((cell["graph"], cell["layer"]))):
            yield f"accelerate: {cell['layer']} on {cell['graph']}", 1, advantage(cell), target


def _summary(cells):
    rows = [
        [name, graphs, f"{figure:.2f}x", f"{target:.2f}x", "met" if figure >= target else "missed"]
        for name, graphs, figure, target in _goals(cells)
    ]
    yield f"Layers: geometric means at width {TARGET_WIDTH} over the graphs of {LARGE_EDGES:,} edges or more."
    yield markdown.table(["against the better peer", "graphs", "measured", "target", "verdict"], rows)


def _comparison(cells):
    yield _speed_ups(cells)
    yield _listing(cells, ["Halograph (ms)", "faster peer (ms)", "that peer"], _times)


def _sections(study, cells):
    if study == "layers":
        for width in sorted({cell["width"] for cell in cells}):
            yield f"### Width {width}"
            yield from _comparison([cell for cell in cells if cell["width"] == width])
        if large := list(filter(_is_headline, cells)):
            yield f"### Peak memory beyond the inputs, at width {TARGET_WIDTH}"
            yield _listing(large, ["Halograph (MB)", "leanest peer (MB)"], _memory)
    elif study == "orderings":
        headings = [f"{run['config']} (ms)" for run in cells[0]["runs"]]
        yield _listing(cells, headings, lambda cell: map(_time, cell["runs"]))
    elif study == "floor":
        speeds = [run["bandwidth"] / 1e9 for cell in cells for run in cell["runs"] if "bandwidth" in run]
        yield f"The floor is the time to move each array once. A copy ran at {geometric_mean(speeds):.0f} GB/s."
        yield _listing(cells, ["time / floor", "floor (ms)"], _floor)
    else:
        yield from _comparison(cells)


def _plot(cells, file):
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    widths = sorted({cell["width"] for cell in cells})
    graphs = list(dict.fromkeys(cell["graph"] for cell in cells))
    figure = Figure(figsize=(10, 1.4 + 2.6 * len(widths)), layout="constrained")
    bars, colours = {}, colormaps["tab20"].colors
    for axes, width in zip(figure.subplots(len(widths), squeeze=False)[:, 0], widths, strict=True):
        for cell in (cell for cell in cells if cell["width"] == width):
            index = graphs.index(cell["graph"])
            position = LAYERS.index(cell["layer"]) + 0.85 * ((index + 0.5) / len(graphs) - 0.5)
            if ratio := advantage(cell):
                bars[index] = axes.bar(position, ratio - 1, 0.85 / len(graphs), bottom=1, color=colours[index % 20])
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
        parts.extend(["## Summary", *_summary(group)])
        for study, title in STUDIES.items():
            if chosen := [cell for cell in group if cell["study"] == study]:
                parts.extend([f"## {title}", *_sections(study, chosen)])
                if study == "layers" and (huge_pages, threads) == settings[0]:
                    _plot(chosen, folder / "kernels.png")
    text = "\n\n".join(parts) + "\n"
    (folder / "kernels.md").write_text(text)
    return text

"""An explanation as a picture: where the score came from, and a ranking of each kind of cause, all on one scale."""

import warnings
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from halograph.flows.reports.explanation import effect_format, number_text, parts_of, with_value
from halograph.storage.files import replacing
from halograph.storage.quoting import for_plot
from halograph.tasks.few_nodes.explanation import Explanation

RAISES, LOWERS = "#d1603d", "#3b7ea1"  # apart for the colour-blind too
MOST_BARS = 20  # in a panel
Bars = list[tuple[str, float]]


def save_picture(explanation: Explanation, path: Path) -> None:
    """In the format that the path's ending names."""
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table has the names that the font cannot draw
        figure_of(explanation).savefig(scratch, format=path.suffix[1:].lower(), dpi=110)


def figure_of(explanation: Explanation) -> Figure:
    panels = _panels(explanation)
    counts = [max(len(bars), 3) for bars in panels.values()]
    heights = [max(counts[:2]), max(counts[2:])]
    figure = Figure((13, 2.4 + 0.3 * sum(heights)), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, height_ratios=heights)
    for index, (title, bars) in enumerate(panels.items()):
        _draw(grid.flat[index], title, bars, heights[index // 2], effect_format(explanation))
    effects = [0.0, *(effect for bars in panels.values() for _, effect in bars)]
    margin = 0.22 * (max(effects) - min(effects)) or 1  # for the figures beside the bars
    grid[0, 0].set_xlim(min(effects) - margin, max(effects) + margin)
    subject = " ".join(map(for_plot, explanation.subject.split(" ", 2)))
    figure.suptitle(
        f"{for_plot(explanation.node)}: {subject} is {number_text(explanation.score)}, "
        f"against {number_text(explanation.reference_score)} among average nodes",
        fontweight="bold",
    )
    figure.supxlabel(f"Effect on the {subject}. Red raises it, and blue lowers it.", fontsize="medium")
    return figure


def _panels(explanation: Explanation) -> dict[str, Bars]:
    of = f"{'a sample of ' if explanation.sampled else ''}{explanation.neighbourhood:,}"
    panels = {
        "In all": list(parts_of(explanation).items()),
        "Its own features": [(for_plot(with_value(each)), each.effect) for each in explanation.features],
        f"Neighbours (of {of})": [
            (f"{for_plot(each.node)} (hop {each.hops}): {for_plot(with_value(each))}", each.effect)
            for each in explanation.neighbours
        ],
        "Neighbours' features, summed": [(for_plot(x.column), x.effect) for x in explanation.neighbour_features],
    }
    return {title: bars[:MOST_BARS] for title, bars in panels.items()}


def _draw(axes: Axes, title: str, bars: Bars, rows: int, effect_text: Callable[[float], str]) -> None:
    effects = [effect for _, effect in bars]
    drawn = axes.barh(range(len(bars)), effects, 0.7, color=[RAISES if effect > 0 else LOWERS for effect in effects])
    axes.bar_label(drawn, list(map(effect_text, effects)), padding=3, fontsize="small")
    axes.set_yticks(range(len(bars)), [label for label, _ in bars])
    axes.set_ylim(rows - 0.4, -0.6)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(left=False, labelbottom=True)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.set_title(title, loc="left")
    if not bars:
        axes.text(0.5, 0.5, "none", transform=axes.transAxes, ha="center", color="grey", backgroundcolor="white")

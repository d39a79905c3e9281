"""Pictures of a training's history. Matplotlib's objects are used without pyplot, which keeps global state."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from halograph.storage.pairs import LINKS, NODES, Unit
from halograph.storage.quoting import for_plot
from halograph.trainer.objectives.base import Score

History = Sequence[Mapping[str, Any]]

LABELLED_WORKERS = 8  # beyond that, a figure in every cell or a line for every worker is only clutter
_BYTES = EngFormatter("B", places=1)


def figures_of(
    history: History,
    scores: Sequence[Score],
    workers: Sequence[str],
    predicted_hit_rate: float | None = None,
    unit: Unit = NODES,
) -> dict[str, Figure]:
    """By file name. `workers` are those of the last epoch. A picture that would be empty is left out."""
    # After a restart on other workers, only the epochs since then can be told apart by worker.
    count = len(history[-1]["row_bytes"])
    recent = list(itertools.takewhile(lambda record: len(record["row_bytes"]) == count, reversed(history)))[::-1]
    steady = recent[1:] or recent  # the first epoch warms up
    names = drawable(workers, [f"rank {rank}" for rank in range(count)])
    curves = _learning_curves(history, scores, unit)
    figures = {"learning-curves": curves, "time-by-worker": _time_by_worker(steady, names)}
    if count > 1:
        figures["link-traffic"] = _link_traffic(steady, names)
    if _lookups(history[-1]).sum():
        figures["cache"] = _cache(history, recent, names, predicted_hit_rate)
    return figures


def save_figures(figures: Mapping[str, Figure], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=100)


def drawable(names: Sequence[str], stand_ins: list[str]) -> list[str]:
    """The names, if there is one for each stand-in and the font can tell them apart. Otherwise the stand-ins."""
    labels = [for_plot(name) for name in names]
    in_font = set(map(ord, "".join(labels))) <= set(get_font(findfont(FontProperties())).get_charmap())
    return labels if in_font and len(set(labels)) == len(stand_ins) else stand_ins


def _learning_curves(history: History, shown: Sequence[Score], unit: Unit) -> Figure:
    """The loss, and the validation scores. Errors, which have the label's units, get a panel apart from shares."""
    scores = [score for score in shown if score.name in history[-1]["val"]]
    groups = {
        "Validation scores": [score for score in scores if score.higher_is_better],
        "Validation errors": [score for score in scores if not score.higher_is_better],
    }
    groups = {title: group for title, group in groups.items() if group}
    figure = Figure((5 + 4 * len(groups), 3.6), layout="constrained")
    losses, *panels = figure.subplots(1, 1 + len(groups), squeeze=False)[0]
    _curve(losses, history, [record["loss"] for record in history], "training")
    validated = [record for record in history if record["val"]]
    if scores and unit != LINKS:  # held-out links are ranked, and their loss is on another scale
        _curve(losses, validated, [record["val"]["loss"] for record in validated], "validation")
    _by_epoch(losses, "Loss")
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        for score in group:
            _curve(axes, validated, [record["val"].get(score.name, np.nan) for record in validated], score.name)
        _by_epoch(axes, title)
    return figure


def _time_by_worker(history: History, names: list[str]) -> Figure:
    figure = Figure((7, min(2 + 0.35 * len(names), 20)), layout="constrained")
    axes, left = figure.subplots(), np.zeros(len(names))
    for key in (key for key in history[-1]["ranks"] if key.endswith("_seconds")):
        seconds = np.mean([record["ranks"][key] for record in history], axis=0)
        axes.barh(range(len(names)), seconds, 0.6, left, label=key.removesuffix("_seconds"))
        left = left + seconds
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(EngFormatter("s"))
    axes.set_title(f"Time in an epoch, {_span(history)}")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return figure


def _link_traffic(history: History, names: list[str]) -> Figure:
    """Rows by sender and receiver. Gradients are summed among all workers, so they get a column of their own."""
    rows = np.mean([record["row_bytes"] for record in history], axis=0)  # [sender, receiver]
    in_all = np.mean([record["ranks"]["bytes_sent"] for record in history], axis=0)
    sent = np.column_stack([rows, np.maximum(in_all - rows.sum(1), 0)])
    to_itself = np.eye(sent.shape[0], sent.shape[1], dtype=np.bool_)
    side = min(3.4 + 0.4 * len(names), 14)
    figure = Figure((side + 2.5, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(np.ma.masked_where(to_itself, sent), cmap="Blues", vmin=0, vmax=max(sent.max(), 1))
    if len(names) > LABELLED_WORKERS:
        figure.colorbar(image, format=_BYTES)
    else:
        for sender, column in np.argwhere(~to_itself):
            colour = "white" if sent[sender, column] > sent.max() / 2 else "black"
            axes.text(column, sender, _BYTES(sent[sender, column]), ha="center", va="center", color=colour, size=8)
    axes.set_xticks(
        range(len(names) + 1), [*(f"rows to {name}" for name in names), "gradients"], rotation=30, ha="right"
    )
    axes.set_yticks(range(len(names)), names)
    axes.set(ylabel="from", title=f"{_BYTES(sent.sum())} sent in an epoch, {_span(history)}")
    return figure


def _cache(history: History, recent: History, names: list[str], predicted: float | None) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    with np.errstate(invalid="ignore"):  # a worker that asked for no remote row has no rate
        overall = [np.sum(record["ranks"]["cache_hits"]) / _lookups(record).sum() for record in history]
        by_worker = np.array([record["ranks"]["cache_hits"] / _lookups(record) for record in recent]).T
    _curve(axes, history, overall, "all workers", color="black")
    for name, rates in zip(names, by_worker, strict=True) if len(names) <= LABELLED_WORKERS else ():
        _curve(axes, recent, rates, name, linewidth=1)
    if predicted is not None:
        axes.axhline(predicted, color="grey", linestyle="--", label="predicted")
    axes.set_ylim(-0.02, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _by_epoch(axes, "Remote rows found in the cache")
    return figure


def _lookups(record: Mapping[str, Any]) -> Any:
    return np.add(record["ranks"]["cache_hits"], record["ranks"]["cache_misses"], dtype=float)


def _curve(axes: Axes, history: History, values: Any, label: str, **style: Any) -> None:
    epochs = [record["epoch"] + 1 for record in history]
    axes.plot(epochs, values, marker="." if len(epochs) <= 30 else "", label=label, **style)


def _by_epoch(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend()


def _span(history: History) -> str:
    first, last = history[0]["epoch"] + 1, history[-1]["epoch"] + 1
    return f"epoch {last}" if first == last else f"mean of epochs {first} to {last}"

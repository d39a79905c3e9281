"""Pictures of how a model with two classes fares on the validation examples."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halograph.flows.reports.plots import drawable
from halograph.storage.assignment import Curves
from halograph.storage.pairs import NODES, Unit


def two_class_figures(curves: Curves, threshold: float | None, unit: Unit = NODES) -> dict[str, Figure]:
    """By file name."""
    names = drawable(curves["classes"], ["the rarer class", "the other class"])
    rule = "the likelier class" if threshold is None else f"threshold {threshold:.4g}"
    return {
        "precision-recall": _precision_recall(curves, names[0], rule, unit),
        "calibration": _calibration(curves, names[0], unit),
        "confusion": _confusion(curves, names, rule, unit),
    }


def _precision_recall(curves: Curves, name: str, rule: str, unit: Unit) -> Figure:
    figure, axes = _new_figure()
    (found, missed), (mistaken, _) = counts = np.array(curves["confusion"])
    axes.step([0, *curves["recall"]], [curves["precision"][0], *curves["precision"]], label="all thresholds")
    axes.axhline((found + missed) / counts.sum(), color="grey", linestyle="--", label="chance")
    if found + mistaken:
        axes.plot(found / (found + missed), found / (found + mistaken), "o", label=f"predictions, by {rule}")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel="recall", ylabel="precision")
    axes.set_title(f"Finding {name}, on validation {unit}", wrap=True)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _calibration(curves: Curves, name: str, unit: Unit) -> Figure:
    figure, axes = _new_figure()
    top = min(1.0, 1.1 * max(*curves["predicted_share"], *curves["actual_share"]))  # a rare class stays near 0
    axes.plot(curves["predicted_share"], curves["actual_share"], marker="o", label=f"tenths of the {unit}")
    axes.plot([0, top], [0, top], color="grey", linestyle="--", label="calibrated")
    axes.set(xlabel="mean probability", ylabel="share that has the class")
    axes.set_title(f"Calibration of {name}, on validation {unit}", wrap=True)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _confusion(curves: Curves, names: list[str], rule: str, unit: Unit) -> Figure:
    figure, axes = _new_figure()
    counts = np.array(curves["confusion"])
    shares = counts / counts.sum(axis=1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        text = f"{counts[row, column]:,}\n{share:.1%} of the row"
        axes.text(column, row, text, ha="center", va="center", color="white" if share > 0.6 else "black")
    axes.set_xticks([0, 1], names)
    axes.set_yticks([0, 1], names, rotation=90, va="center")
    axes.set(xlabel="prediction", ylabel="label", title=f"Validation {unit}, by {rule}")
    return figure


def _new_figure() -> tuple[Figure, Axes]:
    figure = Figure((6, 4.4), layout="constrained")
    return figure, figure.subplots()

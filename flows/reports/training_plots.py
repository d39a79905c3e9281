"""The pictures of a finished training. Workers draw them, as they are idle by then and the driver is not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halograph.storage.assignment import Curves
from halograph.storage.pairs import Unit
from halograph.trainer.objectives.base import Score


@dataclass(frozen=True)
class TrainingPlots:
    history: list[dict[str, Any]]
    scores: tuple[Score, ...]
    workers: list[str]
    predicted_hit_rate: float | None
    unit: Unit
    curves: Curves | None
    threshold: float | None

    def draw(self, folder: Path, share: int, shares: int) -> None:
        """Save one of several equal shares of them."""
        from halograph.flows.reports.plots import figures_of, save_figures
        from halograph.flows.reports.two_class_plots import two_class_figures

        figures = figures_of(self.history, self.scores, self.workers, self.predicted_hit_rate, self.unit)
        if self.curves:
            figures |= two_class_figures(self.curves, self.threshold, self.unit)
        by_cost = sorted(figures.items(), key=lambda named: len(named[1].axes))
        save_figures(dict(by_cost[share::shares]), folder)

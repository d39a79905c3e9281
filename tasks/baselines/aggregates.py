"""What one would ask of an example's related rows in SQL. NaN is a value that is unknown, or an aggregate of none."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.visible import Taken, Visible

LAST_ROWS = (1, 3, 10, 30)
AGGREGATES = 5 + len(LAST_ROWS)  # of each column, at most
# Windows, as shares of the training period. In two years of data they are about 3, 11, 46 and 183 days.
COUNTED_WINDOWS, SUMMED_WINDOW = (1 / 256, 1 / 64, 1 / 16, 1 / 4), 1 / 16


def activity(visible: Visible, span: float | None) -> Rows:
    """The count. With the training period's `span`: the ages of the latest and the first, and the recent counts."""
    columns: list[NDArray[np.number]] = [visible.counts]
    if span is not None:
        columns += [visible.ages(visible.stops - 1) / span, visible.ages(visible.starts) / span]
        columns += [visible.counts_within(share * span) for share in COUNTED_WINDOWS]
    return np.column_stack(columns).astype(np.float32)


class Aggregates:
    """Of `values`, which has a row for each edge that was `taken`. Means heed the edges' weights."""

    def __init__(self, visible: Visible, taken: Taken, values: Rows) -> None:
        self._visible, self._taken, self._values = visible, taken, values
        self._counts = np.bincount(taken.owners, minlength=len(visible.visits))
        self._offsets = np.append(0, np.cumsum(self._counts))
        weights = visible.topology.weights
        self._weights = np.ones(len(values), np.float32) if weights is None else weights[taken.places]
        unknown = np.isnan(values)
        self._gappy = np.flatnonzero(unknown.any(axis=0))
        self._present = (~unknown[:, self._gappy]).astype(np.float32)
        self._filled = np.where(unknown, np.float32(0), values) if len(self._gappy) else values

    def all(self, span: float | None) -> Rows:
        """The mean, sum, least and greatest. With a `span`: the means of the last few, and a recent window's sum."""
        # Where only some of the edges were taken, they stand for the others.
        scale = self._visible.counts / np.maximum(self._taken.read, 1)
        sums = self._summing(np.ones(len(self._values), bool), weighted=False) @ self._filled * scale[:, None]
        found = [self.means(), sums, self._extreme(np.fmin), self._extreme(np.fmax)]
        if span is not None:
            later = self._visible.stops[self._taken.owners] - 1 - self._taken.places  # how many edges follow each
            found += [self.means(later < count) for count in LAST_ROWS]
            recent = later < self._visible.counts_within(SUMMED_WINDOW * span)[self._taken.owners]
            found.append(self._summing(recent, weighted=False) @ self._filled)
        return np.hstack(found, dtype=np.float32)

    def means(self, chosen: NDArray[np.bool_] | None = None) -> Rows:
        summing = self._summing(np.ones(len(self._values), bool) if chosen is None else chosen, weighted=True)
        totals = np.repeat(summing @ np.ones((len(self._values), 1), np.float32), self._values.shape[1], axis=1)
        totals[:, self._gappy] = summing @ self._present
        means: Rows = summing @ self._filled / np.where(totals > 0, totals, np.nan)
        return means

    def _summing(self, chosen: NDArray[np.bool_], *, weighted: bool) -> sparse.csr_array:
        places, offsets = np.flatnonzero(chosen), np.append(0, np.cumsum(chosen))[self._offsets]
        weights = self._weights[places] if weighted else np.ones(len(places), np.float32)
        return sparse.csr_array((weights, places, offsets), (len(self._counts), len(self._values)))

    def _extreme(self, which: np.ufunc) -> Rows:
        found, some = np.full((len(self._counts), self._values.shape[1]), np.nan, np.float32), self._counts > 0
        found[some] = which.reduceat(self._values, self._offsets[:-1][some], axis=0)
        return found

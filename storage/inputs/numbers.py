"""Numbers by their rank among the training nodes, so that neither their unit nor a long tail matters."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_NORMAL = NormalDist()
# Ranks at even steps of the normal score, so that the tails are followed as closely as the middle.
_KNOT_RANKS = np.array([0, *map(_NORMAL.cdf, np.linspace(-3, 3, 49)), 1])


@dataclass(frozen=True)
class NumberCode:
    """One number as its normal score, then a ramp from 0 to 1 across each bin, then a flag for a gap."""

    knots: tuple[float, ...]  # rising values; none for a number that is 0 or 1, which stays as it is
    scores: tuple[float, ...]  # the normal score of each knot
    edges: tuple[float, ...]  # of the bins, as normal scores; none without bins
    mean: float
    flags_gaps: bool

    @property
    def width(self) -> int:
        return 1 + max(len(self.edges) - 1, 0) + self.flags_gaps

    @classmethod
    def fit(cls, sample: NDArray[Any], bins: int, *, flags_gaps: bool, is_flag: bool = False) -> Self:
        rising = np.sort(sample[np.isfinite(sample)].astype(np.float64))
        rising = rising if len(rising) else np.zeros(1)
        if is_flag:
            return cls((), (), (), float(rising.mean()), flags_gaps)

        def values_at(ranks: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.unique(np.quantile(rising, ranks, method="inverted_cdf"))

        knots = values_at(_KNOT_RANKS)
        below, up_to = np.searchsorted(rising, knots, "left"), np.searchsorted(rising, knots, "right")
        scores = [_NORMAL.inv_cdf(rank) for rank in (below + up_to) / (2 * len(rising))]  # ties share their mean rank
        edges = np.interp(values_at(np.linspace(0, 1, bins + 1)), knots, scores).tolist()
        edges = edges if len(edges) > 2 else []  # one bin would only repeat the score
        return cls(tuple(knots.tolist()), tuple(scores), tuple(edges), float(rising.mean()), flags_gaps)

    def encode(self, values: NDArray[Any], fill: str) -> NDArray[np.float32]:
        """[k] to [k, width]. A value beyond those of training counts as the nearest of them."""
        gaps = ~np.isfinite(values)
        filled = np.where(gaps, self.mean if fill == "mean" else 0, values)
        score = np.interp(filled, self.knots, self.scores) if self.knots else filled
        ramps = np.clip((score[:, None] - np.array(self.edges[:-1])) / np.diff(self.edges), 0, 1)
        return np.column_stack([score, ramps, *([gaps] if self.flags_gaps else [])]).astype(np.float32)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        knots, scores, edges = (tuple(stored[key]) for key in ("knots", "scores", "edges"))
        return cls(knots, scores, edges, stored["mean"], stored["flags_gaps"])


@dataclass(frozen=True)
class NumberCodes:
    """A column of single numbers, or of short lists: each place has a code of its own."""

    places: tuple[NumberCode, ...]

    @property
    def width(self) -> int:
        return sum(code.width for code in self.places)

    def encode(self, raw: NDArray[np.float32], fill: str) -> NDArray[np.float32]:
        return np.hstack([code.encode(values, fill) for code, values in zip(self.places, raw.T, strict=True)])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(map(NumberCode.from_json, stored["places"])))

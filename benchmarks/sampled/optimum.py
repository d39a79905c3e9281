"""The least that any cache could pay for a known sequence of steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linprog


def least_cost(steps: Sequence[NDArray[np.int32]], cost: NDArray[np.float64], capacity: int) -> float:
    """For a cache that starts empty, where `cost` is by node.

    Each gap between two uses of a row can be bridged, which saves its cost and takes a slot meanwhile. Gaps of the same
    span and cost are interchangeable, so they share a variable. The constraints form an interval matrix, and so the
    linear programme's optimum is a whole one.
    """
    last, gaps = np.full(len(cost), -1), []
    prices, price_of = np.unique(cost, return_inverse=True)
    for number, rows in enumerate(steps):
        again = rows[last[rows] >= 0]
        gaps.append((last[again] * len(steps) + number) * len(prices) + price_of[again])
        last[rows] = number
    total = float(sum(cost[rows].sum() for rows in steps))
    kinds, counts = np.unique(np.concatenate(gaps), return_counts=True)
    if not len(kinds) or not prices.max():
        return total
    spans, price = np.divmod(kinds, len(prices))
    starts, stops = np.divmod(spans, len(steps))
    after = np.arange(len(steps))[:, None]
    open_after = sparse.csr_array((starts <= after) & (after < stops), dtype=np.float64)
    bounds = np.stack([np.zeros(len(counts)), counts], axis=1)
    solved = linprog(-prices[price] / prices.max(), open_after, np.full(len(steps), capacity), bounds=bounds)
    if not solved.success:
        raise RuntimeError(f"the optimum was not found: {solved.message}")
    return total + solved.fun * prices.max()

"""Which aggregates the trees get, where a schema offers more than they can take."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from halograph.tasks.baselines.summary import Rows

COLUMNS_AT_ONCE = 128


def choose_columns(blocks: Iterable[Rows], labels: Rows, most: int) -> list[NDArray[np.int64]]:
    """For each block of training examples' inputs, the columns to keep: `most` in all, and no constant or repeat.

    Each block's first goes before all others, as it is a count. Then come those most correlated with a label.
    """
    seen: set[bytes] = set()
    scores, centred = [], _standardised(labels)
    for block in blocks:
        score = np.zeros(block.shape[1])
        for start in range(0, block.shape[1], COLUMNS_AT_ONCE):
            span = slice(start, start + COLUMNS_AT_ONCE)
            score[span] = np.abs(_standardised(block[:, span]).T @ centred).max(axis=1)
        score[:1] = np.inf
        for place, column in enumerate(block.T):
            digest = hashlib.sha256(column.tobytes()).digest()
            if digest in seen or np.isnan(column).all() or (column == column[0]).all():
                score[place] = -1
            seen.add(digest)
        scores.append(score)
    together = np.concatenate([[], *scores])
    kept = np.zeros(len(together), bool)
    kept[np.argsort(-together, kind="stable")[:most]] = True
    bounds = np.cumsum([0, *map(len, scores)])
    return [np.flatnonzero(kept[start : start + len(x)] & (x >= 0)) for start, x in zip(bounds, scores, strict=False)]


def _standardised(columns: Rows) -> NDArray[np.float64]:
    """Centred and of length 1, with the mean for what is unknown."""
    present = np.isfinite(columns)
    values = np.where(present, columns, 0).astype(np.float64)
    values = (values - values.sum(axis=0) / np.maximum(present.sum(axis=0), 1)) * present
    lengths = np.linalg.norm(values, axis=0)
    return values / np.where(lengths > 0, lengths, 1)

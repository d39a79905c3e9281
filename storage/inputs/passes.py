"""Passes over a stored graph's raw values, in bounded memory. The rows of an edge table are treated as nodes are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import NO_SPLIT, TRAIN
from halograph.storage.keys import mix

Rows = NDArray[np.float32]
Nodes = NDArray[np.bool_]  # for each node, whether it is chosen
_VALUES_AT_ONCE = 1 << 21
_SAMPLE_ROWS = 100_000
_SAMPLE_VALUES = 1 << 24


def with_spans(graph: FeatureRows) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Each stored column, with its places in a raw row."""
    start = 0
    for column in graph.columns:
        yield slice(start, start + column["width"]), column
        start += column["width"]


def in_steps(raw: Rows, width: int) -> Iterator[Rows]:
    step = max(_VALUES_AT_ONCE // max(width, 1), 1)
    return (raw[start : start + step] for start in range(0, len(raw), step))


def fitting_nodes(graph: FeatureRows) -> tuple[Nodes, Nodes, Nodes]:
    """Ever wider circles of nodes. A column is fitted on the first in which some node has a value for it.

    Nodes without labels often have columns of their own, as the items do in a graph of users and items.
    """
    splits = graph.feature_splits()
    everyone = np.ones(len(splits), bool)
    if not (splits == TRAIN).any():
        return everyone, everyone, everyone
    return splits == TRAIN, np.isin(splits, (TRAIN, NO_SPLIT)), everyone


def rows_of(graph: FeatureRows, chosen: Nodes, width: int) -> Iterator[Rows]:
    for piece, (start, stop) in enumerate(graph.feature_pieces):
        if chosen[start:stop].any():
            yield from in_steps(graph.read_features(piece, np.flatnonzero(chosen[start:stop])), width)


@dataclass(frozen=True)
class Observed:
    """The values of some nodes. The arrays have an entry for each place in a raw row, over all those nodes."""

    nodes: int
    present: NDArray[np.int64]
    zeros: NDArray[np.int64]
    ones: NDArray[np.int64]
    low: Rows
    high: Rows
    samples: dict[int, Rows]  # for each sampled place, some of its values that are no gaps


def observe(graph: FeatureRows, chosen: Nodes, sampled_places: list[int]) -> Observed:
    """A place's sample has the nodes with the smallest hashed keys among those that have a value for it."""
    present, zeros, ones = np.zeros((3, graph.raw_width), np.int64)
    low, high = np.full(graph.raw_width, np.inf, np.float32), np.full(graph.raw_width, -np.inf, np.float32)
    size = min(_SAMPLE_ROWS, _SAMPLE_VALUES // max(len(sampled_places), 1))
    draws = mix(graph.keys().view(np.uint64))[chosen]
    samples = {place: _Sample(size) for place in sampled_places}
    done = 0
    for raw in rows_of(graph, chosen, graph.raw_width):
        finite = np.isfinite(raw)
        present += finite.sum(axis=0)
        zeros += (raw == 0).sum(axis=0)
        ones += (raw == 1).sum(axis=0)
        low = np.minimum(low, raw.min(axis=0, where=finite, initial=np.inf))
        high = np.maximum(high, raw.max(axis=0, where=finite, initial=-np.inf))
        for place, sample in samples.items():
            sample.add(draws[done : done + len(raw)], raw[:, place], finite[:, place])
        done += len(raw)
    return Observed(done, present, zeros, ones, low, high, {place: x.values for place, x in samples.items()})


class _Sample:
    """The `size` values with the smallest draws so far, in node order."""

    def __init__(self, size: int) -> None:
        self._size, self._limit = size, np.uint64(2**64 - 1)
        self._draws, self.values = np.empty(0, np.uint64), np.empty(0, np.float32)

    def add(self, draws: NDArray[np.uint64], values: Rows, present: NDArray[np.bool_]) -> None:
        wanted = present & (draws <= self._limit)
        self._draws = np.concatenate([self._draws, draws[wanted]])
        self.values = np.concatenate([self.values, values[wanted]])
        if len(self._draws) > self._size:
            self._limit = np.partition(self._draws, self._size - 1)[self._size - 1]
            kept = self._draws <= self._limit
            self._draws, self.values = self._draws[kept], self.values[kept]


def moments(batches: Iterator[Rows], arrange: Callable[[Rows], Rows], width: int) -> NDArray[np.float64]:
    """[3, width]: the count, mean and deviation of the finite values. The deviation of a constant is exactly 0.

    Merging centred sums keeps a large mean from swamping the spread.
    """
    count, mean, squares = np.zeros(width), np.zeros(width), np.zeros(width)
    for raw in batches:
        rows = arrange(raw).astype(np.float64)
        present = np.isfinite(rows)
        added = present.sum(axis=0)
        centre = rows.sum(axis=0, where=present) / np.maximum(added, 1)
        share = added / np.maximum(count + added, 1)
        squares += np.square(rows - centre).sum(axis=0, where=present) + np.square(centre - mean) * count * share
        mean += (centre - mean) * share
        count += added
    deviation = np.sqrt(squares / np.maximum(count, 1))
    constant = deviation <= np.maximum(np.abs(mean) * 1e-12, np.finfo(np.float32).tiny)
    return np.stack([count, mean, np.where(constant, 0.0, deviation)])

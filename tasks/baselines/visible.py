"""The edges of a typed graph that examples may see, found by bisection so that a hub costs no more than a leaf."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.schema import NEVER, Moments
from halograph.storage.topology import Topology, spans
from halograph.tasks.baselines.sampling import Nodes

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Visits:
    """Nodes, each looked at on behalf of an example."""

    nodes: Nodes
    origins: Nodes  # the example's own node
    moments: Moments  # the example's, or NEVER where examples have no times
    most: Counts  # edges that may be read from here on

    @classmethod
    def starting_at(cls, nodes: NDArray[np.integer], moments: Moments | None, most: int) -> Self:
        own, count = nodes.astype(np.int64), len(nodes)
        return cls(own, own, np.full(count, NEVER) if moments is None else moments, np.full(count, most))

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, **{name: values[rows] for name, values in vars(self).items()})


@dataclass(frozen=True)
class Taken:
    """Some edges of each visit in turn, the earliest first."""

    owners: NDArray[np.int64]  # places among the visits
    places: NDArray[np.int64]  # in the topology
    onward: Visits  # to their sources
    read: Counts  # for each visit, with those that were then left out for leading back to the example


@dataclass(frozen=True)
class Visible:
    """For each visit, the edges from `starts` up to `stops`: those of one type that came strictly before its moment."""

    topology: Topology
    visits: Visits
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    @classmethod
    def of(cls, topology: Topology, visits: Visits, message: int | None = None) -> Self:
        starts, stops = topology.offsets[visits.nodes], topology.offsets[visits.nodes + 1]
        if topology.types is not None:
            assert message is not None
            starts = _bisect(topology.types, starts, stops, message)
            stops = _bisect(topology.types, starts, stops, message + 1)
        if topology.moments is not None:
            stops = _bisect(topology.moments, starts, stops, visits.moments)
        return cls(topology, visits, starts, stops)

    @property
    def counts(self) -> Counts:
        return self.stops - self.starts

    def counts_within(self, window: float) -> Counts:
        assert self.topology.moments is not None
        return self.stops - _bisect(self.topology.moments, self.starts, self.stops, self.visits.moments - window)

    def ages(self, places: NDArray[np.int64]) -> Moments:
        """Of one edge for each visit. NaN where it sees none."""
        assert self.topology.moments is not None
        ages, some = np.full(len(places), np.nan), self.counts > 0
        ages[some] = self.visits.moments[some] - self.topology.moments[places[some]]
        return np.where(np.isfinite(ages), ages, np.nan)

    def in_pieces(self, most: int, edges: int) -> Iterator[Self]:
        """Consecutive visits, from which `latest(most)` takes about so many `edges`. There is at least one piece."""
        taken = np.cumsum(self._to_read(most) + 1)  # a visit without edges has a row of results too
        bounds = [0, *np.flatnonzero(np.diff(taken // edges)) + 1, len(taken)]
        for span in map(slice, bounds, bounds[1:]):
            yield replace(self, visits=self.visits[span], starts=self.starts[span], stops=self.stops[span])

    def latest(self, most: int, *, but_origin: bool = True) -> Taken:
        """Up to `most` for each visit, which share what it may read. Without times, keys order them as a draw would."""
        counts = self._to_read(most)
        owners, places = np.repeat(np.arange(len(counts)), counts), spans(self.stops - counts, counts)
        sources = self.topology.sources[places].astype(np.int64)
        if but_origin:
            others = sources != self.visits.origins[owners]
            owners, places, sources = owners[others], places[others], sources[others]
        shares = self.visits.most // np.maximum(counts, 1)
        onward = Visits(sources, self.visits.origins[owners], self.visits.moments[owners], shares[owners])
        return Taken(owners, places, onward, counts)

    def _to_read(self, most: int) -> Counts:
        return np.minimum(self.counts, np.minimum(self.visits.most, most))


def _bisect(
    values: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64], bounds: Any
) -> NDArray[np.int64]:
    """In each range, whose `values` rise, the first place that is not below its bound."""
    values, bounds = np.asarray(values), np.broadcast_to(bounds, len(starts))
    found, unsettled = np.array(starts), np.flatnonzero(starts < stops)
    # Most ranges lie wholly on one side, which their ends tell.
    unsettled = unsettled[values[starts[unsettled]] < bounds[unsettled]]
    found[unsettled] = stops[unsettled]
    unsettled = unsettled[values[stops[unsettled] - 1] >= bounds[unsettled]]
    below, above, bounds = starts[unsettled], stops[unsettled] - 1, bounds[unsettled]
    while (above - below > 1).any():
        middle = (below + above) // 2
        is_below = values[middle] < bounds
        below, above = np.where(is_below, middle, below), np.where(is_below, above, middle)
    found[unsettled] = above
    return found

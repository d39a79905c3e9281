"""What one training step puts on each rank and each link, counted in rows and edges."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.float64]  # [ranks]
Traffic = NDArray[np.float64]  # [sender, receiver]


@dataclass(frozen=True, eq=False)
class LayerLoad:
    sources: Counts  # input rows that a rank has before any arrive
    targets: Counts  # output rows
    edges: Counts  # that it aggregates into them
    hops: tuple[Traffic, Traffic, Traffic] | None = None  # rows collected, crossing and spread; None if none travel
    summed_edges: Counts | float = 0.0  # that it aggregates for other ranks
    far_edges: Counts | float = 0.0  # those of `edges` that need an incoming row
    overlap: bool = False  # whether the others are aggregated while the rows travel

    @property
    def incoming(self) -> Counts:
        return np.zeros(len(self.sources)) if self.hops is None else (self.hops[1] + self.hops[2]).sum(axis=0)

    @property
    def outgoing(self) -> Counts:
        return np.zeros(len(self.sources)) if self.hops is None else (self.hops[0] + self.hops[1]).sum(axis=1)


@dataclass(frozen=True, eq=False)
class Fetches:
    """Sampled mode's remote feature rows."""

    rows: Traffic  # in a step, without a cache
    reach: Counts  # how many rows a rank's steps draw from, as if all were equally likely
    cache_rows: int  # the most that a cache may hold


@dataclass(frozen=True, eq=False)
class Scoring:
    """One layer over all of a rank's nodes and all their neighbours."""

    sources: Counts  # its own nodes and their remote neighbours
    edges: Counts
    longest_row: int  # the in-edges of one node, which no chunk can divide


@dataclass(frozen=True, eq=False)
class PairLoad:
    """A step on links or edges."""

    examples: Counts
    wanted: Traffic  # the embeddings that a rank's examples name, by owner; its own are on the diagonal

    @property
    def travelling(self) -> Traffic:
        return self.wanted - np.diag(self.wanted.diagonal())


@dataclass(frozen=True, eq=False)
class Load:
    nodes: Counts  # owned
    seeds: Counts  # of a step, at most
    layers: tuple[LayerLoad, ...]
    scoring: Scoring
    steps: int = 1  # in an epoch
    fetches: Fetches | None = None
    weighted: bool = False
    pairs: PairLoad | None = None
    vectors: Traffic | None = None  # the other ranks' learned vectors that a step reads

    @property
    def distinct_layers(self) -> list[LayerLoad]:
        """Like layers share their edges."""
        return list({id(counts): counts for counts in self.layers}.values())

    @property
    def vectors_read(self) -> Counts:
        """At most so many of a rank's own vectors are read in a step, by any rank, and so updated."""
        assert self.vectors is not None
        own = self.layers[0].sources - self.vectors.sum(axis=0)
        return np.minimum(own + self.vectors.sum(axis=1), self.nodes)

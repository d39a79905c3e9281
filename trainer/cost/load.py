"""What one training step puts on each rank and each link, counted in rows and edges."""

from collections.abc import Sequence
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
    runs: Counts | None = None  # in a typed graph, the distinct pairs of a target and a message type among `edges`
    shared: Traffic | None = None  # in sampled mode, output rows that their owners compute for other ranks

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
class TypeLoad:
    """A typed graph's nodes, whose features and vectors cost what their type's do. Each array's first axis is types."""

    has_vectors: NDArray[np.bool_]
    owned: NDArray[np.float64]  # [types, ranks]
    inputs: NDArray[np.float64]  # [types, ranks]: the distinct nodes that a step encodes
    remote: NDArray[np.float64]  # [types, owner, holder]: those of them that another rank owns
    reach: NDArray[np.float64] | None = None  # [types, ranks], in sampled mode: as in `Fetches`
    cache_bytes: int = 0  # the most that a cache may hold

    @property
    def remote_vectors(self) -> Traffic | None:
        return self.remote[self.has_vectors].sum(axis=0) if self.has_vectors.any() else None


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
    types: TypeLoad | None = None
    scored_batch: "Load | None" = None  # where examples have times, scoring takes such batches and not `scoring`

    @property
    def owned_by_type(self) -> NDArray[np.float64]:
        """[types, ranks]. A plain graph has one type."""
        return self.nodes[None] if self.types is None else self.types.owned

    @property
    def inputs_by_type(self) -> NDArray[np.float64]:
        """[types, ranks]: the nodes whose features a step reads."""
        return self.layers[0].sources[None] if self.types is None else self.types.inputs

    def fetched_bytes(self, row_bytes: Sequence[int]) -> Traffic:
        """In a sampled step without a cache, from the size of each type's rows."""
        assert self.fetches is not None
        return np.tensordot(row_bytes, self.fetches.rows[None] if self.types is None else self.types.remote, 1)

    @property
    def vectors_owned(self) -> Counts:
        return self.nodes if self.types is None else self.types.has_vectors @ self.types.owned

    @property
    def distinct_layers(self) -> list[LayerLoad]:
        """Like layers share their edges."""
        return list({id(counts): counts for counts in self.layers}.values())

    @property
    def vectors_read(self) -> Counts:
        """At most so many of a rank's own vectors are read in a step, by any rank, and so updated."""
        assert self.vectors is not None
        wanted = self.layers[0].sources if self.types is None else self.types.has_vectors @ self.types.inputs
        own = wanted - self.vectors.sum(axis=0)
        return np.minimum(own + self.vectors.sum(axis=1), self.vectors_owned)

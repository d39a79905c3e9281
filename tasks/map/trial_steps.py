"""Trial steps of sampled training, drawn once for a mapping and then counted under any routes.

As in training, a node's sample is the same whichever rank expands it. So a step is drawn for all ranks together, and
the routes only decide which of its rows each rank computes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.topology import distinct, spans

Ints = NDArray[np.int64]
Links = NDArray[np.bool_]  # [owner, needer]
# Takes nodes and a fanout. Gives the sampled edges' sources row by row, and each row's count of edges and of runs.
Draw = Callable[[Ints, int], tuple[NDArray[np.integer], Ints, Ints]]

NODE_BITS = 0xFFFFFFFF  # in time a node comes once for each moment that it is seen from, whose number is above these
SPARSE_FACTOR = 64  # a table with so many more entries than there are values is slower than sorting them


@dataclass(frozen=True, eq=False)
class _Hop:
    owner: NDArray[np.int32]  # [targets], as are the next four
    starts: Ints
    lengths: Ints
    runs: Ints
    own_places: NDArray[np.integer]  # among the next hop's targets, as are `places`
    places: NDArray[np.integer]  # [edges]
    num_sources: int


@dataclass(frozen=True, eq=False)
class StepCounts:
    """The lists have the input layer first."""

    sizes: NDArray[np.float64]  # [layers, 4, ranks]: sources, targets, edges and runs
    shared: NDArray[np.float64]  # [layers, owner, needer]: outputs that cross
    inputs: list[Ints]  # by rank, the distinct nodes whose features it needs, ascending


class TrialStep:
    def __init__(self, seeds: Sequence[Ints], owner: NDArray[np.int32], fanouts: Sequence[int], draw: Draw) -> None:
        """`seeds` go by rank, and may repeat."""
        nodes, places = _numbered(np.concatenate(seeds))
        self._seeds = [distinct(mine) for mine in np.split(places, np.cumsum([len(each) for each in seeds])[:-1])]
        self._hops = []
        for fanout in fanouts:
            sources, lengths, runs = draw(nodes, fanout)
            owners, count = owner[nodes & NODE_BITS], len(nodes)
            nodes, places = _numbered(np.concatenate([nodes, sources]))
            starts = np.cumsum(lengths) - lengths
            self._hops.append(_Hop(owners, starts, lengths, runs, places[:count], places[count:], len(nodes)))
        self._nodes = nodes & NODE_BITS
        self._repeats = bool(nodes.max(initial=0) > NODE_BITS)
        self.num_edges = sum(len(hop.places) for hop in self._hops)

    def count(self, at_owner: Sequence[Links]) -> StepCounts:
        """For each layer, the links over which its outputs come from their owners."""
        ranks, needed = len(self._seeds), self._seeds
        sizes, shared = np.zeros((len(self._hops), 4, ranks)), np.zeros((len(self._hops), ranks, ranks))
        for layer, hop in zip(reversed(range(len(self._hops))), self._hops, strict=True):
            if at_owner[layer].any():
                needed, shared[layer] = _handed_over(hop, needed, at_owner[layer])
            targets, needed = needed, [_sources_of(hop, mine) for mine in needed]
            for rank, mine in enumerate(targets):
                sizes[layer, :, rank] = len(needed[rank]), len(mine), hop.lengths[mine].sum(), hop.runs[mine].sum()
        inputs = [self._nodes[mine] for mine in needed]
        return StepCounts(sizes, shared, list(map(distinct, inputs)) if self._repeats else inputs)


def _handed_over(hop: _Hop, needed: list[Ints], links: Links) -> tuple[list[Ints], NDArray[np.float64]]:
    """The targets that each rank computes, and how many each owner sends to each rank."""
    is_asked, kept, crossing = np.zeros(len(hop.owner), bool), [], np.zeros(links.shape)
    for rank, mine in enumerate(needed):
        owners = hop.owner[mine]
        asks = links[owners, rank]
        is_asked[mine[asks]] = True
        kept.append(mine[~asks])
        crossing[:, rank] = np.bincount(owners[asks], minlength=len(needed))
    asked = np.flatnonzero(is_asked)
    owners = hop.owner[asked]
    return [distinct(mine, asked[owners == rank]) for rank, mine in enumerate(kept)], crossing


def _sources_of(hop: _Hop, targets: Ints) -> Ints:
    is_source = np.zeros(hop.num_sources, bool)
    is_source[hop.own_places[targets]] = True
    is_source[hop.places[spans(hop.starts[targets], hop.lengths[targets])]] = True
    return np.flatnonzero(is_source)


def _numbered(values: NDArray[np.integer]) -> tuple[Ints, NDArray[np.integer]]:
    """The distinct values, ascending, and each value's place among them."""
    size = int(values.max(initial=0)) + 1
    if size > SPARSE_FACTOR * len(values):
        found, places = np.unique(values, return_inverse=True)
        return found.astype(np.int64), places
    is_present = np.zeros(size, bool)
    is_present[values] = True
    found, place_of = np.flatnonzero(is_present), np.empty(size, np.int32)
    place_of[found] = np.arange(len(found), dtype=np.int32)
    return found, place_of[values]

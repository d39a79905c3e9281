"""Cuts blocks out of a typed graph: a fanout for each message type, and only what came before each target's moment."""

import numpy as np
import torch  # noqa: F401  (first, so that the native module shares torch's OpenMP runtime)
from numpy.typing import NDArray

from halograph.storage.schema import Moments, Schema
from halograph.storage.topology import Topology
from halograph.trainer import _sampler  # type: ignore[attr-defined]
from halograph.trainer.sampled.sampler import ALL_NEIGHBOURS, Block, Sampler


class TypedSampler(Sampler):
    """Each row of `topology` must be in the order of (type, moment, source's key). Not thread-safe.

    A target sees the edges whose moment is before its own; without a moment, all but those that are `NEVER`. Of each
    message type it gets the `latest` that it sees, or a `uniform` draw, as it also does where none of them has a time.
    A draw depends on the stream, the node's key, the message type's key, the moment and those edges, and on no more.
    """

    def __init__(
        self,
        topology: Topology,
        keys: NDArray[np.int64],
        message_keys: NDArray[np.int64],
        neighbours: str = "latest",
    ) -> None:
        if topology.types is None:
            raise ValueError("this topology has no types: take a sampler from `sampler_for`")
        if neighbours not in ("latest", "uniform"):
            raise ValueError(f"neighbours must be 'latest' or 'uniform', not {neighbours!r}")
        super().__init__(topology, keys)
        self._rows = _sampler.TypedRows(topology.offsets, topology.sources, topology.types, topology.moments, keys)
        self._message_keys = np.ascontiguousarray(message_keys, np.int64)
        self._latest = neighbours == "latest"

    def block(
        self, targets: NDArray[np.int32], fanout: int = ALL_NEIGHBOURS, stream: int = 0, moments: Moments | None = None
    ) -> Block:
        """At most `fanout` in-edges of each type for each target. A target may repeat, but at another moment."""
        if fanout < ALL_NEIGHBOURS:
            raise ValueError(f"a fanout must be 0 or more, or {ALL_NEIGHBOURS} for all neighbours, not {fanout}")
        whole, targets, moments = self._topology, self._checked(targets), self._checked_moments(moments, len(targets))
        offsets, seen = np.empty(len(targets) + 1, np.int64), np.empty(len(targets), np.int64)
        runs = self._rows.find(targets, moments, self._hidden_places(), fanout, offsets, seen)

        edges = int(offsets[-1])
        sources, types, degrees = np.empty(edges, np.int32), np.empty(edges, np.int16), np.empty(edges, np.int64)
        places = None if whole.weights is None and whole.ids is None else np.empty(edges, np.int64)
        edge_moments = None if whole.moments is None else np.empty(edges)
        self._rows.pick(runs, self._message_keys, self._latest, stream, places, sources, types, degrees, edge_moments)

        nodes = np.empty(len(targets) + edges, np.int32)
        node_moments = None if moments is None else np.empty(len(nodes))
        count = _sampler.renumber_in_time(targets, moments, offsets, sources, self._slots, nodes, node_moments)
        return Block(
            nodes[:count],
            offsets,
            sources,
            weights=None if whole.weights is None else np.asarray(whole.weights[places]),
            # Over all types, so that a sum that ignores them keeps its size. `degrees` gives each type's own scale.
            sampling_scale=None if edges == seen.sum() else np.maximum(seen, 1) / np.maximum(np.diff(offsets), 1),
            ids=None if whole.ids is None else np.asarray(whole.ids[places]),
            hidden=self.hidden,
            types=types,
            degrees=degrees,
            moments=None if node_moments is None else node_moments[:count],
            edge_moments=edge_moments,
        )

    def visible_degrees(self, nodes: NDArray[np.int32], moments: Moments | None = None) -> NDArray[np.int64]:
        """How many in-edges of any type each node sees, without self loops or hidden edges. For any thread."""
        nodes, moments = self._checked(nodes), self._checked_moments(moments, len(nodes))
        seen = np.empty(len(nodes), np.int64)
        self._rows.degrees(nodes, moments, self._hidden_places(), seen)
        return seen

    def _checked_moments(self, moments: Moments | None, count: int) -> Moments | None:
        if moments is None:
            return None
        if self._topology.moments is None:
            raise ValueError("this topology's edges have no moments, so it cannot be sampled as of one")
        moments = np.ascontiguousarray(moments, np.float64)
        if moments.shape != (count,):
            raise ValueError(f"{count} targets need {count} moments, not an array of shape {moments.shape}")
        if np.isnan(moments).any():
            raise ValueError("a target's moment is NaN")
        return moments


def sampler_for(
    topology: Topology, keys: NDArray[np.int64], schema: Schema | None, neighbours: str = "latest"
) -> Sampler:
    if schema is not None:
        return TypedSampler(topology, keys, schema.message_keys(), neighbours)
    if topology.types is not None:
        raise ValueError("this topology has types, so its sampler needs the graph's schema")
    return Sampler(topology, keys)

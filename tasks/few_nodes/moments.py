"""Where examples have times: the moment that each of a few nodes is scored as of."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.schema import Moments
from halograph.tasks.ingest.names import listing
from halograph.tasks.train.typed_card import has_given_times


@dataclass(frozen=True)
class When:
    """Each has an entry for each node."""

    moments: Moments
    times: pa.Array  # the same as the user reads them
    examples: NDArray[np.intp]  # that a whole run has for the same node and moment, or -1


def when_scored(graph: StoredGraph, nodes: NDArray[np.int32], has_as_of: bool) -> When:
    """As of `predict.as_of`. Without it: after all rows, or at a row's own time where the examples are such rows."""
    assert graph.schema and graph.schema.times
    times, written = graph.schema.times, graph.pair_times()
    moments, examples = np.full(len(nodes), times.as_of), np.full(len(nodes), -1)
    if has_as_of or not has_given_times(graph):
        published = graph.published()
        places = pc.index_in(nodes, pa.array(graph.pairs().src[published])).fill_null(-1).to_numpy()
        examples = np.where(places < 0, -1, published[places])
    if has_as_of and (examples < 0).any():
        ids = listing(graph.end_ids()[0].take(nodes[examples < 0][:20]).to_pylist())
        raise InputError(f"The time of {ids} is after predict.as_of. A node is scored only once it exists.")
    if not has_as_of and not has_given_times(graph):
        own = graph.node_moments()[nodes]
        moments = np.where(np.isfinite(own), own, moments)
    if written is None or (examples < 0).any():
        return When(moments, _as_times(moments, times.are_dates), examples)
    return When(moments, written.take(examples), examples)


def _as_times(moments: Moments, are_dates: bool) -> pa.Array:
    return pa.array(np.ceil(moments).astype(np.int64), pa.timestamp("us")) if are_dates else pa.array(moments)

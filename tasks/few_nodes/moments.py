"""Where examples have times: the moment that each of a few nodes is scored as of."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.schema import NEVER, Moments
from halograph.tasks.ingest.names import listing


@dataclass(frozen=True)
class When:
    """Each has an entry for each node."""

    moments: Moments
    times: pa.Array  # the same as the user reads them
    examples: NDArray[np.intp] | None  # where a whole run predicts for these nodes and moments too


def when_scored(graph: StoredGraph, nodes: NDArray[np.int32], has_as_of: bool) -> When:
    """As of `predict.as_of`. Without it, at a row's own time if that is what the model learns, or after all rows."""
    assert graph.schema and graph.schema.times
    times, written = graph.schema.times, graph.pair_times()
    if not has_as_of and graph.report["labels"].get("own_table"):
        _check_exist(graph, nodes, graph.node_moments()[nodes] < NEVER, "no time")
        moments = np.full(len(nodes), times.as_of)
        return When(moments, _as_times(moments, times.are_dates), None)
    published = graph.published()
    places = pc.index_in(nodes, pa.array(graph.pairs().src[published]))
    lack = "no time before predict.as_of" if has_as_of else "no time"
    _check_exist(graph, nodes, places.is_valid().to_numpy(zero_copy_only=False), lack)
    examples = published[places.to_numpy()]
    moments = graph.example_moments()[examples]
    return When(moments, _as_times(moments, times.are_dates) if written is None else written.take(examples), examples)


def _check_exist(graph: StoredGraph, nodes: NDArray[np.int32], exists: NDArray[np.bool_], lack: str) -> None:
    if not exists.all():
        ids = listing(graph.end_ids()[0].take(nodes[~exists][:20]).to_pylist())
        raise InputError(f"The job's tables have {lack} for {ids}. A node is scored only once it exists.")


def _as_times(moments: Moments, are_dates: bool) -> pa.Array:
    return pa.array(np.ceil(moments).astype(np.int64), pa.timestamp("us")) if are_dates else pa.array(moments)

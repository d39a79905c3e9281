"""One rank's share of the vectors, and how a step reads them."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from halograph.storage.graph import TRAIN
from halograph.storage.keys import GOLDEN, mix
from halograph.storage.pairs import DESTINATION, NODES
from halograph.storage.schema import ALWAYS
from halograph.storage.vectors import ROWS_AT_ONCE, VECTORS, read_vectors, write_vectors
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowRequest
from halograph.trainer.sampled.typed_sampler import TypedSampler
from halograph.trainer.streams import stream, uniform

INITIAL_DEVIATION = 0.1
# In each step, this share of the nodes goes by the fallback, which so learns to stand for a node that is new.
FALLBACK_SHARE = 0.01


class Fallback(nn.Module):
    """The vector of a node that has none of its own.

    A typed graph has one for each node type. In a plain one, the second is for the destinations of a two-sided graph.
    """

    def __init__(self, width: int, count: int = 2) -> None:
        super().__init__()
        self.vectors = nn.Parameter(INITIAL_DEVIATION * torch.randn(count, width))


@dataclass(frozen=True, eq=False)
class Lookup:
    """Who needs which rows. Agreed once, it serves any number of steps."""

    touched: NDArray[np.int32]  # the places among this rank's vectors of those that any rank needs, each once
    index: Tensor | None  # the same on the device; None where they are all rows, in order
    request: RowRequest | None  # None on a lone rank
    sent: Tensor | None = None  # places among `touched`
    arranged: Tensor | None = None  # for each node that was asked for, its place among the rows that arrive
    # Where only some types have vectors: the places of their nodes among those asked for, and how many were asked for.
    among: tuple[Tensor, int] | None = None


class NodeVectors:
    """The vectors are no parameters of the module: they bypass the feature cache and the sum of dense gradients."""

    def __init__(self, part: Part, fallback: Fallback, seed: int, stored: Path | None) -> None:
        """Starts from the model in `stored`, for the nodes that it knew. The others are drawn by their keys."""
        self._part, self._fallback, self._seed = part, fallback.vectors, seed
        self._has_vectors = np.array(part.card.inputs.vector_types)  # by node type
        self._for_all = bool(self._has_vectors.all())
        self._nodes = part.owned if self._for_all else part.owned[self._with_vectors(part.owned)]  # one for each row
        self.keys = np.asarray(part.keys[self._nodes])
        self.values = self._fallback.new_empty((len(self.keys), self._fallback.shape[1]), requires_grad=False)
        # Whether training has ever moved a node's vector. Scoring gives all other nodes the fallback.
        self.learned = np.zeros(len(self.keys), bool)
        for rows in self.pieces():
            self.values[rows] = part.tensor(_drawn(self.keys[rows], self.values.shape[1], seed))
        for places, vectors in read_vectors(stored, self.keys) if stored else ():
            self.values.index_copy_(0, part.tensor(places), part.tensor(vectors).to(self.values.dtype))
            self.learned[places] = True
        self._kinds = _fallback_kinds(part, self._nodes)
        self._trainable = np.ones(len(self.keys), bool)
        if part.stored.unit != NODES:
            # A node without training edges would only ever be a negative, and learn that nothing links to it.
            has_edges = _training_degrees(part) > 0
            has_edges[part.owned_in(TRAIN) - part.start] = True
            self._trainable = self.learned | has_edges[self._nodes - part.start]
        self.read: tuple[Lookup, Tensor] | None = None  # the rows that the last step took, which get the gradient

    def pieces(self) -> list[slice]:
        """Runs of the owned rows. There is at least one."""
        return [slice(start, start + ROWS_AT_ONCE) for start in range(0, max(len(self.keys), 1), ROWS_AT_ONCE)]

    def look_up(self, nodes: NDArray[np.int32]) -> Lookup:
        """For these distinct nodes of any owner. Nothing travels for a type that has no vectors. A collective."""
        if self._for_all:
            return self._look_up(nodes)
        places = self._with_vectors(nodes)
        return replace(self._look_up(nodes[places]), among=(self._part.tensor(places), len(nodes)))

    def _look_up(self, nodes: NDArray[np.int32]) -> Lookup:
        part = self._part
        if part.transport.size == 1:
            is_all = len(nodes) == len(self._nodes) and np.array_equal(nodes, self._nodes)
            rows = self._rows_of(nodes)
            return Lookup(rows, None if is_all else part.tensor(rows.astype(np.int64)), None)
        order = np.argsort(nodes)
        request = RowRequest.send_for(part, nodes[order])
        offsets, sent = np.unique(request.send_rows.numpy(), return_inverse=True)
        touched = self._rows_of(offsets.astype(np.int32))
        index = None if len(touched) == len(self._nodes) else part.tensor(touched.astype(np.int64))
        return Lookup(touched, index, request, part.tensor(sent), part.tensor(np.argsort(order)))

    def take(self, lookup: Lookup, step: int | None) -> Tensor:
        """The rows that were looked up, for training step `step` or for scoring. A collective, both ways.

        A node of a type without vectors gets zeros.
        """
        rows = self.values.detach() if lookup.index is None else self.values.index_select(0, lookup.index)
        if step is None:
            places = np.flatnonzero(~self.learned[lookup.touched])
        else:
            self.read = lookup, rows.requires_grad_()
            dropped = uniform(self.keys[lookup.touched], stream(self._seed, "fallback", step)) < FALLBACK_SHARE
            places = np.flatnonzero(dropped | ~self._trainable[lookup.touched])
        rows = self._with_fallback(rows, places, lookup.touched[places])
        if lookup.request is not None and lookup.sent is not None and lookup.arranged is not None:
            rows = lookup.request.carry(rows.index_select(0, lookup.sent)).index_select(0, lookup.arranged)
        return rows if lookup.among is None else _among_zeros(rows, *lookup.among)

    @torch.no_grad()
    def settled(self, span: slice = slice(None)) -> Tensor:
        """A row for each of a run of the owned nodes, as scoring sees it."""
        part = self._part
        start, stop, _ = span.indices(len(part.owned))
        first, last = self._rows_of(np.array([start, stop], np.int32)).tolist()
        rows, new = self.values[first:last], np.flatnonzero(~self.learned[first:last])
        rows = self._with_fallback(rows, new, first + new) if len(new) else rows
        if self._for_all:
            return rows
        return _among_zeros(rows, part.tensor(self._nodes[first:last] - np.int64(part.start + start)), stop - start)

    def save(self, model: Path) -> None:
        """Into a model's folder. A collective."""
        part = self._part
        if part.transport.rank == 0:  # an earlier attempt may have had more ranks
            shutil.rmtree(model / VECTORS, ignore_errors=True)
        part.transport.barrier()
        ids, schema = part.stored.ids(), part.stored.schema

        def pieces() -> Iterator[tuple[dict[str, pa.Array], NDArray[np.int64], NDArray[np.floating]]]:
            for rows in self.pieces():
                kept = self.learned[rows]
                stored = part.nodes[self._nodes[rows][kept]]
                names = {"id": ids.take(stored)}
                if schema and len(schema.nodes) > 1:
                    names["type"] = pa.array([each.name for each in schema.nodes]).take(schema.types_of(stored))
                yield names, self.keys[rows][kept], self.values[rows].cpu().numpy()[kept]

        write_vectors(model, part.transport.rank, pieces())
        part.transport.barrier()

    def _with_vectors(self, nodes: NDArray[np.int32]) -> NDArray[np.intp]:
        """The places among `nodes` of those whose type has vectors."""
        assert self._part.node_types is not None
        return np.flatnonzero(self._has_vectors[self._part.node_types[nodes]])

    def _rows_of(self, offsets: NDArray[np.int32]) -> NDArray[np.int32]:
        """For offsets among the owned nodes: how many vectors come before each."""
        if self._for_all:
            return offsets
        return np.searchsorted(self._nodes, offsets + np.int32(self._part.start)).astype(np.int32)

    def _with_fallback(self, rows: Tensor, places: NDArray[np.intp], offsets: NDArray[np.integer]) -> Tensor:
        tensor = self._part.tensor
        return rows.index_copy(0, tensor(places), self._fallback.index_select(0, tensor(self._kinds[offsets])))


def _training_degrees(part: Part) -> NDArray[np.int64]:
    """Of the owned nodes. In time the topology holds the later edges too, which must not show in who has a vector."""
    if not part.stored.timed:
        return np.diff(part.topology.offsets[part.start : part.stop + 1])
    assert isinstance(part.sampler, TypedSampler)
    last = part.example_moments.max(where=part.stored.splits() == TRAIN, initial=ALWAYS)
    return part.sampler.visible_degrees(part.owned, np.full(len(part.owned), last))


def _fallback_kinds(part: Part, nodes: NDArray[np.int32]) -> NDArray[np.int64]:
    """Which of the fallback's vectors stands for each."""
    if part.node_types is not None:
        return part.node_types[nodes].astype(np.int64)
    if part.stored.unit == NODES:
        return np.zeros(len(nodes), np.int64)
    return (part.stored.sides()[part.nodes[nodes]] == DESTINATION).astype(np.int64)


def _among_zeros(rows: Tensor, places: Tensor, count: int) -> Tensor:
    return rows.new_zeros((count, rows.shape[1])).index_copy_(0, places, rows)


def _drawn(keys: NDArray[np.int64], width: int, seed: int) -> NDArray[np.float32]:
    """Uniform entries, each a hash of the node's key and its column."""
    by_node = mix(keys.view(np.uint64) ^ np.uint64(stream(seed, "vectors", 0)))
    by_entry = by_node[:, None] + GOLDEN * np.arange(1, width + 1, dtype=np.uint64)
    return ((2 * uniform(by_entry.view(np.int64), 0) - 1) * np.sqrt(3) * INITIAL_DEVIATION).astype(np.float32)

"""One rank's share of the vectors, and how a step reads them."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from halograph.storage.graph import TRAIN
from halograph.storage.keys import GOLDEN, mix
from halograph.storage.pairs import DESTINATION, NODES
from halograph.storage.vectors import ROWS_AT_ONCE, VECTORS, read_vectors, write_vectors
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowRequest
from halograph.trainer.streams import stream, uniform

INITIAL_DEVIATION = 0.1
# In each step, this share of the nodes goes by the fallback, which so learns to stand for a node that is new.
FALLBACK_SHARE = 0.01


class Fallback(nn.Module):
    """The vector of a node that has none of its own. The second is for the destinations of a two-sided graph."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(INITIAL_DEVIATION * torch.randn(2, width))


@dataclass(frozen=True, eq=False)
class Lookup:
    """Who needs which rows. Agreed once, it serves any number of steps."""

    touched: NDArray[np.int32]  # the offsets of the owned rows that any rank needs, each once
    index: Tensor | None  # the same on the device; None where they are all rows, in order
    request: RowRequest | None  # None on a lone rank
    sent: Tensor | None = None  # places among `touched`
    arranged: Tensor | None = None  # for each node that was asked for, its place among the rows that arrive


class NodeVectors:
    """The vectors are no parameters of the module: they bypass the feature cache and the sum of dense gradients."""

    def __init__(self, part: Part, fallback: Fallback, seed: int, stored: Path | None) -> None:
        """Starts from the model in `stored`, for the nodes that it knew. The others are drawn by their keys."""
        self._part, self._fallback, self._seed = part, fallback.vectors, seed
        self.keys = np.asarray(part.keys[part.start : part.stop])
        self.values = self._fallback.new_empty((len(self.keys), self._fallback.shape[1]), requires_grad=False)
        # Whether training has ever moved a node's vector. Scoring gives all other nodes the fallback.
        self.learned = np.zeros(len(self.keys), bool)
        for rows in self.pieces():
            self.values[rows] = part.tensor(_drawn(self.keys[rows], self.values.shape[1], seed))
        for places, vectors in read_vectors(stored, self.keys) if stored else ():
            self.values.index_copy_(0, part.tensor(places), part.tensor(vectors).to(self.values.dtype))
            self.learned[places] = True
        self._sides = np.zeros(len(self.keys), np.int64)
        self._trainable = np.ones(len(self.keys), bool)
        if part.stored.unit != NODES:
            self._sides[part.stored.sides()[part.stored_indices()] == DESTINATION] = 1
            # A node without training edges would only ever be a negative, and learn that nothing links to it.
            self._trainable = self.learned | (np.diff(part.topology.offsets[part.start : part.stop + 1]) > 0)
            self._trainable[part.owned_in(TRAIN) - part.start] = True
        self.read: tuple[Lookup, Tensor] | None = None  # the rows that the last step took, which get the gradient

    def pieces(self) -> list[slice]:
        """Runs of the owned rows. There is at least one."""
        return [slice(start, start + ROWS_AT_ONCE) for start in range(0, max(len(self.keys), 1), ROWS_AT_ONCE)]

    def look_up(self, nodes: NDArray[np.int32]) -> Lookup:
        """For these distinct nodes of any owner. A collective."""
        part = self._part
        if part.transport.size == 1:
            is_all = len(nodes) == len(part.owned) and np.array_equal(nodes, part.owned)
            return Lookup(nodes, None if is_all else part.tensor(nodes.astype(np.int64)), None)
        order = np.argsort(nodes)
        request = RowRequest.send_for(part, nodes[order])
        touched, sent = np.unique(request.send_rows.numpy(), return_inverse=True)
        index = None if len(touched) == len(part.owned) else part.tensor(touched)
        return Lookup(touched.astype(np.int32), index, request, part.tensor(sent), part.tensor(np.argsort(order)))

    def take(self, lookup: Lookup, step: int | None) -> Tensor:
        """The rows that were looked up, for training step `step` or for scoring. A collective, both ways."""
        rows = self.values.detach() if lookup.index is None else self.values.index_select(0, lookup.index)
        if step is None:
            places = np.flatnonzero(~self.learned[lookup.touched])
        else:
            self.read = lookup, rows.requires_grad_()
            dropped = uniform(self.keys[lookup.touched], stream(self._seed, "fallback", step)) < FALLBACK_SHARE
            places = np.flatnonzero(dropped | ~self._trainable[lookup.touched])
        rows = self._with_fallback(rows, places, lookup.touched[places])
        if lookup.request is None or lookup.sent is None or lookup.arranged is None:
            return rows
        return lookup.request.carry(rows.index_select(0, lookup.sent)).index_select(0, lookup.arranged)

    @torch.no_grad()
    def settled(self) -> Tensor:
        """A row for each owned node, as scoring sees it."""
        new = np.flatnonzero(~self.learned)
        return self._with_fallback(self.values, new, new) if len(new) else self.values

    def save(self, model: Path) -> None:
        """Into a model's folder. A collective."""
        part = self._part
        if part.transport.rank == 0:  # an earlier attempt may have had more ranks
            shutil.rmtree(model / VECTORS, ignore_errors=True)
        part.transport.barrier()
        ids, stored = part.stored.ids(), part.stored_indices()

        def pieces() -> Iterator[tuple[pa.Array, NDArray[np.int64], NDArray[np.floating]]]:
            for rows in self.pieces():
                kept = self.learned[rows]
                yield ids.take(stored[rows][kept]), self.keys[rows][kept], self.values[rows].cpu().numpy()[kept]

        write_vectors(model, part.transport.rank, pieces())
        part.transport.barrier()

    def _with_fallback(self, rows: Tensor, places: NDArray[np.intp], offsets: NDArray[np.integer]) -> Tensor:
        tensor = self._part.tensor
        return rows.index_copy(0, tensor(places), self._fallback.index_select(0, tensor(self._sides[offsets])))


def _drawn(keys: NDArray[np.int64], width: int, seed: int) -> NDArray[np.float32]:
    """Uniform entries, each a hash of the node's key and its column."""
    by_node = mix(keys.view(np.uint64) ^ np.uint64(stream(seed, "vectors", 0)))
    by_entry = by_node[:, None] + GOLDEN * np.arange(1, width + 1, dtype=np.uint64)
    return ((2 * uniform(by_entry.view(np.int64), 0) - 1) * np.sqrt(3) * INITIAL_DEVIATION).astype(np.float32)

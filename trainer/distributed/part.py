"""One rank's view of the partitioned graph."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.kernels.backend import is_gpu
from halograph.kernels.gpu.upload import pack
from halograph.kernels.graph import WholeGraph
from halograph.storage.assignment import Assignment
from halograph.storage.cache_plan import CachePlan
from halograph.storage.graph import SPLITS, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import NODES, Pairs
from halograph.storage.partition import PartitionedGraph
from halograph.trainer.cost.scoring import CHUNK_BYTES, chunk_bytes
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import HOST, CopyStream, staging, upload
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.measure.meter import Meter
from halograph.trainer.model.edge_inputs import EdgeInputs
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import Labels
from halograph.trainer.sampled.hidden_edges import HiddenEdges
from halograph.trainer.sampled.sampler import Block, Sampler

Encoder = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class Part:
    """All topology and labels, but only this rank's features. Nodes go by position: each rank owns one range."""

    def __init__(self, assignment: Assignment, transport: Transport) -> None:
        stored, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
        if parts.num_parts != transport.size:
            raise ValueError(f"the graph is in {parts.num_parts} parts, but there are {transport.size} ranks")
        self.assignment, self.stored = assignment, stored
        self.transport = transport
        self.device = transport.device
        self.copies = CopyStream(self.device)
        self.meter = Meter(self.device)
        planned = assignment.memory_bytes
        self.chunk_bytes = int(chunk_bytes(planned[transport.rank])) if planned else CHUNK_BYTES
        self.cache = CachePlan.open(assignment.cache) if assignment.cache else None
        # A GPU that is too small for a row of every owned node leaves such tables in host memory.
        self.spills = self.cache is not None and self.cache.spills(transport.rank)
        self.table_device = HOST if self.spills else self.device
        self.bounds = np.asarray(parts.bounds)
        self.start, self.stop = (int(bound) for bound in self.bounds[transport.rank : transport.rank + 2])
        self.owned = np.arange(self.start, self.stop, dtype=np.int32)
        self.nodes = parts.nodes()  # the stored index at each position
        self.keys = parts.keys()
        self._parts = parts
        self._take_edges(all_edges=False)
        self._take_model(assignment.card())
        # By split: the seed nodes of all ranks' examples, ascending.
        self.seeds = {
            split: np.flatnonzero(self.objective.seeds(stored, split)[self.nodes]).astype(np.int32)
            for split in SPLITS.values()
        }
        self.backend = assignment.backend

    def _take_edges(self, all_edges: bool) -> None:
        self.topology = self._parts.topology(all_edges=all_edges)
        self.sampler = Sampler(self.topology, self.keys)
        self.gcn_degrees = self._parts.gcn_degrees(all_edges=all_edges)
        self._loop_weights = self._parts.loop_weights(all_edges=all_edges)

    def _take_model(self, card: ModelCard) -> None:
        self.card, self.objective = card, objective_of(card.target)
        self._edge_inputs = EdgeInputs.for_messages(card, self.stored)

    def with_all_edges(self) -> Self:
        """A view in which the held-out links carry messages too. It is for predictions, and never for metrics."""
        view = copy.copy(self)
        view._take_edges(all_edges=True)
        return view

    def hiding(self, hidden: HiddenEdges) -> Self:
        """A view whose blocks lack these edges."""
        view = copy.copy(self)
        view.sampler = self.sampler.hiding(hidden)
        return view

    def seen_by(self, card: ModelCard) -> Self:
        """A view for another model than the assignment's, which codes the edges' features in its own way."""
        view = copy.copy(self)
        view._take_model(card)
        return view

    @cached_property
    def labels(self) -> Labels:
        """By position where the examples are nodes, and otherwise in the order of `pairs`."""
        return self.stored.labels()[self.nodes] if self.objective.unit == NODES else self.stored.labels()

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        """By stored index."""
        positions = np.empty(len(self.nodes), np.int32)
        positions[self.nodes] = np.arange(len(self.nodes), dtype=np.int32)
        return positions

    @cached_property
    def pairs(self) -> Pairs:
        """The examples of a task on edges or links, in their stored order."""
        return self.stored.pairs().renumbered(self.positions)

    def owned_in(self, split: int) -> NDArray[np.int32]:
        first, last = np.searchsorted(self.seeds[split], [self.start, self.stop])
        return self.seeds[split][first:last]

    def stored_indices(self) -> NDArray[np.int32]:
        """Of the owned nodes."""
        return np.asarray(self.nodes[self.start : self.stop])

    def owns(self, nodes: NDArray[np.int32]) -> NDArray[np.bool_]:
        return (self.start <= nodes) & (nodes < self.stop)

    def count_by_owner(self, ascending: NDArray[np.int32]) -> list[int]:
        return np.diff(np.searchsorted(ascending, self.bounds)).tolist()

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return upload(torch.from_numpy(np.asarray(array)), self.device)

    def chunks(self, rows: int, row_bytes: int) -> list[slice]:
        """Runs of rows that take at most a chunk's bytes each. There is at least one."""
        step = max(1, self.chunk_bytes // max(row_bytes, 1))
        return [slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]

    def load_features(
        self, encode: Encoder, width: int, dtype: torch.dtype, spare_rows: int, device: torch.device
    ) -> Tensor:
        """The owned rows, encoded, followed by `spare_rows` unfilled ones for copies of remote rows."""
        table = torch.empty((len(self.owned) + spare_rows, width), dtype=dtype, device=device)
        for offsets, raw in self._parts.feature_chunks(self.transport.rank):
            for rows in self.chunks(len(raw), width * max(raw.itemsize, dtype.itemsize)):
                encoded = torch.from_numpy(np.require(encode(raw[rows]), requirements="W")).to(dtype)
                if dtype == torch.float16 and not encoded.isfinite().all():
                    raise OverflowError("a feature is too large for float16. Set data.normalize, or use bfloat16")
                table[torch.from_numpy(offsets[rows]).to(device)] = encoded.to(device)
            self.transport.events.advance()
        return table

    def prepare_blocks(
        self, blocks: Sequence[Block], workload: Workload, backward: bool = True
    ) -> Callable[[], list[Graph]]:
        """Does the host's work on blocks that are used once, on any thread. Returns what puts them on the device."""
        graphs = [self.host_graph(block) for block in blocks]
        if not is_gpu(self.device):
            return lambda: graphs
        dtype = getattr(torch, workload.precision)
        packed = pack(graphs, workload.aggregation, dtype, lambda size: staging(self.device, size), backward=backward)
        return lambda: packed.unpack(self.copies.upload(packed.buffer))

    def graph(self, block: Block) -> Graph:
        """The block as the layers take it, with what they must know of the whole graph."""
        return self.host_graph(block).to(self.device)

    def host_graph(self, block: Block) -> Graph:
        graph = graph_of(block, self.keys, self.gcn_degrees, self._loop_weights, self._edge_inputs)
        return graph.with_backend(self.backend)


def graph_of(
    block: Block,
    keys: NDArray[np.int64],
    gcn_degrees: NDArray[np.float64],
    loop_weights: NDArray[np.float64] | None,
    edge_inputs: EdgeInputs | None = None,
) -> Graph:
    """A block as the layers take it, on the host. The arrays have an entry for each node of the whole graph."""
    loops = None if loop_weights is None else loop_weights[block.nodes[: block.num_dst]]
    degrees = np.asarray(gcn_degrees[block.nodes])
    if block.hidden:
        degrees = degrees - block.hidden.lost_by(block.nodes)
    features = edge_keys = None
    if edge_inputs and block.ids is not None:
        features, edge_keys = edge_inputs.features(block.ids), edge_inputs.keys(block.ids)
    return Graph.from_csr(
        torch.from_numpy(block.offsets),
        torch.from_numpy(block.sources),
        len(block.nodes),
        weights=_optional(block.weights),
        keys=torch.from_numpy(np.asarray(keys[block.nodes])),
        whole=WholeGraph(torch.from_numpy(degrees), _optional(loops), _optional(block.sampling_scale)),
        edge_features=features,
        edge_keys=edge_keys,
    )


def _optional(array: NDArray[np.floating] | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(np.asarray(array))

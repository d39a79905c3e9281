"""One rank's view of the partitioned graph."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.kernels.backend import is_gpu
from halograph.kernels.cpu.prepare import derive
from halograph.kernels.gpu.upload import pack
from halograph.storage.assignment import Assignment
from halograph.storage.cache_plan import CachePlan
from halograph.storage.graph import SPLITS, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import Pairs
from halograph.storage.partition import PartitionedGraph
from halograph.storage.schema import Moments
from halograph.storage.settings.job import MODEL_TYPES
from halograph.trainer.cost.scoring import CHUNK_BYTES, chunk_bytes
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import HOST, CopyStream, staging, upload
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.measure.meter import Meter
from halograph.trainer.model.block_graphs import BlockGraphs
from halograph.trainer.model.edge_inputs import message_inputs
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import Labels
from halograph.trainer.sampled.hidden_edges import HiddenEdges
from halograph.trainer.sampled.sampler import Block, Sampler
from halograph.trainer.sampled.typed_sampler import sampler_for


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
        self.node_types = stored.schema.types_of(self.nodes) if stored.schema else None
        self._parts = parts
        self._take_model(assignment.card())
        self._take_edges(all_edges=False)
        # By split: the seed nodes of all ranks' examples, ascending.
        self.seeds = {
            split: np.flatnonzero(self.objective.seeds(stored, split)[self.nodes]).astype(np.int32)
            for split in SPLITS.values()
        }
        self.backend = assignment.backend

    def _take_edges(self, all_edges: bool) -> None:
        self.topology = self._parts.topology(all_edges=all_edges)
        self.sampler = self.new_sampler()
        self.gcn_degrees = self._parts.gcn_degrees(all_edges=all_edges)
        self._loop_weights = self._parts.loop_weights(all_edges=all_edges)

    def _take_model(self, card: ModelCard) -> None:
        self.card, self.objective = card, objective_of(card.target)
        self._graphs = BlockGraphs(self.keys, self.node_types, message_inputs(card, self.stored))

    def new_sampler(self) -> Sampler:
        """Each thread needs one of its own."""
        timing = self.card.types and self.card.types.timing
        return sampler_for(self.topology, self.keys, self.stored.schema, timing.neighbours if timing else "uniform")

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
        """A view for another model than the assignment's, which codes the edges and samples the past in its own way."""
        view = copy.copy(self)
        view._take_model(card)
        view.sampler = view.new_sampler()
        return view

    @cached_property
    def labels(self) -> Labels:
        """By position where the examples are nodes, and otherwise in the order of `pairs`."""
        return self.stored.labels()[self.nodes] if self.stored.examples_are_nodes else self.stored.labels()

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        """By stored index."""
        positions = np.empty(len(self.nodes), np.int32)
        positions[self.nodes] = np.arange(len(self.nodes), dtype=np.int32)
        return positions

    @cached_property
    def pairs(self) -> Pairs:
        """The examples of a task on edges or links, or of any task in time, in their stored order."""
        return self.stored.pairs().renumbered(self.positions)

    @cached_property
    def example_moments(self) -> Moments:
        return self.stored.example_moments()

    @cached_property
    def node_moments(self) -> Moments:
        """By position."""
        return self.stored.node_moments()[self.nodes]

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

    def feature_chunks(self, table: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """Offsets among the owned nodes, with their raw features, for one of the graph's `node_tables`."""
        return self._parts.feature_chunks(self.transport.rank, table)

    def prepare_blocks(
        self, blocks: Sequence[Block], workload: Workload, backward: bool = True
    ) -> Callable[[], list[Graph]]:
        """Does the host's work on blocks that are used once, on any thread. Returns what puts them on the device."""
        graphs = [self.host_graph(block) for block in blocks]
        dtype, is_built_in = getattr(torch, workload.precision), workload.model.type in MODEL_TYPES
        if not is_gpu(self.device):
            if backward and is_built_in and self.backend == "native":
                for graph, layer in zip(graphs, workload.layers, strict=True):
                    if not layer.message_types:
                        derive(graph, workload.aggregation, dtype, backward=layer.narrows or not layer.first)
            return lambda: graphs
        options = {"backward": backward, "by_type": is_built_in}
        packed = pack(graphs, workload.aggregation, dtype, lambda size: staging(self.device, size), **options)
        return lambda: packed.unpack(self.copies.upload(packed.buffer))

    def graph(self, block: Block) -> Graph:
        """The block as the layers take it, with what they must know of the whole graph."""
        return self.host_graph(block).to(self.device)

    def host_graph(self, block: Block) -> Graph:
        if self.stored.timed:
            return self._graphs.in_time(block, self.sampler, self.card.settings).with_backend(self.backend)
        loops = None if self._loop_weights is None else self._loop_weights[block.nodes[: block.num_dst]]
        degrees = np.asarray(self.gcn_degrees).take(block.nodes)
        if block.hidden:
            degrees = degrees - block.hidden.lost_by(block.nodes)
        return self._graphs.graph(block, degrees, loops).with_backend(self.backend)

"""One layer over all neighbours of some owned nodes, a chunk of them at a time.

What a chunk needs beside the weights never changes, so it is kept for the next pass where an `Allowance` has room.
Every choice here decides which collectives follow, so the ranks make each together.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.kernels.backend import is_gpu
from halograph.storage.settings.job import MODEL_TYPES
from halograph.trainer.cost.kept import kept_layer_bytes
from halograph.trainer.cost.scoring import chunk_edge_bytes, chunk_row_bytes
from halograph.trainer.cost.workload import is_linear
from halograph.trainer.device import upload
from halograph.trainer.distributed.features import Features, FeatureTable
from halograph.trainer.distributed.part import Part
from halograph.trainer.features.tables import empty_table
from halograph.trainer.model.aggregation import LEAST_WIDTH, Aggregation, Aggregations
from halograph.trainer.model.field import Nodes, Subset, in_degrees, on_all_ranks
from halograph.trainer.model.linear_parts import LinearParts
from halograph.trainer.model.model import Model
from halograph.trainer.sampled.sampler import ALL_NEIGHBOURS

T = TypeVar("T")


class ExactLayer(Protocol):
    def __call__(self, table: Tensor | None, /) -> Iterator[Tensor]:
        """The targets' outputs in chunks, from a row for each source, or from the features. A collective."""


class Allowance:
    """The bytes that may yet be kept."""

    def __init__(self, part: Part, size: int) -> None:
        self._part, self._left = part, size

    def grants(self, size: int) -> bool:
        """Only if every rank has room for its own. A collective."""
        granted = on_all_ranks(self._part, size < self._left)
        self._left -= size * granted
        return granted


@dataclass(frozen=True, eq=False)
class LayerTask:
    """A layer's outputs for `targets`. Its inputs are `features`, or else a table with a row for each of `sources`."""

    model: Model
    part: Part
    index: int
    sources: Subset
    targets: Nodes
    features: FeatureTable | None = None

    def chunks(self) -> list[Nodes]:
        """Runs of targets whose sources, edges and outputs each take at most a chunk's bytes, give or take a target's.

        There are as many on every rank, since each is a collective, and at least one.
        """
        part, workload = self.part, self.model.workload
        source_bytes, target_bytes = chunk_row_bytes(workload, workload.layers[self.index])
        edge_bytes = chunk_edge_bytes(workload, workload.layers[self.index])
        if part.topology.num_nodes * source_bytes > part.chunk_bytes:
            edge_bytes = max(edge_bytes, source_bytes)
        taken = np.cumsum(np.maximum((self._edges() + 1) * edge_bytes, target_bytes))
        total = int(taken[-1]) if len(taken) else 0
        count = part.transport.max(total // part.chunk_bytes + 1)
        return np.split(self.targets, np.searchsorted(taken, np.arange(1, count) * (total / count)))

    def most_sources(self, chunks: int) -> int:
        """Of so many blocks together."""
        return min(int(self._edges().sum()) + len(self.targets), chunks * self.part.topology.num_nodes)

    def kept_bytes(self, rows: int) -> int:
        workload = self.model.workload
        return int(kept_layer_bytes(workload, workload.layers[self.index], self._edges().sum(), rows))

    def _edges(self) -> NDArray[np.int64]:
        return in_degrees(self.part, self.targets) * (self.model.settings.layers > 0)


def exact_layer(task: LayerTask, allowance: Allowance) -> ExactLayer:
    """The quickest way that suits the layer and the memory. A collective."""
    model, part, features, chunks = task.model, task.part, task.features, task.chunks()
    layer, size = model.workload.layers[task.index], model.dtype.itemsize
    in_place = on_all_ranks(part, _aggregates_in_place(model, part))
    is_dense = features is None or on_all_ranks(part, not is_gpu(part.device) and features.in_place() is not None)
    is_ready = is_dense and not (task.index == 0 and model.settings.projection)  # to be aggregated as it lies
    if features is not None:
        if in_place and is_ready and allowance.grants(2 * len(task.targets) * features.row_bytes):
            return _FromAggregates(task, chunks)
        sources = task.most_sources(len(chunks))
        if allowance.grants(sources * _unpacked_row_bytes(features) + task.kept_bytes(sources)):
            return _OnBlocks(task, chunks, keeps_blocks=True, keeps_features=True)
    if in_place:
        width = max(layer.outputs if layer.narrows else layer.inputs, LEAST_WIDTH)
        has_room = len(task.sources.nodes) * width * size <= part.chunk_bytes
        # Features are read in runs, which must not be mostly of nodes that nobody needs.
        in_runs = features is None or task.targets is part.owned or (is_dense and task.sources.is_whole)
        may_copy = on_all_ranks(part, has_room and in_runs)
        is_ready = is_ready and layer.inputs >= LEAST_WIDTH
        copies = may_copy and (layer.narrows or not is_ready)
        if copies or is_ready:
            return _InPlace(task, chunks, copies, keeps=allowance.grants(task.kept_bytes(len(task.targets))))
    return _OnBlocks(task, chunks, keeps_blocks=allowance.grants(task.kept_bytes(task.most_sources(len(chunks)))))


def joined(part: Part, chunks: Iterable[Tensor], count: int) -> Tensor:
    """A table of `count` rows, which the chunks fill from its start."""
    out, done = None, 0
    for rows in chunks:
        out = empty_table(part, count, rows.shape[1], rows.dtype) if out is None else out
        out[done : done + len(rows)].copy_(rows)
        done += len(rows)
    assert out is not None
    return out


def _aggregates_in_place(model: Model, part: Part) -> bool:
    """A GPU may lack room for the table, and in 16 bits the sum of two products would be rounded twice."""
    is_constant = model.settings.layers > 0 and is_linear(model.settings, part.backend, model.card.inputs)
    shows_all_edges = part.sampler.hidden is None and part.topology.moments is None
    return is_constant and shows_all_edges and not is_gpu(part.device) and model.dtype == model.exact_dtype


def _unpacked_row_bytes(features: FeatureTable) -> int:
    """Compact rows may take more once fetched than where they are stored. A few owned ones stand for all."""
    rows = features.owned_rows(slice(0, 64))
    tensors = [rows] if isinstance(rows, Tensor) else [x for x in vars(rows).values() if isinstance(x, Tensor)]
    return max(sum(x.nbytes for x in tensors) // max(len(rows), 1), features.row_bytes)


def _each_pass(make: Callable[[Nodes], T], chunks: list[Nodes], keeps: bool) -> Callable[[], Iterable[T]]:
    return cache(lambda: list(map(make, chunks))) if keeps else lambda: map(make, chunks)


class _Gather:
    """Picks some nodes' rows out of all ranks' tables. Making one is a collective, and so is each call."""

    def __init__(self, part: Part, sources: Subset, nodes: Nodes) -> None:
        is_near = part.owns(nodes)
        far = np.flatnonzero(~is_near)
        self._part, self._far = part, far[np.argsort(nodes[far])]
        self._request = sources.request(nodes[self._far])
        self._places = np.zeros(len(nodes), np.int32)  # others' nodes read row 0 first, which stays in the cache
        self._places[is_near] = sources.places(nodes[is_near])

    def __call__(self, table: Tensor | None) -> Tensor:
        assert table is not None
        part, received = self._part, self._request.pull(table)
        rows = table.index_select(0, upload(torch.from_numpy(self._places), table.device)).to(part.device)
        return rows.index_copy_(0, part.tensor(self._far), received) if len(self._far) else rows


_Block = tuple[Callable[[], list[Graph]], Callable[[Tensor | None], Features]]  # its graph, and its sources' rows


class _OnBlocks:
    """Any layer, on any device: each chunk becomes a block, whose sources' rows are gathered."""

    def __init__(self, task: LayerTask, chunks: list[Nodes], keeps_blocks: bool, keeps_features: bool = False) -> None:
        self._task, self._blocks = task, _each_pass(partial(_cut, task, keeps_features), chunks, keeps_blocks)

    def __call__(self, table: Tensor | None) -> Iterator[Tensor]:
        def outputs(block: _Block) -> Tensor:
            graphs, rows = block
            x = cast(Tensor, rows(table))  # compact rows stand in for one
            return self._task.model.layer(self._task.index, x, graphs()[0])

        return map(outputs, self._blocks())


def _cut(task: LayerTask, keeps_features: bool, chunk: Nodes) -> _Block:
    model, part, features = task.model, task.part, task.features
    block = part.sampler.block(chunk, ALL_NEIGHBOURS if model.settings.layers else 0)
    graphs, nodes = part.prepare_blocks([block], model.workload, backward=False), block.nodes.copy()
    if features is None:
        return graphs, _Gather(part, task.sources, nodes)
    if not keeps_features:
        return graphs, lambda _: features.fetch(nodes)
    rows = features.fetch(nodes)
    if not isinstance(rows, Tensor):
        return graphs, lambda _: rows
    on_host, may_change_them = rows.cpu(), model.settings.type not in MODEL_TYPES
    return graphs, lambda _: on_host.to(part.device, copy=may_change_them)


class _InPlace:
    """A layer whose aggregation is a constant matrix, which reads the owned rows where they lie.

    With `copies` it reads a table of its own instead, of rows that are projected or padded once for all chunks.
    """

    def __init__(self, task: LayerTask, chunks: list[Nodes], copies: bool, keeps: bool) -> None:
        model, part = task.model, task.part
        self._task, self._copies = task, copies
        self._parts = LinearParts(model.layers[task.index], may_project=copies)
        self._sources = task.sources if task.features is None else Subset(part, part.owned)
        self._aggregations = _each_pass(Aggregations(part, model, self._sources).of, chunks, keeps)

    def __call__(self, table: Tensor | None) -> Iterator[Tensor]:
        task, parts, count = self._task, self._parts, len(self._sources.nodes)
        layer = task.model.workload.layers[task.index]
        width = layer.outputs if parts.projects else layer.inputs
        table = table if task.features is None else task.features.in_place()
        if self._copies:
            spans = task.part.chunks(count, 4 * max(layer.row_width, layer.inputs) * task.model.dtype.itemsize)
            messages = joined(task.part, (_padded(parts.messages(self._inputs(table, x))) for x in spans), count)
        else:
            messages = self._inputs(table, slice(None))

        def outputs(aggregation: Aggregation) -> Tensor:
            aggregate = aggregation(messages)[:, :width]
            return _finished(task, parts, aggregate, self._inputs(table, aggregation.own))

        return map(outputs, self._aggregations())

    def _inputs(self, table: Tensor | None, rows: slice | Tensor) -> Tensor:
        task = self._task
        if table is not None:
            x = table[rows]
        else:
            assert task.features is not None and isinstance(rows, slice)
            x = cast(Tensor, task.features.owned_rows(rows))  # compact rows stand in for one
        x = task.model.layer_input(task.index, x, torch.empty(0), task.part.backend, None)
        return x if isinstance(x, Tensor) or self._parts.projects else x.dense()


class _FromAggregates:
    """The same for features, whose aggregates depend on no weight. Once they are made, no row crosses again."""

    def __init__(self, task: LayerTask, chunks: list[Nodes]) -> None:
        assert task.features is not None
        model, part, table = task.model, task.part, task.features.in_place()
        assert table is not None
        self._task, self._parts = task, LinearParts(model.layers[0], may_project=False)
        aggregations = map(Aggregations(part, model, Subset(part, part.owned)).of, chunks)
        self._rows = [(aggregation(table), table[aggregation.own]) for aggregation in aggregations]

    def __call__(self, table: Tensor | None) -> Iterator[Tensor]:
        return (_finished(self._task, self._parts, *rows) for rows in self._rows)


def _finished(task: LayerTask, parts: LinearParts, aggregate: Tensor, x_dst: Tensor) -> Tensor:
    return task.model.apply(task.index, lambda _: parts.outputs(aggregate, parts.own(x_dst), x_dst), None)


def _padded(rows: Tensor) -> Tensor:
    return rows if rows.shape[1] >= LEAST_WIDTH else torch.nn.functional.pad(rows, (0, LEAST_WIDTH - rows.shape[1]))

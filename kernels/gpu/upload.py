"""Sampled blocks, made ready on the host and sent to a GPU as one buffer.

A block is used once. On the GPU, its transpose and its hub schedule would take dozens of launches, and the host would
wait to learn their sizes. So another thread derives them on the CPU, and the layers then only launch their kernels:

    packed = upload.pack(blocks, "gat", torch.float32)
    blocks = packed.unpack(packed.buffer.to(device, non_blocking=True))
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.csr import Cache, Csr, Matrix
from halograph.kernels.gpu import memory
from halograph.kernels.gpu.hubs import Hubs, hubs_of
from halograph.kernels.gpu.positions import positions_of
from halograph.kernels.graph import Graph
from halograph.kernels.grouped import Groups, RowTiles
from halograph.kernels.structure import GraphStructure, GraphTypes, WholeGraph
from halograph.kernels.typed_structure import Looped, Runs, SlotsByType, looped_of, runs_of, type_counts

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is not a multiple of this

_HOLDERS = (GraphStructure, GraphTypes, WholeGraph, Csr, Matrix, Hubs, Cache)  # through which a graph holds tensors
_HOLDERS_BY_TYPE = (Runs, Looped, SlotsByType, Groups, RowTiles)


def _derive_per_edge(structure: GraphStructure, loops: str, backward: bool) -> None:
    """What attention needs for the graph's edge keys, and for its edge features if a layer is given them."""
    has_rows = structure.edge_features is not None or structure.types is not None  # a type is looked up as a row
    if not has_rows and structure.edge_keys is None:
        return
    structure.slot_words(loops)
    if backward:
        _ = structure.pattern(loops).transposed_slots
    if has_rows and (loops == "one" or structure.order is not None):
        structure.index("slot_edges", loops)
    if has_rows and loops == "one":
        structure.index("edge_index", "none")  # an added loop's features are reduced from those of its row


def _derive(structure: GraphStructure, aggregation: str, dtype: torch.dtype, backward: bool) -> None:
    """Fills the caches with all that a layer's passes ask for."""
    if aggregation in memory.SUMS:
        kind = "gcn_light" if aggregation == "lightgcn" else aggregation
        matrix = structure.matrix(kind, "one" if aggregation == "gcn" else "given", accumulation_dtype(dtype))
        patterns = [matrix.csr, matrix.transposed.csr] if backward else [matrix.csr]
        matrix.csr.cache.discard("transposed_slots")  # needed only to put the weights in the transpose's order
    else:
        if aggregation in memory.EXTREMES:
            csr = structure.pattern_by_key()
            if backward:
                positions_of(csr)
        else:
            loops = "given" if aggregation == "transformer" else "one"
            csr = structure.pattern(loops)
            _derive_per_edge(structure, loops, backward)
        patterns = [csr, csr.transposed] if backward else [csr]
    for pattern in patterns:
        hubs_of(pattern)
        memory.keep_lean(pattern)


def _derive_by_type(structure: GraphStructure, aggregation: str, dtype: torch.dtype, backward: bool) -> None:
    """The same for the layers of `kernels.nn.typed`."""
    host = structure.keys.device
    type_counts(structure)
    runs = runs_of(structure)
    runs.groups.tiles(host)
    _derive(runs.to_destinations, "sum", dtype, backward)
    if runs.of_edges is not None:
        _derive(runs.of_edges, "mean", dtype, backward=False)
    if aggregation == "gat":
        looped = looped_of(structure)
        _derive(looped.structure, "transformer", dtype, backward)  # which attends along the edges as they are given
        if backward:
            _ = looped.structure.csr.transposed_slots
        if structure.edge_features is not None:
            looped.by_type().groups.tiles(host)
        _derive(looped.from_types, "sum", dtype, backward)
    else:
        _derive(structure if aggregation in ("gatv2", "transformer") else runs.of_sources, aggregation, dtype, backward)


def _with_tensors(value: Any, replace: Callable[[Tensor], Tensor], copies: dict[int, Any]) -> Any:
    """A copy of `value` and of its caches, with each tensor replaced. What was shared stays shared, by `copies`."""
    if isinstance(value, dict):
        return {key: _with_tensors(part, replace, copies) for key, part in value.items()}
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        copies[id(value)] = replace(value)
    elif isinstance(value, _HOLDERS + _HOLDERS_BY_TYPE):
        copies[id(value)] = copy = object.__new__(type(value))
        vars(copy).update(_with_tensors(vars(value), replace, copies))
    return copies.get(id(value), value)


@dataclass(frozen=True, eq=False)
class PackedGraphs:
    buffer: Tensor  # uint8, on the host
    graphs: Sequence[Graph]  # the originals, which say how the tensors belong together
    tensors: list[Tensor]  # those of the originals, in the buffer's order
    lengths: list[int]  # bytes: of each tensor, and then of the gap after it

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Each of `tensors` as a part of `buffer`."""
        parts = buffer.split_with_sizes(self.lengths)[::2]
        typed = [part.view(tensor.dtype) for part, tensor in zip(parts, self.tensors, strict=True)]
        return [new if old.dim() == 1 else new.view(old.shape) for new, old in zip(typed, self.tensors, strict=True)]

    def unpack(self, buffer: Tensor) -> list[Graph]:
        """The graphs as views of a copy of `self.buffer`. Reads nothing, so the copy may still be under way."""
        with torch.inference_mode(False):
            views = dict(zip(map(id, self.tensors), self.views(buffer), strict=True))
        copies: dict[int, Any] = {}
        structures = [_with_tensors(graph._structure, lambda old: views[id(old)], copies) for graph in self.graphs]
        return [Graph(new, old.backend, old._stream) for new, old in zip(structures, self.graphs, strict=True)]


def pack(
    graphs: Sequence[Graph],
    aggregation: str | None,
    dtype: torch.dtype,
    allocate: Callable[[int], Tensor] | None = None,
    *,
    backward: bool | Sequence[bool] = True,
    by_type: bool = True,
) -> PackedGraphs:
    """Prepares graphs on the CPU for layers with one of `memory.AGGREGATIONS`, and with features of `dtype`.

    That covers a layer's default options and the graphs' own edge features. What else it needs, it derives on the GPU.
    With no aggregation the graphs travel as they are.

    `allocate` gives a uint8 tensor of so many bytes, for example in pinned memory. `backward` says, for all graphs or
    for each, whether a gradient will flow back through its edges; if not, it needs no transpose. `by_type` says whether
    the layers tell the types apart, on graphs that have them.
    """
    if aggregation is not None:
        memory.check_aggregation(aggregation)
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    seen: dict[int, Any] = {}
    passes = [backward] * len(graphs) if isinstance(backward, bool) else backward
    for graph, goes_back in zip(graphs, passes, strict=True):
        if aggregation is not None:
            is_typed = by_type and graph.edge_types is not None and aggregation not in ("gcn", "lightgcn")
            (_derive_by_type if is_typed else _derive)(graph._structure, aggregation, dtype, goes_back)
        _with_tensors(graph._structure, collect, seen)
    lengths = [length for tensor in tensors for length in (tensor.nbytes, -tensor.nbytes % ALIGNMENT)]
    buffer = torch.empty(sum(lengths), dtype=torch.uint8) if allocate is None else allocate(sum(lengths))
    packed = PackedGraphs(buffer, graphs, tensors, lengths)
    for view, tensor in zip(packed.views(buffer), tensors, strict=True):
        view.copy_(tensor)
    return packed

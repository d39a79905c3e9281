"""`Graph`: edges that are checked once and keep what the kernels derive from them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import checks, indexing
from halograph.kernels.cpu import native
from halograph.kernels.csr import Csr
from halograph.kernels.structure import GraphStructure, GraphTypes, WholeGraph, handle_of
from halograph.kernels.tensors import is_plain, is_pyg_index

__all__ = ["Graph", "GraphTypes", "WholeGraph"]


class Graph:
    """Directed edges from `num_src` sources to `num_dst` destinations; messages flow from source to destination.

    Build one with `from_edge_index`, `from_dgl` or `from_csr`, and reuse it: it keeps its transpose, normalisation and
    schedules. It copies its inputs and never changes. Where the two sides differ (a block), destination i is source i.
    """

    def __init__(
        self,
        structure: GraphStructure,
        backend: str = "native",
        stream: Tensor | None = None,
        handle: Tensor | None = None,
    ) -> None:
        self._structure = structure
        self._handle = handle_of(structure) if handle is None else handle
        self._backend = backend
        self._stream = stream  # a tensor, so that a new value does not make torch.compile start again

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int] | None = None,
        *,
        weights: Tensor | None = None,
        keys: Tensor | None = None,
        edge_features: Tensor | None = None,
        edge_keys: Tensor | None = None,
        types: GraphTypes | None = None,
    ) -> Graph:
        """From PyG's [2, num_edges] tensor of sources and destinations.

        `num_nodes` is a count, or (num_src, num_dst) for a block; by default it is an `EdgeIndex`'s own size, or
        else the largest index plus one.
        `weights` [num_edges] is what GCNConv uses when it is given no `edge_weight`. `keys` int64[num_src] names the
        nodes, for dropout masks and ties that do not depend on the numbering; by default a node's key is its index.
        `edge_keys` int64[num_edges] names the edges, so that parallel edges get dropout masks of their own.
        `edge_features` [num_edges, width] travel with the graph. A layer sees them only if given them as `edge_attr`.
        `types` gives each node and edge a type, which only layers for typed graphs read.
        """
        if num_nodes is None and is_pyg_index(edge_index) and edge_index.dim() == 2:
            stated = edge_index.sparse_size()  # type: ignore[attr-defined]
            num_nodes = None if None in stated else stated
        edge_index = checks.index_tensor("edge_index", edge_index)
        if edge_index.dim() != 2 or edge_index.shape[0] != 2:
            raise ValueError(
                f"edge_index must have shape [2, num_edges], not {list(edge_index.shape)}; "
                "for a list of pairs, pass edge_index.T"
            )
        if num_nodes is None:
            num_nodes = max(0, int(edge_index.max()) + 1) if edge_index.numel() else 0
        sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise ValueError(f"num_nodes must be a count or (num_src, num_dst), not {num_nodes!r}")
        num_src, num_dst = (checks.node_count("num_nodes", size) for size in sizes)
        sources, destinations = edge_index.long().contiguous()
        checks.in_range("edge_index[0]", sources, num_src, "source")
        checks.in_range("edge_index[1]", destinations, num_dst, "destination")
        with torch.inference_mode(False):
            offsets, columns, order = indexing.compress(destinations, sources, num_dst)
            csr = Csr(offsets, columns, num_src)
            return cls._assemble(csr, order, weights, keys, None, edge_features, edge_keys, types)

    @classmethod
    def from_csr(
        cls,
        offsets: Tensor,
        sources: Tensor,
        num_src: int,
        *,
        weights: Tensor | None = None,
        keys: Tensor | None = None,
        whole: WholeGraph | None = None,
        edge_features: Tensor | None = None,
        edge_keys: Tensor | None = None,
        types: GraphTypes | None = None,
    ) -> Graph:
        """From edges grouped by destination: those into i come from `sources[offsets[i]:offsets[i + 1]]`."""
        num_src = checks.node_count("num_src", num_src)
        if not _is_checked_natively(offsets, sources, num_src):
            offsets, sources = checks.compressed_rows(offsets, sources)
            checks.in_range("sources", sources, num_src, "source")
        with torch.inference_mode(False):
            layout = torch.contiguous_format
            offsets = offsets.to(torch.int64, copy=True, memory_format=layout)
            sources = sources.to(torch.int32, copy=True, memory_format=layout)
            csr = Csr(offsets, sources, num_src)
            return cls._assemble(csr, None, weights, keys, whole, edge_features, edge_keys, types)

    @classmethod
    def from_dgl(
        cls,
        graph: Any,
        *,
        weights: Tensor | None = None,
        keys: Tensor | None = None,
        edge_features: Tensor | None = None,
        edge_keys: Tensor | None = None,
    ) -> Graph:
        """From a DGL graph or block with one edge type. Per-edge tensors follow DGL's edge ids."""
        if not is_dgl_graph(graph):
            raise TypeError(f"from_dgl needs a DGL graph or block, not {type(graph).__name__}")
        if len(graph.canonical_etypes) != 1:
            raise ValueError(
                f"the DGL graph has {len(graph.canonical_etypes)} edge types and a Graph has one: "
                f"select one, as in graph[{graph.canonical_etypes[0]!r}], or use dgl.to_homogeneous"
            )
        source_type, _, destination_type = graph.canonical_etypes[0]
        sizes = (graph.num_src_nodes(source_type), graph.num_dst_nodes(destination_type))
        edge_index = torch.stack(graph.edges(order="eid"))
        return cls.from_edge_index(
            edge_index, sizes, weights=weights, keys=keys, edge_features=edge_features, edge_keys=edge_keys
        )

    @classmethod
    def _assemble(
        cls,
        csr: Csr,
        order: Tensor | None,
        weights: Tensor | None,
        keys: Tensor | None,
        whole: WholeGraph | None,
        edge_features: Tensor | None,
        edge_keys: Tensor | None,
        types: GraphTypes | None,
    ) -> Graph:
        device, num_src, num_dst = csr.offsets.device, csr.num_columns, csr.num_rows
        if num_dst > num_src and (keys is not None or whole is not None or types is not None):
            raise ValueError(
                f"types, keys and whole describe a block, whose destinations are its first sources, "
                f"but this graph has {num_dst} destinations and only {num_src} sources"
            )
        if weights is not None:
            weights = checks.vector("weights", weights, csr.num_edges, "edge", device)
            # Weights that are being learned stay the caller's tensor, and nothing derived from them is kept.
            weights = weights if weights.requires_grad else weights.clone()
        if keys is None:
            keys = torch.arange(max(num_src, num_dst), device=device)
        else:
            keys = checks.keys(keys, num_src, "source", device)
            keys = keys.clone(memory_format=torch.contiguous_format)
        if whole is not None:
            checks.vector("whole.degrees", whole.degrees, num_src, "source", device)
            parts = {"whole.loop_weights": whole.loop_weights, "whole.sampling_scale": whole.sampling_scale}
            for name, part in parts.items():
                if part is not None:
                    checks.vector(name, part, num_dst, "destination", device)
        if edge_features is not None:
            edge_features = checks.features("edge_features", edge_features, csr.num_edges, "edge", device)
            if not edge_features.requires_grad:
                edge_features = edge_features.clone(memory_format=torch.contiguous_format)
        if edge_keys is not None:
            edge_keys = checks.keys(edge_keys, csr.num_edges, "edge", device, "edge_keys")
            edge_keys = edge_keys.clone(memory_format=torch.contiguous_format)
        types = None if types is None else _copy_of_types(types, csr)
        num_loops = indexing.count_loops(csr.offsets, csr.columns)
        return cls(GraphStructure(csr, order, num_loops, keys, weights, whole, edge_features, edge_keys, types))

    @property
    def num_src(self) -> int:
        return self._structure.csr.num_columns

    @property
    def num_dst(self) -> int:
        return self._structure.csr.num_rows

    @property
    def num_edges(self) -> int:
        return self._structure.csr.num_edges

    @property
    def _is_in_slot_order(self) -> bool:
        return self._structure.order is None

    @property
    def device(self) -> torch.device:
        return self._structure.keys.device

    @property
    def weights(self) -> Tensor | None:
        return self._structure.weights

    @property
    def keys(self) -> Tensor:
        return self._structure.keys[: self.num_src]

    @property
    def edge_features(self) -> Tensor | None:
        return self._structure.edge_features

    @property
    def edge_keys(self) -> Tensor | None:
        return self._structure.edge_keys

    @property
    def node_types(self) -> Tensor | None:
        """int64[num_src], of which the first `num_dst` are the destinations'. None on a graph without types."""
        return None if self._structure.types is None else self._structure.types.nodes

    @property
    def edge_types(self) -> Tensor | None:
        """int64[num_edges], in the order in which the edges were given. None on a graph without types."""
        return None if self._structure.types is None else self._structure.types.edges

    @property
    def whole(self) -> WholeGraph | None:
        return self._structure.whole

    @property
    def backend(self) -> str:
        return self._backend

    def to(self, device: torch.device | str | int) -> Graph:
        """The same graph on `device`: itself if it is there already."""
        old = self._structure
        with torch.inference_mode(False):
            keys = old.keys.to(device)
            if keys is old.keys:
                return self
            target = keys.device
            csr = Csr(old.csr.offsets.to(target), old.csr.columns.to(target), self.num_src)
            per_edge = (old.order, old.weights, old.edge_features, old.edge_keys)
            order, weights, edge_features, edge_keys = (None if part is None else part.to(target) for part in per_edge)
            whole = None if old.whole is None else old.whole.to(target)
            types = None if old.types is None else old.types.to(target)
        moved = GraphStructure(csr, order, old.num_loops, keys, weights, whole, edge_features, edge_keys, types)
        return Graph(moved, self._backend, self._stream)

    def with_stream(self, stream: int) -> Graph:
        """A view on which attention dropout is a hash of `stream`, both ends' keys, any edge's key and the head."""
        value = torch.tensor(checks.stream(stream), dtype=torch.int64, device="cpu")
        return Graph(self._structure, self._backend, value, self._handle)

    def with_backend(self, backend: str) -> Graph:
        """A view on which layers run on "native" (C++ or Triton), "reference" (plain torch) or "dgl" operators."""
        return Graph(self._structure, checks.backend(backend), self._stream, self._handle)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets a handle of its own, and derives its caches again."""
        old = self._structure
        arrays = (old.csr.offsets, old.csr.columns, self.num_src)
        return _restore, (
            arrays,
            (old.order, old.num_loops, old.keys, old.weights, old.whole, old.edge_features, old.edge_keys, old.types),
            self._backend,
            self._stream,
        )

    def __repr__(self) -> str:
        return (
            f"Graph(num_src={self.num_src}, num_dst={self.num_dst}, num_edges={self.num_edges}, device={self.device})"
        )


def _is_checked_natively(offsets: Tensor, sources: Tensor, num_src: int) -> bool:
    """True for sound arrays in a sampler's layout, in a tenth of the time of the checks that can say what is wrong."""
    are_in_layout = all(
        type(x) is Tensor and x.is_cpu and x.dtype == dtype and is_plain(x) and x.dim() == 1 and x.is_contiguous()
        for x, dtype in ((offsets, torch.int64), (sources, torch.int32))
    )
    if not are_in_layout or not 0 < len(offsets) <= checks.MAX_NODES:
        return False
    return native.load().is_pattern(native.rows(offsets, sources), len(sources), num_src)


def _copy_of_types(types: GraphTypes, csr: Csr) -> GraphTypes:
    device, layout = csr.offsets.device, torch.contiguous_format
    nodes = checks.type_numbers("types.nodes", types.nodes, csr.num_columns, "source", device)
    edges = checks.type_numbers("types.edges", types.edges, csr.num_edges, "edge", device)
    nodes, edges = (x.to(torch.int64, copy=True, memory_format=layout) for x in (nodes, edges))
    if types.degrees is None:
        return GraphTypes(nodes, edges)
    degrees = checks.vector("types.degrees", types.degrees, csr.num_edges, "edge", device)
    return GraphTypes(nodes, edges, degrees.detach().clone(memory_format=layout))


def _restore(arrays: tuple[Any, ...], rest: tuple[Any, ...], backend: str, stream: Tensor | None) -> Graph:
    return Graph(GraphStructure(Csr(*arrays), *rest), backend, stream)


def is_dgl_graph(value: object) -> bool:
    """Decided without importing DGL."""
    return any(kind.__name__ == "DGLGraph" for kind in type(value).__mro__)

"""A plan for each of PyG's layers that we have kernels for.

A plan takes the layer and the arguments of its `forward`. It checks and converts them, and returns the function that
computes the result. For a call that it cannot serve exactly it raises ValueError, TypeError or IndexError, in words
that the user may be shown, and before it has drawn a random number or called a submodule.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from halograph.kernels import checks, dense, functional
from halograph.kernels.backend import is_gpu
from halograph.kernels.nn import gat, gcn, neighbourhood, transformer
from halograph.kernels.nn.adjacency import is_sparse
from halograph.kernels.nn.arguments import Attended, Features, Inputs, Size, resolve
from halograph.kernels.nn.linear import project
from halograph.kernels.nn.neighbourhood import Aggregation
from halograph.kernels.pyg import conversions
from halograph.kernels.pyg.obstacles import REDUCTIONS

Compute = Callable[[], Any]

PYG_VERSION = tuple(int(part) for part in torch_geometric.__version__.split(".")[:2])


def _check_tensors(layer: Any, edges: Any, *values: Any) -> None:
    """PyG would promote mixed dtypes, hand a subclass on to its result, and run on any device."""
    if type(edges) not in (Tensor, EdgeIndex):
        raise TypeError(f"its edges came as a {type(edges).__name__}")
    if not (edges.is_cpu or is_gpu(edges.device)):
        raise ValueError(f"its edges are on {edges.device.type}")
    given = [value for value in (*values, *layer.parameters(recurse=False)) if value is not None]
    for value in given:
        if type(value) not in (Tensor, torch.nn.Parameter):
            raise TypeError(f"it was given a {type(value).__name__}")
        if value.device != edges.device:
            raise ValueError("its tensors are on different devices")
        if value.dtype != given[0].dtype and not torch.is_autocast_enabled(edges.device.type):
            raise TypeError("its tensors have different dtypes")


def _check_stated_size(edges: Tensor, num_src: int, num_dst: int) -> None:
    if isinstance(edges, EdgeIndex):
        for stated, actual in zip(edges.sparse_size(), (num_src, num_dst), strict=True):
            if stated is not None and stated != actual:
                raise ValueError("its EdgeIndex states another size than its features have")


def _inputs(layer: Any, x: Features, edges: Tensor, per_edge: Tensor | None = None, size: Size = None) -> Inputs:
    paired = isinstance(x, (tuple, list))
    _check_tensors(layer, edges, *(x if paired else [x]), per_edge)
    if is_sparse(edges):
        if edges.layout != torch.sparse_csr and not (edges.is_sparse and edges.is_coalesced()):
            raise TypeError("its sparse matrix is neither CSR nor coalesced COO")
        if per_edge is not None:
            raise ValueError("it was given values for the edges beside a sparse matrix")
    inputs = resolve(x, edges, size, conversions.graph_of)
    if not paired and inputs.graph.num_src != inputs.graph.num_dst:
        raise ValueError("it was given one tensor of features for two sides of different sizes")
    _check_stated_size(edges, inputs.graph.num_src, inputs.graph.num_dst)
    if inputs.x_dst is None and isinstance(edges, EdgeIndex) and edges.num_cols is None:
        # PyG then ignores `size`, and its guess depends on the layer and on the order of the edges.
        raise ValueError("neither its features nor its EdgeIndex give the number of destinations")
    return inputs


def _check_fused(layer: Any, edges: Tensor) -> None:
    if is_sparse(edges) and not layer.fuse:
        raise ValueError("it was given a sparse matrix, but does not fuse its messages")


def _check_traceable(depends_on_loops: bool) -> None:
    """How many edges are left once self loops are replaced depends on the data, which the compiler cannot know."""
    if depends_on_loops and torch.compiler.is_compiling():
        raise ValueError("under torch.compile, it both adds self loops and has values for its edges")


def _widened(out: Tensor, *others: Tensor | None) -> Tensor:
    """Under autocast, PyG's result takes the dtype of the float32 tensors that it meets after its projections."""
    for other in others:
        if other is not None:
            out = out.to(torch.promote_types(out.dtype, other.dtype))
    return out


# GCNConv and LGConv


def _weighted_inputs(
    layer: Any, x: Tensor, edges: Tensor, edge_weight: Tensor | None, how: gcn.Normalisation
) -> tuple[Inputs, Tensor | None]:
    if not isinstance(x, Tensor):
        raise TypeError(f"its features came as a {type(x).__name__}")
    inputs = _inputs(layer, x, edges, edge_weight)
    _check_fused(layer, edges)
    _check_traceable(how.add_self_loops and edge_weight is not None)
    return inputs, gcn.checked_weights(inputs, edges, edge_weight, how)


def _gcn(layer: Any, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Compute:
    if layer.normalize and (layer.cached or layer._cached_edge_index is not None):
        return _cached_gcn(layer, x, edge_index, edge_weight)
    how = gcn.Normalisation(layer.normalize, layer.normalize and layer.add_self_loops, layer.improved)
    inputs, weights = _weighted_inputs(layer, x, edge_index, edge_weight, how)
    met = x if layer.normalize and edge_weight is None else edge_weight
    return lambda: _widened(gcn.convolve(layer, inputs.graph, inputs.x_src, weights, how), met, layer.bias)


def _cached_gcn(layer: Any, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Compute:
    """Fills and reads PyG's own cache, so that both paths go on with the same first graph."""
    if not isinstance(x, Tensor) or x.dim() < 2:
        raise TypeError("its features are no matrix")
    _check_tensors(layer, edge_index, x)
    if layer._cached_edge_index is None:
        settings = (x.shape[-2], layer.improved, layer.add_self_loops, layer.flow, x.dtype)
        layer._cached_edge_index = gcn_norm(edge_index, edge_weight, *settings)
    edges, weights = layer._cached_edge_index
    how = gcn.Normalisation(normalize=False)
    if weights is None or weights.requires_grad or torch.compiler.is_compiling():
        inputs, values = _weighted_inputs(layer, x, edges, weights, how)
    else:
        _check_tensors(layer, edges, x, weights)
        inputs, values = resolve(x, conversions.weighted_graph_of(edges, weights, x.shape[-2])), None
    return lambda: _widened(gcn.convolve(layer, inputs.graph, inputs.x_src, values, how), weights, layer.bias)


def _light_gcn(layer: Any, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Compute:
    how = gcn.Normalisation(layer.normalize)
    inputs, weights = _weighted_inputs(layer, x, edge_index, edge_weight, how)
    if is_sparse(x):
        raise TypeError("its features are sparse")
    return lambda: _widened(gcn.propagate(inputs.graph, inputs.x_src, weights, how), edge_weight)


# Layers on a plain aggregate of the neighbours


def _aggregation(layer: Any, inputs: Inputs, edges: Tensor, edge_weight: Tensor | None = None) -> Aggregation:
    """PyG shares a tie's gradient, except in a sparse product, where the first source wins as it does with us."""
    _check_fused(layer, edges)
    graph, weights = inputs.graph, inputs.weights
    if edge_weight is not None:
        weights = checks.vector("edge_weight", edge_weight, graph.num_edges, "edge", graph.device)
    fused_index = layer.SUPPORTS_FUSED_EDGE_INDEX and isinstance(edges, EdgeIndex) and edges.is_sorted_by_col
    is_product = layer.fuse and (is_sparse(edges) or fused_index)
    return Aggregation(graph, REDUCTIONS[type(layer.aggr_module)], weights, share_ties=not is_product).checked()


def _sage(layer: Any, x: Features, edge_index: Tensor, size: Size = None) -> Compute:
    inputs = _inputs(layer, x, edge_index, size=size)
    neighbours = _aggregation(layer, inputs, edge_index)
    return lambda: neighbourhood.sage(layer, inputs, neighbours)


def _graph_conv(
    layer: Any, x: Features, edge_index: Tensor, edge_weight: Tensor | None = None, size: Size = None
) -> Compute:
    inputs = _inputs(layer, x, edge_index, edge_weight, size)
    neighbours = _aggregation(layer, inputs, edge_index, edge_weight)

    def compute() -> Tensor:
        out = neighbours.projected(layer.lin_rel, inputs.x_src)
        return out if inputs.x_dst is None else project(layer.lin_root, inputs.x_dst, out)

    return compute


def _finish_gin(layer: Any, gathered: Tensor, x_dst: Tensor | None) -> Tensor:
    return neighbourhood.gin(layer, gathered if x_dst is None else _widened(gathered, layer.eps, x_dst), x_dst)


def _gin(layer: Any, x: Features, edge_index: Tensor, size: Size = None) -> Compute:
    inputs = _inputs(layer, x, edge_index, size=size)
    neighbourhood.check_equal_widths(inputs)
    neighbours = _aggregation(layer, inputs, edge_index)
    return lambda: _finish_gin(layer, neighbours.of(inputs.x_src), inputs.x_dst)


def _gine(layer: Any, x: Features, edge_index: Tensor, edge_attr: Tensor | None = None, size: Size = None) -> Compute:
    """Each message has a ReLU of its own, so the messages are stored. The kernels gather and reduce them."""
    inputs = _inputs(layer, x, edge_index, edge_attr, size)
    x_src, x_dst, graph, *_ = inputs
    if edge_attr is None:
        raise ValueError("it was given no edge_attr")
    edge = checks.features("edge_attr", edge_attr, graph.num_edges, "edge", graph.device)
    neighbourhood.check_equal_widths(inputs)
    if is_sparse(x_src) or x_src.shape[-1] != (edge.shape[1] if layer.lin is None else layer.lin.out_channels):
        raise ValueError("its node features are sparse, or not as wide as its edge features")
    to_edges = conversions.graph_of(edge_index, graph.num_src, graph.num_dst, "to edges")
    from_edges = conversions.graph_of(edge_index, graph.num_src, graph.num_dst, "from edges")
    messages = Aggregation(from_edges, REDUCTIONS[type(layer.aggr_module)], share_ties=True)

    def compute() -> Tensor:
        own = edge if layer.lin is None else project(layer.lin, edge)
        sources = _widened(functional.spmm(to_edges, x_src), own)
        return _finish_gin(layer, messages.of(sources.add_(own).relu_()), x_dst)

    return compute


def _by_relation(layer: Any, rows: Tensor, weight: Tensor) -> Tensor:
    if layer.num_blocks is None:
        return rows @ weight
    return torch.einsum("nbi,bio->nbo", rows.unflatten(1, weight.shape[:2]), weight).flatten(1)


def _check_relation_inputs(layer: Any, x_src: Tensor, x_dst: Tensor, edge_index: Tensor) -> bool:
    """Whether the nodes have ids in place of features. An id picks a row of each of the layer's weights."""
    if type(x_src) is Tensor and x_src.dtype == torch.int64 and layer.num_blocks is None:
        _check_tensors(layer, edge_index)
        if any(checks.index_tensor("x", side).dim() != 1 for side in (x_src, x_dst)):
            raise ValueError("its nodes' ids are no vector")
        return True
    _check_tensors(layer, edge_index, x_src, x_dst)
    if any(checks.floating("x", side, edge_index.device).dim() != 2 for side in (x_src, x_dst)):
        raise ValueError("its features are no matrix")
    return False


def _rgcn(layer: Any, x: Any, edge_index: Tensor, edge_type: Tensor | None = None) -> Compute:
    """All relations are aggregated in one pass, and only where they have an edge."""
    if torch.compiler.is_compiling():
        raise ValueError("under torch.compile, the size of each relation is not known")
    given = x[0] if isinstance(x, tuple) else x
    x_src = torch.arange(layer.in_channels_l, device=layer.weight.device) if given is None else given
    x_dst = x[1] if isinstance(x, tuple) else x_src
    by_id, sizes = _check_relation_inputs(layer, x_src, x_dst, edge_index), (len(x_src), len(x_dst))
    if edge_type is None or is_sparse(edge_index):
        raise ValueError("it was given no edge_type, or a sparse matrix")
    _check_stated_size(edge_index, *sizes)
    relations = conversions.relations_of(edge_index, edge_type, sizes, layer.num_relations, sources_apart=by_id)
    neighbours = Aggregation(relations.to_slots, REDUCTIONS[type(layer.aggr_module)], share_ties=True)

    def compute() -> Tensor:
        # PyG creates this flag in its first call, and cannot be scripted without it. It sets it before each use.
        vars(layer).setdefault("_use_segment_matmul_heuristic_output", False)
        weight = layer.weight
        if layer.num_bases is not None:
            weight = (layer.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        if by_id:
            slots = neighbours.of((weight if given is None else weight[:, x_src]).flatten(0, 1))
        else:
            parts = zip(neighbours.of(x_src).split(relations.counts), weight.unbind(), strict=True)
            slots = torch.cat([_by_relation(layer, rows, own) for rows, own in parts])
        # PyG adds the relations up in a tensor of the default dtype.
        out = functional.spmm(relations.from_slots, _widened(slots, torch.empty(0)))
        if layer.root is not None:
            out = out + (layer.root[x_dst] if by_id else dense.linear(x_dst, layer.root.T))
        return out if layer.bias is None else out + layer.bias

    return compute


# Attention


def _attention_inputs(
    layer: Any, x: Features, edges: Tensor, edge_attr: Tensor | None, with_weights: bool, size: Size = None
) -> Inputs:
    inputs = _inputs(layer, x, edges, edge_attr, size)
    if inputs.x_src.dim() != 2:
        raise ValueError("its features have a batch dimension")
    if inputs.x_dst is None and not isinstance(layer, pyg.GATConv):
        raise ValueError("it was given no features for the destinations")
    if with_weights and (isinstance(edges, EdgeIndex) or is_sparse(edges)):
        raise ValueError("it is to return its weights with an EdgeIndex or a sparse matrix")
    return inputs


def _wants_weights(flag: bool | None) -> bool:
    return bool(flag) if PYG_VERSION >= (2, 8) else isinstance(flag, bool)


def _all_widened(result: Attended, other: Tensor | None) -> Attended:
    if isinstance(result, Tensor):
        return _widened(result, other)
    out, (edge_index, weights) = result
    return _widened(out, other), (edge_index, _widened(weights, other))


def _with_loops(layer: Any, edge_attr: Tensor | None, inputs: Inputs, with_weights: bool) -> Tensor | None:
    _check_traceable(layer.add_self_loops and (with_weights or edge_attr is not None))
    return gat.edge_features_with_loops(layer, edge_attr, inputs.graph)


def _gat(
    layer: Any,
    x: Features,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    size: Size = None,
    return_attention_weights: bool | None = None,
) -> Compute:
    with_weights = _wants_weights(return_attention_weights)
    edge_attr = None if layer.lin_edge is None else edge_attr  # PyG ignores it then
    inputs = _attention_inputs(layer, x, edge_index, edge_attr, with_weights, size)
    sized_by_edges = inputs.x_dst is None and size is None and isinstance(edge_index, EdgeIndex)
    if layer.add_self_loops and sized_by_edges and inputs.graph.num_dst < inputs.graph.num_src:
        raise ValueError("its self loops add destinations to its EdgeIndex")  # PyG gives every source a loop
    edge = _with_loops(layer, edge_attr, inputs, with_weights)
    return lambda: _all_widened(gat.gat(layer, inputs, edge, with_weights), layer.att_src)


def _gatv2(
    layer: Any,
    x: Features,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Compute:
    with_weights = _wants_weights(return_attention_weights)
    inputs = _attention_inputs(layer, x, edge_index, edge_attr, with_weights)
    edge = _with_loops(layer, edge_attr, inputs, with_weights)
    return lambda: _all_widened(gat.gatv2(layer, inputs, edge, with_weights), layer.att)


def _transformer(
    layer: Any,
    x: Features,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Compute:
    with_weights = isinstance(return_attention_weights, bool)  # even False, in this layer
    inputs = _attention_inputs(layer, x, edge_index, edge_attr, with_weights)
    edge = transformer.checked_edge_features(layer, inputs, edge_attr)
    # CUDA's autocast sums the scores in float32, and the CPU's does not.
    met = layer.lin_key.weight if edge_index.is_cuda else None
    return lambda: _all_widened(transformer.transform(layer, inputs, edge, with_weights), met)


PLANS: dict[type, Callable[..., Compute]] = {
    pyg.GCNConv: _gcn,
    pyg.LGConv: _light_gcn,
    pyg.SAGEConv: _sage,
    pyg.GraphConv: _graph_conv,
    pyg.GINConv: _gin,
    pyg.GINEConv: _gine,
    pyg.RGCNConv: _rgcn,
    pyg.GATConv: _gat,
    pyg.GATv2Conv: _gatv2,
    pyg.TransformerConv: _transformer,
}

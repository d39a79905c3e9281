"""Graph convolution (Kipf and Welling 2017)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from halograph.kernels import checks, functional
from halograph.kernels.activation import Activation, activate
from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.compact import is_compact
from halograph.kernels.graph import Graph
from halograph.kernels.nn.adjacency import is_sparse
from halograph.kernels.nn.arguments import Edges, Features, Inputs, Layer, positive, refuse_unsupported, resolve
from halograph.kernels.nn.linear import combined, is_bare, linear, project, projects_first
from halograph.kernels.structure import inverse_root


class Normalisation(NamedTuple):
    """How the edges' weights become the matrix that a layer multiplies by."""

    normalize: bool
    add_self_loops: bool = False
    improved: bool = False

    @property
    def loop_weight(self) -> float:
        return 2.0 if self.improved else 1.0


def checked_weights(inputs: Inputs, edges: Edges, edge_weight: Tensor | None, how: Normalisation) -> Tensor | None:
    """The weights of the call's edges, from `edge_weight` or a sparse matrix, or None."""
    graph = inputs.graph
    if how.normalize and graph.num_dst > graph.num_src:
        raise ValueError(
            f"GCNConv needs the destinations to be the first sources, but there are {graph.num_dst} destinations "
            f"and only {graph.num_src} sources: set normalize=False, or use SAGEConv"
        )
    if how.normalize and graph.whole is not None and (how.improved or not how.add_self_loops):
        raise ValueError(
            "a block's whole-graph degrees count one ordinary self loop, "
            "so GCNConv needs improved=False and add_self_loops=True on it"
        )
    if is_sparse(edges):
        if edge_weight is not None:
            raise ValueError("a sparse adjacency matrix holds its own weights: leave edge_weight out")
        return _with_loops_added(inputs, how) if how.add_self_loops else inputs.weights
    if edge_weight is not None:
        return checks.vector("edge_weight", edge_weight, graph.num_edges, "edge", graph.device)
    return graph.weights if graph.weights is not None and graph.weights.requires_grad else None


def _with_loops_added(inputs: Inputs, how: Normalisation) -> Tensor | None:
    """PyG adds a loop to a sparse matrix's diagonal even where there is one, whereas an edge_index keeps its own."""
    graph, weights = inputs.graph, inputs.weights
    if weights is None and not how.improved and graph._structure.num_loops == 0:
        return None
    (sources, destinations), _ = functional.edge_list(graph, "given")
    added = (sources == destinations).to(accumulation_dtype(inputs.x_src.dtype)) * how.loop_weight
    return added + (1 if weights is None else weights)


def _values(graph: Graph, weights: Tensor, how: Normalisation) -> Tensor:
    """The matrix for weights that may change or have gradients: a value for each edge, then each added loop."""
    whole, dtype = graph.whole, weights.dtype
    if whole is None and not how.normalize:
        return weights
    (sources, destinations), _ = functional.edge_list(graph, "given")
    if whole is not None and whole.sampling_scale is not None:
        weights = weights * whole.sampling_scale.to(dtype).index_select(0, destinations)
    if not how.normalize:
        return weights

    if whole is not None:
        degrees = whole.degrees.to(dtype)
        own = weights.new_ones(graph.num_dst) if whole.loop_weights is None else whole.loop_weights.to(dtype)
    elif how.add_self_loops:
        own = pad(weights, (0, 1), value=how.loop_weight).index_select(0, functional.last_loops(graph))
        degrees = pad(own, (0, graph.num_src - graph.num_dst), value=how.loop_weight)
        degrees = degrees.index_add(0, destinations, weights.masked_fill(sources == destinations, 0))
    else:
        degrees = weights.new_zeros(graph.num_src).index_add(0, destinations, weights)
    scale = inverse_root(degrees)
    values = scale.index_select(0, sources) * weights * scale.index_select(0, destinations)
    return torch.cat([values, own * scale[: graph.num_dst].square()]) if how.add_self_loops else values


def propagate(
    graph: Graph, x: Tensor, weights: Tensor | None, how: Normalisation, bias: Tensor | None = None
) -> Tensor:
    loops = "one" if how.add_self_loops else "given"
    kind = ("gcn_improved" if how.improved else "gcn") if how.normalize else "weighted"
    values = None if weights is None else _values(graph, weights.to(accumulation_dtype(x.dtype)), how)
    return functional.spmm(graph, x, kind, loops=loops, values=values, bias=bias)


def convolve(
    layer: Any, graph: Graph, x: Tensor, weights: Tensor | None, how: Normalisation, activation: Activation = None
) -> Tensor:
    """The forward pass of a GCNConv, ours or PyG's."""
    if (
        is_compact(x)
        or is_sparse(x)
        or not is_bare(layer.lin)
        or projects_first(x.shape[-1], layer.out_channels, graph)
    ):
        return activate(propagate(graph, project(layer.lin, x), weights, how, layer.bias), activation, spare=True)
    return combined([(layer.lin, propagate(graph, x, weights, how))], layer.bias, activation)


class GCNConv(Layer):
    """PyG's GCNConv, which also runs on blocks.

    A block that has `whole` is normalised by the whole graph's degrees. Any other block counts as a graph on its
    sources, in which only the destinations have in-edges.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(self, kwargs)
        if add_self_loops and not normalize:
            raise ValueError(
                "GCNConv adds self loops only while normalising: set normalize=True or add_self_loops=False"
            )
        self.in_channels = in_channels
        self.out_channels = positive("out_channels", out_channels)
        self.improved = improved
        self.cached = cached
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.normalize = normalize
        self.lin = linear(in_channels, out_channels, bias=False, glorot=True)
        self.bias = torch.nn.Parameter(torch.empty(out_channels)) if bias else None
        self._first_edges: tuple[Graph, Tensor | None] | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._first_edges = None

    def forward(self, x: Features, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        return self._activated(x, edge_index, None, edge_weight)

    def _activated(
        self, x: Features, edge_index: Edges, activation: Activation, edge_weight: Tensor | None = None
    ) -> Tensor:
        how = Normalisation(self.normalize, self.add_self_loops, self.improved)
        remember = self.cached and self.normalize and not isinstance(edge_index, Graph)
        if remember and self._first_edges is not None:
            edge_index, edge_weight = self._first_edges
        inputs = resolve(x, edge_index)
        weights = checked_weights(inputs, edge_index, edge_weight, how)
        if remember:
            self._first_edges = (inputs.graph, weights)
        return convolve(self, inputs.graph, inputs.x_src, weights, how, activation)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"

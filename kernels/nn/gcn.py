"""Graph convolution (Kipf and Welling 2017)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from halograph.kernels import checks, dense, functional
from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.graph import Graph
from halograph.kernels.nn.arguments import Edges, Features, positive, refuse_unsupported, resolve
from halograph.kernels.nn.linear import linear, projects_first
from halograph.kernels.structure import inverse_root


class GCNConv(torch.nn.Module):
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
        remember = self.cached and self.normalize and not isinstance(edge_index, Graph)
        if remember and self._first_edges is not None:
            edge_index, edge_weight = self._first_edges
        x, _, graph = resolve(x, edge_index)
        self._check(graph, edge_weight)
        if remember:
            self._first_edges = (graph, edge_weight)
        if edge_weight is None and graph.weights is not None and graph.weights.requires_grad:
            edge_weight = graph.weights

        loops = "one" if self.add_self_loops else "given"
        kind = ("gcn_improved" if self.improved else "gcn") if self.normalize else "weighted"
        values = None if edge_weight is None else self._values(graph, edge_weight.to(accumulation_dtype(x.dtype)))
        if not projects_first(x.shape[1], self.out_channels, graph):
            out = self.lin(functional.spmm(graph, x, kind, loops=loops, values=values))
            return out if self.bias is None else dense.add(out, self.bias)
        return functional.spmm(graph, self.lin(x), kind, loops=loops, values=values, bias=self.bias)

    def _check(self, graph: Graph, edge_weight: Tensor | None) -> None:
        if edge_weight is not None:
            checks.vector("edge_weight", edge_weight, graph.num_edges, "edge", graph.device)
        if self.normalize and graph.num_dst > graph.num_src:
            raise ValueError(
                f"GCNConv needs the destinations to be the first sources, but there are {graph.num_dst} destinations "
                f"and only {graph.num_src} sources: set normalize=False, or use SAGEConv"
            )
        if self.normalize and graph.whole is not None and (self.improved or not self.add_self_loops):
            raise ValueError(
                "a block's whole-graph degrees count one ordinary self loop, "
                "so GCNConv needs improved=False and add_self_loops=True on it"
            )

    def _values(self, graph: Graph, weights: Tensor) -> Tensor:
        """The matrix for weights that may change or have gradients: a value for each edge, then each added loop."""
        whole, dtype = graph.whole, weights.dtype
        (sources, destinations), _ = functional.edge_list(graph, "given")
        if whole is not None and whole.sampling_scale is not None:
            weights = weights * whole.sampling_scale.to(dtype).index_select(0, destinations)
        if not self.normalize:
            return weights

        fill = 2.0 if self.improved else 1.0
        if whole is not None:
            degrees = whole.degrees.to(dtype)
            own = weights.new_ones(graph.num_dst) if whole.loop_weights is None else whole.loop_weights.to(dtype)
        elif self.add_self_loops:
            own = pad(weights, (0, 1), value=fill).index_select(0, functional.last_loops(graph))
            degrees = pad(own, (0, graph.num_src - graph.num_dst), value=fill)
            degrees = degrees.index_add(0, destinations, weights.masked_fill(sources == destinations, 0))
        else:
            degrees = weights.new_zeros(graph.num_src).index_add(0, destinations, weights)
        scale = inverse_root(degrees)
        values = scale.index_select(0, sources) * weights * scale.index_select(0, destinations)
        return torch.cat([values, own * scale[: graph.num_dst].square()]) if self.add_self_loops else values

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"

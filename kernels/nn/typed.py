"""Layers that tell a graph's types apart. The trainer builds them; they are not part of the public `nn`.

Each is called as `layer(x, graph)` or `layer((x_src, x_dst), graph)`, where `x_dst` must be the first rows of `x_src`.
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import embedding, pad

from halograph.kernels import checks, dense, functional, grouped
from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.graph import Graph
from halograph.kernels.nn.arguments import Features, aggregation, edge_features, positive, resolve
from halograph.kernels.nn.gat import head_scores, projected_scores
from halograph.kernels.nn.linear import Linear, glorot_, linear, project
from halograph.kernels.structure import GraphStructure
from halograph.kernels.typed_structure import Looped, Runs, looped_of, runs_of, type_counts

# Simple-HGN's. A score is a product of two learned vectors, as a single number would learn too slowly under Adam.
SCORE_VECTOR_WIDTH, NEGATIVE_SLOPE = 64, 0.05
EDGE_VECTOR_WIDTH = 16  # where a type's vector is copied to each edge
UNSEEN_SCORE = -1e9  # its exponential is 0 beside that of the self loop, even after the leaky ReLU


@dataclass(frozen=True)
class TypedSizes:
    """What a layer takes of a graph. The last edge type stands for all those that training did not see."""

    node_types: int
    edge_types: int
    edge_width: int = 0  # of `graph.edge_features`
    degrees: bool = False  # whether it takes the number of in-edges of each type

    def check(self, graph: Graph) -> None:
        known = {"node": self.node_types, "edge": self.edge_types}
        for (kind, count), needed in zip(known.items(), type_counts(graph._structure), strict=True):
            if needed > count:
                raise ValueError(f"the graph has {kind} type {needed - 1}, but the layer knows only 0 to {count - 1}")
        if self.edge_width and edge_features(graph.edge_features, self.edge_width, graph) is None:
            raise ValueError(f"the layer takes {self.edge_width} features of each edge, but the graph's have none")


def _view(structure: GraphStructure, graph: Graph) -> Graph:
    """Something derived from `graph`, on the same back end and dropout stream."""
    return Graph(structure, graph.backend, graph._stream)


def _uniform(*shape: int, inputs: int) -> Tensor:
    """As torch draws the weights of a linear layer with so many inputs."""
    return torch.empty(shape).uniform_(-1, 1) / math.sqrt(inputs)


def _by_edge_type(count: int, outputs: int, inputs: int, fan_in: int) -> Parameter:
    """A matrix for each edge type. The last type's is zero."""
    weights = _uniform(count, outputs, inputs, inputs=fan_in)
    weights[-1] = 0
    return Parameter(weights)


def _of_groups(runs: Runs, by_edge_type: Tensor, by_node_type: Tensor) -> Tensor:
    """The matrices of `runs.groups`."""
    return torch.cat([by_edge_type.index_select(0, runs.edge_types), by_node_type.index_select(0, runs.node_types)])


class RunTerms(Module):
    """What a destination gets beside its sources' rows.

    That is a bias by its node type, and for each type of in-edge a linear map of those edges' mean features and of the
    logarithm of one plus their number.
    """

    def __init__(self, outputs: int, sizes: TypedSizes, fan_in: int) -> None:
        super().__init__()
        self.sizes = sizes
        # Not zeros: where a bias has no true gradient, Adam with weight decay would follow the rounding errors from 0.
        self.bias = Parameter(torch.empty(sizes.node_types, outputs).uniform_(-0.05, 0.05))
        self.edge_weight = self.degree_weight = None
        if sizes.edge_width:
            self.edge_weight = _by_edge_type(sizes.edge_types, outputs, sizes.edge_width, fan_in + sizes.edge_width)
        if sizes.degrees:
            self.degree_weight = _by_edge_type(sizes.edge_types, outputs, 1, fan_in)

    @property
    def is_bias_alone(self) -> bool:
        """Then it needs a row for each destination, and none for each run."""
        return not (self.sizes.degrees or self.sizes.edge_width)

    def of_runs(self, graph: Graph, runs: Runs, dtype: torch.dtype) -> Tensor:
        """[runs, outputs]. The bias shares the degrees' column, in which only an own row has no degree."""
        sizes, outputs = self.sizes, self.bias.shape[1]
        x = (runs.is_own + runs.degrees.log1p() if sizes.degrees else runs.is_own).to(dtype)[:, None]
        weights = self.degree_weight if sizes.degrees else self.bias.new_zeros(sizes.edge_types, outputs, 1)
        assert weights is not None
        if self.edge_weight is not None:
            assert runs.of_edges is not None and graph.edge_features is not None
            means = functional.spmm(_view(runs.of_edges, graph), graph.edge_features, "mean")
            x, weights = torch.cat([x, means.to(dtype)], dim=1), torch.cat([weights, self.edge_weight], dim=2)
        own = pad(self.bias[:, :, None], (0, sizes.edge_width))
        return grouped.linear(x, _of_groups(runs, weights, own), runs.groups)

    def forward(self, out: Tensor, graph: Graph) -> Tensor:
        """`out` [num_dst, outputs] with the terms added."""
        if self.is_bias_alone:
            return dense.add(out, embedding(cast(Tensor, graph.node_types)[: graph.num_dst], self.bias))
        runs = runs_of(graph._structure)
        return dense.add(out, functional.spmm(_view(runs.to_destinations, graph), self.of_runs(graph, runs, out.dtype)))


class TypedSAGEConv(Module):
    """GraphSAGE with a matrix for the aggregate of each edge type, and one for the own row of each node type.

    With `scale_sums`, the sum over a sample of a type's edges is scaled up to `GraphTypes.degrees`.
    """

    def __init__(
        self, inputs: int, outputs: int, sizes: TypedSizes, aggr: str = "mean", scale_sums: bool = True
    ) -> None:
        super().__init__()
        self.sizes, self.aggr, self.scale_sums = sizes, aggregation(aggr), scale_sums
        self.weight = _by_edge_type(sizes.edge_types, positive("outputs", outputs), inputs, inputs)
        self.own_weight = Parameter(_uniform(sizes.node_types, outputs, inputs, inputs=inputs))
        self.terms = RunTerms(outputs, sizes, inputs)

    def forward(self, x: Features, graph: Graph) -> Tensor:
        x_src, _, graph, *_ = resolve(x, graph)
        self.sizes.check(graph)
        if x_src.shape[1:] != self.weight.shape[2:]:
            raise ValueError(f"the layer takes rows of {self.weight.shape[2]} channels, not {list(x_src.shape)}")
        runs = runs_of(graph._structure)
        rows = functional.aggregate(_view(runs.of_sources, graph), x_src, self.aggr)
        if self.aggr == "sum" and self.scale_sums and runs.sampling_scale is not None:
            rows = rows * runs.sampling_scale.to(rows.dtype)[:, None]
        weights = _of_groups(runs, self.weight, self.own_weight)
        terms = None if self.terms.is_bias_alone else self.terms.of_runs(graph, runs, rows.dtype)
        out = functional.spmm(_view(runs.to_destinations, graph), grouped.linear(rows, weights, runs.groups, terms))
        return self.terms(out, graph) if terms is None else out


class TypedGATConv(Module):
    """Simple-HGN's layer (Lv et al. 2021): GAT whose score has a term for the edge's type, with a residual.

    Each node attends to itself along a loop of a type of its own. An edge's features add to its score through its
    type's weights. Edges of the last type get no attention.
    """

    def __init__(
        self, inputs: int, outputs: int, sizes: TypedSizes, heads: int = 1, dropout: float = 0.0, residual: bool = True
    ) -> None:
        super().__init__()
        self.sizes, self.heads = sizes, positive("heads", heads)
        self.dropout = checks.probability("dropout", dropout)
        width = heads * positive("outputs", outputs)
        self.lin = linear(inputs, width, bias=False, glorot=True)
        self.res: Module | None = None
        if residual:
            self.res = torch.nn.Identity() if inputs == width else linear(inputs, width, bias=False, glorot=True)
        self.att_src, self.att_dst = (Parameter(torch.empty(1, heads, outputs)) for _ in range(2))
        self.att_type = Parameter(torch.empty(heads, SCORE_VECTOR_WIDTH))
        for parameter in (self.att_src, self.att_dst, self.att_type):
            glorot_(parameter)
        for layer in (self.lin, self.res):
            if isinstance(layer, Linear):
                layer.reset_parameters()
        # In these two, the loop comes first and the unseen type has no entry.
        self.type_vectors = Parameter(torch.randn(sizes.edge_types, SCORE_VECTOR_WIDTH))
        self.att_edge = None
        if sizes.edge_width:
            self.att_edge = Parameter(_uniform(sizes.edge_types, heads, sizes.edge_width, inputs=sizes.edge_width))
        self.terms = RunTerms(width, sizes, inputs)

    def _edge_scores(self, graph: Graph, looped: Looped, dtype: torch.dtype) -> Tensor:
        """[slots, heads]"""
        with torch.autocast(graph.device.type, enabled=False):  # a score's rounding error is exponentiated
            table = dense.linear(self.type_vectors.to(dtype), self.att_type.to(dtype))
            table = pad(table, (0, 0, 0, 1), value=UNSEEN_SCORE)
            if self.att_edge is None:  # a lookup, whose gradient our kernels sum several times as fast as torch's
                from_types = _view(looped.from_types, graph)
                return functional.spmm(from_types, table[: from_types.num_src])
            assert graph.edge_features is not None
            slots = looped.by_type()
            # An added loop's features are zeros. A last column of ones brings in the type's own term.
            x = pad(pad(graph.edge_features.to(dtype), (0, 0, 0, 1)), (0, 1), value=1.0).index_select(0, slots.edges)
            weights = torch.cat([pad(self.att_edge.to(dtype), (0, 0, 0, 0, 0, 1)), table[:, :, None]], dim=2)
            return grouped.linear(x, weights.index_select(0, slots.types), slots.groups).index_select(0, slots.places)

    def forward(self, x: Features, graph: Graph) -> Tensor:
        x_src, x_dst, graph, *_ = resolve(x, graph)
        assert x_dst is not None
        self.sizes.check(graph)
        looped, value = looped_of(graph._structure), project(self.lin, x_src)
        source, destination = head_scores(value, self.att_src), projected_scores(self.lin, x_dst, self.att_dst)
        edge = self._edge_scores(graph, looped, accumulation_dtype(value.dtype))
        problem = Attention(
            "gat", value.unflatten(1, (self.heads, -1)), source, destination, edge, None, NEGATIVE_SLOPE
        )
        p = self.dropout if self.training else 0.0
        stream = functional.dropout_stream(graph, p)
        out = functional.attention(_view(looped.structure, graph), problem, p=p, stream=stream).flatten(1)
        return self.terms(out if self.res is None else dense.add(out, self.res(x_dst)), graph)


class WithEdgeTypes(Module):
    """Hands an attention layer each edge's features, followed by a learned vector for its type.

    The layer's `edge_dim` is `sizes.edge_width + EDGE_VECTOR_WIDTH`. The last type's vector starts at zero.
    """

    def __init__(self, conv: Module, inputs: int, outputs: int, sizes: TypedSizes) -> None:
        super().__init__()
        self.conv, self.sizes = conv, sizes
        self.type_vectors = Parameter(pad(torch.randn(sizes.edge_types - 1, EDGE_VECTOR_WIDTH), (0, 0, 0, 1)))
        self.terms = RunTerms(outputs, sizes, inputs)

    def forward(self, x: Features, graph: Graph) -> Tensor:
        self.sizes.check(graph)
        edge = embedding(cast(Tensor, graph.edge_types), self.type_vectors)
        if self.sizes.edge_width:
            edge = torch.cat([cast(Tensor, graph.edge_features).to(edge.dtype), edge], dim=1)
        return self.terms(self.conv(x, graph, edge_attr=edge), graph)

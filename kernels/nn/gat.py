"""Graph attention: GAT (Velickovic et al. 2018) and GATv2 (Brody, Alon and Yahav 2022)."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import checks, dense, functional
from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.graph import Graph
from halograph.kernels.nn.arguments import (
    Attended,
    Channels,
    Edges,
    Features,
    Size,
    both_sides,
    edge_features,
    positive,
    refuse_unsupported,
    resolve,
)
from halograph.kernels.nn.linear import Linear, glorot_, linear

_FILLS = {"add": "sum", "sum": "sum", "mean": "mean", "min": "amin", "max": "amax", "mul": "prod"}


class _GraphAttention(torch.nn.Module):
    """What the two layers share: everything but the projections and the score."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        negative_slope: float,
        dropout: float,
        add_self_loops: bool,
        edge_dim: int | None,
        fill_value: float | Tensor | str | None,
        residual: bool,
    ) -> None:
        super().__init__()
        if isinstance(fill_value, str) and fill_value not in _FILLS:
            raise ValueError(f"fill_value must be a number, a tensor or one of {', '.join(_FILLS)}, not {fill_value!r}")
        self.in_channels = in_channels
        self.out_channels = positive("out_channels", out_channels)
        self.heads = positive("heads", heads)
        self.concat = concat
        self.negative_slope = negative_slope
        self.dropout = checks.probability("dropout", dropout)
        self.add_self_loops = add_self_loops
        self.edge_dim = edge_dim
        self.fill_value = fill_value
        self.residual = residual

    def _projection(self, in_channels: int, bias: bool = False) -> Linear:
        return linear(in_channels, self.heads * self.out_channels, bias=bias, glorot=True)

    def _head_vectors(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(1, self.heads, self.out_channels))

    def _add_last_parameters(self, bias: bool) -> None:
        """Called last, to keep PyG's order of parameters, which an optimiser's saved state relies on."""
        width = self.out_channels * (self.heads if self.concat else 1)
        self.lin_edge = None if self.edge_dim is None else self._projection(self.edge_dim)
        self.res = linear(both_sides(self.in_channels)[1], width, bias=False, glorot=True) if self.residual else None
        self.bias = torch.nn.Parameter(torch.empty(width)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in self.children():
            if isinstance(layer, Linear):
                layer.reset_parameters()
        for name, parameter in self.named_parameters(recurse=False):
            if name == "bias":
                torch.nn.init.zeros_(parameter)
            else:
                glorot_(parameter)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, self.out_channels))

    def _edge_features(self, edge_attr: Tensor | None, graph: Graph) -> Tensor | None:
        """The caller's edge features, followed by those of the added loops."""
        edge_attr = edge_features(edge_attr, self.edge_dim, graph)
        if edge_attr is None or not self.add_self_loops:
            return edge_attr
        shape = (graph.num_dst, edge_attr.shape[1])
        if isinstance(self.fill_value, str):
            (_, destinations), ids = functional.edge_list(graph, "none")
            others = edge_attr.index_select(0, ids).to(accumulation_dtype(edge_attr.dtype))
            start = others.new_ones(shape) if self.fill_value == "mul" else others.new_zeros(shape)
            index = destinations[:, None].expand_as(others)
            fill = start.scatter_reduce(0, index, others, _FILLS[self.fill_value], include_self=False)
        elif isinstance(self.fill_value, Tensor):
            fill = self.fill_value.expand(shape)
        else:
            fill = edge_attr.new_full(shape, 1.0 if self.fill_value is None else self.fill_value)
        return torch.cat([edge_attr, fill.to(edge_attr)])

    def _attend(self, graph: Graph, problem: Attention, x_dst: Tensor | None, with_weights: bool | None) -> Attended:
        loops = "one" if self.add_self_loops else "given"
        p = checks.probability("dropout", self.dropout) if self.training else 0.0
        stream = functional.dropout_stream(graph, p)
        out = functional.attention(graph, problem, loops=loops, p=p, stream=stream)
        out = out.flatten(1) if self.concat or self.heads == 1 else out.mean(1)
        if self.res is not None and x_dst is not None:
            out = dense.add(out, self.res(x_dst))
        # The backward pass reads the kernel's result, so the caller, who may change ours in place, gets another tensor.
        out = out.clone() if self.bias is None else dense.add(out, self.bias)
        if with_weights:
            return out, functional.attention_weights(graph, problem, loops=loops, p=p, stream=stream)
        return out

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"


def _head_scores(x: Tensor, vectors: Tensor) -> Tensor:
    """[rows, K * H]: each head of x [rows, H * C] times its vectors [K, H, C], with no temporary the size of x."""
    heads, wide = vectors.shape[1], accumulation_dtype(x.dtype)
    blocks = torch.eye(heads, dtype=wide, device=x.device)[:, :, None] * vectors.to(wide)[:, None]
    with torch.autocast(x.device.type, enabled=False):  # a score's rounding error is exponentiated
        return dense.linear(x.to(wide), blocks.flatten(2).flatten(0, 1))


class GATConv(_GraphAttention):
    """PyG's GATConv."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str | None = "mean",
        bias: bool = True,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        shape = (in_channels, out_channels, heads, concat)
        super().__init__(*shape, negative_slope, dropout, add_self_loops, edge_dim, fill_value, residual)
        refuse_unsupported(self, kwargs)
        source, destination = both_sides(in_channels)
        paired = isinstance(in_channels, tuple | list)
        self.lin = None if paired else self._projection(source)
        self.lin_src = self._projection(source) if paired else None
        self.lin_dst = self._projection(destination) if paired else None
        self.att_src = self._head_vectors()
        self.att_dst = self._head_vectors()
        self.att_edge = None if edge_dim is None else self._head_vectors()
        self._add_last_parameters(bias)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        x_src, x_dst, graph = resolve(x, edge_index, size)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        assert lin_src is not None and lin_dst is not None
        projected = lin_src(x_src)
        value = self._split(projected)
        if x_dst is x_src and self.lin is not None:
            source, destination = _head_scores(projected, torch.cat([self.att_src, self.att_dst])).chunk(2, dim=1)
        elif x_dst is None:
            source = _head_scores(projected, self.att_src)
            destination = source.new_zeros(graph.num_dst, self.heads)
        elif self.lin is None:
            source, destination = _head_scores(projected, self.att_src), _head_scores(lin_dst(x_dst), self.att_dst)
        else:
            # A block's destinations need H numbers each, so the two linear maps are folded into one.
            self.lin.check(x_dst)
            source, folded = _head_scores(projected, self.att_src), _head_scores(self.lin.weight.T, self.att_dst)
            with torch.autocast(x_dst.device.type, enabled=False):
                destination = dense.linear(x_dst.to(folded.dtype), folded.T)
        edge = self._edge_features(edge_attr, graph)
        if edge is not None:
            assert self.lin_edge is not None and self.att_edge is not None
            # Projecting the identity folds the two linear maps into one, so an edge gets H numbers, not H * C.
            identity = torch.eye(edge.shape[1], dtype=edge.dtype, device=edge.device)
            folded = _head_scores(self.lin_edge(identity), self.att_edge)
            edge = dense.linear(edge.to(folded.dtype), folded.T)
        problem = Attention("gat", value, source, destination, edge, None, self.negative_slope)
        return self._attend(graph, problem, x_dst, return_attention_weights)


class GATv2Conv(_GraphAttention):
    """PyG's GATv2Conv."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str | None = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        shape = (in_channels, out_channels, heads, concat)
        super().__init__(*shape, negative_slope, dropout, add_self_loops, edge_dim, fill_value, residual)
        refuse_unsupported(self, kwargs)
        source, destination = both_sides(in_channels)
        self.share_weights = share_weights
        self.lin_l = self._projection(source, bias)
        self.lin_r = self.lin_l if share_weights else self._projection(destination, bias)
        self.att = self._head_vectors()
        self._add_last_parameters(bias)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        x_src, x_dst, graph = resolve(x, edge_index)
        if x_dst is None:
            raise ValueError("GATv2Conv needs the destinations' features: pass (x_src, x_dst)")
        value = self._split(self.lin_l(x_src))
        destination = value if self.share_weights and x_dst is x_src else self._split(self.lin_r(x_dst))
        edge = self._edge_features(edge_attr, graph)
        if edge is not None:
            assert self.lin_edge is not None
            edge = self._split(self.lin_edge(edge))
        problem = Attention("gatv2", value, None, destination, edge, self.att[0], self.negative_slope)
        return self._attend(graph, problem, x_dst, return_attention_weights)

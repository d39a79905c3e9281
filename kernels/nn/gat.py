"""Graph attention: GAT (Velickovic et al. 2018) and GATv2 (Brody, Alon and Yahav 2022)."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import checks, dense, functional, ops
from halograph.kernels.activation import Activation, activate
from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.compact import is_compact
from halograph.kernels.cpu import block_gat
from halograph.kernels.graph import Graph
from halograph.kernels.nn.arguments import (
    Attended,
    Channels,
    Edges,
    Features,
    Inputs,
    Layer,
    Size,
    both_sides,
    edge_features,
    for_each_in_batch,
    positive,
    refuse_unsupported,
    resolve,
)
from halograph.kernels.nn.linear import Linear, check_input, glorot_, is_bare, linear, project, project_each

_FILLS = {"add": "sum", "sum": "sum", "mean": "mean", "min": "amin", "max": "amax", "mul": "prod"}


def _check_fill(fill_value: object) -> None:
    if isinstance(fill_value, str) and fill_value not in _FILLS:
        raise ValueError(f"fill_value must be a number, a tensor or one of {', '.join(_FILLS)}, not {fill_value!r}")


def edge_features_with_loops(layer: Any, edge_attr: Tensor | None, graph: Graph) -> Tensor | None:
    """The caller's edge features, followed by those of the added loops."""
    edge_attr, fill_value = edge_features(edge_attr, layer.edge_dim, graph), layer.fill_value
    if edge_attr is None or not layer.add_self_loops:
        return edge_attr
    _check_fill(fill_value)
    shape = (graph.num_dst, edge_attr.shape[1])
    if isinstance(fill_value, str):
        (_, destinations), ids = functional.edge_list(graph, "none")
        others = edge_attr.index_select(0, ids).to(accumulation_dtype(edge_attr.dtype))
        start = others.new_ones(shape) if fill_value == "mul" else others.new_zeros(shape)
        index = destinations[:, None].expand_as(others)
        fill = start.scatter_reduce(0, index, others, _FILLS[fill_value], include_self=False)
    elif isinstance(fill_value, Tensor):
        fill = fill_value.expand(shape)
    else:
        fill = edge_attr.new_full(shape, 1.0 if fill_value is None else fill_value)
    return torch.cat([edge_attr, fill.to(edge_attr)])


def head_scores(x: Tensor, vectors: Tensor) -> Tensor:
    """[rows, K * H]: each head of x [rows, H * C] times its vectors [K, H, C], with no temporary the size of x."""
    heads, wide = vectors.shape[1], accumulation_dtype(x.dtype)
    blocks = torch.eye(heads, dtype=wide, device=x.device)[:, :, None] * vectors.to(wide)[:, None]
    with torch.autocast(x.device.type, enabled=False):  # a score's rounding error is exponentiated
        return dense.linear(x.to(wide), blocks.flatten(2).flatten(0, 1))


def projected_scores(lin: Any, x: Tensor, vectors: Tensor) -> Tensor:
    """The scores of lin(x). A row needs only H numbers, not H * C, so the two linear maps are folded into one."""
    if is_compact(x) or not is_bare(lin):
        return head_scores(project(lin, x), vectors)
    check_input(lin, x)
    folded = head_scores(lin.weight.T, vectors)
    with torch.autocast(x.device.type, enabled=False):
        return dense.linear(x.to(folded.dtype), folded.T)


def _residual(layer: Any, x_dst: Tensor | None) -> Tensor | None:
    """Computed first, so that lazy layers draw their weights in PyG's order."""
    return None if layer.res is None or x_dst is None else project(layer.res, x_dst)


def _attention_settings(layer: Any, graph: Graph) -> tuple[str, float, Tensor | None]:
    """The loops, the rate of dropout and its stream."""
    p = checks.probability("dropout", layer.dropout) if layer.training else 0.0
    return "one" if layer.add_self_loops else "given", p, functional.dropout_stream(graph, p)


def _attend(
    layer: Any, graph: Graph, problem: Attention, residual: Tensor | None, with_weights: bool | None
) -> Attended:
    loops, p, stream = _attention_settings(layer, graph)
    out = functional.attention(graph, problem, loops=loops, p=p, stream=stream)
    out = out.flatten(1) if layer.concat or layer.heads == 1 else out.mean(1)
    if residual is not None:
        out = dense.add(out, residual)
    # The backward pass reads the kernel's result, so the caller, who may change ours in place, gets another tensor.
    out = out.clone() if layer.bias is None else dense.add(out, layer.bias)
    if with_weights:
        return out, functional.attention_weights(graph, problem, loops=loops, p=p, stream=stream)
    return out


def _scores_on_block(projected: Tensor, att_src: Tensor, att_dst: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
    """The sources' scores and the destinations', where those are the first sources."""
    source, destination = head_scores(projected, torch.cat([att_src, att_dst])).chunk(2, dim=1)
    return source, destination[: graph.num_dst]


def _in_one_kernel(layer: Any, inputs: Inputs, activation: Activation) -> Tensor | None:
    """The whole layer on a sampled block, or None where that kernel does not suit it."""
    x, _, graph, _, is_nested = inputs
    is_plain = is_bare(layer.lin) and layer.res is None and (layer.concat or layer.heads == 1)
    if not (is_plain and is_nested and graph.backend == "native" and graph.num_dst) or layer.lin.bias is not None:
        return None
    tensors = [None if is_compact(x) else x, layer.lin.weight, layer.att_src, layer.att_dst, layer.bias]
    # On any processor, as plans count on the memory that it saves.
    if not dense.is_readable(*(tensor for tensor in tensors if tensor is not None)):
        return None
    sizes = graph.num_src, graph.num_dst, graph.num_edges + graph.num_dst * layer.add_self_loops
    if not is_compact(x) and block_gat.is_cheaper(*sizes, x.shape[1], layer.heads, layer.out_channels):
        check_input(layer.lin, x)
        return _on_block(layer, x, layer.lin.weight, graph, activation)
    if block_gat.suits_projected(*sizes, layer.heads, layer.out_channels):
        return _on_block(layer, project(layer.lin, x), None, graph, activation)
    return None


def _on_block(layer: Any, x: Tensor, weight: Tensor | None, graph: Graph, activation: Activation) -> Tensor:
    (loops, p, stream), slope = _attention_settings(layer, graph), float(layer.negative_slope)

    def in_steps(x: Tensor, weight: Tensor | None, att_src: Tensor, att_dst: Tensor, bias: Tensor | None) -> Tensor:
        projected = x if weight is None else dense.linear(x, weight)
        scores = _scores_on_block(projected, att_src, att_dst, graph)
        problem = Attention("gat", projected.unflatten(1, att_src.shape[1:]), *scores, negative_slope=slope)
        out = functional.attention(graph, problem, loops=loops, p=p, stream=stream).flatten(1)
        return activate(out if bias is None else out + bias, activation)

    mask = None if stream is None else ops.edge_mask(graph._handle, stream, p, loops)
    problem = block_gat.Problem(graph._structure.pattern(loops), slope, mask, activation, in_steps)
    return block_gat.layer(problem, x, weight, layer.att_src, layer.att_dst, layer.bias)


def gat(layer: Any, inputs: Inputs, edge: Tensor | None, with_weights: bool | None) -> Attended:
    """The forward pass of a GATConv, ours or PyG's."""
    if edge is None and not with_weights and (out := _in_one_kernel(layer, inputs, None)) is not None:
        return out
    x_src, x_dst, graph, _, is_nested = inputs
    residual = _residual(layer, x_dst)
    lin_src, lin_dst = (layer.lin_src, layer.lin_dst) if layer.lin is None else (layer.lin, layer.lin)
    projected = project(lin_src, x_src)
    if layer.lin is not None and (x_dst is x_src or (is_nested and is_bare(layer.lin))):
        source, destination = _scores_on_block(projected, layer.att_src, layer.att_dst, graph)
    elif x_dst is None:
        source = head_scores(projected, layer.att_src)
        destination = source.new_zeros(graph.num_dst, layer.heads)
    else:
        source, destination = head_scores(projected, layer.att_src), projected_scores(lin_dst, x_dst, layer.att_dst)
    edge = None if edge is None else projected_scores(layer.lin_edge, edge, layer.att_edge)
    value = projected.unflatten(1, (layer.heads, layer.out_channels))
    problem = Attention("gat", value, source, destination, edge, None, layer.negative_slope)
    return _attend(layer, graph, problem, residual, with_weights)


def gatv2(layer: Any, inputs: Inputs, edge: Tensor | None, with_weights: bool | None) -> Attended:
    """The forward pass of a GATv2Conv, ours or PyG's."""
    x_src, x_dst, graph, *_ = inputs
    assert x_dst is not None
    residual, shape = _residual(layer, x_dst), (layer.heads, layer.out_channels)
    if layer.share_weights and x_dst is x_src:
        value = destination = project(layer.lin_l, x_src).unflatten(1, shape)
    else:
        value, destination = (x.unflatten(1, shape) for x in project_each([layer.lin_l, layer.lin_r], [x_src, x_dst]))
    edge = None if edge is None else project(layer.lin_edge, edge).unflatten(1, shape)
    problem = Attention("gatv2", value, None, destination, edge, layer.att[0], layer.negative_slope)
    return _attend(layer, graph, problem, residual, with_weights)


class _GraphAttention(Layer):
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
        _check_fill(fill_value)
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

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"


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
        paired = isinstance(in_channels, (tuple, list))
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
        inputs = resolve(x, edge_index, size)
        edge = edge_features_with_loops(self, edge_attr, inputs.graph)
        return for_each_in_batch(lambda one: gat(self, one, edge, return_attention_weights), inputs)

    def _activated(self, x: Features, graph: Graph, activation: Activation) -> Tensor:
        inputs = resolve(x, graph)
        if (whole := _in_one_kernel(self, inputs, activation)) is not None:
            return whole
        out = for_each_in_batch(lambda one: gat(self, one, None, False), inputs)
        assert isinstance(out, Tensor)
        return activate(out, activation, spare=True)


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
        inputs = resolve(x, edge_index)
        if inputs.x_dst is None:
            raise ValueError("GATv2Conv needs the destinations' features: pass (x_src, x_dst)")
        edge = edge_features_with_loops(self, edge_attr, inputs.graph)
        return for_each_in_batch(lambda one: gatv2(self, one, edge, return_attention_weights), inputs)

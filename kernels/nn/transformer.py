"""The Graph Transformer layer (Shi et al. 2021)."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import checks, functional
from halograph.kernels.backend import Attention
from halograph.kernels.nn.arguments import (
    Attended,
    Channels,
    Edges,
    Features,
    Inputs,
    Layer,
    both_sides,
    edge_features,
    for_each_in_batch,
    positive,
    refuse_unsupported,
    resolve,
)
from halograph.kernels.nn.linear import Linear, linear, project, project_each


def checked_edge_features(layer: Any, inputs: Inputs, edge_attr: Tensor | None) -> Tensor | None:
    if inputs.x_dst is None:
        raise ValueError("TransformerConv needs the destinations' features: pass (x_src, x_dst)")
    if layer.lin_edge is not None and edge_attr is None:
        raise ValueError(f"this TransformerConv was built with edge_dim={layer.edge_dim}, so it needs edge_attr")
    return edge_features(edge_attr, layer.edge_dim, inputs.graph)


def transform(layer: Any, inputs: Inputs, edge: Tensor | None, with_weights: bool | None) -> Attended:
    """The forward pass of a TransformerConv, ours or PyG's. Lazy layers draw their weights in PyG's order."""
    x_src, x_dst, graph, *_ = inputs
    assert x_dst is not None
    shape = (layer.heads, layer.out_channels)
    projections = project_each([layer.lin_query, layer.lin_key, layer.lin_value], [x_dst, x_src, x_src])
    query, key, value = (x.unflatten(1, shape) for x in projections)
    edge = None if edge is None else project(layer.lin_edge, edge).unflatten(1, shape)
    problem = Attention("dot", value, key, query, edge)

    p = checks.probability("dropout", layer.dropout) if layer.training else 0.0
    out = functional.attention(graph, problem, p=p, stream=functional.dropout_stream(graph, p))
    out = out.flatten(1) if layer.concat or layer.heads == 1 else out.mean(1)
    if layer.root_weight and layer.lin_beta is None:
        out = project(layer.lin_skip, x_dst, out)
    elif layer.root_weight:
        root = project(layer.lin_skip, x_dst)
        share = project(layer.lin_beta, torch.cat([out, root, out - root], dim=1)).sigmoid()
        out = share * root + (1 - share) * out
    else:
        out = out.clone()  # the backward pass reads the kernel's result, and the caller may change ours in place
    return (out, functional.attention_weights(graph, problem)) if with_weights else out


class TransformerConv(Layer):
    """PyG's TransformerConv. As there, the returned weights are those before dropout."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(self, kwargs)
        self.in_channels = in_channels
        self.out_channels = positive("out_channels", out_channels)
        self.heads = positive("heads", heads)
        self.concat = concat
        self.beta = beta and root_weight
        self.dropout = checks.probability("dropout", dropout)
        self.edge_dim = edge_dim
        self.root_weight = root_weight
        source, destination = both_sides(in_channels)
        inner = heads * out_channels
        outer = inner if concat else out_channels
        self.lin_key = linear(source, inner, bias=bias)
        self.lin_query = linear(destination, inner, bias=bias)
        self.lin_value = linear(source, inner, bias=bias)
        self.lin_edge = None if edge_dim is None else linear(edge_dim, inner, bias=False)
        self.lin_skip = linear(destination, outer, bias=bias)  # PyG's state_dict has it even without root_weight
        self.lin_beta = linear(3 * outer, 1, bias=False) if self.beta else None

    def reset_parameters(self) -> None:
        for layer in self.children():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        inputs = resolve(x, edge_index)
        edge = checked_edge_features(self, inputs, edge_attr)
        return for_each_in_batch(lambda one: transform(self, one, edge, return_attention_weights), inputs)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"

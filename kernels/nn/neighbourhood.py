"""Layers that combine a node with a plain aggregate of its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import dense, functional
from halograph.kernels.activation import Activation, activate
from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.compact import is_compact
from halograph.kernels.graph import Graph
from halograph.kernels.nn.arguments import (
    Channels,
    Edges,
    Features,
    Inputs,
    Layer,
    Size,
    aggregation,
    both_sides,
    positive,
    refuse_unsupported,
    resolve,
)
from halograph.kernels.nn.linear import check_input, combined, is_bare, linear, project, projects_first


def _is_dense(x: Tensor) -> bool:
    return not is_compact(x) and x.layout == torch.strided


def _dense(x: Tensor) -> Tensor:
    """Compiled by torch 2.9, `to_dense` on a tensor that is dense already loses the gradient."""
    if is_compact(x):
        return x.dense()
    return x if x.layout == torch.strided else x.to_dense()


@dataclass(frozen=True)
class Aggregation:
    graph: Graph
    reduce: str
    weights: Tensor | None = None
    share_ties: bool = False

    @property
    def is_linear(self) -> bool:
        return self.reduce in ("sum", "mean")

    def checked(self) -> "Aggregation":
        if self.weights is not None and not self.is_linear:
            raise ValueError(f"aggr={self.reduce!r} takes no edge weights, so a sparse matrix's entries must all be 1")
        return self

    def of(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Only a linear aggregation takes a bias."""
        graph, x = self.graph, _dense(x)
        if not self.is_linear:
            return functional.aggregate(graph, x, self.reduce, share_ties=self.share_ties)
        if self.weights is None or self.reduce == "sum":
            return functional.spmm(graph, x, self.reduce, values=self.weights, bias=bias)
        degrees = functional.spmm(graph, x.new_ones(graph.num_src, 1, dtype=accumulation_dtype(x.dtype)))
        out = functional.spmm(graph, x, values=self.weights) / degrees.clamp(min=1)
        return (out if bias is None else out + bias).to(x.dtype)

    def projects_first(self, layer: Any, x: Tensor) -> bool:
        if not (self.is_linear and is_bare(layer)):
            return False
        narrow, wide = layer.weight.shape
        return not _is_dense(x) or (wide > narrow and projects_first(wide, narrow, self.graph))

    def projected(self, layer: Any, x: Tensor) -> Tensor:
        """layer(self.of(x)), in the cheaper order."""
        if self.projects_first(layer, x):
            check_input(layer, x)
            return self.of(dense.linear(x, layer.weight), layer.bias)
        return project(layer, self.of(x))


def sage(layer: Any, inputs: Inputs, neighbours: Aggregation, activation: Activation = None) -> Tensor:
    """The forward pass of a SAGEConv, ours or PyG's."""
    if layer.normalize:
        return activate(torch.nn.functional.normalize(_sage_sum(layer, inputs, neighbours, None), dim=-1), activation)
    return _sage_sum(layer, inputs, neighbours, activation)


def _sage_sum(layer: Any, inputs: Inputs, neighbours: Aggregation, activation: Activation) -> Tensor:
    x_src = project(layer.lin, inputs.x_src).relu() if layer.project else inputs.x_src
    x_dst = inputs.x_dst if layer.root_weight else None
    are_bare = x_dst is not None and is_bare(layer.lin_l) and is_bare(layer.lin_r) and layer.lin_r.bias is None
    if x_dst is None or not are_bare or not _is_dense(x_dst) or neighbours.projects_first(layer.lin_l, x_src):
        out = neighbours.projected(layer.lin_l, x_src)
        return activate(out if x_dst is None else project(layer.lin_r, x_dst, out), activation, spare=are_bare)
    if inputs.is_nested and not layer.project and neighbours.is_linear and neighbours.weights is None:
        gathered, x_dst = functional.spmm_and_first_rows(neighbours.graph, x_src, neighbours.reduce)
    else:
        gathered = neighbours.of(x_src)
    return combined([(layer.lin_l, gathered), (layer.lin_r, x_dst)], layer.lin_l.bias, activation)


def gin(layer: Any, gathered: Tensor, x_dst: Tensor | None) -> Tensor:
    """What a GINConv, ours or PyG's, does with the aggregate of each node's neighbours."""
    if x_dst is None:
        return layer.nn(gathered)
    # With a factor for each channel, torch sums the gradient of eps in the same order on any number of threads.
    factor = (1 + layer.eps).to(gathered.dtype).expand(gathered.shape[-1])
    return layer.nn(torch.addcmul(gathered, factor, _dense(x_dst)))


def check_equal_widths(inputs: Inputs) -> None:
    x_src, x_dst, *_ = inputs
    if x_dst is not None and x_dst.shape[-1] != x_src.shape[-1]:
        raise ValueError(f"GINConv adds x_dst to x_src, but they have {x_dst.shape[-1]} and {x_src.shape[-1]} channels")


class SAGEConv(Layer):
    """PyG's SAGEConv (Hamilton, Ying and Leskovec 2017), with sum, mean, min or max aggregation."""

    _aggregates_freely = True

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(self, kwargs)
        self.in_channels = in_channels
        self.out_channels = positive("out_channels", out_channels)
        self.aggr = aggregation(aggr)
        self.normalize = normalize
        self.root_weight = root_weight
        self.project = project
        source, destination = both_sides(in_channels)
        self.lin = linear(source, positive("with project=True, in_channels", source), bias=True) if project else None
        self.lin_l = linear(source, out_channels, bias=bias)
        self.lin_r = linear(destination, out_channels, bias=False) if root_weight else None

    def reset_parameters(self) -> None:
        for layer in (self.lin, self.lin_l, self.lin_r):
            if layer is not None:
                layer.reset_parameters()

    def forward(self, x: Features, edge_index: Edges, size: Size = None) -> Tensor:
        return self._activated(x, edge_index, None, size)

    def _activated(self, x: Features, edge_index: Edges, activation: Activation, size: Size = None) -> Tensor:
        inputs = resolve(x, edge_index, size)
        return sage(self, inputs, Aggregation(inputs.graph, self.aggr, inputs.weights).checked(), activation)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, aggr={self.aggr}"


def _reset(module: object) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, torch.nn.Module):
        for child in module.children():
            _reset(child)


class GINConv(Layer):
    """PyG's GINConv (Xu et al. 2019). As there, building the layer resets the parameters of `nn`."""

    _aggregates_freely = True
    eps: Tensor

    def __init__(
        self, nn: Callable[[Tensor], Tensor], eps: float = 0.0, train_eps: bool = False, **kwargs: Any
    ) -> None:
        super().__init__()
        self.aggr = aggregation(kwargs.pop("aggr", "sum"))
        refuse_unsupported(self, kwargs)
        self.nn = nn
        self.initial_eps = eps
        if train_eps:
            self.eps = torch.nn.Parameter(torch.empty(1))
        else:
            self.register_buffer("eps", torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset(self.nn)
        torch.nn.init.constant_(self.eps, self.initial_eps)

    def forward(self, x: Features, edge_index: Edges, size: Size = None) -> Tensor:
        inputs = resolve(x, edge_index, size)
        check_equal_widths(inputs)
        neighbours = Aggregation(inputs.graph, self.aggr, inputs.weights).checked()
        return gin(self, neighbours.of(inputs.x_src), inputs.x_dst)

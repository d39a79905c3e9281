"""Layers that combine a node with a plain aggregate of its neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import dense, functional
from halograph.kernels.nn.arguments import (
    Channels,
    Edges,
    Features,
    Size,
    aggregation,
    both_sides,
    positive,
    refuse_unsupported,
    resolve,
)
from halograph.kernels.nn.linear import linear, projects_first


class SAGEConv(torch.nn.Module):
    """PyG's SAGEConv (Hamilton, Ying and Leskovec 2017), with sum, mean, min or max aggregation."""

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
        x_src, x_dst, graph = resolve(x, edge_index, size)
        if self.lin is not None:
            x_src = self.lin(x_src).relu()
        wide, narrow = self.lin_l.in_features, self.out_channels  # 0 until a lazy layer has been called
        if self.aggr in ("sum", "mean") and wide > narrow and projects_first(wide, narrow, graph):
            out = functional.spmm(graph, self.lin_l.without_bias(x_src), self.aggr, bias=self.lin_l.bias)
        else:
            out = self.lin_l(functional.aggregate(graph, x_src, self.aggr))
        if self.lin_r is not None and x_dst is not None:
            out = dense.add(out, self.lin_r(x_dst))
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, aggr={self.aggr}"


def _reset(module: object) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, torch.nn.Module):
        for child in module.children():
            _reset(child)


class GINConv(torch.nn.Module):
    """PyG's GINConv (Xu et al. 2019). As there, building the layer resets the parameters of `nn`."""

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
        x_src, x_dst, graph = resolve(x, edge_index, size)
        out = functional.aggregate(graph, x_src, self.aggr)
        if x_dst is not None:
            if x_dst.shape[1] != x_src.shape[1]:
                raise ValueError(
                    f"GINConv adds x_dst to x_src, but they have {x_dst.shape[1]} and {x_src.shape[1]} channels"
                )
            # With a factor for each channel, torch sums the gradient of eps in the same order on any number of threads.
            out = torch.addcmul(out, (1 + self.eps).to(out.dtype).expand(out.shape[1]), x_dst)
        return self.nn(out)

"""A built-in layer whose aggregation is a constant matrix, as the steps before and after that product."""

import torch
from torch import Tensor, nn

from halograph.kernels import dense
from halograph.kernels.nn import GCNConv, GINConv, SAGEConv
from halograph.trainer.model.encoders import HiddenLayer, LightConv


class LinearParts:
    """`outputs(A @ messages(x), own(x_dst), x_dst)` is what the layer gives on a graph whose matrix is A."""

    def __init__(self, layer: nn.Module, may_project: bool = True) -> None:
        """With `may_project`, a layer that narrows its rows does so before they are aggregated."""
        self._layer = layer
        self._conv = conv = layer.conv if isinstance(layer, HiddenLayer) else layer
        if isinstance(conv, GCNConv):
            self._lin, self._root, self._bias = conv.lin, None, conv.bias
        elif isinstance(conv, SAGEConv):
            self._lin, self._root, self._bias = conv.lin_l, conv.lin_r, conv.lin_l.bias
        else:
            assert isinstance(conv, GINConv | LightConv)
        self._multiplies = isinstance(conv, GCNConv | SAGEConv)
        self.projects = may_project and self._multiplies and self._lin.in_features > self._lin.out_features

    def messages(self, x: Tensor) -> Tensor:
        return self._lin.without_bias(x) if self.projects else x

    def own(self, x_dst: Tensor) -> Tensor | None:
        """The term that needs no neighbour. The bias goes with a product for the destinations, which saves a pass."""
        if not self._multiplies or self._root is None:
            return None
        return dense.linear(x_dst, self._root.weight, self._bias if self.projects else None)

    def outputs(self, aggregate: Tensor, own: Tensor | None, x_dst: Tensor) -> Tensor:
        conv, out = self._conv, aggregate
        if isinstance(conv, GINConv):
            out = conv.nn(torch.addcmul(aggregate, (1 + conv.eps).to(aggregate.dtype), x_dst))
        elif self.projects:
            addend = self._bias if own is None else own
            out = aggregate if addend is None else dense.add(aggregate, addend)
        elif self._multiplies:
            out = dense.linear(aggregate, self._lin.weight, self._bias, own)
        return self._layer.finish(out, x_dst) if isinstance(self._layer, HiddenLayer) else out

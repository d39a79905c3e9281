"""A layer and the activation after it, in the layer's last kernel where that is possible."""

import torch
from torch import Tensor

from halograph.kernels.activation import Activation, activate
from halograph.kernels.graph import Graph
from halograph.kernels.nn import GATConv, GCNConv, SAGEConv
from halograph.kernels.nn.arguments import Features
from halograph.kernels.nn.linear import is_unchanged


def activated(layer: torch.nn.Module, x: Features, graph: Graph, activation: Activation) -> Tensor:
    """activation(layer(x, graph))"""
    if type(layer) in (GCNConv, SAGEConv, GATConv) and is_unchanged(layer):
        assert isinstance(layer, (GCNConv, SAGEConv, GATConv))
        return layer._activated(x, graph, activation)
    return activate(layer(x, graph), activation)

"""Layers with the arguments, parameter names and results of PyTorch Geometric's, on fused kernels."""

from halograph.kernels.nn.gat import GATConv, GATv2Conv
from halograph.kernels.nn.gcn import GCNConv
from halograph.kernels.nn.neighbourhood import GINConv, SAGEConv
from halograph.kernels.nn.transformer import TransformerConv

__all__ = ["GATConv", "GATv2Conv", "GCNConv", "GINConv", "SAGEConv", "TransformerConv"]

"""Graphs and the fused layers that run on them."""

from halograph.kernels import nn
from halograph.kernels.graph import Graph

__all__ = ["Graph", "nn"]

"""Graphs, the fused layers that run on them, and the same kernels for existing PyG models."""

from halograph.kernels import nn
from halograph.kernels.acceleration import accelerate, acceleration_report
from halograph.kernels.graph import Graph

__all__ = ["Graph", "accelerate", "acceleration_report", "nn"]

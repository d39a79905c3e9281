"""Graphs, fused operators and layers."""

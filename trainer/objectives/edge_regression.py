"""A number for each edge."""

from halograph.trainer.objectives._edges import OnEdges
from halograph.trainer.objectives.node_regression import NodeRegression


class EdgeRegression(OnEdges, NodeRegression):
    task = "edge_regression"

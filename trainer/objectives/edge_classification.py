"""One class, or any number of them, for each edge."""

from halograph.trainer.objectives._edges import OnEdges
from halograph.trainer.objectives.node_classification import NodeClassification
from halograph.trainer.objectives.node_multilabel import NodeMultilabel


class EdgeClassification(OnEdges, NodeClassification):
    task = "edge_classification"


class EdgeMultilabel(OnEdges, NodeMultilabel):
    task = "edge_classification"

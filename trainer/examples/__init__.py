"""A rank's side of a task: how its examples become batches, a loss, metrics and scores. One module a unit."""

from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.trainer.examples.base import Examples
from halograph.trainer.examples.edges import EdgeExamples
from halograph.trainer.examples.links import LinkExamples
from halograph.trainer.examples.nodes import NodeExamples
from halograph.trainer.examples.timed_edges import TimedEdgeExamples
from halograph.trainer.examples.timed_links import TimedLinkExamples
from halograph.trainer.examples.timed_nodes import TimedNodeExamples

_UNTIMED: dict[Unit, type[Examples]] = {NODES: NodeExamples, EDGES: EdgeExamples, LINKS: LinkExamples}
_TIMED: dict[Unit, type[Examples]] = {NODES: TimedNodeExamples, EDGES: TimedEdgeExamples, LINKS: TimedLinkExamples}


def examples_in(graph: StoredGraph) -> type[Examples]:
    return (_TIMED if graph.timed else _UNTIMED)[graph.unit]

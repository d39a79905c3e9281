"""A rank's side of a task: how its examples become batches, a loss, metrics and scores. One module a unit."""

from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.trainer.examples.base import Examples
from halograph.trainer.examples.edges import EdgeExamples
from halograph.trainer.examples.links import LinkExamples
from halograph.trainer.examples.nodes import NodeExamples

EXAMPLES: dict[Unit, type[Examples]] = {NODES: NodeExamples, EDGES: EdgeExamples, LINKS: LinkExamples}

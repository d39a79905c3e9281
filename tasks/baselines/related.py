"""What the rows along one path add to an example's own."""

from dataclasses import dataclass

import numpy as np

from halograph.storage.schema import Schema
from halograph.storage.topology import Topology
from halograph.tasks.baselines.aggregates import AGGREGATES, Aggregates, activity
from halograph.tasks.baselines.known_labels import KnownLabels
from halograph.tasks.baselines.paths import Hops, leads_to_one
from halograph.tasks.baselines.sampling import Nodes
from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.visible import Taken, Visible, Visits

MOST_ROWS = 256  # of one node and message type. Counts take in all
VALUES_AT_ONCE = 1 << 21
INDEX_WIDTH = 16  # the indices that go with a row take about the time and memory of so many values


@dataclass(frozen=True)
class RelatedRows:
    schema: Schema
    topology: Topology
    nodes: dict[int, Rows]  # by node type, for those with features
    edges: dict[int, Rows]  # by edge type
    labels: KnownLabels | None  # in a task on nodes

    def along(self, visits: Visits, hops: Hops) -> Rows:
        """Of one hop: the rows' `activity`, and the aggregates of their columns and their edges'.

        Of two: each row of the first gets the count and means of its own related rows, and those are aggregated.
        Where the first leads to one row, that gets all aggregates instead.
        """
        return self._along(visits, hops, is_second=False, in_brief=False)

    def width(self, hops: Hops) -> int:
        """Of what is read for each row at the end."""
        message = self.schema.messages[hops[-1]]
        source = self.schema.ends_of(message)[0]
        tables = self.nodes.get(source), self.edges.get(message.edge_type)
        of_labels = self.labels.width if self.labels and source == self.schema.target else 0
        return sum(table.shape[1] for table in tables if table is not None) + of_labels + INDEX_WIDTH

    def _along(self, visits: Visits, hops: Hops, *, is_second: bool, in_brief: bool) -> Rows:
        visible, span = Visible.of(self.topology, visits, hops[0]), self._span(hops[0])
        to_one, found = leads_to_one(self.schema, hops[0]), []
        width = self.width(hops) * (AGGREGATES if to_one and hops[1:] else 1)
        for piece in visible.in_pieces(MOST_ROWS, max(1, VALUES_AT_ONCE // width)):
            taken = piece.latest(MOST_ROWS)
            if hops[1:]:
                values = self._along(taken.onward, hops[1:], is_second=True, in_brief=not to_one)
            else:
                values = self._values(taken, hops[0], is_second)
            aggregates = Aggregates(piece, taken, values)
            found.append(aggregates.means() if in_brief or to_one else aggregates.all(span))
        if hops[1:]:  # the path of the first hop alone has its activity
            return np.concatenate(found)
        counted = activity(visible, None if in_brief else span)
        return np.hstack([counted, np.concatenate(found)])

    def _values(self, taken: Taken, message: int, is_second: bool) -> Rows:
        kind, columns = self.schema.messages[message], [np.zeros((len(taken.places), 0), np.float32)]
        source = self.schema.ends_of(kind)[0]
        if source in self.nodes:
            columns.append(self.nodes[source].take(taken.onward.nodes - self.schema.nodes[source].start, axis=0))
        if kind.edge_type in self.edges:
            rows = edge_rows(self.schema, self.topology, taken, kind.edge_type)
            columns.append(self.edges[kind.edge_type].take(rows, axis=0))
        if self.topology.weights is not None:
            columns.append(self.topology.weights[taken.places, None])
        if self.labels and source == self.schema.target:
            columns.append(self.labels.of_others(taken.onward, returning=is_second))
        return np.hstack(columns)

    def _span(self, message: int) -> float | None:
        """The training period, if these messages have times."""
        kind, times = self.schema.messages[message], self.schema.times
        has_times = (
            self.schema.edges[kind.edge_type].has_times or self.schema.nodes[self.schema.ends_of(kind)[0]].has_times
        )
        return times.span if times and has_times else None


def edge_rows(schema: Schema, topology: Topology, taken: Taken, edge_type: int) -> Nodes:
    """In the table of that type."""
    assert topology.ids is not None
    return topology.ids[taken.places] // 2 - schema.edges[edge_type].first_row

"""The training labels of a typed graph's nodes, as edges from the examples to their nodes, with the examples' times."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.graph import StoredGraph
from halograph.storage.topology import Topology
from halograph.tasks.baselines.aggregates import Aggregates, activity
from halograph.tasks.baselines.sampling import draw
from halograph.tasks.baselines.summary import Rows
from halograph.tasks.baselines.visible import Taken, Visible, Visits

OWN_LABELS, OTHERS_LABELS = 64, 4  # the latest that count, of the example's node and of each related one
FOLDS = 10


class KnownLabels:
    """`labels` has a row for every example, which is empty unless the example is `known`."""

    def __init__(self, graph: StoredGraph, known: NDArray[np.bool_], labels: sparse.csr_array) -> None:
        self._labels, self.width = labels, labels.shape[1] + 1
        examples = nodes = np.flatnonzero(known)
        self._folds: NDArray[np.int8] | None = None  # of each node, and -1 without a training label
        if graph.timed:
            nodes, moments = graph.pairs().src[examples].astype(np.int64), graph.example_moments()[examples]
            order = np.lexsort((graph.pair_keys()[examples], moments, nodes))
            examples, moments = examples[order], moments[order]
        else:
            self._folds = np.full(graph.num_nodes, -1, np.int8)
            self._folds[nodes] = draw(graph.keys()[nodes]) % FOLDS
        offsets = np.append(0, np.cumsum(np.bincount(nodes, minlength=graph.num_nodes)))
        self._edges = Topology(offsets, examples.astype(np.int32), moments=moments if graph.timed else None)

    def history(self, visits: Visits, span: float) -> Rows:
        """Aggregates of the earlier labels of each example's own node."""
        visible, found = Visible.of(self._edges, visits), []
        for piece in visible.in_pieces(OWN_LABELS, (1 << 21) // self.width):
            found.append(self._aggregates(piece, piece.latest(OWN_LABELS, but_origin=False)).all(span))
        return np.hstack([activity(visible, span), np.concatenate(found)])

    def of_others(self, visits: Visits, *, returning: bool) -> Rows:
        """Whether each node has a label that the example may see, and the mean of those.

        On a path that is `returning` through a node in between, a training example sees none of its own fold. Were only
        its own label left out, trees that recognise that node would read the label from the mean.
        """
        visible = Visible.of(self._edges, visits)
        means = self._aggregates(visible, visible.latest(OTHERS_LABELS, but_origin=False)).means()
        if returning and self._folds is not None:
            means[self._folds[visits.nodes] == self._folds[visits.origins]] = np.nan
        return np.hstack([~np.isnan(means[:, :1]), means], dtype=np.float32)

    def examples_at(self, visits: Visits) -> Taken:
        """Its `onward.nodes` are the training examples whose labels these visits may see."""
        return Visible.of(self._edges, visits).latest(OTHERS_LABELS, but_origin=False)

    def _aggregates(self, visible: Visible, taken: Taken) -> Aggregates:
        return Aggregates(visible, taken, self._labels[taken.onward.nodes].toarray())

"""The known labels around an edge's two ends: how many there are, and their sum, for edges out and for edges in.

An edge never sees a label between its own two nodes, in either direction. Where edges have times, it sees only those
that are strictly earlier.

Leaving out only its own would not do for learning. A node's mean without one label is lower where that label is high,
so a model that can recognise the node would read the label from the mean. So edges without times are learned from in
a random order of their pairs, each seeing only those before it, as CatBoost does. A mean then no longer gives the label
away. A trace remains at nodes with few edges, which can mislead learning but reaches no held-out score.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from halograph.storage.graph import NO_SPLIT, TRAIN, StoredGraph
from halograph.storage.keys import keys_at, mix
from halograph.storage.model import KNOWN_LABELS
from halograph.storage.pairs import unordered_codes
from halograph.trainer.objectives._edges import PRIOR_COUNTS, EdgeRecipe
from halograph.trainer.objectives.base import Floats, LabelObjective
from halograph.trainer.streams import stream, uniform

Integers = NDArray[np.integer[Any]]

# Labels are summed as whole multiples of this. Sums are then exact, so a label that is taken out leaves no trace.
STEP = 2.0**-24


@dataclass(frozen=True, eq=False)
class TimedEdges:
    """Nodes go by stored index. An edge without a moment, which is NaN, comes after all that have one."""

    src: Integers
    dst: Integers
    moments: Floats

    @classmethod
    def of(cls, graph: StoredGraph) -> Self:
        """All examples, in their stored order."""
        pairs, moments = graph.pairs(), graph.pair_moments()
        return cls(pairs.src, pairs.dst, np.broadcast_to(np.nan, len(pairs)) if moments is None else moments)

    @classmethod
    def for_learning(cls, graph: StoredGraph, seed: int) -> Self:
        """Without times, each pair of nodes gets a moment by a hash of their keys."""
        edges = cls.of(graph)
        if not np.isnan(edges.moments).all():
            return edges
        mixed = mix(graph.keys().view(np.uint64))
        either_way = (mixed[edges.src] + mixed[edges.dst]).view(np.int64)
        return replace(edges, moments=uniform(either_way, stream(seed, "shuffle", 0, 1)))

    def __len__(self) -> int:
        return len(self.src)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, src=self.src[rows], dst=self.dst[rows], moments=self.moments[rows])

    def reversed(self) -> Self:
        return replace(self, src=self.dst, dst=self.src)

    def followed_by(self, other: Self) -> Self:
        return replace(self, **{name: np.concatenate([x, getattr(other, name)]) for name, x in vars(self).items()})


class _RunningSums:
    """Sums of the rows of one group up to a tick. Groups and ticks count from 0, and ticks stay below `ticks`."""

    def __init__(self, groups: Integers, at: Integers, ticks: int, rows: NDArray[np.int64]) -> None:
        self._ticks, codes = ticks, groups.astype(np.int64) * ticks + at
        order = np.argsort(codes)
        self._codes, self._sums = codes[order], np.zeros((len(rows) + 1, rows.shape[1]), np.int64)
        np.cumsum(rows[order], axis=0, out=self._sums[1:])

    def before(self, groups: Integers, at: Integers) -> NDArray[np.int64]:
        """The sum of each group's rows with an earlier tick, and in a last column their number."""
        starts = groups.astype(np.int64) * self._ticks
        first, last = _search(self._codes, starts), _search(self._codes, starts + at)
        return np.column_stack([self._sums[last] - self._sums[first], last - first])


class EndLabels:
    """From the known edges, and their labels as `LabelObjective.label_rows` gives them."""

    def __init__(self, known: TimedEdges, rows: Floats, *, undirected: bool) -> None:
        self._undirected, whole = undirected, np.rint(rows / STEP).astype(np.int64)
        if undirected:
            known, whole = known.followed_by(known.reversed()), np.concatenate([whole, whole])
        self._moments = np.unique(known.moments[~np.isnan(known.moments)])
        at, ticks = _search(self._moments, known.moments), len(self._moments) + 2
        self._pairs, pair_of = np.unique(_codes(known), return_inverse=True)
        self._along = _RunningSums(pair_of, at, ticks, whole)
        self._out = _RunningSums(known.src, at, ticks, whole)
        self._in = self._out if undirected else _RunningSums(known.dst, at, ticks, whole)

    @classmethod
    def of(
        cls,
        objective: LabelObjective,
        graph: StoredGraph,
        edges: TimedEdges,
        undirected: bool,
        model: Path | None = None,
    ) -> Self:
        """The labels of `graph`'s training edges, and those stored with `model` for pairs that it leaves unlabelled.

        So new tables need not repeat the old edges, and no label of today's held-out edges is known.
        """
        known, rows = edges[:0], np.empty((0, objective.width))
        if graph.label_kind == objective.target.label_kind and graph.num_labelled:
            training = objective.members(graph, TRAIN)
            known, rows = edges[training], objective.label_rows(objective.labels(graph)[training], graph)
        if model is not None:
            earlier, earlier_rows = _stored_with(model, objective, graph)
            known, rows = known.followed_by(earlier), np.concatenate([rows, earlier_rows])
        return cls(known, rows, undirected=undirected)

    def around(self, edges: TimedEdges) -> Floats:
        """[edges, end, direction, labels + 1]: the sum of the labels that each edge may see, and then their number.

        The source comes first. The first direction is the edge's own: out of the source, and into the destination.
        Undirected edges have no other.
        """
        at = _search(self._moments, edges.moments) + np.isnan(edges.moments)
        own = self._between(edges, at)
        found = [[self._out.before(edges.src, at) - own], [self._in.before(edges.dst, at) - own]]
        if not self._undirected:
            reverse = self._between(edges.reversed(), at)
            found[0].append(self._in.before(edges.src, at) - reverse)
            found[1].append(self._out.before(edges.dst, at) - reverse)
        sums = np.moveaxis(np.array(found, np.float64), 2, 0)
        sums[..., :-1] *= STEP
        return sums

    def _between(self, edges: TimedEdges, at: Integers) -> NDArray[np.int64]:
        codes = _codes(edges)
        places = _search(self._pairs, codes)
        is_known = self._pairs.take(places, mode="clip") == codes if len(self._pairs) else False
        return self._along.before(np.where(is_known, places, len(self._pairs)), at)


def head_inputs(sums: Floats, recipe: EdgeRecipe) -> Floats:
    """[edges, end, label_width], from `EndLabels.around`: how far the means lie from the usual, and the counts."""
    counts = sums[..., -1:]
    excess = (sums[..., :-1] - counts * recipe.label_mean) / recipe.label_deviation
    means = [np.arcsinh(excess / (counts + prior)) for prior in PRIOR_COUNTS]  # a rare class lies very far out
    codes = np.concatenate([*means, np.log1p(counts) / 2, 1 / (1 + counts)], axis=-1)
    return codes.reshape(len(sums), 2, recipe.label_width)


def mean_of_ends(sums: Floats, overall: Floats) -> Floats:
    """The baseline: halfway between the mean label out of the source and that into the destination.

    `overall`, the mean of all known labels, counts as one more label at each end.
    """
    along = sums[:, :, 0]
    return ((along[..., :-1] + overall) / (along[..., -1:] + 1)).mean(axis=1)


def to_store(objective: LabelObjective, graph: StoredGraph) -> dict[str, NDArray[Any]]:
    """The training edges under their nodes' keys, for the file `KNOWN_LABELS`."""
    training, keys = objective.members(graph, TRAIN), graph.keys()
    edges, labels = TimedEdges.of(graph)[training], objective.labels(graph)[training]
    return {"src": keys[edges.src], "dst": keys[edges.dst], "moments": edges.moments, "labels": labels}


def _stored_with(model: Path, objective: LabelObjective, graph: StoredGraph) -> tuple[TimedEdges, Floats]:
    """Nodes that `graph` lacks all get the index after its last. Their edges still count at the other end."""
    stored, keys = safetensors.numpy.load_file(model / KNOWN_LABELS), graph.keys()
    by_key = np.argsort(keys)

    def indices(wanted: Integers) -> Integers:
        found = by_key.take(_search(keys[by_key], wanted), mode="clip")
        return np.where(keys[found] == wanted, found, graph.num_nodes)

    moments = stored["moments"]
    if np.isnan(moments).all():  # a model that was trained without times knew its labels before any of today's edges
        moments = np.full(len(moments), -np.inf)
    edges = TimedEdges(indices(stored["src"]), indices(stored["dst"]), moments)
    labelled = TimedEdges.of(graph)[graph.splits() != NO_SPLIT]
    # In time only the same event replaces a label. If a later one did, it would change the scores between the two.
    then, today = (
        keys_at(unordered_codes(x.src, x.dst), x.moments if graph.timed else None) for x in (edges, labelled)
    )
    kept = ~np.isin(then, today)
    as_trained = replace(graph, classes=objective.target.classes)
    return edges[kept], objective.label_rows(stored["labels"][kept], as_trained)


def _codes(edges: TimedEdges) -> NDArray[np.int64]:
    return (edges.src.astype(np.int64) << 32) | edges.dst


def _search(rising: NDArray[Any], values: NDArray[Any]) -> NDArray[np.intp]:
    """`np.searchsorted`, which on a large array is many times faster for values in rising order."""
    order, places = np.argsort(values), np.empty(len(values), np.intp)
    places[order] = np.searchsorted(rising, values[order])
    return places

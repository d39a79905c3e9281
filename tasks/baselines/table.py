"""Each node's or edge's own inputs for the trees, at a bounded width. They are kept in files, which may be large."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from halograph.storage.feature_rows import FeatureRows
from halograph.storage.graph import DEGREE_COLUMNS, StoredGraph
from halograph.storage.inputs.passes import with_spans
from halograph.storage.settings.data import DataSettings, EdgeSettings
from halograph.storage.transform import FeatureTransform
from halograph.tasks.baselines.sampling import Nodes, draw
from halograph.tasks.baselines.summary import COMPONENTS, FOLDS, SELECTED, Rows, Summary
from halograph.tasks.ingest.features import DEGREE_COLUMN
from halograph.tasks.map.limits import require_disk

PLAIN_WIDTH = 128  # the trees take this many inputs as they are
VALUES_AT_ONCE = 1 << 22
# A summary is fitted on so many values that are not zero, and on fewer where it has many labels to learn.
SUMMARY_VALUES, SUMMARY_WORK = 1 << 23, 1 << 26
_FROM_EDGES = (DEGREE_COLUMN, *DEGREE_COLUMNS)  # features to the model, but no part of the table

Chunks = Callable[[], Iterator[tuple[int, Rows]]]  # all nodes' inputs, as (first node, rows)


@dataclass(frozen=True)
class Table:
    """A row for each node, or for each row of the edge table."""

    features: Rows
    scores: Rows  # made with other training nodes' labels, so no neighbour may see them

    def rows(self, nodes: Nodes) -> Rows:
        return np.hstack([self.features[nodes], self.scores[nodes]])


def write_table(
    graph: StoredGraph, source: FeatureRows, training: Nodes, labels: sparse.csr_array, text_width: int, folder: Path
) -> Table:
    """`source` is one of `graph`'s tables. `training` is a sample of its training rows, and `labels` has all rows."""
    transform, count = _transform(source, text_width), source.feature_pieces[-1][1]

    def new_matrix(name: str, width: int) -> Rows:
        # A mapped file on a full disk would kill the worker rather than raise.
        require_disk("The trees' table", graph, folder, count * int(width) * 4)
        return np.lib.format.open_memmap(folder / f"{source.noun}-{name}.npy", "w+", np.float32, (count, int(width)))

    if not transform.width:
        return Table(*np.zeros((2, count, 0), np.float32))
    # A typed graph's rows are averaged, after which the mean that fills a gap no longer stands out.
    flagged = _gappy_numbers(source) if graph.schema else []
    chunks = _chunks(source, transform, flagged)
    plain = _plain_inputs([column.width for column in transform.columns] + [1] * len(flagged))
    if plain.all():
        features = new_matrix("features", len(plain))
        for start, rows in chunks():
            features[start : start + len(rows)] = rows
        return Table(features, features[:, :0])

    folds = np.full(count, -1)
    folds[training] = draw(source.keys()[training]) % FOLDS
    most_values = min(SUMMARY_VALUES, SUMMARY_WORK // labels.shape[1])
    nodes, wide = _wide_rows(chunks, ~plain, training, most_values)
    summary = Summary.fit(wide, labels[nodes].toarray(), folds[nodes])
    width = plain.sum() + len(summary.selected) + summary.components.shape[1]
    features = new_matrix("features", width)
    scores = new_matrix("scores", labels.shape[1])
    for start, rows in chunks():
        span, rest = slice(start, start + len(rows)), rows.compress(~plain, axis=1)
        features[span] = np.hstack([rows[:, plain], summary.features(rest)])
        scores[span] = summary.scores(rest, folds[span])
    return Table(features, scores)


def _transform(graph: FeatureRows, text_width: int) -> FeatureTransform:
    """Trees need no scaling, and can single out the mean that fills a gap. So the job's rules do not apply."""
    fitted = FeatureTransform.fit(graph, DataSettings(edges=EdgeSettings(path=""), fill="zero", text_width=text_width))
    own = tuple(column for column in fitted.columns if column.name not in _FROM_EDGES)
    has_gaps = any(column["gaps"] for column in graph.columns)
    return replace(fitted, columns=own).filling(graph, "mean" if has_gaps else "zero")


def _gappy_numbers(graph: FeatureRows) -> list[int]:
    """Their places in a raw row."""
    return [span.start for span, column in with_spans(graph) if column["kind"] == "number" and column["gaps"]]


def _chunks(graph: FeatureRows, transform: FeatureTransform, flagged: list[int]) -> Chunks:
    """After the transform's inputs comes one for each `flagged` place of a raw row, which is 1 for a gap."""
    apply, step = transform.bind(graph), max(1, VALUES_AT_ONCE // max(transform.width, 1))

    def chunks() -> Iterator[tuple[int, Rows]]:
        for piece, (start, _) in enumerate(graph.feature_pieces):
            raw = graph.read_features(piece)
            for first in range(0, len(raw), step):
                some = raw[first : first + step]
                rows = apply(some)
                yield start + first, np.hstack([rows, ~np.isfinite(some[:, flagged])]) if flagged else rows

    return chunks


def _plain_inputs(column_widths: list[int]) -> NDArray[np.bool_]:
    """For each input, whether the trees take it as it is. Where not all fit, the narrowest columns come first."""
    widths = np.array(column_widths, np.int64)
    room = PLAIN_WIDTH if widths.sum() <= PLAIN_WIDTH else PLAIN_WIDTH - SELECTED - COMPONENTS
    order = np.argsort(widths, kind="stable")
    fits = np.zeros(len(widths), bool)
    fits[order] = np.cumsum(widths[order]) <= room
    return np.repeat(fits, widths)


def _wide_rows(
    chunks: Chunks, inputs: NDArray[np.bool_], sample: Nodes, most_values: int
) -> tuple[Nodes, sparse.csr_array]:
    """The first nodes of `sample`, and their `inputs`. The sample is halved until it has at most `most_values`."""
    size, order = len(sample), np.argsort(sample)
    rising = sample[order]
    places: list[NDArray[np.int64]] = []  # in the sample, of the rows of each block
    blocks: list[sparse.csr_array] = []
    for start, rows in chunks():
        wanted = order[slice(*np.searchsorted(rising, [start, start + len(rows)]))]
        places.append(wanted[wanted < size])
        blocks.append(sparse.csr_array(rows[sample[places[-1]] - start].compress(inputs, axis=1)))
        while sum(block.nnz for block in blocks) > most_values:
            size //= 2
            blocks = [block[at < size] for block, at in zip(blocks, places, strict=True)]
            places = [at[at < size] for at in places]
    return sample[np.concatenate(places)], sparse.vstack(blocks, format="csr")

"""The features and vectors of some nodes, read from a stored graph, as a model takes them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.feature_rows import FeatureRows
from halograph.storage.vectors import read_vectors
from halograph.trainer.distributed.features import Features, RowsByType
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.model.model import Model

READERS = 2  # pieces of features that are decoded, and so held, at once
Places = NDArray[np.intp]  # among the nodes


class NodeInputs:
    """The lists have an entry for each of the graph's `node_tables`. Rows stay raw until they are asked for."""

    def __init__(self, model: Model, around: Neighbourhoods, nodes: Nodes) -> None:
        stored, self._model = around.stored, model
        self.tables = around.tables_of(nodes)  # [nodes]
        self.rows = np.empty(len(nodes), np.intp)  # each node's place in its table's `raw`
        self.raw: list[NDArray[np.float32]] = []
        self._encoders = []
        for number, (table, transform) in enumerate(zip(stored.node_tables, model.card.node_transforms, strict=True)):
            own = np.flatnonzero(self.tables == number)
            self.rows[own] = np.arange(len(own))
            if transform.columns:
                self.raw.append(_raw_rows(table, nodes[own] - around.bounds[number]))
            else:
                self.raw.append(np.empty((len(own), 0), np.float32))
            self._encoders.append(transform.bind(table) if transform.columns else np.asarray)

    def coded(self, places: Places | slice = slice(None)) -> list[NDArray[np.float32]]:
        tables, rows = self.tables[places], self.rows[places]
        return [encode(self.raw[at][rows[tables == at]]) for at, encode in enumerate(self._encoders)]

    def features(self, places: Places | slice = slice(None)) -> Features:
        coded = [torch.from_numpy(np.require(rows, requirements="W")) for rows in self.coded(places)]
        return self.arranged([rows.to(self._model.dtype) for rows in coded], places)

    def arranged(self, by_table: list[Tensor], places: Places | slice = slice(None)) -> Features:
        """From rows of the shapes that `coded` gives."""
        if self._model.card.types is None:
            return by_table[0]
        among = (np.flatnonzero(self.tables[places] == at) for at in range(len(by_table)))
        return RowsByType(tuple(by_table), tuple(map(torch.from_numpy, among)))


def stored_vectors(model: Model, around: Neighbourhoods, nodes: Nodes) -> Tensor | None:
    """A trained model's vectors, and its fallback for the nodes that it does not know. A type without any has zeros."""
    inputs = model.card.inputs
    if not inputs.vector_width or model.folder is None:
        return None
    fallback = model.fallback.vectors.detach()
    if inputs.vector_types:
        fallback = fallback * torch.tensor(inputs.vector_types)[:, None]
    rows = fallback[torch.from_numpy(around.tables_of(nodes))]
    for places, vectors in read_vectors(model.folder, around.keys[nodes]):
        rows[torch.from_numpy(places)] = torch.from_numpy(vectors).to(rows.dtype)
    return rows


def _raw_rows(table: FeatureRows, rows: NDArray[np.integer]) -> NDArray[np.float32]:
    """[rows, raw_width], from only the pieces that hold them."""
    raw = np.empty((len(rows), table.raw_width), np.float32)
    starts = np.array([start for start, _ in table.feature_pieces])
    piece_of = np.searchsorted(starts, rows, side="right") - 1

    def read(piece: int) -> None:
        here = piece_of == piece
        raw[here] = table.read_features(piece)[rows[here] - starts[piece]]

    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(read, np.unique(piece_of).tolist()))
    return raw

"""What a model takes of the rows of the edge table: their features and relation, coded as in its training."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard


class EdgeInputs:
    """The raw rows are mapped with the topology, and coded when they are asked for."""

    def __init__(self, card: ModelCard, graph: StoredGraph) -> None:
        table = graph.edge_table()
        assert card.edge_transform is not None and table is not None
        self._raw, self._keys = table.rows(), table.keys()
        self._encode = card.edge_transform.bind(table)
        self._dtype: torch.dtype = getattr(torch, card.precision)
        self._is_directed = not graph.undirected

    @classmethod
    def for_messages(cls, card: ModelCard, graph: StoredGraph) -> "EdgeInputs | None":
        return cls(card, graph) if card.inputs.edge_width else None

    def rows(self, rows: NDArray[np.integer]) -> NDArray[np.float32]:
        return self._encode(np.asarray(self._raw[rows]))

    def features(self, ids: NDArray[np.int64]) -> Tensor:
        """Of the edges with these `Topology.ids`. The last column is 1 where a message runs against its edge."""
        against = ((ids & 1) * self._is_directed).astype(np.float32)
        return torch.from_numpy(np.column_stack([self.rows(ids >> 1), against])).to(self._dtype)

    def keys(self, ids: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.asarray(self._keys[ids >> 1]))

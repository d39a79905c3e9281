"""What a model takes of the edges: their features, types and ages, coded as in its training."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.feature_rows import RELATION_COLUMN, EdgeTable
from halograph.storage.graph import StoredGraph
from halograph.storage.keys import keys_at
from halograph.storage.model import ModelCard
from halograph.storage.transform import FeatureTransform
from halograph.trainer.model.ages import age_code, log_ages
from halograph.trainer.sampled.sampler import Block

VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Messages:
    """Each has an entry for each edge of a block."""

    features: Tensor | None = None
    keys: Tensor | None = None  # which tell parallel edges apart in dropout
    types: Tensor | None = None  # as the model numbers them


class MessageInputs(Protocol):
    def of(self, block: Block) -> Messages: ...


def message_inputs(card: ModelCard, graph: StoredGraph) -> MessageInputs | None:
    """None where the layers take nothing of an edge but its ends."""
    if card.types:
        return _TypedMessages(card, graph)
    if card.inputs.message_types:
        return _RelationMessages(card, graph)
    return _PlainMessages(card, graph) if card.inputs.edge_width else None


class EdgeRows:
    """The raw rows are mapped with the topology, and coded when they are asked for."""

    def __init__(self, transform: FeatureTransform | None, table: EdgeTable | None) -> None:
        assert transform is not None and table is not None
        self.width, self.count, self.keys = transform.width, table.num_rows, table.keys()
        self._raw, self._encode = table.rows(), transform.bind(table)

    def coded(self, rows: NDArray[np.integer]) -> NDArray[np.float32]:
        return self._encode(np.asarray(self._raw[rows]))


class _PlainMessages:
    def __init__(self, card: ModelCard, graph: StoredGraph) -> None:
        self._rows = EdgeRows(card.edge_transform, graph.edge_table())
        self._dtype: torch.dtype = getattr(torch, card.precision)
        self._is_directed = not graph.undirected

    def of(self, block: Block) -> Messages:
        """The last feature is 1 where a message runs against its edge."""
        assert block.ids is not None
        rows, against = block.ids >> 1, ((block.ids & 1) * self._is_directed).astype(np.float32)
        features = torch.from_numpy(np.column_stack([self._rows.coded(rows), against])).to(self._dtype)
        return Messages(features, torch.from_numpy(np.asarray(self._rows.keys[rows])))


class _RelationMessages:
    """A plain graph's relations as message types: two for each place of the coded relation, and one for new ones."""

    def __init__(self, card: ModelCard, graph: StoredGraph) -> None:
        assert card.edge_transform is not None and card.edge_transform.columns[-1].name == RELATION_COLUMN
        self._rows = EdgeRows(card.edge_transform, graph.edge_table())
        self._dtype: torch.dtype = getattr(torch, card.precision)
        self._is_directed = not graph.undirected
        self._width, self._new = card.inputs.edge_width, card.inputs.message_types - 1
        relations, step = [], max(VALUES_AT_ONCE // self._rows.width, 1)
        for start in range(0, self._rows.count, step):
            flags = self._rows.coded(np.arange(start, min(start + step, self._rows.count)))[:, self._width :]
            relations.append(np.where(flags.any(axis=1), flags.argmax(axis=1), self._new).astype(np.int32))
        self._relations = np.concatenate(relations)

    def of(self, block: Block) -> Messages:
        assert block.ids is not None
        rows = block.ids >> 1
        types = np.minimum(2 * self._relations[rows] + (block.ids & 1) * self._is_directed, self._new)
        features = torch.from_numpy(self._rows.coded(rows)[:, : self._width]).to(self._dtype) if self._width else None
        return Messages(features, types=torch.from_numpy(types.astype(np.int64)))


class _TypedMessages:
    """Each edge type's features have places of their own, which are 0 for other edges. An edge's age follows them."""

    def __init__(self, card: ModelCard, graph: StoredGraph) -> None:
        assert card.types is not None and graph.schema is not None
        by_name = {each.name: each for each in graph.schema.edges}
        self._tables = [
            (by_name[name].first_row, EdgeRows(transform, by_name[name].table))
            for name, transform in card.types.edges.items()
        ]
        self._numbers = card.types.message_numbers(graph.schema).astype(np.int64)
        self._keys = graph.schema.message_keys() if card.settings.attends else None
        self._timing = card.types.timing
        self._dtype: torch.dtype = getattr(torch, card.precision)

    def of(self, block: Block) -> Messages:
        assert block.types is not None
        parts = [torch.from_numpy(self._coded(block, first, rows)) for first, rows in self._tables]
        if self._timing and self._timing.edge_ages:
            assert block.moments is not None and block.edge_moments is not None
            seen_from = np.repeat(block.moments[: block.num_dst], np.diff(block.offsets))
            parts.append(age_code(torch.from_numpy(log_ages(seen_from, block.edge_moments, self._timing.span))))
        features = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).to(self._dtype) if parts else None
        keys = None if self._keys is None else torch.from_numpy(keys_at(self._keys[block.types], block.edge_moments))
        return Messages(features, keys, torch.from_numpy(self._numbers[block.types]))

    @staticmethod
    def _coded(block: Block, first: int, table: EdgeRows) -> NDArray[np.float32]:
        assert block.ids is not None
        rows, coded = (block.ids >> 1) - first, np.zeros((len(block.ids), table.width), np.float32)
        own = (rows >= 0) & (rows < table.count)
        coded[own] = table.coded(rows[own])
        return coded

"""Loads a rank's features as the model takes them: in one table, or in a typed graph in one for each node type."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.model import ModelCard
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.distributed.type_index import Ownership, TypeIndex
from halograph.trainer.distributed.typed_table import RowsByType, TypedTable
from halograph.trainer.features.formats import InputRows, RowFormat, row_formats
from halograph.trainer.features.tables import empty_table

__all__ = ["FeatureTable", "Features", "RowsByType", "feature_table", "load_features", "remote_places", "type_index"]

Features = InputRows | RowsByType


class FeatureTable(Protocol):
    """A row for every node. All that it gives is unpacked, and on the device."""

    row_bytes: int  # of the widest, as it is held and sent

    def fetch(self, nodes: NDArray[np.int32]) -> Features:
        """The rows of these nodes of any owner. A collective."""

    def owned_rows(self, span: slice) -> Features:
        """Those of a run of the owned nodes."""

    def in_place(self) -> Tensor | None:
        """All of those wherever they lie, if they are held as one dense tensor."""

    def held(self) -> Features:
        """Those of the owned nodes, and then of the copies that `feature_table` was given."""

    def tally(self) -> dict[str, NDArray[np.int64]]:
        """What a cache has done in training since the last call."""


def feature_table(part: Part, card: ModelCard, copies: NDArray[np.int32] | None = None) -> FeatureTable:
    """On the device, if the plan has room there. `copies` are remote nodes to hold too, and make it a collective."""
    remote, index = part.owned[:0] if copies is None else copies, type_index(part, card)
    formats = row_formats(part, card)
    if index is None:
        held = load_features(part, formats[0], None, 0, len(remote), part.table_device)
        return RowTable(part, held, copies, row_format=formats[0])
    tables = []
    for kind, places in enumerate(index.split(remote)):
        held = load_features(part, formats[kind], index, kind, len(places), part.table_device)
        tables.append(RowTable(part, held, None, Ownership(index.bounds[kind], part.transport.rank), formats[kind]))
    table = TypedTable(part, index, tables)
    if copies is not None:
        table.hold(copies)
    return table


def type_index(part: Part, card: ModelCard) -> TypeIndex | None:
    """None for a plain graph."""
    widths = card.inputs.type_widths
    return TypeIndex(part.node_types, len(widths), part.bounds) if widths and part.node_types is not None else None


def remote_places(part: Part, nodes: NDArray[np.int32]) -> NDArray[np.intp]:
    """The places among `nodes` of others' nodes that have features, by ascending id.

    Without features there is nothing to fetch: learned vectors take a way of their own.
    """
    inputs, remote = part.card.inputs, np.flatnonzero(~part.owns(nodes))
    if inputs.type_widths and part.node_types is not None:
        remote = remote[np.array(inputs.type_widths)[part.node_types[nodes[remote]]] > 0]
    elif not inputs.features:
        return remote[:0]
    return remote[np.argsort(nodes[remote])]


def load_features(
    part: Part, row_format: RowFormat, index: TypeIndex | None, kind: int, spare_rows: int, device: torch.device
) -> Tensor:
    """The owned rows of one node type, as stored, followed by `spare_rows` unfilled ones for copies of remote rows."""
    owned = Ownership(index.bounds[kind] if index else part.bounds, part.transport.rank)
    table = empty_table(part, owned.count + spare_rows, row_format.stored_width, row_format.stored_dtype, device)
    if not row_format.width:
        return table
    row_bytes = row_format.width * max(4, row_format.stored_dtype.itemsize)  # while they are coded
    for offsets, raw in part.feature_chunks(kind):
        slots = index.numbers[part.start + offsets] - np.int64(owned.mine.start) if index else offsets
        for rows in part.chunks(len(raw), row_bytes):
            table.index_copy_(0, torch.from_numpy(slots[rows]).to(device), row_format.pack(raw[rows]).to(device))
        part.transport.events.advance()
    return table

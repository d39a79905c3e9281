"""The receptive field of some nodes: which rows each layer must have for them, and whose task each row is."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from halograph.trainer.cost.scoring import EDGE_BYTES
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowRequest
from halograph.trainer.sampled.sampler import ALL_NEIGHBOURS

Nodes = NDArray[np.int32]

NEARLY_ALL = 0.8  # of the nodes. From here on, picking them out costs about what the rest would


def receptive_field(part: Part, targets: Nodes, layers: int) -> list[Nodes]:
    """For each layer the owned nodes whose inputs some rank needs, ascending; and then `targets`. A collective.

    Where that is nearly the whole graph, it is `part.owned` itself on every rank.
    """
    field, is_whole = [targets], _is_nearly_all(part, targets)
    for _ in range(max(layers, 1)):
        nodes = part.owned if is_whole else _needed(part, field[-1], ALL_NEIGHBOURS if layers else 0)
        is_whole = is_whole or _is_nearly_all(part, nodes)
        field.append(part.owned if is_whole else nodes)
    return field[::-1]


def in_degrees(part: Part, nodes: Nodes) -> NDArray[np.int64]:
    offsets = part.topology.offsets
    if nodes is part.owned:
        return np.diff(offsets[part.start : part.stop + 1])
    return offsets[nodes + 1] - offsets[nodes]


def on_all_ranks(part: Part, holds: bool) -> bool:
    """A collective."""
    return not part.transport.max(int(not holds))


def over_all_ranks(part: Part, count: int) -> int:
    """The sum. A collective."""
    return sum(part.transport.exchange_counts([count] * part.transport.size))


def _is_nearly_all(part: Part, nodes: Nodes) -> bool:
    return over_all_ranks(part, len(nodes)) >= NEARLY_ALL * part.topology.num_nodes


def _needed(part: Part, targets: Nodes, fanout: int) -> Nodes:
    """The owned nodes among any rank's targets and their sources."""
    is_needed = np.zeros(part.topology.num_nodes, bool)
    taken = np.cumsum(in_degrees(part, targets) + 1) * EDGE_BYTES
    for chunk in np.split(targets, np.flatnonzero(np.diff(taken // part.chunk_bytes)) + 1):
        is_needed[part.sampler.block(chunk, fanout).nodes] = True
        part.transport.events.advance()
    asked = RowRequest.send_for(part, np.flatnonzero(is_needed).astype(np.int32)).send_rows.numpy()
    is_needed[part.start + asked] = True
    return part.owned[is_needed[part.start : part.stop]]


class Subset:
    """Numbers the rows of a table that has some of the owned nodes, in ascending order."""

    def __init__(self, part: Part, nodes: Nodes) -> None:
        self._part, self.nodes = part, nodes
        self.is_whole = nodes is part.owned

    def places(self, nodes: NDArray[np.integer]) -> NDArray[np.integer]:
        offsets = nodes - self._part.start
        return offsets if self.is_whole else self._place_of[offsets]

    def request(self, wanted: Nodes) -> RowRequest:
        """For these ascending nodes, out of their owners' tables. A collective."""
        request = RowRequest.send_for(self._part, wanted)
        places = self.places(request.send_rows.numpy() + self._part.start)
        return replace(request, send_rows=torch.from_numpy(places))

    @cached_property
    def _place_of(self) -> NDArray[np.int32]:
        places = np.empty(len(self._part.owned), np.int32)
        places[self.nodes - self._part.start] = np.arange(len(self.nodes), dtype=np.int32)
        return places

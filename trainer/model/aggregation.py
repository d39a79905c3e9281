"""Some nodes' rows of a layer's constant matrix, on a CPU. Its columns are a table's rows, so none is renumbered."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels.backend import select
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.structure import inverse_root
from halograph.storage.topology import distinct, spans
from halograph.trainer.cost.workload import aggregation_of
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowRequest
from halograph.trainer.model.field import Nodes, Subset, in_degrees
from halograph.trainer.model.model import Model

LEAST_WIDTH = 8  # of a table. The kernels would pad a narrower one, as a whole, in every product


@dataclass(frozen=True, eq=False)
class Aggregation:
    own: slice | Tensor  # where the nodes themselves stand in the table
    near: Matrix  # on this rank's table
    far: Matrix  # on the rows that `request` brings
    loops: Tensor | None  # GCN's weight on each node's own row
    request: RowRequest

    def __call__(self, table: Tensor) -> Tensor:
        """A collective."""
        kernels, received = select(self.request.part.backend, table.device), self.request.pull(table)
        out = kernels.spmm(self.near, table, None)
        if len(received):
            out.add_(kernels.spmm(self.far, received, None))
        return out if self.loops is None else out.addcmul_(table[self.own], self.loops[:, None])


class Aggregations:
    """Makes them for tables that have a row for each of `sources`."""

    def __init__(self, part: Part, model: Model, sources: Subset) -> None:
        self._part, self._sources, self._dtype = part, sources, model.dtype
        self._kind = model.settings.type if model.settings.type.endswith("gcn") else aggregation_of(model.settings)
        self._table_scale = self._scale(sources.nodes)

    def of(self, nodes: Nodes) -> Aggregation:
        """For owned nodes that are among the sources. A collective."""
        part, whole, degrees = self._part, self._part.topology, in_degrees(self._part, nodes)
        offsets, places = np.concatenate([[0], np.cumsum(degrees)]), self._sources.places(nodes)
        edges: slice | NDArray[np.int64]
        if (np.diff(nodes) == 1).all():
            first, place = (int(nodes[0]), int(places[0])) if len(nodes) else (0, 0)
            edges = slice(whole.offsets[first], whole.offsets[first + len(nodes)])
            own: slice | Tensor = slice(place, place + len(nodes))
        else:
            edges, own = spans(whole.offsets[nodes], degrees), torch.from_numpy(places.astype(np.int64))
        sources, row_scale = np.asarray(whole.sources[edges]), self._scale(nodes)
        weights = None if row_scale is None or whole.weights is None else np.asarray(whole.weights[edges])
        is_near = part.owns(sources)
        far, loops = np.flatnonzero(~is_near), None
        if self._kind == "mean":
            row_scale = torch.from_numpy(1 / np.maximum(degrees, 1)).to(self._dtype)
        elif self._kind == "gcn":  # which has one loop on each node, with the weight of the graph's own if there is one
            given = np.flatnonzero(sources == np.repeat(nodes, degrees))
            is_near[given], loop_weights = False, np.ones(len(nodes))
            if weights is not None:
                loop_weights[np.searchsorted(offsets, given, "right") - 1] = weights[given]
            totals = torch.from_numpy(part.gcn_degrees[nodes])  # 0 where all of a node's weights are
            loops = (torch.from_numpy(loop_weights) / totals).nan_to_num_(0).to(self._dtype)

        def matrix(
            row_offsets: NDArray[np.int64], chosen: NDArray, columns: NDArray, width: int, scale: Tensor | None
        ) -> Matrix:
            values = None if weights is None else torch.from_numpy(weights[chosen]).to(self._dtype)
            csr = Csr(torch.from_numpy(row_offsets), torch.from_numpy(columns.astype(np.int32, copy=False)), width)
            return Matrix(csr, values, row_scale, scale)

        wanted, columns = _numbered(sources[far], whole.num_nodes)
        near_offsets = offsets - np.searchsorted(far if loops is None else np.flatnonzero(~is_near), offsets)
        near = self._sources.places(sources[is_near])
        return Aggregation(
            own,
            matrix(near_offsets, is_near, near, len(self._sources.nodes), self._table_scale),
            matrix(np.searchsorted(far, offsets), far, columns, len(wanted), self._scale(wanted)),
            loops,
            self._sources.request(wanted),
        )

    def _scale(self, nodes: Nodes) -> Tensor | None:
        """The factor of a node's row and of its column, in the layers that have one. LightGCN counts no loop."""
        if not self._kind.endswith("gcn"):
            return None
        degrees = np.maximum(self._part.gcn_degrees[nodes] - (self._kind == "lightgcn"), 0)
        return inverse_root(torch.from_numpy(degrees)).to(self._dtype)


def _numbered(nodes: Nodes, num_nodes: int) -> tuple[Nodes, NDArray[np.int32]]:
    """The distinct ones in ascending order, and each entry's place among them."""
    wanted, place_of = distinct(nodes), np.empty(num_nodes, np.int32)
    place_of[wanted] = np.arange(len(wanted), dtype=np.int32)
    return wanted, place_of[nodes]

"""Built-in layers whose aggregation is a constant matrix, taken apart so that it can span several ranks.

Such a layer can send its rows after projecting them, send sums in their place, and work while they travel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from halograph.kernels.backend import accumulation_dtype, select
from halograph.kernels.csr import Csr, Matrix
from halograph.storage.settings.job import ModelSettings
from halograph.trainer.cost.workload import aggregation_of
from halograph.trainer.distributed.part import Part
from halograph.trainer.full.halo import Halo
from halograph.trainer.full.routing import Crossing
from halograph.trainer.model.linear_parts import LinearParts

Floats = NDArray[np.floating]


class _Edges(NamedTuple):
    offsets: NDArray[np.int64]
    columns: NDArray[np.int32]
    weights: Floats | None

    def where(self, kept: NDArray[np.bool_]) -> "_Edges":
        offsets = self.offsets - np.searchsorted(np.flatnonzero(~kept), self.offsets)
        return _Edges(offsets, self.columns[kept], None if self.weights is None else self.weights[kept])

    def plus(self, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> "_Edges":
        """With an edge of weight 1 more for each (row, column)."""
        order = np.argsort(rows, kind="stable")
        at = self.offsets[rows[order] + 1]
        offsets = self.offsets + np.searchsorted(rows[order], np.arange(len(self.offsets)))
        weights = None if self.weights is None else np.insert(self.weights, at, 1)
        return _Edges(offsets, np.insert(self.columns, at, columns[order]), weights)


@dataclass(frozen=True)
class SpreadAggregation:
    """This rank's rows of the whole graph's aggregation matrix, and what it adds to other ranks' rows."""

    halo: Halo
    sender: Matrix  # from local rows to the halo's outgoing ones
    local: Matrix | None  # the local columns, if they are aggregated while the rows travel
    rest: Matrix  # the incoming columns, after the local ones if those are not apart
    backend: str

    def __call__(self, rows: Tensor, meanwhile: Callable[[], Tensor | None]) -> tuple[Tensor, Tensor | None]:
        """The aggregate of all ranks' `rows`, and the result of `meanwhile`."""
        arrival = self.halo.start(self._times(self.sender, rows))
        if self.local is None:
            return self._times(self.rest, torch.cat([rows, arrival()])), meanwhile()
        near, other = self._times(self.local, rows), meanwhile()
        return near.add_(self._times(self.rest, arrival())), other

    def _times(self, matrix: Matrix, rows: Tensor) -> Tensor:
        return _Product.apply(rows, matrix, self.backend)


def spread_aggregation(
    part: Part,
    settings: ModelSettings,
    dtype: torch.dtype,
    local: NDArray[np.int32],
    num_targets: int,
    crossing: Crossing,
    overlap: bool,
) -> SpreadAggregation:
    """For a layer with inputs for the nodes `local`, of which the first `num_targets` get an output."""
    whole, halo, wide = part.topology, Halo(part, crossing), accumulation_dtype(dtype)
    row_scale, column_scale = _scales(part, settings)

    def matrix(edges: _Edges, width: int, *scales: Floats | None) -> Matrix:
        csr = Csr(part.tensor(edges.offsets).clone(), part.tensor(edges.columns).to(torch.int32, copy=True), width)
        floats = (None if x is None else part.tensor(x).to(wide, copy=True) for x in (edges.weights, *scales))
        return Matrix(csr, *floats)

    targets = local[:num_targets]
    block = part.sampler.block(targets)
    is_sum = halo.incoming >= whole.num_nodes
    nodes = np.concatenate([local, halo.incoming % whole.num_nodes])
    is_row = np.concatenate([np.ones(len(local), bool), ~is_sum])
    column_of = np.full(whole.num_nodes, -1, np.int32)
    column_of[nodes[is_row]] = np.flatnonzero(is_row)
    edges = _Edges(block.offsets, column_of[block.nodes][block.sources], block.weights)

    by_row = None if row_scale is None else row_scale[targets]
    by_column = None if column_scale is None else column_scale[nodes]
    diagonal = None
    if settings.type == "gcn":
        assert by_row is not None
        diagonal = np.where(block.has_loop(), 0, by_row**2)
    if is_sum.any():
        kept = np.ones(len(edges.columns), bool)
        summed, first = _summed(part, crossing, part.owns(crossing.summed_targets))[0], whole.offsets[part.start]
        if hidden := part.sampler.hidden:
            summed, first = hidden.visible_places(summed), hidden.visible_places(first)
        kept[summed - first] = False
        edges = edges.where(kept).plus(nodes[~is_row] - part.start, np.flatnonzero(~is_row))
        if row_scale is not None:  # sums come scaled already, as unscaled ones could overflow 16 bits
            by_column = np.ones(len(nodes)) if by_column is None else by_column
            by_column[~is_row] = _power(row_scale[nodes[~is_row]], -1)

    sender = matrix(_sent_edges(part, halo, crossing, row_scale, column_scale), len(local))
    if not overlap:
        return SpreadAggregation(
            halo, sender, None, matrix(edges, len(nodes), by_row, by_column, diagonal), part.backend
        )
    near = edges.columns < len(local)
    far = edges.where(~near)
    near_scale, far_scale = (None, None) if by_column is None else np.split(by_column, [len(local)])
    return SpreadAggregation(
        halo,
        sender,
        matrix(edges.where(near), len(local), by_row, near_scale, diagonal),
        matrix(far._replace(columns=far.columns - len(local)), len(halo.incoming), by_row, far_scale),
        part.backend,
    )


def run_spread(layer: nn.Module, x: Tensor, aggregate: SpreadAggregation, wanted: Tensor | None = None) -> Tensor:
    """What `layer((x_src, x_dst), graph)` gives where one rank has all sources; with `wanted`, only those rows."""
    parts, count = LinearParts(layer), aggregate.rest.csr.num_rows

    def kept(rows: Tensor) -> Tensor:
        return rows if wanted is None else rows.index_select(0, wanted)

    x_dst = kept(x if count == len(x) else x[:count])
    total, own = aggregate(parts.messages(x), lambda: parts.own(x_dst))
    return parts.outputs(kept(total), own, x_dst)


def _scales(part: Part, settings: ModelSettings) -> tuple[Floats | None, Floats | None]:
    """By node: the factor of its row and of its column in the aggregation matrix."""
    if settings.type in ("gcn", "lightgcn"):
        degrees = part.gcn_degrees - float(settings.type == "lightgcn")  # which has no self loops
        if hidden := part.sampler.hidden:
            degrees[hidden.nodes] -= hidden.lost
        scale = _power(np.maximum(degrees, 0), -0.5)
        return scale, scale
    return (_power(part.sampler.in_degrees(), -1) if aggregation_of(settings) == "mean" else None), None


def _summed(part: Part, crossing: Crossing, chosen: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """The chosen ones of the edges that travel in sums, and their destinations, without any that are hidden."""
    if hidden := part.sampler.hidden:
        chosen = chosen & ~hidden.hides(crossing.summed_edges)
    return crossing.summed_edges[chosen], crossing.summed_targets[chosen]


def _power(values: NDArray[np.number], exponent: float) -> Floats:
    """0 where the value is."""
    return np.power(values, float(exponent), out=np.zeros(len(values)), where=values != 0)


def _sent_edges(
    part: Part, halo: Halo, crossing: Crossing, row_scale: Floats | None, column_scale: Floats | None
) -> _Edges:
    """A row for each outgoing item: one owned node, or this rank's terms of a remote node's aggregate."""
    whole = part.topology
    summed, targets = _summed(part, crossing, part.owns(whole.sources[crossing.summed_edges]))
    sources = whole.sources[summed]
    weights = np.ones(len(summed)) if whole.weights is None else whole.weights[summed].astype(np.float64)
    for scale, nodes in ((row_scale, targets), (column_scale, sources)):
        weights *= 1 if scale is None else scale[nodes]
    is_row = halo.outgoing < whole.num_nodes
    place_of = np.empty(whole.num_nodes, np.int32)
    place_of[halo.outgoing[~is_row] - whole.num_nodes] = np.flatnonzero(~is_row)
    rows = np.concatenate([np.flatnonzero(is_row), place_of[targets]])
    order = np.argsort(rows, kind="stable")
    return _Edges(
        np.searchsorted(rows[order], np.arange(len(is_row) + 1)),
        (np.concatenate([halo.outgoing[is_row], sources]) - part.start).astype(np.int32)[order],
        np.concatenate([np.ones(is_row.sum()), weights])[order] if len(summed) else None,
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Matrix, backend: str) -> Tensor:
        ctx.matrix, ctx.backend = matrix, backend
        # Detached, as a back end may return a view of its own buffer, which autograd would not let the caller add to.
        return select(backend, rows.device).spmm(matrix, rows.contiguous(), None).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return select(ctx.backend, gradient.device).spmm(ctx.matrix.transposed, gradient.contiguous(), None), None, None

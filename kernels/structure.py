"""What all views of a `Graph` share: the checked arrays and everything derived from them."""

from __future__ import annotations

import itertools
import math
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halograph.kernels import hashing, indexing
from halograph.kernels.csr import Cache, Csr, Matrix


@dataclass(frozen=True, eq=False)
class WholeGraph:
    """What a block knows of the graph that it was cut from. All three are float64."""

    degrees: Tensor
    """[num_src]: the weights of each source's in-edges from other nodes, plus its loop's weight."""
    loop_weights: Tensor | None = None
    """[num_dst]: the weight of each destination's self loop, which is 1 where it has none. None means all ones."""
    sampling_scale: Tensor | None = None
    """[num_dst]: in-degree over sampled in-degree. None means that no edge was left out."""

    def to(self, device: torch.device | str) -> WholeGraph:
        parts = (self.loop_weights, self.sampling_scale)
        return WholeGraph(self.degrees.to(device), *(None if part is None else part.to(device) for part in parts))


@dataclass(frozen=True, eq=False)
class GraphTypes:
    """The types of a graph's nodes and edges, each numbered from 0. The edges into a node may come in any order."""

    nodes: Tensor
    """int64[num_src]"""
    edges: Tensor
    """int64[num_edges], by edge id."""
    degrees: Tensor | None = None
    """[num_edges]: how many in-edges of each edge's type its destination has before sampling. None: those present."""

    def to(self, device: torch.device | str) -> GraphTypes:
        degrees = None if self.degrees is None else self.degrees.to(device)
        return GraphTypes(self.nodes.to(device), self.edges.to(device), degrees)


@dataclass(frozen=True, eq=False)
class GraphStructure:
    """An edge's id is its position in the caller's list. The loop that is added to node i has id `num_edges + i`.

    `loops` says which edges are meant: "given" for the caller's, "none" for those without self loops, and "one" for
    those with exactly one loop on each node that is both source and destination.
    """

    csr: Csr
    order: Tensor | None  # int64[num_edges]: the edge id in each slot; None where the two are equal
    num_loops: int
    keys: Tensor  # int64[max(num_src, num_dst)]
    weights: Tensor | None  # [num_edges], by edge id
    whole: WholeGraph | None
    edge_features: Tensor | None = None  # [num_edges, width], by edge id
    edge_keys: Tensor | None = None  # int64[num_edges], by edge id
    types: GraphTypes | None = None
    cache: Cache = field(default_factory=Cache, repr=False)

    def _replace_loops(self, loops: str, with_slots: bool) -> tuple[Csr, Tensor]:
        csr = self.csr
        added = min(csr.num_rows, csr.num_columns) if loops == "one" else 0
        offsets, columns, slots = indexing.replace_loops(
            csr.offsets, csr.columns, self.num_loops, added, with_slots=with_slots
        )
        return Csr(offsets, columns, csr.num_columns), slots

    def _is_given(self, loops: str) -> bool:
        return loops == "given" or (loops == "none" and self.num_loops == 0)

    def pattern(self, loops: str) -> Csr:
        if self._is_given(loops):
            return self.csr
        return self.cache.get(("pattern", loops), lambda: self._replace_loops(loops, with_slots=False)[0])

    def pattern_by_key(self) -> Csr:
        """The given edges with each row in key order, so that "first wins" is "smallest key wins"."""

        def build() -> Csr:
            columns = indexing.sort_rows(self.csr.offsets, self.csr.columns, self.keys)
            return self.csr if columns is self.csr.columns else Csr(self.csr.offsets, columns, self.csr.num_columns)

        return self.cache.get("by_key", build)

    def index(self, name: str, loops: str) -> Tensor:
        """An int64 array for the layers' per-edge work: one of the four methods below, by name, cached."""
        return self.cache.get((name, loops), lambda: getattr(self, f"_{name}")(loops))

    def _slot_edges(self, loops: str) -> Tensor:
        """The id of the edge in each slot of `pattern(loops)`."""
        count, device = self.csr.num_edges, self.keys.device
        if self._is_given(loops):
            return torch.arange(count, device=device) if self.order is None else self.order
        slots = self._replace_loops(loops, with_slots=True)[1]
        if self.order is None:
            return slots
        return torch.cat([self.order, torch.arange(count, count + self.csr.num_rows, device=device)])[slots]

    def _listed_edges(self, loops: str) -> Tensor:
        """The ids of the edges in rising order, which is the order in which PyG lists them."""
        present = torch.zeros(self.csr.num_edges + self.csr.num_rows, dtype=torch.bool, device=self.keys.device)
        return present.index_fill_(0, self.index("slot_edges", loops), True).nonzero().flatten()

    def _edge_index(self, loops: str) -> Tensor:
        """Sources and destinations of the listed edges."""
        csr = self.pattern(loops)
        by_id = self.keys.new_empty(2, self.csr.num_edges + self.csr.num_rows)
        by_id[:, self.index("slot_edges", loops)] = torch.stack([csr.columns.long(), csr.rows()])
        return by_id.index_select(1, self.index("listed_edges", loops))

    def _last_loops(self, loops: str) -> Tensor:
        """For each destination the id of its last self loop, or `num_edges` if it has none."""
        csr = self.pattern(loops)
        last = self.keys.new_full((csr.num_rows,), self.csr.num_edges)
        if self.num_loops == 0:
            return last
        slots = (csr.rows() == csr.columns).nonzero().flatten()
        ids = self.index("slot_edges", loops)[slots]
        return last.scatter_reduce(0, csr.columns[slots].long(), ids, "amax", include_self=False)

    def edge_words(self, ids: Tensor) -> Tensor | None:
        """What these edges' keys add to a dropout mask. An added loop has no key, and adds 0."""
        if self.edge_keys is None:
            return None
        return torch.nn.functional.pad(hashing.words_of_edges(self.edge_keys), (0, self.csr.num_rows))[ids]

    def slot_words(self, loops: str) -> Tensor | None:
        """The `edge_words` of each slot of `pattern(loops)`."""
        if self.edge_keys is None:
            return None
        return self.cache.get(("slot_words", loops), lambda: self.edge_words(self._slot_edges(loops)))

    def matrix(self, kind: str, loops: str, dtype: torch.dtype) -> Matrix:
        """The constant matrix of an aggregation.

        "sum" and "mean" ignore the graph's weights. "weighted" is the sum with them, and "gcn" and "gcn_improved"
        normalise that by the degrees at both ends. "gcn_light" does so too, and counts no added loop in a degree.
        On a block with `whole`, it needs a whole graph without self loops.
        """

        def build() -> Matrix:
            csr, *parts = self._gcn(kind, loops) if kind.startswith("gcn") else self._plain(kind, loops)
            return Matrix(csr, *(None if part is None else part.to(dtype).contiguous() for part in parts))

        return self.cache.get((kind, loops, dtype), build)

    def _slot_weights(self, loops: str) -> Tensor | None:
        if self.weights is None or (self.order is None and self._is_given(loops)):
            return self.weights
        return self.weights[self._slot_edges(loops)]

    def _plain(self, kind: str, loops: str) -> tuple[Csr, Tensor | None, Tensor | None]:
        csr = self.pattern(loops)
        if kind == "mean":
            return csr, None, 1 / csr.degrees().clamp(min=1).double()
        values = self._slot_weights(loops) if kind == "weighted" else None
        return csr, values, None if self.whole is None else self.whole.sampling_scale

    def _gcn(self, kind: str, loops: str) -> tuple[Csr, Tensor | None, Tensor, Tensor, Tensor | None]:
        """The added loops are the matrix's diagonal, so a graph without loops needs no second pattern."""
        others = "none" if loops == "one" else "given"
        csr, values = self.pattern(others), self._slot_weights(others)
        own: Tensor | float = 1.0 if loops == "one" else 0.0
        if self.whole is not None:
            degrees = (self.whole.degrees - 1).clamp(min=0) if kind == "gcn_light" else self.whole.degrees
            own = own if self.whole.loop_weights is None else self.whole.loop_weights
        else:
            degrees = self.keys.new_zeros(csr.num_columns, dtype=torch.float64)
            if values is None:
                degrees[: csr.num_rows] = csr.degrees()
            else:
                degrees.index_add_(0, csr.rows(), values.double())
            if loops == "one" and self.weights is not None:
                fill = 2.0 if kind == "gcn_improved" else 1.0
                own = torch.nn.functional.pad(self.weights.double(), (0, 1), value=fill)[self._last_loops("given")]
                degrees += torch.nn.functional.pad(own, (0, csr.num_columns - csr.num_rows), value=fill)
            else:
                degrees += own
        scale = inverse_root(degrees)
        row_scale = scale[: csr.num_rows]
        diagonal = own * row_scale.square() if loops == "one" else None
        if self.whole is not None and self.whole.sampling_scale is not None:
            row_scale = row_scale * self.whole.sampling_scale
        return csr, values, row_scale, scale, diagonal


def inverse_root(degrees: Tensor) -> Tensor:
    """degrees ** -0.5, with value and gradient 0 at a degree of 0."""
    if not degrees.requires_grad:
        return degrees.rsqrt().nan_to_num_(nan=math.nan, posinf=0, neginf=0)
    isolated = degrees == 0
    return degrees.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)


# An operator's arguments must be tensors and numbers, so a structure travels as a tensor that holds a serial number.
# The table owns nothing: the handle's storage keeps the structure alive, even if only a compiled backward pass has it.
_LIVE: weakref.WeakValueDictionary[int, GraphStructure] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()


def handle_of(structure: GraphStructure) -> Tensor:
    serial = next(_SERIALS)
    _LIVE[serial] = structure
    with torch.inference_mode(False):
        handle = torch.tensor([serial], device="cpu")
    handle.untyped_storage().structure = structure  # type: ignore[attr-defined]
    return handle


def structure_of(handle: Tensor) -> GraphStructure:
    structure = _LIVE.get(int(handle))
    if structure is None:
        raise RuntimeError("the Graph of this operator has been freed: keep it until the backward pass has run")
    return structure

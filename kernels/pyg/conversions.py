"""Converts a tensor of edges once, for all layers and calls, for as long as it lives and holds the same numbers.

The numbers are compared with a copy at every call. torch's version counter would be cheaper, but it misses writes
through `.data` or NumPy, and a tensor made in inference mode has none.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halograph.kernels import checks, indexing, ops
from halograph.kernels.graph import Graph
from halograph.kernels.nn import adjacency
from halograph.kernels.structure import GraphStructure, handle_of, structure_of
from halograph.kernels.tensors import plain

Value = TypeVar("Value")

_KEPT_FORMS = 6  # of one tensor: more than any mix of layers needs, unless the number of nodes keeps changing
_SERIALS = itertools.count()


class _Snapshot:
    """A tensor's numbers at one time, and what has been built from them. It must not keep the tensor alive."""

    def __init__(self, arrays: Sequence[Tensor]) -> None:
        self.serial = next(_SERIALS)
        self.copies = [array.detach().clone() for array in arrays]
        self.built: dict[Hashable, tuple[list[int], Any]] = {}

    def holds(self, arrays: Sequence[Tensor]) -> bool:
        return all(
            (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and indexing.same(old, new)
            for old, new in zip(self.copies, arrays, strict=True)
        )


_SNAPSHOTS = WeakIdKeyDictionary()


def _snapshot(tensor: Tensor) -> _Snapshot:
    parts = adjacency.index_arrays(tensor) if adjacency.is_sparse(tensor) else [tensor]
    arrays, snapshot = [plain("the edges", part) for part in parts], _SNAPSHOTS.get(tensor)
    if snapshot is None or not snapshot.holds(arrays):
        snapshot = _SNAPSHOTS[tensor] = _Snapshot(arrays)
    return snapshot


def _remembered(tensors: Sequence[Tensor], form: Hashable, build: Callable[[], Value]) -> Value:
    """What `build` makes of `tensors`, kept with the first of them."""
    first, *others = (_snapshot(tensor) for tensor in tensors)
    serials, found = [other.serial for other in others], first.built.get(form)
    if found is None or found[0] != serials:
        if len(first.built) >= _KEPT_FORMS:
            first.built.clear()
        found = first.built[form] = serials, build()
    return found[1]


def _ends(edge_index: Tensor, num_src: int, num_dst: int) -> tuple[Tensor, Tensor]:
    edge_index = checks.index_tensor("edge_index", edge_index).long()
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must have shape [2, num_edges], not {list(edge_index.shape)}")
    checks.in_range("edge_index[0]", edge_index[0], num_src, "source")
    checks.in_range("edge_index[1]", edge_index[1], num_dst, "destination")
    return edge_index[0], edge_index[1]


def _joining(sources: Tensor, destinations: Tensor, num_src: int, num_dst: int) -> Graph:
    return Graph.from_edge_index(torch.stack([sources, destinations]), (num_src, num_dst))


def _build(edge_index: Tensor, num_src: int, num_dst: int, form: str) -> Graph:
    if form == "nodes":
        return Graph.from_edge_index(edge_index, (num_src, num_dst))
    sources, destinations = _ends(edge_index, num_src, num_dst)
    edges = torch.arange(len(sources), device=sources.device)
    if form == "to edges":
        return _joining(sources, edges, num_src, len(edges))
    return _joining(edges, destinations, len(edges), num_dst)


def _untraced(edge_index: Tensor, num_src: int, num_dst: int, form: str) -> Graph:
    return _remembered([edge_index], (form, num_src, num_dst), lambda: _build(edge_index, num_src, num_dst, form))


ops.register(
    "graph_of(Tensor edge_index, SymInt num_src, SymInt num_dst, str form) -> Tensor",
    lambda *arguments: handle_of(_untraced(*arguments)._structure),
    lambda *_: torch.empty(1, dtype=torch.int64, device="cpu"),
    tags=(torch.Tag.cudagraph_unsafe,),
)


class _TracedGraph(Graph):
    """A graph that a compiled program will convert as it runs. While it is traced, only its sizes are known."""

    def __init__(self, handle: Tensor, sizes: tuple[int, int], edge_index: Tensor) -> None:
        self._handle, self._backend, self._stream = handle, "native", None
        self._sizes, self._edge_index = sizes, edge_index

    @property
    def _structure(self) -> GraphStructure:  # type: ignore[override]
        """For the parts of a layer that run eagerly after a graph break."""
        return structure_of(self._handle)

    @property
    def num_src(self) -> int:
        return self._sizes[0]

    @property
    def num_dst(self) -> int:
        return self._sizes[1]

    @property
    def num_edges(self) -> int:
        return self._edge_index.shape[1]

    @property
    def device(self) -> torch.device:
        return self._edge_index.device

    @property
    def weights(self) -> None:
        return None

    @property
    def whole(self) -> None:
        return None

    @property
    def _is_in_slot_order(self) -> bool:
        return False


def graph_of(edges: Tensor, num_src: int, num_dst: int, form: str = "nodes") -> Graph:
    """The graph of an edge_index or of a sparse matrix.

    An edge_index has two more forms, in which each edge is a node: "to edges" from the sources, and "from edges" to
    the destinations.
    """
    if adjacency.is_sparse(edges):
        return _remembered([edges], edges.shape, lambda: adjacency.graph_of(edges))
    if not torch.compiler.is_compiling():
        return _untraced(edges, num_src, num_dst, form)
    edge_index = checks.index_tensor("edge_index", edges if type(edges) is Tensor else edges.as_tensor())  # type: ignore[attr-defined]
    count = edge_index.shape[1]
    sizes = (count if form == "from edges" else num_src, count if form == "to edges" else num_dst)
    return _TracedGraph(torch.ops.halograph.graph_of(edge_index, num_src, num_dst, form), sizes, edge_index)


def weighted_graph_of(edge_index: Tensor, weights: Tensor, num_nodes: int) -> Graph:
    """With constant weights, which are then put in the kernels' order only once."""
    return _remembered(
        [edge_index, weights],
        ("weighted", num_nodes),
        lambda: Graph.from_edge_index(edge_index, num_nodes, weights=weights),
    )


class Relations(NamedTuple):
    """A slot is a relation and a destination that have an edge. Slots are in order of relation."""

    to_slots: Graph
    from_slots: Graph  # to their destinations
    counts: list[int]  # of each relation's slots


def relations_of(
    edge_index: Tensor, edge_type: Tensor, sizes: tuple[int, int], num_relations: int, *, sources_apart: bool
) -> Relations:
    """With `sources_apart`, source j of relation r is row `r * num_src + j` of what is aggregated."""
    num_src, num_dst = sizes

    def build() -> Relations:
        sources, destinations = _ends(edge_index, num_src, num_dst)
        types = checks.index_tensor("edge_type", edge_type).long()
        checks.on_device("edge_type", types, sources.device)
        if types.shape != sources.shape or bool(((types < 0) | (types >= num_relations)).any()):
            raise ValueError(f"edge_type must hold a number below {num_relations} for each edge")
        slots, slot_of_edge = torch.unique(types * num_dst + destinations, return_inverse=True)
        rows, count = (types * num_src + sources, num_relations * num_src) if sources_apart else (sources, num_src)
        return Relations(
            _joining(rows, slot_of_edge, count, len(slots)),
            _joining(torch.arange(len(slots), device=slots.device), slots % num_dst, len(slots), num_dst),
            torch.bincount(slots // num_dst, minlength=num_relations).tolist(),
        )

    return _remembered([edge_index, edge_type], ("relations", sizes, num_relations, sources_apart), build)

"""What the layers for typed graphs derive from a graph. It is kept in the graph's cache, and knows of no layer."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from halograph.kernels import indexing
from halograph.kernels.csr import Cache, Csr
from halograph.kernels.grouped import Groups
from halograph.kernels.structure import GraphStructure, GraphTypes


@dataclass(frozen=True, eq=False)
class Runs:
    """A run is all the edges of one type into one destination. They are listed by type, and within it by destination.

    After them, each destination's own row is a run too, listed by node type. So each of `groups` has one matrix:
    first come those of `edge_types`, and then those of `node_types`.
    """

    of_sources: GraphStructure  # from the graph's sources to the runs
    of_edges: GraphStructure | None  # from the ids of its edges to the runs, if they have features
    to_destinations: GraphStructure
    groups: Groups
    edge_types: Tensor  # int64: those that occur, in rising order
    node_types: Tensor  # int64: those that occur among the destinations
    degrees: Tensor  # float64[runs]: the edges of each before sampling, and 0 for an own row
    is_own: Tensor  # float64[runs]: 1 for an own row
    sampling_scale: Tensor | None  # float64[runs]: edges before sampling over edges present


@dataclass(frozen=True, eq=False)
class Looped:
    """The graph with a loop added at the end of each row. Its own loops stay, as they have types and features."""

    structure: GraphStructure  # its edge ids are its slots
    from_types: GraphStructure  # to each slot from its type: 0 for an added loop, and otherwise the edge's plus 1
    slot_edges: Tensor  # int64[slots]: the graph's edge id, or its number of edges for an added loop
    cache: Cache = field(default_factory=Cache, repr=False)

    def by_type(self) -> SlotsByType:
        def build() -> SlotsByType:
            slots, present, sizes = _sorted_by_type(self.from_types.csr.columns.long())
            places = torch.empty_like(slots).index_copy_(0, slots, torch.arange(len(slots), device=slots.device))
            return SlotsByType(Groups(sizes), present, self.slot_edges[slots], places)

        return self.cache.get("by type", build)


@dataclass(frozen=True, eq=False)
class SlotsByType:
    """The slots of a `Looped` graph, sorted by type."""

    groups: Groups
    types: Tensor  # int64[groups]: their types, numbered as in `from_types`
    edges: Tensor  # int64[slots]: the `slot_edges` in this order
    places: Tensor  # int64[slots]: where each slot is in this order


def types_of(structure: GraphStructure) -> GraphTypes:
    if structure.types is None:
        raise ValueError("this layer needs a graph with types: build the Graph with types=GraphTypes(nodes, edges)")
    return structure.types


def _type_count(types: Tensor) -> int:
    return int(types.max()) + 1 if len(types) else 0


def _sorted_by_type(types: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """The stable order, the types that occur, and how often each does."""
    offsets, _, order = indexing.compress(types, torch.zeros_like(types), _type_count(types))
    sizes = offsets.diff()
    present = sizes.nonzero().flatten()
    return order, present, tuple(sizes[present].tolist())


def _bare(offsets: Tensor, columns: Tensor, num_columns: int, keys: Tensor) -> GraphStructure:
    """Its rows are not its first columns, so it has no loops. Only min and max read the `keys`, of the columns."""
    return GraphStructure(Csr(offsets, columns.int(), num_columns), None, 0, keys, None, None)


def _slot_types(structure: GraphStructure) -> Tensor:
    edges = types_of(structure).edges
    return edges if structure.order is None else edges[structure.order]


def _runs(structure: GraphStructure) -> Runs:
    csr, types, keys = structure.csr, types_of(structure), structure.keys
    num_edges, num_dst = csr.num_edges, csr.num_rows
    # The slots are in the order of their destinations, which a stable sort keeps within each type.
    slots, edge_types, edge_counts = _sorted_by_type(_slot_types(structure))
    own, node_types, own_counts = _sorted_by_type(types.nodes[:num_dst])
    destinations = csr.rows().index_select(0, slots)
    type_bounds = keys.new_tensor([0, *edge_counts]).cumsum(0)
    is_first = torch.ones_like(destinations, dtype=torch.bool)
    is_first[1:] = destinations[1:] != destinations[:-1]
    starts = is_first.index_fill_(0, type_bounds[:-1], True).nonzero().flatten()
    run_counts = torch.searchsorted(starts, type_bounds).diff().tolist()

    offsets = torch.cat([starts, torch.arange(num_edges, num_edges + num_dst + 1, device=keys.device)])
    sources = torch.cat([csr.columns.index_select(0, slots), own.int()])
    targets = torch.cat([destinations[starts], own])
    numbers = torch.arange(len(targets), device=keys.device)
    back_offsets, back_columns, _ = indexing.compress(targets, numbers, num_dst)
    ids = slots if structure.order is None else structure.order[slots]
    present = offsets[: len(starts) + 1].diff().double()
    degrees = present if types.degrees is None else types.degrees[ids[starts]].double()
    pad = torch.nn.functional.pad
    return Runs(
        _bare(offsets, sources, csr.num_columns, keys),
        None if structure.edge_features is None else _bare(offsets.clamp(max=num_edges), ids, num_edges, keys),
        _bare(back_offsets, back_columns, len(targets), keys),
        Groups((*run_counts, *own_counts)),
        edge_types,
        node_types,
        pad(degrees, (0, num_dst)),
        (numbers >= len(starts)).double(),
        None if types.degrees is None else pad(degrees / present, (0, num_dst), value=1.0),
    )


def _looped(structure: GraphStructure) -> Looped:
    csr, keys, types = structure.csr, structure.keys, _slot_types(structure)
    loops, slots = torch.arange(csr.num_rows, device=keys.device), torch.arange(csr.num_edges, device=keys.device)
    offsets = csr.offsets + torch.arange(csr.num_rows + 1, device=keys.device)
    places, ids = slots + csr.rows(), slots if structure.order is None else structure.order

    def with_loops(by_slot: Tensor, of_loops: Tensor) -> Tensor:
        out = by_slot.new_empty(csr.num_edges + csr.num_rows).index_copy_(0, places, by_slot)
        return out.index_copy_(0, offsets[1:] - 1, of_loops.to(out.dtype))

    zeros = torch.zeros_like(loops)
    pattern = Csr(offsets, with_loops(csr.columns, loops), csr.num_columns)
    edge_keys = None if structure.edge_keys is None else with_loops(structure.edge_keys[ids], zeros)
    looped = GraphStructure(pattern, None, structure.num_loops + csr.num_rows, keys, None, None, None, edge_keys)
    one_each = torch.arange(pattern.num_edges + 1, device=keys.device)
    from_types = _bare(one_each, with_loops(types + 1, zeros), _type_count(types) + 1, keys)
    return Looped(looped, from_types, with_loops(ids, zeros + csr.num_edges))


def runs_of(structure: GraphStructure) -> Runs:
    return structure.cache.get("runs", lambda: _runs(structure))


def looped_of(structure: GraphStructure) -> Looped:
    return structure.cache.get("looped", lambda: _looped(structure))


def type_counts(structure: GraphStructure) -> tuple[int, int]:
    """The fewest node types and edge types that a layer must know."""
    types = types_of(structure)
    return structure.cache.get("type counts", lambda: (_type_count(types.nodes), _type_count(types.edges)))

"""A sampled rank's feature rows in a typed graph: a `FeatureStore` for each node type, at that type's width."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.type_index import TypeIndex
from halograph.trainer.distributed.typed_table import RowsByType, TypedTable, rows_in
from halograph.trainer.sampled.cache.store import FeatureStore


class TypedStore(TypedTable):
    """The methods are those of `FeatureStore`. Fetched rows come flat, type after type, and so do the cache's slots."""

    def __init__(self, part: Part, index: TypeIndex, stores: Sequence[FeatureStore]) -> None:
        super().__init__(part, index, stores)
        self._stores = stores
        self._first_slots = np.cumsum([0, *(store.capacity for store in stores)])
        self.served = [store.served for store in stores]

    def take(
        self, nodes: NDArray[np.int32], remote: NDArray[np.intp], missed: NDArray[np.intp], rows: Tensor
    ) -> RowsByType:
        index = self.index
        by_type, remote_by_type = index.split(nodes), index.split(nodes[remote])
        missed_by_type = index.split(nodes[remote[missed]])
        among_nodes, among_remote = _places_within(by_type), _places_within(remote_by_type)
        arrived, taken = rows_in(rows, missed_by_type, self.widths), []
        for kind, store in enumerate(self._stores):
            far, lacking = among_nodes[remote[remote_by_type[kind]]], among_remote[missed[missed_by_type[kind]]]
            taken.append(store.take(index.numbers[nodes[by_type[kind]]], far, lacking, arrived[kind]))
        return self._placed(taken, by_type)

    def keep(
        self,
        fetched: NDArray[np.int32],
        slots: NDArray[np.intp],
        places: NDArray[np.intp],
        rows: Tensor,
        staged: Tensor,
    ) -> None:
        if not len(places):
            return
        index = self.index
        by_type = index.split(fetched)
        within = _places_within(by_type)
        on_device, on_host = (rows_in(flat, by_type, self.widths) for flat in (rows, staged))
        for kind, kept in enumerate(index.split(fetched[places])):
            numbers, own_slots = index.numbers[fetched[by_type[kind]]], slots[kept] - self._first_slots[kind]
            self._stores[kind].keep(numbers, own_slots, within[places[kept]], on_device[kind], on_host[kind])


def _places_within(by_type: Sequence[NDArray[np.intp]]) -> NDArray[np.intp]:
    """For each of the entries that were split by type, its place among those of its type."""
    within = np.empty(sum(map(len, by_type)), np.intp)
    for places in by_type:
        within[places] = np.arange(len(places))
    return within

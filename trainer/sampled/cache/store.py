"""A sampled rank's feature rows, its own and the cached ones, in two tiers: on the device and in host memory.

    a CPU, or a lone GPU that has room    device: owned rows, cache      host: cache
    any other GPU                         device: hottest owned, cache   host: owned rows, cache
    a CPU that is short of memory         device: cache                  a mapped file: owned rows

In the second case other ranks are served from the host, so that a fetch never waits for this GPU.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.storage.cache_plan import RankCache
from halograph.trainer.device import HOST
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.distributed.type_index import Ownership
from halograph.trainer.features.formats import RowFormat
from halograph.trainer.features.tables import maps_rows


class FeatureStore(RowTable):
    """Exact inference reads it as any table. Training steps bring the rows that it lacks, and say which ones stay."""

    def __init__(
        self,
        part: Part,
        load: Callable[[int, torch.device], Tensor],
        plan: RankCache,
        hottest: NDArray[np.int32],
        row_format: RowFormat,
        ownership: Ownership | None = None,
    ) -> None:
        """`load(spare rows, device)` gives the owned rows and room after them. `hottest` of them go on the device."""
        host_rows = plan.rows - plan.device_rows
        stays_off_device = part.spills or (maps_rows(part) and plan.device_rows > 0)
        if stays_off_device or (is_gpu(part.device) and part.transport.size > 1):
            super().__init__(part, load(host_rows, HOST), None, ownership, row_format)
            self._on_host = self._held
            self.served, mine = self.owned, self._ownership.mine
            self._on_device = self._copy_to_device(hottest - mine.start, plan.device_rows)
            self._slot_of[mine] += len(self._on_device)
            self._slot_of[hottest] = np.arange(len(hottest))
            self.owned = self.served if stays_off_device else self._on_device[: len(hottest)]
        else:
            super().__init__(part, load(plan.device_rows, part.device), None, ownership, row_format)
            self.served = self.owned
            self._on_host = self._on_host.new_empty((host_rows, self.width))
        self.capacity, self._device_rows = plan.rows, plan.device_rows
        self._rows = np.full(plan.rows, -1, np.int32)  # by the cache's slot; the host's follow the device's
        self._rounded = np.repeat(plan.rounded, np.diff(self._ownership.bounds)) if any(plan.rounded) else None
        self._hits, self._misses = np.zeros((2, part.transport.size), np.int64)
        self._host_hits = 0

    def take(
        self, nodes: NDArray[np.int32], remote: NDArray[np.intp], missed: NDArray[np.intp], rows: Tensor
    ) -> Tensor:
        """The rows of `nodes`. `remote` places others' nodes, by ascending id; `rows` are of those missed."""
        slots = self._slot_of[nodes]
        misses = np.array(self._ownership.count_by_owner(nodes[remote[missed]]))
        self._misses += misses
        self._hits += self._ownership.count_by_owner(nodes[remote]) - misses
        self._host_hits += int(np.count_nonzero(slots[remote] >= len(self._on_device)))
        return self.assemble(slots, remote[missed], rows)

    def keep(
        self,
        fetched: NDArray[np.int32],
        slots: NDArray[np.intp],
        places: NDArray[np.intp],
        rows: Tensor,
        staged: Tensor,
    ) -> None:
        """Put `rows[places]` in these slots of the cache. `rows` are those of `fetched`, and `staged` a host copy."""
        nodes, leaving = fetched[places], self._rows[slots]
        self._slot_of[leaving[leaving >= 0]] = -1
        self._rows[slots] = nodes
        # The cache's slots are the last of each tier.
        near, tensor = slots < self._device_rows, self._part.tensor
        in_tier = slots + np.where(near, len(self._on_device) - self._device_rows, len(self._on_host) - len(self._rows))
        self._slot_of[nodes] = np.where(near, in_tier, len(self._on_device) + in_tier)
        if near.any():
            self._on_device.index_copy_(0, tensor(in_tier[near]), rows.index_select(0, tensor(places[near])))
        if not near.all():
            kept = staged.index_select(0, torch.from_numpy(places[~near]))
            self._on_host.index_copy_(0, torch.from_numpy(in_tier[~near]), kept)

    def tally(self) -> dict[str, NDArray[np.int64]]:
        counts = {
            "hits": self._hits.copy(),
            "misses": self._misses.copy(),
            "host_hits": np.array([self._host_hits]),
            "rows": np.array(self._ownership.count_by_owner(np.sort(self._rows))),
        }
        self._hits[:] = self._misses[:] = self._host_hits = 0
        return counts

    def _copy_to_device(self, offsets: NDArray[np.int32], spare_rows: int) -> Tensor:
        table = self._on_device.new_empty((len(offsets) + spare_rows, self.width))
        for rows in self._part.chunks(len(offsets), self.row_bytes):
            table[rows].copy_(self.owned.index_select(0, torch.from_numpy(offsets[rows])))
        return table

    def exact_slots(self, nodes: NDArray[np.int32]) -> NDArray[np.int32]:
        slots = self._slot_of[nodes]
        return slots if self._rounded is None else np.where(self._rounded[nodes], -1, slots)

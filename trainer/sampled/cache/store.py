"""The cached feature rows themselves, in two tiers: on the device behind the owned rows, and in pinned host memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.cache_plan import RankCache
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable


class FeatureStore(RowTable):
    """Exact inference reads it as any table. Training steps bring the rows that it lacks, and say which ones stay."""

    def __init__(self, part: Part, held: Tensor, plan: RankCache) -> None:
        """`held` is the owned rows, then room for the device's tier."""
        super().__init__(part, held)
        self.owned = held[: len(part.owned)]
        self._rows = np.full(plan.rows, -1, np.int32)  # by slot; the host's follow the device's
        self._host = torch.empty((plan.rows - plan.device_rows, self.width), dtype=held.dtype, pin_memory=held.is_cuda)
        self._rounded = np.repeat(plan.rounded, np.diff(part.bounds)) if any(plan.rounded) else None
        self._hits, self._misses = np.zeros((2, part.transport.size), np.int64)
        self._host_hits = 0

    def take(
        self, nodes: NDArray[np.int32], remote: NDArray[np.intp], missed: NDArray[np.intp], rows: Tensor
    ) -> Tensor:
        """The rows of `nodes`. `remote` places others' nodes, by ascending id; `rows` are of those missed."""
        slots = self._slot_of[nodes]
        misses = np.array(self._part.count_by_owner(nodes[remote[missed]]))
        self._misses += misses
        self._hits += self._part.count_by_owner(nodes[remote]) - misses
        self._host_hits += int(np.count_nonzero(slots >= len(self._held)))
        return self._assemble(slots, remote[missed], rows)

    def keep(self, nodes: NDArray[np.int32], slots: NDArray[np.intp], rows: Tensor, places: NDArray[np.intp]) -> None:
        """Put `rows[places]`, which are those of `nodes`, in these slots."""
        leaving, first = self._rows[slots], len(self.owned)
        self._slot_of[leaving[leaving >= 0]] = -1
        self._rows[slots], self._slot_of[nodes] = nodes, first + slots
        near = first + slots < len(self._held)
        for tier, chosen, shift in ((self._held, near, first), (self._host, ~near, first - len(self._held))):
            if chosen.any():
                kept = rows.index_select(0, torch.from_numpy(places[chosen])).to(tier.device)
                tier.index_copy_(0, torch.from_numpy(slots[chosen] + shift).to(tier.device), kept)

    def tally(self) -> dict[str, NDArray[np.int64]]:
        counts = {
            "hits": self._hits.copy(),
            "misses": self._misses.copy(),
            "host_hits": np.array([self._host_hits]),
            "rows": np.array(self._part.count_by_owner(np.sort(self._rows))),
        }
        self._hits[:] = self._misses[:] = self._host_hits = 0
        return counts

    def _exact_slots(self, nodes: NDArray[np.int32]) -> NDArray[np.int32]:
        slots = self._slot_of[nodes]
        return slots if self._rounded is None else np.where(self._rounded[nodes], -1, slots)

    def _assemble(self, slots: NDArray[np.int32], absent: NDArray[np.intp], received: Tensor) -> Tensor:
        far = np.flatnonzero(slots >= len(self._held))
        rows = super()._assemble(np.where(slots < len(self._held), slots, -1), absent, received)
        if len(far):
            staged = torch.empty((len(far), self.width), dtype=rows.dtype, pin_memory=rows.is_cuda)
            torch.index_select(self._host, 0, torch.from_numpy(slots[far] - len(self._held)), out=staged)
            rows.index_copy_(0, self._part.tensor(far), staged.to(rows.device, non_blocking=True))
        return rows

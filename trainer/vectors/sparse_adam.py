"""Adam for the vectors that a step has read. The others, and their moments, stay as they are."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.optim.adam import adam

from halograph.storage.vectors import ROWS_AT_ONCE, KeyIndex
from halograph.trainer.adam import ADAM_DEFAULTS
from halograph.trainer.distributed.part import Part
from halograph.trainer.vectors.table import NodeVectors


class SparseAdam:
    """Which rows a step reads depends on no partition, and so neither does their update."""

    def __init__(self, vectors: NodeVectors, part: Part) -> None:
        self._vectors, self._part = vectors, part
        self._first, self._second = torch.zeros_like(vectors.values), torch.zeros_like(vectors.values)
        self._steps = torch.zeros((), device=part.device)
        self._best, self._best_learned = vectors.values, vectors.learned  # not copied until an epoch is kept

    @torch.no_grad()
    def update(self, rate: float, loss_scale: Tensor | None) -> None:
        assert self._vectors.read is not None
        (lookup, rows), self._vectors.read = self._vectors.read, None
        gradient = torch.zeros_like(rows) if rows.grad is None else rows.grad.contiguous()
        if loss_scale is not None:  # an entry that overflowed float16 is passed over
            gradient = (gradient / loss_scale).nan_to_num_(0, 0, 0)
        tables = self._vectors.values, self._first, self._second
        index = lookup.index
        taken = tables if index is None else (rows.detach(), *(table.index_select(0, index) for table in tables[1:]))
        values, first, second = taken
        adam([values], [gradient], [first], [second], [], [self._steps], lr=rate, weight_decay=0.0, **ADAM_DEFAULTS)
        if index is not None:
            for table, changed in zip(tables, taken, strict=True):
                table.index_copy_(0, index, changed)

    def end_epoch(self) -> None:
        self._vectors.learned |= (self._second.amax(1) > 0).cpu().numpy()

    def keep_as_best(self) -> None:
        values = self._vectors.values
        self._best = values.clone() if self._best is values else self._best.copy_(values)
        self._best_learned = self._vectors.learned.copy()

    def return_to_best(self) -> None:
        self._vectors.values, self._vectors.learned = self._best, self._best_learned

    def save(self, path: Path) -> None:
        """This rank's shard of a checkpoint."""
        tensors = {name: table.cpu() for name, table in self._tables().items()}
        tensors |= {"keys": torch.from_numpy(self._vectors.keys.copy()), "steps": self._steps.cpu()}
        safetensors.torch.save_file(tensors, path)

    def restore(self, shards: Iterable[Path]) -> None:
        """From the shards of any number of ranks."""
        self.keep_as_best()
        index, tables = KeyIndex(self._vectors.keys), self._tables()
        for path in shards:
            with safetensors.safe_open(path, "pt") as stored:
                self._steps.copy_(stored.get_tensor("steps"))
                keys = stored.get_tensor("keys").numpy()
                for start in range(0, len(keys), ROWS_AT_ONCE):
                    stop = min(start + ROWS_AT_ONCE, len(keys))
                    found, places = (torch.from_numpy(np.asarray(x)) for x in index.match(keys[start:stop]))
                    for name, table in tables.items() if len(found) else ():
                        rows = stored.get_slice(name)[start:stop][found]
                        table.index_copy_(0, places.to(table.device), rows.to(table.device))

    def _tables(self) -> dict[str, Tensor]:
        """Each has a row for each owned vector, and shares its memory with what it names."""
        return {
            "values": self._vectors.values,
            "learned": torch.from_numpy(self._vectors.learned),
            "first": self._first,
            "second": self._second,
            "best": self._best,
            "best_learned": torch.from_numpy(self._best_learned),
        }

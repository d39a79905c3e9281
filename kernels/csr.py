"""Sparse matrices in compressed rows: what a back end sees of a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from halograph.kernels import indexing

Value = TypeVar("Value")


class Cache:
    """Structures derived from the owner, built on first use and freed with it."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """The value under `key`. A value that refers to the owner would keep both until a garbage collection."""
        if key not in self._values:
            # What is first built during inference must still be usable in training.
            with torch.inference_mode(False), torch.no_grad():
                self._values[key] = build()
        return self._values[key]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def discard(self, *keys: Hashable) -> None:
        for key in keys:
            self._values.pop(key, None)


@dataclass(frozen=True, eq=False)
class Csr:
    """A checked sparsity pattern. In a graph's own pattern, rows are destinations and columns are sources.

    A position in `columns` is a slot. Back ends get and give all per-edge tensors in slot order.
    A row may hold a column twice, and is not sorted.
    """

    offsets: Tensor  # int64[num_rows + 1]
    columns: Tensor  # int32[num_edges]
    num_columns: int
    cache: Cache = field(default_factory=Cache, repr=False, kw_only=True)

    @property
    def num_rows(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.columns.shape[0]

    def degrees(self) -> Tensor:
        """int64[num_rows]: the length of each row."""
        return self.offsets.diff()

    def rows(self) -> Tensor:
        """int64[num_edges]: the row of each slot. Not kept, as it is twice the size of the pattern."""
        return indexing.slot_rows(self.offsets, self.num_edges)

    @property
    def transposed(self) -> Csr:
        """The same edges by column. Each of its rows lists them in this pattern's slot order."""

        def build() -> Csr:
            offsets, columns, _ = indexing.transpose(self.offsets, self.columns, self.num_columns, with_slots=False)
            return Csr(offsets, columns, self.num_rows)

        return self.cache.get("transposed", build)

    @property
    def transposed_slots(self) -> Tensor:
        """int64[num_edges]: for each slot of `transposed`, the slot of the same edge here."""

        def build() -> Tensor:
            offsets, columns, slots = indexing.transpose(self.offsets, self.columns, self.num_columns, with_slots=True)
            self.cache.get("transposed", lambda: Csr(offsets, columns, self.num_rows))
            return slots

        return self.cache.get("transposed_slots", build)


@dataclass(frozen=True, eq=False)
class Matrix:
    """diag(row_scale) @ A @ diag(column_scale) + diag(diagonal), where A has `values` on the pattern `csr`.

    A missing factor is all ones, and a missing diagonal is zero. All are contiguous, in the accumulation dtype.
    """

    csr: Csr
    values: Tensor | None = None  # [num_edges]
    row_scale: Tensor | None = None  # [num_rows]
    column_scale: Tensor | None = None  # [num_columns]
    diagonal: Tensor | None = None  # [min(num_rows, num_columns)]
    cache: Cache = field(default_factory=Cache, repr=False, kw_only=True)

    @property
    def transposed(self) -> Matrix:
        def build() -> Matrix:
            values = None if self.values is None else self.values.index_select(0, self.csr.transposed_slots)
            return Matrix(self.csr.transposed, values, self.column_scale, self.row_scale, self.diagonal)

        return self.cache.get("transposed", build)

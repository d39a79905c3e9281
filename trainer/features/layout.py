"""The exact compact form of a node table's coded features. Every row takes the same number of bytes:

divisor   4 bytes, if `data.normalize` is `row`: what all the values below are yet to be divided by
reals     4 bytes for each column of many values
codes     1 byte for each column of few values: a place in that column's palette
flags     1 bit for each column of two values
steps     the columns that are mostly zero, as categories and terms are. Each byte is the distance to the next
          one that is set; `SKIP` moves on without one, and 0 pads the row
values    of those that are set: 4 bytes each, or a code, or nothing where each column has only one
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.model import ModelCard
from halograph.storage.settings.job import ATTENTION_TYPES
from halograph.trainer.cost.workload import CompactRow, aggregation_of

REAL, CODE, FLAG, LISTED = range(4)  # the kinds of column, as in csrc/packing.cpp
SKIP = 255
ONE = np.float32(1).view(np.uint32)
MOST_NONZERO = 0.2  # of the values, for sparse rows, which must also pay for being unpacked
# A sparse product takes as long as a dense one of this many columns, and this many more for each nonzero value.
ROW_COLUMNS, ENTRY_COLUMNS = 30, 3
# As shares of the dense product's time: a pass over the weights, and the most that bits and sparse rows take.
WEIGHTS_SHARE, BITS_SHARE, SPARSE_SHARE = 0.02, 0.45, 0.9

Form = Literal["sparse", "bits", "dense"]


@dataclass(frozen=True, eq=False)
class Layout:
    kinds: NDArray[np.uint8]  # by column
    starts: NDArray[np.int32]  # [width + 1]: of each column's values in `palette`
    palette: NDArray[np.uint32]  # float32 values as their bits, ascending within a column
    divides: bool
    steps: int  # the most that a row has
    entries: int  # the most listed columns that a row has set
    value_bytes: int  # of each of those
    nonzero_share: float  # of all values

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.asarray(getattr(self, name)) for name in self.__dataclass_fields__}

    @classmethod
    def from_arrays(cls, stored: dict[str, NDArray[Any]]) -> Self:
        values: dict[str, Any] = {name: array if array.ndim else array.item() for name, array in stored.items()}
        return cls(**values)

    def columns(self, kind: int) -> NDArray[np.intp]:
        return np.flatnonzero(self.kinds == kind)

    @cached_property
    def part_bytes(self) -> tuple[int, ...]:
        """Of a row's six parts, in their order."""
        reals, codes, flags = (len(self.columns(kind)) for kind in (REAL, CODE, FLAG))
        return 4 * self.divides, 4 * reals, codes, -(-flags // 8), self.steps, self.entries * self.value_bytes

    @property
    def row_bytes(self) -> int:
        return sum(self.part_bytes)

    @cached_property
    def is_binary(self) -> bool:
        """Whether every value is 0 or 1, before it is divided."""
        return bool((np.diff(self.starts) == 2).all() and (self.palette.reshape(-1, 2) == (0, ONE)).all())


def form_of(layout: Layout, card: ModelCard) -> Form:
    """What the rows are unpacked into on a CPU."""
    if not _multiplies_first(card):
        return "dense"
    if layout.is_binary and (layout.kinds == FLAG).all():
        return "bits"
    return "sparse" if layout.nonzero_share <= MOST_NONZERO else "dense"


def compact_row(layout: Layout, card: ModelCard) -> CompactRow:
    """The layout as the cost model sees it. The share is rounded, so that like data gives the same workload."""
    share = round(WEIGHTS_SHARE + ROW_COLUMNS / len(layout.kinds) + ENTRY_COLUMNS * layout.nonzero_share, 2)
    shares = {"dense": 1.0, "bits": min(share, BITS_SHARE), "sparse": min(share, SPARSE_SHARE)}
    return CompactRow(layout.row_bytes, shares[form_of(layout, card)])


def _multiplies_first(card: ModelCard) -> bool:
    """Whether all that the model does with its features, after their dropout, is to multiply them by weights."""
    settings, inputs = card.settings, card.inputs
    if card.types:
        return True
    if inputs.vector_width:  # which are joined to the features
        return False
    if settings.type == "lightgcn" and settings.layers:
        return True
    if settings.depth < 2:  # a last layer's inputs are stored as the nodes' embeddings
        return False
    if settings.projection:
        return True
    is_linear = settings.type in ("gcn", "sage") and aggregation_of(settings) in ("sum", "mean")
    narrows = card.transform.width > settings.width
    return (is_linear or settings.type in ATTENTION_TYPES) and narrows and not inputs.message_types

"""What a reader of labels is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.tasks.ingest.values import Origin, is_list


@dataclass(frozen=True)
class Piece:
    """Some rows of the column, as their file holds them."""

    values: pa.Array
    origin: Origin
    typed: bool  # false in delimited text, where `7` may mean the integer


@dataclass(frozen=True)
class LabelColumn:
    pieces: list[Piece]
    origin: Origin  # of the whole table
    unlabelled: tuple[str | int, ...]  # values that mean no label
    separator: str | None  # between the classes of one label

    @classmethod
    def absent(cls) -> Self:
        """One null, standing for a table without labels, which can still be planned and scored."""
        origin = Origin("", "", "")
        return cls([Piece(pa.nulls(1), origin, True)], origin, (), None)


@dataclass(frozen=True)
class Labels:
    values: NDArray[Any]  # a value or a row for each row of the table, which is what is stored
    labelled: NDArray[np.bool_]
    blank: Any  # the value of a row without a label
    classes: tuple[Any, ...]  # the user's values, sorted; none where the labels are not classes
    type: str  # an Arrow alias, for the classes or the numbers
    count: Callable[[NDArray[Any]], list[int]] = lambda values: []  # how many of these labels have each class
    summary: dict[str, float] | None = None  # of numbers

    @classmethod
    def blanks(cls, rows: int) -> Self:
        """For rows that are no examples."""
        return cls(np.zeros(rows, np.int8), np.zeros(rows, bool), 0, (), "int8")

    def at(self, rows: NDArray[np.integer]) -> Self:
        """These rows' labels, and a blank where the row is -1."""
        values, absent = self.values[rows], rows < 0
        values[absent] = self.blank
        return replace(self, values=values, labelled=self.labelled[rows] & ~absent)

    def as_column(self) -> Any:
        if self.values.ndim == 1:
            return self.values
        return pa.FixedSizeListArray.from_arrays(self.values.ravel(), self.values.shape[1])


def longest_list(values: pa.Array) -> int:
    """0 where the values are not lists."""
    return (pc.max(pc.list_value_length(values)).as_py() or 0) if is_list(values.type) else 0


def unwrapped(values: pa.Array) -> pa.Array:
    """Lists of one value at most as those values: graph libraries often keep labels as a column vector."""
    if not is_list(values.type) or longest_list(values) > 1:
        return values
    return pc.list_element(pc.if_else(pc.equal(pc.list_value_length(values), 0), None, values), 0)

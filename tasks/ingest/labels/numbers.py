"""A number a row, stored as float64, or NaN."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest.labels.column import LabelColumn, Labels, Piece, unwrapped
from halograph.tasks.ingest.values import (
    NotNumbers,
    is_numeric,
    is_text,
    to_numbers,
)

LARGEST = 1e150  # the square of a larger number, which the metrics need, is infinite in float64


def fits(column: LabelColumn) -> bool:
    return True


def read(column: LabelColumn) -> Labels:
    origin = column.origin
    if column.separator is not None:
        raise InputError(f"{origin.key}.label_separator is set, but regression predicts one number. Leave it out.")
    values = np.concatenate([_numbers(piece, column.unlabelled) for piece in column.pieces])
    labelled = ~np.isnan(values)
    given = values[labelled]
    if (beyond := given[np.abs(given) > LARGEST]).size:
        raise InputError(
            f"{origin} holds labels that are infinite or too large to use, such as {beyond[0]:g} ({len(beyond):,} in "
            "all). Correct them, or make them null."
        )
    summary = None
    if len(given):
        least, median, most = np.quantile(given, [0, 0.5, 1]).tolist()
        summary = {"least": least, "median": median, "mean": float(given.mean()), "most": most}
    return Labels(values, labelled, np.nan, (), "double", summary=summary)


def restore(graph: StoredGraph) -> pa.Array:
    values = graph.labels()
    return pa.array(values, mask=np.isnan(values))


def _numbers(piece: Piece, unlabelled: Sequence[str | int]) -> NDArray[np.float64]:
    values, origin = unwrapped(piece.values), piece.origin
    if not (is_text(values.type) or is_numeric(values.type)):
        raise InputError(
            f"{origin} holds {values.type} values, but regression predicts one number. "
            f"Name another column in {origin.key}.label."
        )
    skipped = [str(value) for value in unlabelled]
    if skipped and is_text(values.type):
        values = pc.if_else(pc.is_in(pc.utf8_trim_whitespace(values), pa.array(skipped, values.type)), None, values)
    try:
        numbers = to_numbers(values, origin).astype(np.float64)
    except NotNumbers as error:
        raise InputError(
            f"{error} If it means no label, add it to {origin.key}.unlabelled. To predict classes, leave out task."
        ) from None
    skipped_numbers = [float(text) for text in skipped if re.fullmatch(r"-?\d+(\.\d+)?", text)]
    numbers[np.isnan(numbers) | np.isin(numbers, skipped_numbers)] = np.nan  # one bit pattern, as labels are hashed
    return numbers

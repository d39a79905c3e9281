"""Any number of classes a row, stored as one bit for each class, packed into bytes as `numpy.packbits` does.

An empty list is a label: the row has none of the classes. A null is no label.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, StoredGraph
from halograph.tasks.ingest.labels import classes as single
from halograph.tasks.ingest.labels.column import LabelColumn, Labels, Piece
from halograph.tasks.ingest.values import (
    is_list,
    to_text,
)

_BRACKETS = r"(?s)^[\[({](.*)[\])}]$"  # as Python and PostgreSQL print a list


def fits(column: LabelColumn) -> bool:
    return not single.fits(column)


def read(column: LabelColumn) -> Labels:
    lists = [_as_lists(piece, column) for piece in column.pieces]
    lengths = np.concatenate([pc.list_value_length(each).fill_null(-1).to_numpy() for each in lists])
    labelled = lengths >= 0
    items = [Piece(each.flatten(), piece.origin, piece.typed) for each, piece in zip(lists, column.pieces, strict=True)]
    classes, by_piece = single.encode(items, column)
    rows, codes = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0)), np.concatenate(by_piece)
    names, kind = classes.values, classes.type
    if _are_flags(names, lengths[labelled]):
        width = int(lengths.max())
        if (codes < 0).any():
            raise InputError(
                f"{column.origin} holds lists of 0 and 1 with gaps in them. Fill the gaps, or make such a label null."
            )
        is_set = np.array([str(name) in ("1", "1.0", "True") for name in names])[codes]
        codes, names, kind = np.where(is_set, np.arange(len(codes)) % width, -1), tuple(range(width)), "int64"
    else:  # a list of nothing but values that mean unlabelled, such as `[unknown]`, is no label
        labelled &= (lengths == 0) | (np.bincount(rows[codes >= 0], minlength=len(lengths)) > 0)
    rows, codes = rows[codes >= 0], codes[codes >= 0]
    bits = np.zeros((len(lengths), max(1, -(-len(names) // 8))), np.uint8)
    np.bitwise_or.at(bits, (rows, codes // 8), (128 >> codes % 8).astype(np.uint8))

    def count(some: NDArray[np.uint8]) -> list[int]:
        return [int(np.count_nonzero(some[:, code // 8] & (128 >> code % 8))) for code in range(len(names))]

    return Labels(bits, labelled, 0, names, kind, count)


def restore(graph: StoredGraph) -> pa.Array:
    """The classes in sorted order. Only its split tells a node with an empty list from one without a label."""
    bits = graph.labels()
    nodes, places = np.nonzero(bits)  # of the bytes that hold a class, as all bits at once would take 8 times the room
    entries, within = np.nonzero(np.unpackbits(bits[nodes, places][:, None], axis=1))
    lengths = np.bincount(nodes[entries], minlength=len(bits))
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    classes = pa.array(graph.classes, graph.label_type).take(8 * places[entries] + within)
    return pa.ListArray.from_arrays(offsets, classes, mask=pa.array((lengths == 0) & (graph.splits() == NO_SPLIT)))


def list_separator(labels: Sequence[Any]) -> str | None:
    """What seems to divide classes within these distinct labels, judged by their pieces recurring in other labels."""
    texts = [re.sub(_BRACKETS, r"\1", label.strip()) for label in labels if isinstance(label, str)]
    for separator in ";|,":
        lists = [[piece.strip(" '\"") for piece in text.split(separator)] for text in texts]
        firsts = {pieces[0] for pieces in lists}
        # `Paris, France` and `Lyon, France` are no lists: what follows the mark there never comes first.
        if any(piece in firsts for pieces in lists for piece in pieces[1:] if piece):
            return separator
    return None


def _are_flags(values: Sequence[Any], lengths: NDArray[np.integer]) -> bool:
    """Lists of one length that hold only 0 and 1 have a flag for each class, and the classes are the positions."""
    binary = bool(values) and {str(value) for value in values} <= {"0", "1", "0.0", "1.0", "False", "True"}
    return binary and bool(lengths.min() == lengths.max() > 1)


def _as_lists(piece: Piece, column: LabelColumn) -> pa.Array:
    values = piece.values
    if is_list(values.type):
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), pa.list_(pa.string()))
    if column.separator is None:
        raise InputError(
            f"{piece.origin} holds single values, but other files of the table hold lists. "
            f"Export them alike, or set {piece.origin.key}.label_separator."
        )
    text = pc.utf8_trim_whitespace(to_text(values, piece.origin))
    text = pc.if_else(pc.equal(text, ""), None, text)  # an empty cell is no label, and `[]` is a label without classes
    split = pc.split_pattern(pc.replace_substring_regex(text, _BRACKETS, r"\1"), column.separator)
    items = pc.utf8_trim(split.flatten(), " \t'\"")
    kept = pc.not_equal(items, "").to_numpy(zero_copy_only=False)
    lengths = np.bincount(pc.list_parent_indices(split).to_numpy()[kept], minlength=len(text))
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]))
    return pa.LargeListArray.from_arrays(offsets, items.filter(kept), mask=text.is_null())

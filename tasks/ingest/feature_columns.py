"""One batch of a feature column as a float32 block: numbers, lists of numbers, categories, or terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.inputs.terms import term_hashes
from halograph.tasks.ingest.limits import MAX_CATEGORIES, MAX_TERMS, check_memory, check_width
from halograph.tasks.ingest.values import (
    AMOUNT,
    NUMBER,
    NUMBER_LIST,
    NotNumbers,
    Origin,
    first_where,
    fits,
    is_list,
    is_text,
    to_float32,
    to_numbers,
    to_text,
    without_gaps,
)

Block = NDArray[np.float32]
HASHED = "hashed category"
TERM_KINDS = ("text", "tags")  # as wide as the node with the most terms
_SPOILT_LISTS = {
    r"\[[-+\d.e,\s]+\.\.\.[-+\d.e,\s]+\]": "a list of numbers whose middle was left out when it was printed",
    r"\(\d+, ?\[[\d, ]*\], ?\[.*\]\)": "a sparse vector of Spark as text",
}


@dataclass(frozen=True)
class Layout:
    """What a column held in one batch, or in all of them."""

    kind: str  # one of `storage.inputs.column.HOLDS`, or gaps where a batch held nothing that tells
    width: int
    file: str
    categories: tuple[str, ...] = ()  # the block holds indices into these
    model: str | None = None  # that made an embedding

    @property
    def is_categories(self) -> bool:
        return self.kind in ("category", HASHED)

    def __str__(self) -> str:
        if self.kind == HASHED:
            return "words"
        if self.kind == "category":
            return f"words such as {self.categories[0]!r}"
        return f"lists of {self.width:,} numbers" if self.kind == "list" else "numbers"


def read_column(values: pa.Array, origin: Origin, ids: pa.Array, categorical: bool) -> tuple[Block, Layout]:
    if categorical:
        if pa.types.is_nested(values.type):
            raise InputError(f"{origin} holds {values.type} values, which cannot be {origin.key}.categories.")
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        return _categories(to_text(values, origin), origin, "category")
    if _is_spark_vector(values.type):
        values = _spark_vectors(values, origin)
    if is_list(values.type):
        return _lists(values, origin, ids)
    try:
        numbers = to_float32(to_numbers(values, origin))
    except NotNumbers as error:
        return _not_numbers(values, origin, ids, error)
    if np.isnan(numbers).all():  # `NA` is a gap among numbers but a word among words, which other batches will tell
        return _categories(values if is_text(values.type) else pa.nulls(len(values), pa.string()), origin, "gaps")
    return numbers[:, None], Layout("number", 1, origin.file)


def term_block(terms: pa.LargeListArray, kind: str, origin: Origin) -> tuple[Block, Layout]:
    """The hashes of each node's first terms, and then zeros."""
    counts = pc.list_value_length(terms).to_numpy()
    rows = np.repeat(np.arange(len(terms)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    kept = places < MAX_TERMS
    block = np.zeros((len(terms), places[kept].max(initial=0) + 1), np.float32)
    block[rows[kept], places[kept]] = term_hashes(terms.flatten().filter(kept))
    return block, Layout(kind, block.shape[1], origin.file)


def _not_numbers(text: pa.Array, origin: Origin, ids: pa.Array, error: NotNumbers) -> tuple[Block, Layout]:
    present = _without_type_names(without_gaps(text))
    for form, problem in _SPOILT_LISTS.items():
        if (spoilt := first_where(present, fits(present, form))) is not None:
            raise InputError(f"{origin} holds {spoilt[:80]!r}, {problem}. Export the table as Parquet.")
    if pc.all(fits(present, NUMBER_LIST)).as_py():
        items = pc.utf8_trim(present, "[](){} \t\n,;")
        items = pc.if_else(pc.equal(items, ""), None, items)
        return _lists(pc.split_pattern_regex(items, r"[\s,;|]+"), replace(origin, decimal="."), ids)
    listed = fits(present, NUMBER_LIST)
    if first_where(present, pc.and_(listed, pc.match_substring_regex(present, r"^[\[{]"))) is not None:
        odd = first_where(present, pc.invert(listed))
        raise InputError(f"{origin} holds lists of numbers, but also {odd[:80]!r}. Correct the value.")
    if first_where(present, fits(present, f"{NUMBER}|{AMOUNT}")) is not None:
        row = origin.row(first_where(ids, pc.equal(present, error.value)))
        raise InputError(f"{error} It is at {row}. If these are categories, add the column to {origin.key}.categories.")
    return _categories(text, origin, "category")


def _without_type_names(text: pa.Array) -> pa.Array:
    """`[np.float32(0.5)]`, `tensor([0.5])` and `array([0.5], dtype=float32)`, as a frame's cells are printed."""
    text = pc.replace_substring_regex(text, r"np\.(?:float|u?int)\d+\(([^)]*)\)", r"\1")
    return pc.replace_substring_regex(text, r"^(?:tensor|array)\((\[[^\]]*\])[^\]]*\)$", r"\1")


def _categories(text: pa.Array, origin: Origin, kind: str) -> tuple[Block, Layout]:
    encoded = pc.if_else(pc.equal(text, ""), None, text).dictionary_encode()
    if len(encoded.dictionary) > MAX_CATEGORIES:
        hashes = np.append(term_hashes(encoded.dictionary), np.float32(np.nan))
        return hashes[encoded.indices.fill_null(-1).to_numpy(), None], Layout(HASHED, 1, origin.file)
    codes = to_float32(encoded.indices.to_numpy(zero_copy_only=False))
    return codes[:, None], Layout(
        kind if len(encoded.dictionary) else "gaps", 1, origin.file, tuple(encoded.dictionary.to_pylist())
    )


def _lists(lists: pa.Array, origin: Origin, ids: pa.Array) -> tuple[Block, Layout]:
    """A null or empty list is a row of gaps."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    present = np.flatnonzero(lengths)
    if not len(present):
        return np.full((len(lists), 1), np.nan, np.float32), Layout("gaps", 1, origin.file)
    width = int(lengths[present[0]])
    check_width(origin.file, width)
    odd = present[lengths[present] != width]
    if len(odd):
        raise InputError(
            f"{origin} has lists of different lengths: {width:,} at {origin.row(ids[present[0]].as_py())} and "
            f"{lengths[odd[0]]:,} at {origin.row(ids[odd[0]].as_py())}. Give every {origin.noun} as many values."
        )
    block = to_float32(to_numbers(lists.flatten(), origin)).reshape(-1, width)
    if len(present) < len(lists):
        filled, block = block, np.full((len(lists), width), np.nan, np.float32)
        block[present] = filled
    return block, Layout("list" if width > 1 else "number", width, origin.file)


_SPARK_FIELDS = ("type", "size", "indices", "values")


def _is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == set(_SPARK_FIELDS)


def _spark_vectors(vectors: pa.Array, origin: Origin) -> pa.Array:
    """Spark ML's vectors as plain lists. Type 0 is sparse and type 1 dense."""
    kind, size, indices, values = (pc.struct_field(vectors, name) for name in _SPARK_FIELDS)
    sparse = kind.fill_null(1).to_numpy() == 0
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(np.where(sparse, size.fill_null(0).to_numpy(), counts))])
    check_width(origin.file, int(np.diff(offsets).max()))
    check_memory(origin.file, f"sparse vectors that fill {offsets[-1]:,} places a batch", 16 * int(offsets[-1]))
    rows = np.repeat(np.arange(len(vectors)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    places[sparse[rows]] = indices.filter(sparse).flatten().to_numpy()
    dense = np.zeros(offsets[-1])
    dense[offsets[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense)


def agree(name: str, layouts: Sequence[Layout], key: str) -> Layout:
    """The whole column's layout, from those of its batches."""
    telling = [layout for layout in layouts if layout.kind != "gaps"]
    if not telling:
        return Layout("number", 1, layouts[0].file)
    first = telling[0]
    if first.kind in TERM_KINDS:
        return max(telling, key=lambda layout: layout.width)
    for other in telling:
        if (other.kind, other.width) != (first.kind, first.width) and not (first.is_categories and other.is_categories):
            advice = f", or add it to {key}.categories" if first.is_categories or other.is_categories else ""
            raise InputError(
                f"Column {name!r} holds {first} in {first.file}, but {other} in {other.file}. Correct it{advice}."
            )
    if not first.is_categories:
        return first
    categories = sorted({value for layout in layouts for value in layout.categories})
    if len(categories) > MAX_CATEGORIES or any(layout.kind == HASHED for layout in layouts):
        return Layout(HASHED, 1, first.file)
    return replace(first, categories=tuple(categories))


def conform(block: Block, had: Layout, agreed: Layout) -> NDArray[Any]:
    """A batch's block in the whole column's layout."""
    if agreed.kind in TERM_KINDS:
        return np.pad(block, ((0, 0), (0, agreed.width - had.width)))
    if agreed.is_categories and had.kind != HASHED:
        if agreed.kind == HASHED:
            values = term_hashes(pa.array(had.categories, pa.string())).tolist()
        else:
            index = {value: code for code, value in enumerate(agreed.categories)}
            values = [index[value] for value in had.categories]
        return np.array([*values, np.nan], np.float32)[np.nan_to_num(block, nan=-1).astype(np.int64)]
    return np.full((len(block), agreed.width), np.nan, np.float32) if had.kind == "gaps" else block

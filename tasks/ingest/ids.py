"""Node ids: their text decides who is who, and their sorted order gives each node its index."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage import derived
from halograph.storage.errors import InputError
from halograph.storage.keys import node_keys
from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.ingest.values import Origin, first_where, fits, is_text, to_text

TEXT = pa.large_string()
UNTYPED = "untyped"  # the type of a column in delimited text
_MOST_COMPARED = 1 << 20  # comparing spellings takes several copies of the ids
_INTEGER = r"0|-?[1-9]\d{0,18}"
# A whole number as pandas (`7.0`), a warehouse (`7.00`), Spark (`1.0E7`), R (`1e+05`) and NumPy print a float.
# `1.000` may be a thousand, and Excel's `1.23457E+11` has lost digits, so neither is here.
_FLOAT = r"-?(0|[1-9]\d*)[.,](0|00|0{4,})|-?(0|[1-9]\d{3,})\.000|-?\d\.\d+E\d\d?|-?\d(\.\d+)?e\+\d\d"
_ROUNDED = r"\d(\.\d+)?E\+\d\d"
GAPS = ("nan", "NaN", "NA", "<NA>", "None", "null", "NULL", "\\N")


class IdsByIndex(Protocol):
    """An Arrow array of all nodes' ids, or what stands for one where each type has its own."""

    def __len__(self) -> int: ...

    def __getitem__(self, node: Any) -> Any: ...


def clean_ids(values: pa.Array, origin: Origin) -> pa.Array:
    """int64 where that loses nothing, and otherwise text. An empty or NaN id becomes null."""
    kind = values.type
    if pa.types.is_floating(kind):  # what pandas makes of integers with a gap
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        exact = 2.0 ** {16: 11, 32: 24, 64: 53}[kind.bit_width]
        odd = ~np.isnan(numbers) & ((numbers != np.floor(numbers)) | (np.abs(numbers) >= exact))
        if odd.any():
            raise InputError(
                f"{origin} holds the id {numbers[odd][0]}, a float that is fractional or too large to be exact. "
                "Export the ids as integers or text."
            )
        return pa.array(np.nan_to_num(numbers).astype(np.int64), mask=np.isnan(numbers))
    if pa.types.is_null(kind) or (pa.types.is_integer(kind) and kind != pa.uint64()):
        return values.cast(pa.int64())
    if not (is_text(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_binary(kind)):
        raise InputError(f"{origin} holds {kind} values, but ids are integers or text. Name another column.")
    if pa.types.is_decimal(kind) and kind.scale:  # a warehouse's NUMERIC, which prints 0 as `0E-9`
        with contextlib.suppress(pa.ArrowInvalid):
            values = values.cast(pa.decimal256(76, 0))
    text = to_text(values, origin)
    if pc.min(pc.binary_length(text)).as_py() == 0:
        text = pc.if_else(pc.equal(text, ""), None, text)
    integers = as_integers(text)
    return text.cast(TEXT) if integers is None else integers


def as_integers(text: pa.Array) -> pa.Array | None:
    """The integers that print as exactly this text, if there are such for all of it."""
    try:
        text.slice(0, 64).cast(pa.int64())  # a cast that fails is slow, so most fail here
        integers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return integers if integers.cast(text.type).equals(text) else None


def as_whole_numbers(text: pa.Array) -> pa.Array:
    """int64, with null for all but integers as they are printed and floats that are whole and exact."""
    wide = pc.if_else(fits(text, _INTEGER), text, None).cast(pa.decimal128(38))
    integers = pc.if_else(pc.equal(wide.cast(pa.int64(), safe=False).cast(text.type), text), text, None).cast(
        pa.int64()
    )
    if integers.null_count == text.null_count:
        return integers
    floats = pc.replace_substring(pc.if_else(fits(text, _FLOAT), text, None), ",", ".").cast(pa.float64())
    exact = pc.and_(pc.equal(floats, pc.floor(floats)), pc.less(pc.abs(floats), 2.0**53))
    return pc.coalesce(integers, pc.if_else(exact, floats, None).cast(pa.int64()))


def without_floats(ids: pa.Array, types: set[str], name: str) -> pa.Array:
    """A table's ids as integers, if each is one but some were printed as floats. A gap such as `NaN` becomes null.

    It takes all the ids at once, since `1.0` beside `1.1` is text. So is a column that its file declares to be.
    """
    if ids.type != TEXT or "string" in types:
        return ids
    form = "|".join([_INTEGER, _FLOAT, *map(re.escape, GAPS)])
    if not (pc.all(fits(ids.slice(0, 64), form)).as_py() and pc.all(fits(ids, form)).as_py()):
        return ids
    floats = fits(ids, _FLOAT)
    if not pc.any(floats).as_py():
        return ids
    numbers = as_whole_numbers(ids)
    lost = first_where(ids, pc.and_(numbers.is_null(), floats))
    if lost is not None and abs(float(lost.replace(",", "."))) >= 2**53:
        raise InputError(
            f"{name} holds the id {lost}, a float that is too large to be exact, so its last digits are lost. "
            "Export the ids as integers or text. In pandas, the type Int64 keeps integers beside a gap."
        )
    too_long = first_where(ids, pc.and_(numbers.is_null(), fits(ids, _INTEGER)))
    return numbers if lost is None and too_long is None else ids


def has_floats(ids: pa.Array) -> bool:
    return is_text(ids.type) and bool(pc.any(fits(ids, _FLOAT)).as_py())


def type_name(values: pa.Array, typed: bool) -> set[str]:
    """What a column says about the user's type; nothing, if it is all null."""
    if values.null_count == len(values):
        return set()
    if not typed:
        return {UNTYPED}
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return {str(kind)}
    return {"double" if pa.types.is_floating(kind) else UNTYPED if pa.types.is_decimal(kind) else "string"}


def join_ids(chunks: Sequence[pa.Array]) -> pa.Array:
    kind = TEXT if any(chunk.type == TEXT for chunk in chunks) else pa.int64()
    return pa.concat_arrays([chunk.cast(kind) for chunk in chunks] or [pa.array([], kind)])


def distinct_ids(chunks: Sequence[pa.Array]) -> pa.Array:
    ids = join_ids(chunks).drop_null()
    if ids.type == TEXT:
        return ids.unique()
    rising = np.sort(ids.to_numpy())  # several times faster than hashing
    return pa.array(rising[run_starts(rising)])


def run_starts(rising: NDArray[Any]) -> NDArray[np.bool_]:
    """Marks the first of each run of equal values."""
    starts = np.ones(len(rising), bool)
    np.not_equal(rising[1:], rising[:-1], out=starts[1:])
    return starts


def sort_order(ids: pa.Array) -> NDArray[np.int64]:
    """Numeric order where all ids are integers, and otherwise that of their UTF-8 bytes."""
    if ids.type != TEXT:
        return np.argsort(ids.to_numpy())
    if first_where(ids, pc.invert(fits(ids, r"0|-?[1-9]\d{0,37}"))) is None:
        ids = ids.cast(pa.decimal128(38))
    order: NDArray[np.int64] = pc.sort_indices(ids).to_numpy().view(np.int64)
    return order


def in_user_type(ids: pa.Array, types: Iterable[str]) -> pa.Array:
    """Ids as the files typed them. Delimited text has no types, and gives integers if all its ids are."""
    declared = set(types) - {UNTYPED, "double"}
    if "string" not in declared:
        if len(declared) == 1 and (ids.type != TEXT or set(types) == {"uint64"}):
            try:
                return ids.cast(pa.type_for_alias(declared.pop()))
            except pa.ArrowInvalid:
                pass  # untyped files hold larger ids than the typed ones could
        if ids.type != TEXT:
            return ids
    text = ids.cast(TEXT)
    return text.cast(pa.string()) if text.nbytes < 2**31 else text


def odd_ids(ids: pa.Array) -> pa.Array:
    """Text ids that an export may have spoilt: ` 7` or `1.2E+11` anywhere, `7.0` or `NaN` among integers."""
    if ids.type != TEXT:
        return ids[:0]
    sample, whole = ids[:: max(len(ids) // 1000, 1)], r"-?\d+"
    if pc.mean(fits(sample, rf"{whole}(\.0)?")).as_py() > 0.5:
        odd = pc.invert(fits(ids, whole))
    else:
        odd = pc.or_(pc.not_equal(pc.utf8_trim_whitespace(ids), ids), fits(ids, _ROUNDED))
        odd = pc.or_(odd, _spelt_alike(ids))
    return ids.filter(odd)


def _spelt_alike(ids: pa.Array) -> NDArray[np.bool_]:
    """Marks ids that differ only in case, Unicode form or a full stop. If many do, that is how they are made."""
    if len(ids) > _MOST_COMPARED:
        return np.zeros(len(ids), bool)
    plain = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(ids, "NFKD")), ".").dictionary_encode().indices.to_numpy()
    alike: NDArray[np.bool_] = np.bincount(plain)[plain] > 1
    return alike if alike.sum() <= max(len(ids) // 100, 4) else np.zeros(len(ids), bool)


def write_arrow(path: Path, table: pa.Table) -> None:
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)


def read_arrow(path: Path, *, mapped: bool = False) -> dict[str, pa.Array]:
    with pa.memory_map(str(path)) if mapped else pa.OSFile(str(path)) as source:
        table = pa.ipc.open_file(source).read_all()
    return {
        name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


@dataclass(frozen=True)
class IdIndex:
    """From id to node index: an open-addressed hash table in files, which a machine's workers share by mapping.

    With shuffled ids, binary search misses the cache some twenty times a lookup, and this once.
    """

    # [slots, 3], under half full: both halves of the id or of a text id's key, and the node's index or else -1.
    slots: NDArray[np.int32]
    text: pa.Array | None

    @classmethod
    def write(cls, folder: Path, ids: pa.Array, keys: NDArray[np.int64]) -> None:
        slots = np.full((2 * len(ids) + 1, 3), -1, np.int32)
        _graph.insert_ids(slots, (keys if ids.type == TEXT else ids.to_numpy()).view(np.uint64))
        np.save(folder / "slots.npy", slots)
        if ids.type == TEXT:
            write_arrow(folder / "text.arrow", pa.table({"id": ids}))

    @classmethod
    def open(cls, folder: Path) -> Self:
        text = folder / "text.arrow"
        return cls(derived.mapped(folder, "slots"), read_arrow(text, mapped=True)["id"] if text.exists() else None)

    def find(self, ids: pa.Array) -> NDArray[np.int32]:
        """The index of each id as `clean_ids` gives it, or -1 for one that is null or unknown."""
        if self.text is not None:
            ids = ids.cast(TEXT)
            nodes = self._probe(node_keys(ids.fill_null("")).view(np.uint64))
            same = pc.equal(self.text.take(np.maximum(nodes, 0)), ids)  # an unknown id may share a node's key
            nodes[~same.fill_null(False).to_numpy(zero_copy_only=False)] = -1
            return nodes
        if ids.type == TEXT:
            ids = as_whole_numbers(ids)
        nodes = self._probe((ids.fill_null(0) if ids.null_count else ids).to_numpy().view(np.uint64))
        if ids.null_count:
            nodes[ids.is_null().to_numpy(zero_copy_only=False)] = -1
        return nodes

    def _probe(self, words: NDArray[np.uint64]) -> NDArray[np.int32]:
        found = np.empty(len(words), np.int32)
        _graph.find_ids(self.slots, words, found)
        return found

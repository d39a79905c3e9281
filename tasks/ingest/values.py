"""Numbers, however a column holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError

# What stands for a gap among numbers, in lower case. Among ids and words these are ordinary values.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
_DIGITS = r"(\d+([.,]\d*)?|[.,]\d+|\d{1,3}(,\d{3})+(\.\d*)?|\d{1,3}(\.\d{3})+(,\d*)?)"
NUMBER = f"[-+\u2212]?{_DIGITS}([eE][-+]?[0-9]+)?"
AMOUNT = rf"-?[$€£¥] ?{NUMBER}|{NUMBER}[ \x{{a0}}]?[%$€£¥]"
_ITEM = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|null|none|-?inf))"
# `[1, 2]` as Python, NumPy and Postgres print it, or bare, as Neo4j (`1;2`) and DGL (`1,2`) write it.
NUMBER_LIST = rf"[\[({{]\s*({_ITEM}[\s,;]*)*[\])}}]|{_ITEM}((\s*[,;|]\s*|\s+){_ITEM})+"
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # a thousand and more, or a little over one
DOT_DECIMAL = r"[-+]?(\d*|\d{1,3}(,\d{3})+)\.\d+([eE][-+]?\d+)?"
COMMA_DECIMAL = r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?"


@dataclass(frozen=True)
class Origin:
    """Where values come from, for reading them and for messages."""

    file: str
    column: str
    key: str
    decimal: str | None = None

    def __str__(self) -> str:
        return f"{self.file}, column {self.column!r},"

    @property
    def noun(self) -> str:
        return "edge" if self.key == "data.edges" else "node"

    def row(self, named_by: object) -> str:
        """A row of features for a message, given a node's id or an edge's source."""
        return f"an edge from {named_by!r}" if self.noun == "edge" else f"node {named_by!r}"


class NotNumbers(InputError):
    """A text column holds a value that is no number."""

    def __init__(self, message: str, value: str = "") -> None:
        super().__init__(message)
        self.value = value


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_numeric(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def fits(text: pa.Array, form: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{form})$")


def first_where(values: pa.Array, chosen: Any) -> Any:
    """The first chosen value, or None."""
    found = values.filter(chosen)
    return found[0].as_py() if len(found) else None


def without_gaps(text: pa.Array) -> pa.Array:
    """Trimmed, with null for each way of writing a missing number."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING, text.type)), None, text)


def to_text(values: pa.Array, origin: Origin) -> pa.Array:
    try:
        return values if is_text(values.type) else values.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"{origin} holds {values.type} values that are not text. Export them as text.") from None


def recode(encoded: pa.DictionaryArray, codes: Sequence[int], null: int) -> NDArray[np.int32]:
    """Each row's entry of `codes`, which follows the dictionary."""
    recoded: NDArray[np.int32] = np.array([*codes, null], np.int32)[encoded.indices.fill_null(-1).to_numpy()]
    return recoded


def to_numbers(values: pa.Array, origin: Origin) -> NDArray[np.floating[Any]]:
    """Floats, with NaN for a gap."""
    if is_text(values.type):
        values = _parse(values, origin)
    elif not is_numeric(values.type):
        raise InputError(f"{origin} holds {values.type} values, where numbers are needed. Convert it or leave it out.")
    elif values.type != pa.float32():
        values = values.cast(pa.float64(), safe=False)
    numbers: NDArray[np.floating[Any]] = values.to_numpy(zero_copy_only=False)
    return numbers


def to_float32(numbers: NDArray[Any]) -> NDArray[np.float32]:
    """One bit pattern for each value, so that equal values hash alike. What is too large becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = numbers.astype(np.float32)
        single += np.float32(0)  # -0.0 becomes 0.0
    single[np.isnan(single)] = np.nan
    return single


def _parse(text: pa.Array, origin: Origin) -> pa.Array:
    if origin.decimal in (".", None) and _is_castable(text.slice(0, 64)):
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    written = without_gaps(text)
    text = pc.replace_substring(pc.utf8_lower(written), "\u2212", "-")
    text = pc.replace_substring_regex(text, r"^(-?\d{1,3})[ '\x{a0}\x{202f}\x{2019}](\d{3}\b)", r"\1\2")
    text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))
    word = first_where(written, pc.invert(fits(text, rf"{NUMBER}|[-+]?(inf|infinity|nan)")))
    if word is not None:
        raise NotNumbers(f"{origin} holds {word!r}, which is not a number. Correct the value.", word)
    mark = origin.decimal if origin.decimal in (".", ",") else _decimal_mark(text, origin)
    group = "." if mark == "," else ","
    form = rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?|[-+]?[a-z]+"
    odd = first_where(written, pc.invert(fits(text, form)))
    if odd is not None:
        raise NotNumbers(
            f"{origin} holds {odd!r}, which is not a number with {mark!r} as the decimal mark. "
            f"Correct the value, or set {origin.key}.decimal.",
            odd,
        )
    return pc.replace_substring(pc.replace_substring(text, group, ""), mark, ".").cast(pa.float64())


def _is_castable(text: pa.Array) -> bool:
    """Arrow builds an error for every bad value before it reports one, so a few values are tried first."""
    try:
        text.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _decimal_mark(text: pa.Array, origin: Origin) -> str:
    grouped = fits(text, GROUPED)
    clear = text.filter(pc.invert(grouped))
    for mark, form in ((",", COMMA_DECIMAL), (".", DOT_DECIMAL)):
        if pc.any(fits(clear, form)).as_py():
            return mark
    unclear = first_where(text, grouped if origin.decimal == ";" else pc.and_(grouped, pc.match_substring(text, ",")))
    if unclear is not None:
        raise InputError(
            f"{origin} holds {unclear!r}, in which {unclear[-4]!r} could be the decimal mark or group thousands. "
            f'Set {origin.key}.decimal to "." or ",".'
        )
    return "."

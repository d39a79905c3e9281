"""Tags: any number of values a node, as a list or written out as text."""

import json
import re
import unicodedata
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.tasks.ingest.values import MISSING, Origin, is_list, to_text

SEPARATORS = "[,;|]"
_BRACKETS = ("[]", "{}", "()")
# An item between brackets, as Python, NumPy and PostgreSQL print it: in either kind of quotes, or bare.
_ITEM = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^,;|\s][^,;|]*)""")
_NO_TAGS = frozenset(MISSING) - {"na", "none"}  # these two may well be tags


def tags_of(values: pa.Array, origin: Origin) -> pa.LargeListArray:
    """Each node's different tags as sorted text, so that the number 7 and the text `7` are one tag."""
    if pa.types.is_nested(values.type.value_type if is_list(values.type) else values.type):
        raise InputError(f"{origin} holds {values.type} values, but data.nodes.tags takes lists of words or numbers.")
    if is_list(values.type):
        lists = [_cleaned(items or ()) for items in values.to_pylist()]
        return pa.array(lists, pa.large_list(pa.large_string()))
    encoded = pc.dictionary_encode(to_text(values, origin).fill_null(""))
    lists = [_cleaned(_items(text.strip())) for text in encoded.dictionary.to_pylist()]
    return pa.array(lists, pa.large_list(pa.large_string())).take(encoded.indices)


def _items(text: str) -> list[Any]:
    if text.casefold() in _NO_TAGS:
        return []
    if text[0] + text[-1] not in _BRACKETS:
        return re.split(SEPARATORS, text)
    if text[0] == "[":
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            pass
    if re.fullmatch(r"[-\d\s]*", text[1:-1]):  # NumPy puts only spaces between numbers
        return text[1:-1].split()
    return [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in _ITEM.findall(text[1:-1])]


def _cleaned(items: Any) -> list[str]:
    texts = (
        str(int(item) if isinstance(item, float) and item.is_integer() else item) for item in items if _is_present(item)
    )
    return sorted({unicodedata.normalize("NFC", text.strip()) for text in texts} - {""})


def _is_present(item: Any) -> bool:
    """Neither null nor NaN."""
    return item is not None and item == item

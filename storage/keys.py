"""A node's key: a fixed 64-bit hash of its id's text. Random draws and splits depend on it, so it never changes."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio
_ROWS_AT_ONCE = 1 << 16  # keeps the temporaries in the processor's cache
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: one-to-one, and each input bit reaches every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def node_keys(ids: pa.Array) -> NDArray[np.int64]:
    """The keys of text or integer ids, none of them null. The integer 7 and the text `7` have one key."""
    keys = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        keys[start : start + _ROWS_AT_ONCE] = _hash_text(ids.slice(start, _ROWS_AT_ONCE).cast(pa.large_string()))
    return keys.view(np.int64)


def keys_at(keys: NDArray[np.int64], moments: NDArray[np.float64] | None) -> NDArray[np.int64]:
    """Keys that differ from one moment to another, if there are moments."""
    return keys if moments is None else (keys.view(np.uint64) ^ mix(moments.view(np.uint64))).view(np.int64)


def check_distinct(ids: pa.Array, keys: NDArray[np.int64]) -> None:
    """Refuse two different ids with one key. Among ten million ids the chance is 3 in a million."""
    rising = np.sort(keys)
    shared = rising[1:][rising[1:] == rising[:-1]]
    if len(shared):
        first, second = ids.take(np.flatnonzero(keys == shared[0])[:2]).to_pylist()
        raise InputError(f"The ids {first!r} and {second!r} have the same 64-bit hash. Rename one of them.")


def _hash_text(text: pa.Array) -> NDArray[np.uint64]:
    """Start from the length, and mix in the UTF-8 bytes as little-endian words, the last padded with zeros."""
    _, offset_buffer, data = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[text.offset : text.offset + len(text) + 1]
    size = int(offsets[-1] - offsets[0])
    padded = np.zeros(size + 8, np.uint8)
    if size:
        padded[:size] = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]]
    word_at = np.ndarray(size + 1, "<u8", padded, strides=(1,))
    position, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes = (left + 1).astype(np.uint64) * GOLDEN
    rows = np.arange(len(text))
    while len(rows):
        hashes[rows] = mix(hashes[rows] ^ (word_at[position] & _LOW_BYTES[np.minimum(left, 8)]))
        longer = left > 8
        rows, position, left = rows[longer], position[longer] + 8, left[longer] - 8
    return hashes

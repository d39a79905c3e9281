"""Random streams, named by what they are for rather than by the order in which they are drawn."""

import hashlib
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from halograph.storage.keys import mix

Purpose = Literal[
    "shuffle",
    "sample",
    "dropout",
    "attention",
    "head",
    "projection",
    "embeddings",
    "vectors",
    "fallback",
    "negatives",
    "ranking",
    "delay",
]


def stream(seed: int, purpose: Purpose, step: int, layer: int = 0) -> int:
    """A 63-bit number that, hashed with a node's key, decides one kind of draw for that node on every rank."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{step}/{layer}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(keys: NDArray[np.int64], stream: int, count: int | None = None) -> NDArray[np.intp]:
    """The permutation that puts `keys` in this stream's random order, whatever order they come in; or its start."""
    hashes = _hashed(keys, stream)  # one-to-one, so distinct keys never tie
    if count is None or count >= len(keys):
        return np.argsort(hashes)
    first = np.argpartition(hashes, count)[:count]
    return first[np.argsort(hashes[first])]


def uniform(keys: NDArray[np.int64], stream: int) -> NDArray[np.float64]:
    """For each key a number from 0 up to 1."""
    return (_hashed(keys, stream) >> np.uint64(11)) * 2.0**-53


def _hashed(keys: NDArray[np.int64], stream: int) -> NDArray[np.uint64]:
    return mix(keys.view(np.uint64) ^ np.uint64(stream))

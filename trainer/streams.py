"""Random streams, named by what they are for rather than by the order in which they are drawn."""

import hashlib
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Purpose = Literal["shuffle", "sample", "dropout", "attention", "head", "projection", "embeddings"]


def stream(seed: int, purpose: Purpose, step: int, layer: int = 0) -> int:
    """A 63-bit number that, hashed with a node's key, decides one kind of draw for that node on every rank."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{step}/{layer}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(keys: NDArray[np.int64], stream: int) -> NDArray[np.intp]:
    """The permutation that puts `keys` in this stream's random order, whatever order they come in."""
    # SplitMix64's output function is one-to-one, so distinct keys never tie.
    z = keys.view(np.uint64) ^ np.uint64(stream)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(z ^ (z >> np.uint64(31)))

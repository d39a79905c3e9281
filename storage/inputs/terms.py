"""Text, tags, and categories too many to list. A node's raw values are the hashes of its terms, padded with zeros."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.keys import node_keys

HASH_BITS = 24  # float32 holds every whole number up to 2 ** 24
OWN_PLACES = 1000  # for tags and categories
SHARED_PLACES = 256


def term_hashes(terms: pa.Array) -> NDArray[np.float32]:
    """From 1 to 2 ** 24. Stored graphs and models hold these hashes, so they never change."""
    return ((node_keys(terms).view(np.uint64) >> np.uint64(64 - HASH_BITS)) + np.uint64(1)).astype(np.float32)


def terms_in(raw: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """For each term of each row: the row, the hash, and how often the row has it."""
    rows, places = np.nonzero(raw > 0)
    pairs, counts = np.unique(rows << 32 | raw[rows, places].astype(np.int64), return_counts=True)
    return pairs >> 32, pairs & 0xFFFFFFFF, counts


def positions_in(known: NDArray[Any], hashes: NDArray[Any]) -> NDArray[np.int64]:
    """Where each hash stands among the known ones, or -1."""
    if not len(known):
        return np.full(len(hashes), -1)
    order = np.argsort(known, kind="stable")
    nearest = order[np.minimum(np.searchsorted(known, hashes, sorter=order), len(known) - 1)]
    return np.where(known[nearest] == hashes, nearest, -1)


@dataclass(frozen=True)
class TermCode:
    """First the places that rare terms share, by their hash, and then one for each frequent term."""

    shared: int
    hashes: tuple[int, ...]
    weights: tuple[float, ...] | None = None  # text: each term's inverse document frequency

    @property
    def width(self) -> int:
        return self.shared + len(self.hashes)

    @classmethod
    def for_text(cls, nodes_with: NDArray[np.int32], nodes: int, width: int) -> Self:
        """`nodes_with` is indexed by hash. Rare terms are dropped: in shared places they blur more than they tell."""
        kept = _most_frequent(nodes_with, width, least=2 if nodes_with.max() > 1 else 1)
        weights = 1 + np.log((1 + nodes) / (1 + nodes_with[kept]))
        return cls(0, tuple(kept.tolist()), tuple(weights.round(4).tolist()))

    @classmethod
    def for_tags(cls, nodes_with: NDArray[np.int32]) -> Self:
        if np.count_nonzero(nodes_with) <= OWN_PLACES:
            return cls(0, tuple(_most_frequent(nodes_with, OWN_PLACES, least=1).tolist()))
        return cls(SHARED_PLACES, tuple(_most_frequent(nodes_with, OWN_PLACES, least=2).tolist()))

    def with_terms_of(self, today: "TermCode", most: int) -> Self:
        """With today's new terms at the end, up to `most` terms in all."""
        if self.shared:  # a term that left its shared place would lose what was learned of it
            return self
        known = set(self.hashes)
        new = [at for at, term in enumerate(today.hashes) if term not in known][: max(most - len(known), 0)]
        wider = replace(self, hashes=self.hashes + tuple(today.hashes[at] for at in new))
        if self.weights is None or today.weights is None:
            return wider
        return replace(wider, weights=self.weights + tuple(today.weights[at] for at in new))

    def encode(self, raw: NDArray[np.float32], fill: str) -> NDArray[np.float32]:
        """Tags are 0 or 1. Text is TF-IDF with logarithmic counts, in rows of length 1."""
        rows, hashes, counts = terms_in(raw)
        own = positions_in(np.array(self.hashes, np.int64), hashes)
        kept = own >= 0
        values = np.ones(np.count_nonzero(kept))
        if self.weights is not None:
            values = (1 + np.log(counts[kept])) * np.array(self.weights)[own[kept]]
            values /= np.sqrt(np.bincount(rows[kept], np.square(values)))[rows[kept]]
        encoded = np.zeros((len(raw), self.width), np.float32)
        encoded[rows[kept], self.shared + own[kept]] = values
        if self.shared:
            encoded[rows[~kept], hashes[~kept] % self.shared] = 1
        return encoded

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        weights = None if stored["weights"] is None else tuple(stored["weights"])
        return cls(stored["shared"], tuple(stored["hashes"]), weights)


def _most_frequent(nodes_with: NDArray[np.int32], most: int, *, least: int) -> NDArray[np.int64]:
    """The smaller hash wins a tie."""
    hashes = np.flatnonzero(nodes_with >= least)
    return hashes[np.argsort(-nodes_with[hashes], kind="stable")[:most]]

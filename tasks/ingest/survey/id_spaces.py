"""Whether a table's two ends are different kinds of thing that were numbered apart, as users and items often are."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.topology import distinct
from halograph.tasks.ingest import names

_PEOPLE = re.compile(r"(user|customer|client|member|visitor|shopper|reader|viewer|student|patient)s?(id|idx|no)?")
_THINGS = re.compile(
    r"(item|product|article|sku|movie|film|book|song|track|video|game|course|venue|merchant|business)s?(id|idx|no)?"
)
_LEAST_IDS = 20
_UNBROKEN = 0.98  # of the numbers up to an end's highest
_BEYOND = 0.1  # of the other end's ids
_FEW_RETURNED = 0.02


@dataclass(frozen=True)
class Collision:
    shared: int  # ids that stand in both columns
    example: Any
    sign: str  # why the columns seem to hold different kinds, as a clause

    @property
    def advice(self) -> str:
        return f"give each kind a prefix in the export, as in 'u{self.example}' and 'i{self.example}'"


def find_collision(
    src: NDArray[np.integer], dst: NDArray[np.integer], ids: pa.Array, columns: tuple[str, str]
) -> Collision | None:
    """`src` and `dst` are places among the distinct `ids`, and `columns` their names."""
    is_source, is_destination = np.zeros((2, len(ids)), bool)
    is_source[src] = is_destination[dst] = True
    shared = np.flatnonzero(is_source & is_destination)
    if not len(shared):
        return None
    example = ids[int(shared[0])].as_py()
    first, second = map(names.plain, columns)
    if any(_PEOPLE.fullmatch(one) and _THINGS.fullmatch(other) for one, other in ((first, second), (second, first))):
        return Collision(len(shared), example, "their names differ in kind")
    if not pa.types.is_integer(ids.type):
        return None
    numbers = ids.to_numpy()
    shorter, longer = sorted((numbers[is_source], numbers[is_destination]), key=np.max)
    if not _counts_apart(shorter, longer):
        return None
    rising = numbers[src] <= numbers[dst]
    if rising.all() or not rising.any() or _are_returned(src, dst, is_source & is_destination):
        return None  # each pair is written once and in order, or the nodes answer each other
    sources, destinations = (f"{numbers[end].min():,} to {numbers[end].max():,}" for end in (is_source, is_destination))
    return Collision(len(shared), example, f"one counts from {sources} and the other from {destinations}")


def _counts_apart(shorter: NDArray[np.integer], longer: NDArray[np.integer]) -> bool:
    """Among nodes of one kind, those that stand in only one column lie all over the range, and not just at its top."""
    low, high = int(shorter.min()), int(shorter.max())
    is_unbroken = low in (0, 1) and len(shorter) >= max(_UNBROKEN * (high - low + 1), _LEAST_IDS)
    return is_unbroken and bool(np.mean(longer > high) >= _BEYOND)


def _are_returned(src: NDArray[np.integer], dst: NDArray[np.integer], is_shared: NDArray[np.bool_]) -> bool:
    """Whether clearly more rows have a reverse than chance would give, as in a crawl that stopped part of the way."""
    could = is_shared[src] & is_shared[dst] & (src != dst)
    pairs, returned = count_returned(src[could], dst[could])
    density = pairs / np.count_nonzero(is_shared) ** 2
    return bool(returned > pairs * min(_FEW_RETURNED + 3 * density, 0.9))


def count_returned(src: NDArray[np.integer], dst: NDArray[np.integer]) -> tuple[int, int]:
    """The distinct ordered pairs, and how many of them have their reverse."""
    codes = distinct(src.astype(np.int64) << 32 | dst)
    both_ways = np.sort(np.append(codes, (codes & 0xFFFFFFFF) << 32 | codes >> 32))
    return len(codes), int(np.count_nonzero(both_ways[1:] == both_ways[:-1]))

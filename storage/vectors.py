"""A model's learned vectors: Parquet files of `id`, `key` and `vector`, under the user's ids.

Where there are several node types, each row also has its node's `type`.

Each rank writes a file of its own. A reader goes by key, so it may have any other workers, and other nodes.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.files import replacing

VECTORS = "vectors"  # a folder in the model's
ROWS_AT_ONCE = 1 << 16


class KeyIndex:
    """Finds stored rows among some nodes."""

    def __init__(self, keys: NDArray[np.int64]) -> None:
        self._order = np.argsort(keys)
        self._rising = keys[self._order]

    def match(self, stored: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The places among `stored` of the keys that are here, and the places of those nodes."""
        at = np.searchsorted(self._rising, stored)
        found = np.flatnonzero(at < len(self._rising))
        found = found[self._rising[at[found]] == stored[found]]
        return found, self._order[at[found]]


def write_vectors(
    model: Path, rank: int, pieces: Iterable[tuple[dict[str, pa.Array], NDArray[np.int64], NDArray[np.floating]]]
) -> None:
    """From at least one piece: the columns that name some nodes, their keys, and their vectors."""
    tables = (
        pa.table({**names, "key": keys, "vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])})
        for names, keys, rows in pieces
    )
    first = next(tables)
    with (
        replacing(model / VECTORS / f"{rank:05d}.parquet") as scratch,
        pq.ParquetWriter(scratch, first.schema, use_dictionary=False, compression="none") as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def read_vectors(model: Path, keys: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.intp], NDArray[np.floating]]]:
    """A piece at a time: the places among `keys` of the nodes that have a vector, and those vectors."""
    index = KeyIndex(keys)
    for batch in _batches(model, ["key", "vector"]):
        found, places = index.match(batch["key"].to_numpy())
        rows = batch["vector"].flatten().to_numpy().reshape(len(batch), batch["vector"].type.list_size)
        yield places, rows[found]


def _batches(model: Path, columns: list[str]) -> Iterator[pa.RecordBatch]:
    paths = sorted((model / VECTORS).glob("*.parquet"))
    if not paths:
        raise FileNotFoundError(f"the model's learned vectors are missing from {model / VECTORS}")
    for path in paths:
        with pq.ParquetFile(path) as file:
            yield from file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)

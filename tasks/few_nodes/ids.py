"""From ids as they are typed on a command line to nodes."""

import csv
import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph

_NAMED = 20  # unknown ids in a message


def split_ids(options: Sequence[str]) -> list[str]:
    """The distinct ids in the values of `--ids`, each of which is CSV, in the order of their first mention."""
    try:
        rows = [row for text in options for row in csv.reader(io.StringIO(text), skipinitialspace=True, strict=True)]
    except csv.Error as error:
        raise InputError(f"""--ids cannot be read ({error}). Quote as in CSV: --ids '"Doe, Jane",n7'.""") from None
    ids = list(dict.fromkeys(cell for row in rows for cell in row if cell))
    if not ids:
        raise InputError("--ids names no node. Give some, as in --ids A,B, or leave it out to score them all.")
    return ids


def find_nodes(graph: StoredGraph, ids: Sequence[str]) -> NDArray[np.int32]:
    """The stored index of each of these distinct ids. An id's text decides, so `7` finds the integer 7.

    In a typed graph they are ids of the target type, or of the sources of its edges.
    """
    known = graph.end_ids()[0]
    stored = known.values.cast(pa.large_string())
    wanted = pa.array([text.encode(errors="backslashreplace").decode() for text in ids], stored.type)
    matches = pc.indices_nonzero(pc.is_in(stored, wanted))
    nodes = matches.take(pc.index_in(wanted, stored.take(matches))).to_pylist()
    if unknown := [text for text, node in zip(ids, nodes, strict=True) if node is None]:
        more = f" and {len(unknown) - _NAMED:,} more" if unknown[_NAMED:] else ""
        kind = graph.end_types[0].name if graph.end_types else "node"
        raise InputError(
            f"The job's tables have no {kind} with the id {', '.join(map(repr, unknown[:_NAMED]))}{more}. "
            f"Write ids as they are there, such as {stored[0].as_py()!r}."
        )
    return np.array(nodes, np.int32) + np.int32(known.start)

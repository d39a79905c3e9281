"""From rows to the edges that carry messages."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import edge_file, write_columns
from halograph.storage.pairs import Pairs, unordered_codes
from halograph.tasks.ingest import edges as merging
from halograph.tasks.ingest.edges import Codes, StoredEdges, add_repeats, decode, encode
from halograph.tasks.ingest.ids import run_starts
from halograph.tasks.ingest.pairs.keys import Keys
from halograph.tasks.ingest.pairs.rows import Rows

Mask = NDArray[np.bool_]


def store_merged(rows: Rows, chosen: Mask, folder: Path) -> StoredEdges:
    """One edge each way between two nodes, however many of the chosen rows join them. Their weights add."""
    pairs, weights = unordered_codes(rows.pairs.src[chosen], rows.pairs.dst[chosen]), None
    if rows.weights is None:
        pairs.sort()
        pairs = pairs[run_starts(pairs)]
    else:
        order = np.argsort(pairs)
        starts = run_starts(pairs[order])
        pairs, weights = pairs[order[starts]], add_repeats(rows.weights[chosen][order], starts)
    low, high = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
    differ = low != high
    codes = np.concatenate([encode(high, low), encode(low[differ], high[differ])])
    if weights is None:
        codes.sort()
        return _write(codes, {}, len(rows.node_ids), folder)
    order = np.argsort(codes)
    return _write(codes[order], {"weight": np.append(weights, weights[differ])[order]}, len(rows.node_ids), folder)


def store_identified(rows: Rows, keys: Keys, forwards: Mask, backwards: Mask, folder: Path) -> StoredEdges:
    """An edge along each row marked `forwards`, and one against each marked `backwards`. None merge."""
    by_key = np.argsort(keys)
    wanted = np.column_stack([forwards[by_key], backwards[by_key]])
    src, dst = rows.pairs.src[by_key], rows.pairs.dst[by_key]
    codes = np.column_stack([encode(src, dst), encode(dst, src)])[wanted]
    ids = np.column_stack([2 * by_key, 2 * by_key + 1])[wanted]
    del by_key, src, dst
    ids = ids[np.argsort(codes, kind="stable")]  # so parallel edges stay in the order of their keys
    codes.sort()
    columns = {"id": ids} | ({} if rows.weights is None else {"weight": rows.weights[ids >> 1]})
    return _write(codes, columns, len(rows.node_ids), folder)


def lack_a_reverse(rows: Pairs) -> Mask:
    """The rows against which no row runs. A self loop is its own reverse."""
    given = np.sort(encode(rows.src, rows.dst))
    reverses = encode(rows.dst, rows.src)
    order = np.argsort(reverses)  # a search is many times faster in rising order
    rising, lacking = reverses[order], np.empty(len(rows), bool)
    lacking[order] = given.take(np.searchsorted(given, rising), mode="clip") != rising
    return lacking


def _write(codes: Codes, columns: dict[str, NDArray[Any]], num_nodes: int, folder: Path) -> StoredEdges:
    folder.mkdir(exist_ok=True)
    starts = range(0, max(len(codes), 1), merging.RUN_EDGES)
    for piece, start in enumerate(starts):
        some = slice(start, start + merging.RUN_EDGES)
        src, dst = decode(codes[some])
        write_columns(edge_file(folder, piece), {"src": src, "dst": dst} | {x: v[some] for x, v in columns.items()})
    return StoredEdges.read(folder, range(len(starts)), num_nodes)

"""Edges by external sort: workers map ids and spill sorted runs, and then each merges one range of all the runs.

An edge is one 64-bit code, so that a plain sort orders edges by destination and source, and brings repeats together.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import add_counts, edge_file, read_edges, write_columns
from halograph.storage.settings.data import DataSettings
from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.ingest.columns import EdgeColumns
from halograph.tasks.ingest.dangling import Dropped, dropped_in_all
from halograph.tasks.ingest.ids import (
    IdIndex,
    clean_ids,
    distinct_ids,
    read_arrow,
    run_starts,
    type_name,
    without_floats,
    write_arrow,
)
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.values import to_float32, to_numbers
from halograph.tasks.ingest.work import run_all, running

RUN_EDGES = 2 << 20  # in a sorted run, and in a merged piece; a worker needs some 50 bytes for each
_SAMPLES_A_RUN = 512
_EXAMPLES = 5
Codes = NDArray[np.int64]
Weights = NDArray[np.float32] | None


@dataclass
class _Scan:
    dropped: Dropped = field(default_factory=Dropped)
    runs: list[tuple[Path, Codes]] = field(default_factory=list)  # each with evenly spaced samples


@dataclass(frozen=True)
class _Merge:
    given: int  # distinct edges of the user's own
    loops: int
    imbalance: int
    repeated: list[tuple[int, int]]


@dataclass(frozen=True)
class StoredEdges:
    pieces: int
    digest: str
    in_degrees: NDArray[np.int64]
    out_degrees: NDArray[np.int64]
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return int(self.in_degrees.sum())

    @classmethod
    def read(cls, folder: Path, pieces: Iterable[int], num_nodes: int) -> Self:
        """`pieces` counts from 0, and may wait until each is written."""
        digests = {name: hashlib.sha256() for name in ("src", "dst", "weight")}
        in_degrees, out_degrees = np.zeros(num_nodes, np.int64), np.zeros(num_nodes, np.int64)
        count = 0
        for edges in read_edges(folder, pieces):
            count += 1
            for name, values in edges.items():
                digests.setdefault(name, hashlib.sha256()).update(values.data)
            add_counts(in_degrees, edges["dst"])
            _graph.count_nodes(edges["src"], out_degrees)
        return cls(count, "".join(digest.hexdigest() for digest in digests.values()), in_degrees, out_degrees)


def encode(src: NDArray[np.int32], dst: NDArray[np.int32]) -> Codes:
    """31 bits of destination, 31 of source, and a low bit that marks an added reverse, which so sorts last."""
    codes = dst.astype(np.int64)
    codes <<= 31
    codes |= src
    codes <<= 1
    return codes


def decode(codes: Codes) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return ((codes & 0xFFFFFFFF) >> 1).astype(np.int32), (codes >> 32).astype(np.int32)


def named_ids(table: Table, columns: EdgeColumns, scratch: Path, pool: Executor) -> tuple[pa.Array, set[str]]:
    """The distinct ids in the edge table, and their types."""
    calls = [
        (share, columns, scratch / f"named-{table.key}-{number}.arrow") for number, share in enumerate(table.shares())
    ]
    types = set().union(*run_all(pool, _collect_ids, calls))
    written = _distinct(read_arrow(path)["id"] for _, _, path in calls)
    ids = without_floats(written, types, table.name)
    return ids if ids is written else distinct_ids([ids]), types


def _collect_ids(parts: list[FilePart], columns: EdgeColumns, path: Path) -> set[str]:
    types: set[str] = set()

    def chunks() -> Iterator[pa.Array]:
        for part in parts:
            for batch in part.batches([columns.src, columns.dst]):
                for name, values in batch.items():
                    types.update(type_name(values, part.is_typed(name)))
                    yield clean_ids(values, part.origin(name))

    write_arrow(path, pa.table({"id": _distinct(chunks())}))
    return types


def _distinct(chunks: Iterator[pa.Array]) -> pa.Array:
    """Holds about twice the distinct ids at most, however many there are in all."""
    held: list[pa.Array] = []
    for chunk in chunks:
        held.append(chunk)
        if sum(map(len, held[1:])) > max(len(held[0]), RUN_EDGES):
            held = [distinct_ids(held)]
    return distinct_ids(held)


def store_edges(
    table: Table, columns: EdgeColumns, data: DataSettings, ids: pa.Array, scratch: Path, folder: Path, pool: Executor
) -> StoredEdges:
    """Write the edge pieces. `scratch` holds the `IdIndex` of `ids`."""
    calls = [
        (share, columns, data.edge_table.undirected, scratch, number) for number, share in enumerate(table.shares())
    ]
    scans = run_all(pool, _scan, calls)
    counts = dropped_in_all([scan.dropped for scan in scans], data.dangling, ids)

    runs = [path for scan in scans for path, _ in scan.runs]
    bounds = _piece_bounds([samples for scan in scans for _, samples in scan.runs])
    weighted = columns.weight is not None
    cuts = _cuts(runs, bounds)
    pieces = [(runs, weighted, first, cuts[at], edge_file(folder, at)) for at, first in enumerate(bounds[:-1])]
    with running(pool, _merge, pieces) as merging:
        stored = StoredEdges.read(folder, _as_written(merging), len(ids))
        merges = [future.result() for future in merging]
    for path in scratch.glob("run-*"):
        path.unlink()

    given = sum(merge.given for merge in merges)
    repeated = [pair for merge in merges for pair in merge.repeated][:_EXAMPLES]
    report = counts | {
        "repeats": counts["rows"] - counts["dangling"] - counts["without_id"] - given,
        "repeat_examples": [[ids[src].as_py(), ids[dst].as_py()] for src, dst in repeated],
        "self_loops": sum(merge.loops for merge in merges),
        "reverses_added": stored.count - given,
        "symmetric": sum(merge.imbalance for merge in merges) % 2**64 == 0,
    }
    return replace(stored, report=report)


def _as_written(merging: list[Future[_Merge]]) -> Iterator[int]:
    """Each piece's number once its file is whole, so that it is read while the later ones are merged."""
    for piece, future in enumerate(merging):
        future.result()
        yield piece


def _scan(parts: list[FilePart], columns: EdgeColumns, undirected: bool, scratch: Path, number: int) -> _Scan:
    index, scan = IdIndex.open(scratch), _Scan()
    held: list[tuple[Codes, Weights]] = []

    def spill() -> None:
        codes, weights = _sort(held)
        path = scratch / f"run-{number}-{len(scan.runs)}"
        codes.tofile(path)
        if weights is not None:
            weights.tofile(path.with_suffix(".weights"))
        scan.runs.append((path, codes[:: _stride()].copy()))

    for part in parts:
        for batch in part.batches(columns.used):
            ends = [clean_ids(batch[name], part.origin(name)) for name in (columns.src, columns.dst)]
            src, dst = index.find(ends[0]), index.find(ends[1])
            weights = read_weights(batch[columns.weight], part, columns.weight) if columns.weight else None
            kept = scan.dropped.kept(ends, (src, dst), part.file.name)
            if not kept.all():
                src, dst, weights = src[kept], dst[kept], None if weights is None else weights[kept]
            if weights is not None:
                check_weights(weights, part, columns, [end.filter(kept) for end in ends])
            held.append((encode(src, dst), weights))
            if undirected:
                held.append((encode(dst, src) | 1, weights))
            if sum(len(codes) for codes, _ in held) >= RUN_EDGES:
                spill()
    if any(len(codes) for codes, _ in held):
        spill()
    return scan


def _stride() -> int:
    return max(RUN_EDGES // _SAMPLES_A_RUN, 1)


def read_weights(values: pa.Array, part: FilePart, name: str) -> NDArray[np.float32]:
    return to_float32(to_numbers(values, part.origin(name)))


def check_weights(weights: NDArray[np.float32], part: FilePart, columns: EdgeColumns, ends: list[pa.Array]) -> None:
    bad = np.flatnonzero(~((weights >= 0) & (weights < np.inf)))
    if len(bad):
        raise InputError(
            f"{part.origin(str(columns.weight))} has a weight that is missing, negative or infinite: {weights[bad[0]]} "
            f"on the edge from {ends[0][bad[0]].as_py()!r} to {ends[1][bad[0]].as_py()!r}. "
            "Correct it, or leave out data.edges.weight."
        )


def _sort(held: list[tuple[Codes, Weights]]) -> tuple[Codes, Weights]:
    """Empties `held`."""
    codes = np.concatenate([codes for codes, _ in held])
    weights = [weights for _, weights in held if weights is not None]
    held.clear()
    if not weights:
        codes.sort()
        return codes, None
    order = np.argsort(codes)
    return codes[order], np.concatenate(weights)[order]


def _piece_bounds(samples: list[Codes]) -> list[int]:
    """Codes that cut the runs into pieces of about equal size. A cut may fall within a hub's edges."""
    rising = np.sort(np.concatenate([np.empty(0, np.int64), *samples])) & ~1
    step = max(RUN_EDGES // _stride(), 1)
    return [0, *sorted(set(rising[step::step].tolist()) - {0}), 2**63 - 1]


def _cuts(runs: list[Path], bounds: list[int]) -> NDArray[np.int64]:
    """[pieces, runs, 4]: where in a run a piece has its first edge, its added reverse, the rest, and its end."""
    codes = np.array([[first, first + 1, first + 2, end] for first, end in pairwise(bounds)])
    cuts = np.empty((len(codes), len(runs), 4), np.int64)
    for at, run in enumerate(runs):
        cuts[:, at] = np.searchsorted(np.memmap(run, np.int64, "r"), codes)
    return cuts


def _merge(runs: list[Path], weighted: bool, first: int, cuts: NDArray[np.int64], target: Path) -> _Merge:
    held: list[tuple[Codes, Weights]] = [(np.empty(0, np.int64), np.empty(0, np.float32) if weighted else None)]
    # No cut falls among one edge's repeats, so a piece's first edge, and its added reverse, may have any number.
    for at in range(3):
        spans = zip(runs, cuts[:, at : at + 2].tolist(), strict=True)
        places = [(run, start, stop) for run, (start, stop) in spans if stop > start]
        if at < 2 and sum(stop - start for _, start, stop in places) > RUN_EDGES:
            held.append(_as_two_rows(first + at, places, weighted))
        else:
            held += [_read_run(*place, weighted) for place in places]
    codes, weights = _sort(held)

    starts = run_starts(codes)
    repeats = codes[~starts]
    repeated = decode(np.unique(repeats[repeats & 1 == 0][: 1 << 16])[:_EXAMPLES])
    if weights is not None and len(repeats):
        weights = add_repeats(weights, starts)
    # An added reverse that the user gave as well is dropped.
    columns = {} if weights is None else {"weight": weights[run_starts(codes[starts] >> 1)]}
    src, dst = np.empty((2, len(codes)), np.int32)
    count, reverses = _graph.distinct_edges(codes, src, dst)
    src, dst = src[:count], dst[:count]
    write_columns(target, {"src": src, "dst": dst} | columns)
    return _Merge(
        given=count - reverses,
        loops=int(np.count_nonzero(src == dst)),
        imbalance=imbalance(src, dst),
        repeated=list(zip(repeated[0].tolist(), repeated[1].tolist(), strict=True)),
    )


def _read_run(run: Path, start: int, stop: int, weighted: bool) -> tuple[Codes, Weights]:
    codes = np.fromfile(run, np.int64, stop - start, offset=8 * start)
    weights = run.with_suffix(".weights")
    return codes, np.fromfile(weights, np.float32, stop - start, offset=4 * start) if weighted else None


def _as_two_rows(code: int, places: list[tuple[Path, int, int]], weighted: bool) -> tuple[Codes, Weights]:
    """All of one edge's repeats, read a run at a time. Two rows show that it repeats, and one has the weight."""
    if not weighted:
        return np.array([code, code]), None
    sums = np.zeros(256)  # floats with one exponent add exactly in float64, and so in any order
    for run, start, stop in places:
        weights = np.fromfile(run.with_suffix(".weights"), np.float32, stop - start, offset=4 * start)
        sums += np.bincount(weights.view(np.int32) >> 23, weights, minlength=256)
    return np.array([code, code]), to_float32(np.array([math.fsum(sums), 0]))


def add_repeats(weights: NDArray[np.float32], starts: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Each edge's weights add from the smallest up, so that the order of the rows cannot change the rounding."""
    # The bits of floats that are not negative sort as the floats do.
    ordered = np.sort((np.cumsum(starts) << 32) | weights.view(np.int32)).astype(np.int32).view(np.float32)
    sums = to_float32(np.add.reduceat(ordered, np.flatnonzero(starts), dtype=np.float64))
    if np.isinf(sums).any():
        raise InputError("The weights of a repeated edge add up to more than float32 holds. Scale data.edges.weight.")
    return sums


def imbalance(src: NDArray[np.int32], dst: NDArray[np.int32]) -> int:
    """A sum of hashes in which an edge and its reverse cancel, modulo 2^64."""
    return int(_graph.imbalance(src, dst))

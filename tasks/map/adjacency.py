"""Undirected graphs on disk, as orderings and partitioners need them. Training never sees these edges."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.map.limits import require_disk, require_memory

CHUNK_EDGES = 1 << 23
# Each chunk of the undirected graph takes a scan of all edges, so chunks grow rather than pass this count.
MOST_SCANS = 8
CHUNKS_AT_ONCE = 2  # each on a thread, as the other workers have nothing to do meanwhile

Rows = tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]  # lengths, neighbours, weights


@dataclass(frozen=True)
class Adjacency:
    """A symmetric CSR matrix without repeats. Self loops may be present, and count for nothing."""

    offsets: NDArray[np.int64]  # [nodes + 1]
    neighbours: NDArray[np.int32]  # [entries], two for each edge
    weights: NDArray[np.int32] | None = None  # [entries]; in a coarse graph, how many edges each stands for

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_entries(self) -> int:
        return len(self.neighbours)

    @classmethod
    def open(cls, folder: Path) -> Self:
        paths = (folder / f"{name}.npy" for name in ("offsets", "neighbours", "weights"))
        return cls(*(np.load(path, mmap_mode="r") for path in paths if path.exists()))


def row_ranges(offsets: NDArray[np.int64], edges: int) -> Iterator[tuple[int, int]]:
    """Consecutive (start, stop) ranges of rows with at most `edges` entries; a longer row is a range by itself."""
    start = 0
    while start < len(offsets) - 1:
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + edges, side="right")) - 1)
        yield start, stop
        start = stop


@contextmanager
def appending(path: Path, dtype: DTypeLike) -> Iterator[BinaryIO]:
    """Yield a file for the raw values of a one-dimensional .npy array, whose length need not be known."""
    item = np.dtype(dtype)

    def write_header(length: int) -> None:
        # NumPy pads the header, so that its size does not depend on the length.
        np.lib.format.write_array_header_1_0(file, {"descr": item.str, "fortran_order": False, "shape": (length,)})

    with path.open("wb") as file:
        write_header(0)
        start = file.tell()
        yield file
        length = (file.tell() - start) // item.itemsize
        file.seek(0)
        write_header(length)


def write_rows(folder: Path, chunks: Iterable[Rows], *, weighted: bool) -> Adjacency:
    folder.mkdir(parents=True, exist_ok=True)
    lengths = [np.zeros(1, np.int64)]
    with (
        appending(folder / "neighbours.npy", np.int32) as neighbours,
        appending(folder / "weights.npy", np.int32) as weights,
    ):
        for chunk in chunks:
            lengths.append(chunk[0])
            neighbours.write(chunk[1].data)
            weights.write(chunk[2].data)
            del chunk  # or two chunks would be in memory at once
    if not weighted:
        (folder / "weights.npy").unlink()
    np.save(folder / "offsets.npy", np.cumsum(np.concatenate(lengths)))
    return Adjacency.open(folder)


@dataclass(frozen=True)
class Undirected:
    """Where a worker finds a stored graph's undirected form."""

    graph: StoredGraph
    folder: Path | None  # None if the stored edges are symmetric already

    def open(self) -> Adjacency:
        if self.folder is not None:
            return Adjacency.open(self.folder)
        topology = self.graph.topology()
        return Adjacency(topology.offsets, topology.sources)


def undirected(graph: StoredGraph, store: StageStore, pool: Executor) -> Undirected:
    """Made once for a topology, as a stage folder that the orderings and every mapping share."""
    inputs = {"version": 1, "topology": graph.fingerprints.topology}
    stage = store.build("undirected", inputs, lambda folder: pool.submit(_symmetrise, graph, folder).result())
    return Undirected(graph, None if stage.manifest["symmetric"] else stage.folder)


def _symmetrise(graph: StoredGraph, folder: Path) -> dict[str, Any]:
    chunk = max(2 * CHUNK_EDGES, 2 * graph.num_edges // MOST_SCANS)
    held = min(CHUNKS_AT_ONCE * chunk, 2 * graph.num_edges)
    require_memory("Making the edges undirected", graph, 48 * graph.num_nodes + 4 * held)
    topology = graph.topology()  # its first use writes the mapped arrays, which is best done by one task
    # A typed graph's rows repeat a source for each type and event, which an `Adjacency` may not.
    if graph.report["edges"]["symmetric"] and graph.schema is None:
        return {"symmetric": True}
    offsets, sources = topology.offsets, topology.sources
    require_disk("Making the edges undirected", graph, folder, 8 * (graph.num_nodes + graph.num_edges))
    degrees = topology.in_degrees()
    _graph.count_nodes(sources, degrees)
    ranges = row_ranges(offsets_of(degrees), chunk)
    write_rows(folder, _in_turn(partial(_graph.undirected_rows, offsets, sources, degrees), ranges), weighted=False)
    return {"symmetric": False}


def _in_turn(rows_of: Callable[[int, int], Rows], ranges: Iterable[tuple[int, int]]) -> Iterator[Rows]:
    with ThreadPoolExecutor(CHUNKS_AT_ONCE) as threads:
        started: deque[Future[Rows]] = deque()
        for start, stop in ranges:
            if len(started) == CHUNKS_AT_ONCE:
                yield started.popleft().result()
            started.append(threads.submit(rows_of, start, stop))
        while started:
            yield started.popleft().result()


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets

"""Spilled features as runs: files of raw rows in the order of the nodes. A stored piece is one slice of every run."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halograph.tasks.ingest.feature_columns import TERM_KINDS, Block, Layout, conform
from halograph.tasks.ingest.nodes import Chunk
from halograph.tasks.ingest.work import run_all

_CHUNKS_A_RUN = 8  # of those that have to be written again


@dataclass(frozen=True)
class Slices:
    """Where the rows of one piece are."""

    runs: list[Path]
    width: int
    nodes: Path  # int32: the node of each row of the runs, end to end
    starts: NDArray[np.int64]  # [runs]: the place of each one's first row in `nodes`
    spans: NDArray[np.int64]  # [runs, 2]: the start and stop of the piece's rows in each

    def read(self, start: int, stop: int) -> Block:
        """`start` and `stop` are the piece's, as node indices."""
        rows, nodes = np.empty((stop - start, self.width), np.float32), np.load(self.nodes, mmap_mode="r")
        for run, base, (first, last) in zip(self.runs, self.starts.tolist(), self.spans.tolist(), strict=True):
            if first < last:
                values = np.fromfile(run, np.float32, (last - first) * self.width, offset=4 * first * self.width)
                rows[nodes[base + first : base + last] - start] = values.reshape(-1, self.width)
        return rows


def sorted_slices(
    chunks: Sequence[Chunk],
    layouts: list[Layout],
    order: NDArray[np.int64],
    pieces: list[tuple[int, int]],
    scratch: Path,
    pool: Executor,
) -> list[Slices]:
    """For each piece. `layouts` are the agreed ones, and `order` has each node's row, counted through the chunks."""
    firsts = np.cumsum([0, *(chunk.rows for chunk in chunks)]).tolist()
    nodes = np.empty(len(order), np.int32)
    nodes[order] = np.arange(len(order), dtype=np.int32)
    by_chunk = np.split(nodes, firsts[1:-1])
    for chunk, its_nodes in zip(chunks, by_chunk, strict=True):
        if chunk.path.with_suffix(".order").exists():
            its_nodes[:] = its_nodes[np.fromfile(chunk.path.with_suffix(".order"), np.int32)]

    runs: list[Path] = []
    starts, calls = [], []
    for at in range(0, len(chunks), _CHUNKS_A_RUN):
        group = range(at, min(at + _CHUNKS_A_RUN, len(chunks)))
        if all(_is_run(chunks[each], by_chunk[each]) for each in group):
            runs += [chunks[each].path.with_suffix(".values") for each in group]
            starts += firsts[group.start : group.stop]
        else:
            runs.append(scratch / f"sorted-{at}")
            starts.append(firsts[at])
            calls.append((chunks[group.start : group.stop], firsts[at], layouts, runs[-1]))
    if calls:
        np.save(scratch / "chunk-nodes.npy", nodes)
        run_all(pool, _write_run, calls)
    for chunk in (chunk for rewritten, *_ in calls for chunk in rewritten):
        chunk.path.with_suffix(".values").unlink()

    bounds, cuts = np.array([*(start for start, _ in pieces), len(nodes)], np.int32), []
    for its_nodes in np.split(nodes, starts[1:]):
        its_nodes.sort()
        cuts.append(np.searchsorted(its_nodes, bounds))
    np.save(scratch / "run-nodes.npy", nodes)
    shared = runs, sum(layout.width for layout in layouts), scratch / "run-nodes.npy", np.array(starts)
    spans = np.array(cuts)
    return [Slices(*shared, spans[:, at : at + 2]) for at in range(len(pieces))]


def _is_run(chunk: Chunk, nodes: NDArray[np.int32]) -> bool:
    return not _has_own_coding(chunk) and bool((nodes[:-1] < nodes[1:]).all())


def _has_own_coding(chunk: Chunk) -> bool:
    """Whether its values may differ from what the whole column's layout makes of them."""
    return any(layout.kind in ("category", "gaps", *TERM_KINDS) for layout in chunk.layouts)


def _write_run(chunks: Sequence[Chunk], first: int, layouts: list[Layout], run: Path) -> None:
    """Consecutive chunks, whose rows start at `first`."""
    count = sum(chunk.rows for chunk in chunks)
    order = np.argsort(np.load(run.with_name("chunk-nodes.npy"), mmap_mode="r")[first : first + count])
    places = np.empty_like(order)
    places[order] = np.arange(count)
    rows = np.empty((count, sum(layout.width for layout in layouts)), np.float32)
    done = 0
    for chunk in chunks:
        block = np.fromfile(chunk.path.with_suffix(".values"), np.float32).reshape(chunk.rows, -1)
        if _has_own_coding(chunk):
            blocks = np.split(block, np.cumsum([layout.width for layout in chunk.layouts])[:-1], axis=1)
            block = np.hstack([conform(*column) for column in zip(blocks, chunk.layouts, layouts, strict=True)])
        rows[places[done : done + chunk.rows]] = block
        done += chunk.rows
    rows.tofile(run)

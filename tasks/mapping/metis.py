"""METIS in a process of its own: pymetis holds the GIL throughout, and ends its process on an internal error.

The child runs this file as a script, so it imports nothing from Halograph at the top.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from halograph.tasks.mapping.adjacency import Adjacency

PR_SET_PDEATHSIG = 1
# METIS keeps the best of several attempts. They are worth their time while all together cover this many entries.
ATTEMPT_ENTRIES = 2_000_000
MOST_ATTEMPTS = 8


def metis(
    graph: "Adjacency", weights: NDArray[np.int64], shares: NDArray[np.float64], scratch: Path
) -> NDArray[np.int32]:
    """A part for each node, with few edges cut. Parts may be empty or far from `shares`: the caller checks."""
    from halograph.storage.errors import RunError

    if graph.num_nodes <= len(shares):
        return np.arange(graph.num_nodes, dtype=np.int32)
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        edge_weights = np.ones(graph.num_entries, np.int32) if graph.weights is None else graph.weights
        np.savez(
            folder / "graph.npz",
            offsets=graph.offsets,
            neighbours=graph.neighbours,
            edge_weights=edge_weights,
            weights=weights,
            shares=shares / shares.sum(),
        )
        # The child dies with the thread that started it, which is why this call blocks.
        command = [sys.executable, "-P", __file__, name, str(os.getpid())]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if child.returncode != 0:
            cause = signal.strsignal(-child.returncode) if child.returncode < 0 else child.stderr.strip()[-500:]
            raise RunError(
                f"METIS failed on {graph.num_nodes:,} nodes and {graph.num_entries // 2:,} edges: {cause}. "
                "Check the worker's free memory; `mapping.strategy: random` does without METIS."
            )
        return np.load(folder / "parts.npy")


def _child(folder: Path, parent: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("the parent ended before METIS started")
    import pymetis

    with np.load(folder / "graph.npz") as arrays:
        offsets, neighbours = arrays["offsets"], arrays["neighbours"]
        # Self loops corrupt METIS's heap.
        kept = neighbours != np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
        offsets = offsets - np.searchsorted(np.flatnonzero(~kept), offsets)
        neighbours, edge_weights = (values[kept].astype(np.int64) for values in (neighbours, arrays["edge_weights"]))
        weights, shares = arrays["weights"], arrays["shares"].tolist()
    attempts = int(np.clip(ATTEMPT_ENTRIES // max(len(neighbours) + len(offsets), 1), 1, MOST_ATTEMPTS))
    result = pymetis.part_graph(
        len(shares),
        pymetis.CSRAdjacency(offsets, neighbours),
        vweights=weights,
        eweights=edge_weights if len(neighbours) else None,
        tpwgts=shares,
        recursive=False,
        options=pymetis.Options(seed=0, ncuts=attempts),
    )
    np.save(folder / "parts.npy", np.asarray(result.vertex_part, dtype=np.int32))


if __name__ == "__main__":
    _child(Path(sys.argv[1]), int(sys.argv[2]))

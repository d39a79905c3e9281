"""METIS in a process of its own: pymetis holds the GIL throughout, and ends its process on an internal error.

The child runs this file as a script, which spares it the imports of the rest of the package.
"""

import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import RunError
from halograph.tasks.cluster.processes import log_tail, spawn_python

if TYPE_CHECKING:
    from halograph.tasks.map.adjacency import Adjacency

# METIS keeps the best of several attempts. They are worth their time while all together cover this many entries.
ATTEMPT_ENTRIES = 2_000_000
MOST_ATTEMPTS = 8


def metis(
    graph: "Adjacency", weights: NDArray[np.int64], shares: NDArray[np.float64], scratch: Path
) -> NDArray[np.int32]:
    """A part for each node, with few edges cut. Parts may be empty or far from `shares`: the caller checks."""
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
        status = spawn_python([__file__, name], folder / "log").wait()
        if status != 0:
            cause = signal.strsignal(-status) if status < 0 else log_tail(folder / "log", 3)
            raise RunError(
                f"METIS failed on {graph.num_nodes:,} nodes and {graph.num_entries // 2:,} edges: {cause}. "
                "Check the worker's free memory; `mapping.strategy: random` does without METIS."
            )
        return np.load(folder / "parts.npy")


def _child(folder: Path) -> None:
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
    _child(Path(sys.argv[1]))

"""The reorder stage: orders of the nodes that put neighbours' rows near each other in memory."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.job import ORDERINGS
from halograph.storage.stages import Stage, StageStore, read_manifest
from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.ingest.work import run_all
from halograph.tasks.map.adjacency import Adjacency, Undirected, undirected
from halograph.tasks.map.coarsen import Level
from halograph.tasks.map.limits import require_memory

VERSION = 1
BYTES_PER_NODE = 96
# Below these sizes the rows fit in the CPU's caches whatever their order, or aggregating them takes no time.
FEWEST_NODES = 8_192
FEWEST_EDGES = 200_000
# The most nodes in a community at each level: at 64 float32 channels, 1 MB of rows and then 16 MB.
COMMUNITY_SIZES = (4_096, 65_536)


def candidates(graph: StoredGraph) -> tuple[str, ...]:
    """The orderings that are worth timing for `reorder: auto`."""
    if graph.num_nodes < FEWEST_NODES or graph.num_edges < FEWEST_EDGES:
        return ("none",)
    return ORDERINGS


def reorder(graph: StoredGraph, methods: Sequence[str], store: StageStore, pool: Executor) -> Stage:
    """Compute the named orderings, each as one task. The manifest's `seconds` has what each cost."""
    for method in methods:
        if method not in ORDERINGS:
            raise InputError(f"reorder is {method!r}; use one of auto, {', '.join(ORDERINGS)}.")
    wanted = [method for method in reversed(ORDERINGS) if method in methods and method != "none"]  # dearest first

    def write(folder: Path) -> dict[str, Any]:
        seconds = {"none": 0.0}
        if wanted:
            edges = undirected(graph, store, pool)
            (folder / "scratch").mkdir()
            costs = run_all(pool, _write_order, [(edges, method, folder) for method in wanted])
            seconds.update(zip(wanted, costs, strict=True))
            shutil.rmtree(folder / "scratch")
        return {"version": VERSION, "nodes": graph.num_nodes, "seconds": seconds}

    return store.build("reorder", {"version": VERSION, "topology": graph.fingerprints.topology, "of": wanted}, write)


def load_order(stage_folder: Path, method: str) -> NDArray[np.int32]:
    """The stored index of the node at each position."""
    if method == "none":
        return np.arange(read_manifest(stage_folder)["nodes"], dtype=np.int32)
    return np.load(stage_folder / f"{method}.npy")


def _write_order(edges: Undirected, method: str, folder: Path) -> float:
    require_memory(f"The {method} ordering", edges.graph, BYTES_PER_NODE * edges.graph.num_nodes)
    started = time.perf_counter()
    graph = edges.open()
    if method == "degree":
        order = np.argsort(-np.diff(graph.offsets), kind="stable").astype(np.int32)
    elif method == "rcm":
        order = _reverse_cuthill_mckee(graph)
    else:
        level = Level(graph, np.ones((graph.num_nodes, 1), np.int64))
        order = _by_community(level, COMMUNITY_SIZES, Path(tempfile.mkdtemp(dir=folder / "scratch")))
    np.save(folder / f"{method}.npy", order)
    return time.perf_counter() - started


def _reverse_cuthill_mckee(graph: Adjacency) -> NDArray[np.int32]:
    by_degree = np.argsort(np.diff(graph.offsets), kind="stable").astype(np.int32)
    return _graph.cuthill_mckee(graph.offsets, graph.neighbours, by_degree)[::-1].copy()


def _by_community(level: Level, sizes: Sequence[int], scratch: Path) -> NDArray[np.int32]:
    """Each community is one run, breadth first within; the runs are in the same kind of order, one level up."""
    order = _reverse_cuthill_mckee(level.graph)
    if not sizes:
        return order
    cluster = level.clusters(np.array(sizes[:1]))
    cluster_order = _by_community(level.contract(cluster, scratch / str(sizes[0])), sizes[1:], scratch)
    return order[np.argsort(positions_of(cluster_order)[cluster[order]], kind="stable")]


def positions_of(order: NDArray[np.int32]) -> NDArray[np.int32]:
    """The inverse permutation: where each node stands in `order`."""
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order), dtype=np.int32)
    return positions

"""The map stage: which worker owns which node."""

import math
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.mapping import OWNER
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.map.adjacency import Undirected, undirected
from halograph.tasks.map.coarsen import Level
from halograph.tasks.map.limits import require_memory
from halograph.tasks.map.multilevel import cut
from halograph.tasks.map.quotas import Quotas, row_weights
from halograph.tasks.workload import node_counts
from halograph.trainer.objectives.base import Objective

VERSION = 1
STRATEGIES = ("equal", "proportional", "random")
BYTES_PER_NODE = 128


def map_nodes(
    graph: StoredGraph,
    shares: Mapping[str, float],
    strategy: Literal["equal", "proportional", "random"],
    store: StageStore,
    pool: Executor,
    *,
    balance: type[Objective] | None = None,
) -> Stage:
    """Give each node an owner. `shares` is each worker's relative speed, in rank order.

    Only `proportional` heeds the speeds. Given an objective to `balance`, its training seeds follow the shares too.
    In a typed graph, a node with a wide row counts as several.
    """
    fractions = _fractions(shares, strategy)
    several = len(fractions) > 1
    method = "metis" if several and strategy != "random" else "random"
    balance = balance if several else None
    inputs = {
        "version": VERSION,
        "topology": graph.fingerprints.topology,
        "method": method,
        "shares": fractions,
        "labels": graph.fingerprints.labels if balance else None,
    }
    # Random owners are even in each type as it is.
    weights = row_weights([table.raw_width for table in graph.node_tables]).tolist() if method == "metis" else [1]
    inputs |= {"weights": weights} if max(weights) > 1 else {}

    def write(folder: Path) -> dict[str, Any]:
        pool.submit(_check_size, graph).result()  # before any edge is read
        edges = undirected(graph, store, pool) if method == "metis" else None
        (folder / "scratch").mkdir()
        pool.submit(_write_owners, graph, edges, fractions, balance, weights, folder).result()
        shutil.rmtree(folder / "scratch")
        return {"shares": fractions}

    return store.build("map", inputs, write)


def _fractions(shares: Mapping[str, float], strategy: str) -> list[float]:
    if strategy not in STRATEGIES:
        raise InputError(f"mapping.strategy is {strategy!r}; use one of {', '.join(STRATEGIES)}.")
    if not shares:
        raise InputError("There is no worker to map the graph to. Start one, or give --workers.")
    if strategy != "proportional":
        shares = dict.fromkeys(shares, 1.0)
    for name, speed in shares.items():
        if not 0 < speed < math.inf:
            raise InputError(f"Worker {name} has speed {speed}; a proportional mapping needs finite speeds above 0.")
    # Rounded, so that speeds in the same proportion give the same stage.
    return [float(f"{speed / sum(shares.values()):.12g}") for speed in shares.values()]


def _check_size(graph: StoredGraph) -> None:
    require_memory("Mapping", graph, BYTES_PER_NODE * graph.num_nodes)


def _write_owners(
    graph: StoredGraph,
    edges: Undirected | None,
    fractions: list[float],
    balance: type[Objective] | None,
    weights: list[int],
    folder: Path,
) -> None:
    _check_size(graph)
    seeds = balance.seeds(graph, TRAIN) if balance else np.zeros(graph.num_nodes, bool)
    others = np.repeat(weights, node_counts(graph)) - seeds if max(weights) > 1 else ~seeds
    quotas = Quotas.of(np.array(fractions), int(seeds.sum() + others.sum()), int(seeds.sum()))
    kinds = np.stack([seeds, others], axis=1) if seeds.any() else others[:, None]
    if edges is None:
        owner = _random_owners(kinds, quotas)
    else:
        # A folder for each attempt, since Dask reruns the task of a worker that died.
        scratch = Path(tempfile.mkdtemp(dir=folder / "scratch"))
        owner = cut(Level(edges.open(), kinds.astype(np.int64)), quotas, scratch)
    np.save(folder / OWNER, owner)


def _random_owners(kinds: NDArray[np.bool_], quotas: Quotas) -> NDArray[np.int32]:
    generator = np.random.default_rng(0)
    owner = np.empty(len(kinds), np.int32)
    for members, sizes in zip(kinds.T, quotas.targets.T, strict=True):
        owner[members] = generator.permutation(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
    return owner

"""The partition stage: renumber the nodes by owner and order, and write what the ranks read."""

import operator
from concurrent.futures import Executor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage import partition as layout
from halograph.storage.graph import StoredGraph
from halograph.storage.mapping import Mapping
from halograph.storage.stages import Stage, StageStore
from halograph.storage.topology import OPTIONAL_ARRAYS, Topology, spans
from halograph.tasks import _graph  # type: ignore[attr-defined]
from halograph.tasks.ingest.work import run_all
from halograph.tasks.map.adjacency import appending, offsets_of, row_ranges
from halograph.tasks.map.limits import require_disk, require_memory
from halograph.tasks.reorder import load_order, positions_of

VERSION = 1
BYTES_PER_NODE = 72
CHUNK_EDGES = 1 << 20  # NumPy takes about 40 bytes of temporaries for each
POSITIONS = "positions.npy"  # by stored index; only the stage's own tasks need it


def partition(
    graph: StoredGraph, mapping_stage: Stage, reorder_stage: Stage, method: str, store: StageStore, pool: Executor
) -> Stage:
    """Write a `PartitionedGraph`, with each part in the order that `method` names."""
    if method not in reorder_stage.manifest["seconds"]:
        raise ValueError(f"the reorder stage has no {method!r} ordering")
    inputs = {
        "version": VERSION,
        "topology": graph.fingerprints.topology,
        "features": graph.fingerprints.features,
        "mapping": mapping_stage.key,
        # Not the reorder stage's key, which also depends on the orderings that were not chosen.
        "order": [method, reorder_stage.manifest["version"]],
    }

    def write(folder: Path) -> dict[str, Any]:
        edges = graph.num_edges + (graph.num_all_edges if graph.holds_out_edges else 0)
        edge_bytes = 4 + 4 * graph.weighted + 8 * graph.has_edge_ids + 2 * bool(graph.schema) + 8 * graph.timed
        tables = graph.node_tables
        values = sum(each.raw_width * each.feature_pieces[-1][1] for each in tables if each.feature_pieces)
        size = edge_bytes * edges + 44 * graph.num_nodes + 4 * values
        require_disk("Writing the partition", graph, folder, size)
        layout.feature_files(folder, 0)[0].parent.mkdir()
        bounds = pool.submit(_renumber, graph, mapping_stage.folder, reorder_stage.folder, method, folder).result()
        writes: list[tuple[Any, ...]] = [(_write_topology, graph, False, bounds, folder)]
        writes += [(_write_topology, graph, True, bounds, folder)] if graph.holds_out_edges else []
        pieces = [(at, piece) for at, each in enumerate(tables) for piece in range(len(each.feature_pieces))]
        writes += [(_write_features, graph, *piece, number, folder) for number, piece in enumerate(pieces)]
        parts, *_ = run_all(pool, operator.call, writes)
        (folder / POSITIONS).unlink()
        return {
            "bounds": bounds,
            "order": method,
            "holds_out_edges": graph.holds_out_edges,
            "raw_width": graph.raw_width,
            "feature_pieces": len(pieces),
            **({"pieces_by_type": [len(each.feature_pieces) for each in tables]} if graph.schema else {}),
            "quality": _quality(graph, parts, mapping_stage.manifest["shares"]),
        }

    return store.build("partition", inputs, write)


def _renumber(graph: StoredGraph, mapping_folder: Path, reorder_folder: Path, method: str, folder: Path) -> list[int]:
    require_memory("Writing the partition", graph, BYTES_PER_NODE * graph.num_nodes)
    mapping, order = Mapping.open(mapping_folder), load_order(reorder_folder, method)
    nodes = order[np.argsort(mapping.owner[order], kind="stable")]
    np.save(folder / layout.NODES, nodes)
    np.save(folder / layout.KEYS, graph.keys()[nodes])
    np.save(folder / POSITIONS, positions_of(nodes))
    return offsets_of(np.bincount(mapping.owner, minlength=mapping.num_parts)).tolist()


def _write_features(graph: StoredGraph, table: int, piece: int, number: int, folder: Path) -> None:
    """One piece of one of the graph's `node_tables`, as the partition's piece `number`."""
    stored, first = graph.node_tables[table], graph.schema.nodes[table].start if graph.schema else 0
    positions = np.load(folder / POSITIONS, mmap_mode="r")[first:][slice(*stored.feature_pieces[piece])]
    rows = np.argsort(positions)
    positions_file, values_file = layout.feature_files(folder, number)
    np.save(positions_file, positions[rows])
    np.save(values_file, stored.read_features(piece, rows))


def _write_topology(graph: StoredGraph, all_edges: bool, bounds: list[int], folder: Path) -> list[dict[str, int]]:
    """Write the renumbered edges and GCN's degrees in one pass, and return each part's counts."""
    stored, keys = graph.topology(all_edges), graph.keys()
    nodes, positions = np.load(folder / layout.NODES), np.load(folder / POSITIONS)
    target = folder / layout.ALL_EDGES if all_edges else folder
    (target / layout.TOPOLOGY).mkdir(parents=True, exist_ok=True)
    offsets = offsets_of(stored.in_degrees()[nodes])
    degrees, loops = np.empty(graph.num_nodes), np.empty(graph.num_nodes)
    key_ranks = None if stored.ids is None or graph.schema else positions_of(np.argsort(keys).astype(np.int32))
    keyed_positions = keys >> 32 << 32 | positions
    parts = []
    with ExitStack() as stack:
        files = {
            name: stack.enter_context(appending(target / layout.TOPOLOGY / f"{name}.npy", values.dtype))
            for name in ("sources", *OPTIONAL_ARRAYS)
            if (values := getattr(stored, name)) is not None
        }
        for first, last in pairwise(bounds):
            in_halo, cut = np.zeros(graph.num_nodes, bool), 0
            for start, stop in row_ranges(offsets[first : last + 1], CHUNK_EDGES):
                rows = slice(first + start, first + stop)
                if graph.schema:
                    chunk = _in_stored_order(stored, nodes[rows], positions)
                elif key_ranks is None:
                    chunk = _permuted(stored, nodes[rows], keyed_positions, keys)
                else:
                    chunk = _permuted_with_ids(stored, nodes[rows], positions, key_ranks)
                for name, file in files.items():
                    file.write(getattr(chunk, name).data)
                degrees[rows], loops[rows] = chunk.gcn_terms(rows.start)
                remote = chunk.sources[(chunk.sources < first) | (chunk.sources >= last)]
                in_halo[remote] = True
                cut += len(remote)
            edges = int(offsets[last] - offsets[first])
            parts.append({"nodes": last - first, "edges": edges, "halo_rows": int(in_halo.sum()), "cut": cut})
    np.save(target / layout.TOPOLOGY / "offsets.npy", offsets)
    np.save(target / layout.GCN_DEGREES, degrees)
    if (loops != 1).any():
        np.save(target / layout.LOOP_WEIGHTS, loops)
    return parts


def _permuted(
    stored: Topology, rows: NDArray[np.int32], keyed_positions: NDArray[np.int64], keys: NDArray[np.int64]
) -> Topology:
    """A node's keyed position is its key, with its position in place of the lower half."""
    offsets = offsets_of(stored.offsets[1:][rows] - stored.offsets[rows])
    sources = np.empty(offsets[-1], np.int32)
    weights = None if stored.weights is None else np.empty(offsets[-1], np.float32)
    _graph.permute_rows(stored.offsets, stored.sources, stored.weights, rows, keyed_positions, keys, sources, weights)
    return Topology(offsets, sources, weights)


def _in_stored_order(stored: Topology, rows: NDArray[np.int32], positions: NDArray[np.int32]) -> Topology:
    """A typed graph's rows are stored in an order that does not depend on the numbering."""
    lengths = stored.offsets[1:][rows] - stored.offsets[rows]
    edges = spans(stored.offsets[rows], lengths)
    others = {name: values[edges] for name in OPTIONAL_ARRAYS if (values := getattr(stored, name)) is not None}
    return Topology(offsets_of(lengths), positions[stored.sources[edges]], **others)


def _permuted_with_ids(
    stored: Topology, rows: NDArray[np.int32], positions: NDArray[np.int32], key_ranks: NDArray[np.int32]
) -> Topology:
    """The sort is stable, so parallel edges stay in their stored order, which is that of their keys."""
    lengths = stored.offsets[1:][rows] - stored.offsets[rows]
    offsets = offsets_of(lengths)
    edges = np.arange(offsets[-1]) + np.repeat(stored.offsets[rows] - offsets[:-1], lengths)
    row_of_edge = np.repeat(np.arange(len(rows)), lengths)
    edges = edges[np.argsort((row_of_edge << 32) | key_ranks[stored.sources[edges]], kind="stable")]
    weights, ids = (None if values is None else values[edges] for values in (stored.weights, stored.ids))
    return Topology(offsets, positions[stored.sources[edges]], weights, ids)


def _quality(graph: StoredGraph, parts: list[dict[str, int]], shares: list[float]) -> dict[str, Any]:
    """`imbalance` is the largest ratio of a part's nodes to its share of them, so 1 is perfect."""
    return {
        "edge_cut": sum(part["cut"] for part in parts) / max(graph.num_edges, 1),
        "halo_rows": sum(part["halo_rows"] for part in parts),
        "imbalance": max(part["nodes"] / (share * graph.num_nodes) for part, share in zip(parts, shares, strict=True)),
        "parts": [{name: part[name] for name in ("nodes", "edges", "halo_rows")} for part in parts],
    }

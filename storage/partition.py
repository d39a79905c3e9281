"""A graph as the ranks read it: renumbered to positions, so that each rank owns a contiguous range."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.stages import read_manifest
from halograph.storage.topology import Topology

NODES = "nodes.npy"
KEYS = "keys.npy"
TOPOLOGY = "topology"
ALL_EDGES = "all_edges"  # the topology, degrees and loops again with every known edge, where some are held out
GCN_DEGREES = "gcn_degrees.npy"
LOOP_WEIGHTS = "loop_weights.npy"
CHUNK_BYTES = 32 << 20


def feature_files(folder: Path, piece: int) -> tuple[Path, Path]:
    """One piece's ascending positions (int32 [rows]) and their raw features (float32 [rows, width]).

    A piece has one writer, since writes from several hosts into one file are unsafe on a network file system.
    Sorting by position makes each rank's rows one run of the file.
    """
    return folder / "features" / f"{piece:05d}.positions.npy", folder / "features" / f"{piece:05d}.values.npy"


@dataclass(frozen=True)
class PartitionedGraph:
    """A finished partition stage. Every array is indexed by position, and is mapped read-only."""

    folder: Path
    bounds: NDArray[np.int64]  # [parts + 1]; rank k owns positions bounds[k] to bounds[k + 1]
    raw_width: int
    num_pieces: int
    quality: dict[str, Any]  # edge_cut, halo_rows, imbalance, and parts: [{nodes, edges, halo_rows}]
    holds_out_edges: bool = False  # whether `all_edges` gives more edges
    # In a typed graph: how many of the pieces each node type has. They follow one another, each at its type's width.
    pieces_by_type: tuple[int, ...] | None = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        bounds = np.array(manifest["bounds"], dtype=np.int64)
        holds_out = manifest.get("holds_out_edges", False)
        by_type = tuple(manifest["pieces_by_type"]) if "pieces_by_type" in manifest else None
        sizes = manifest["raw_width"], manifest["feature_pieces"]
        return cls(folder, bounds, *sizes, manifest["quality"], holds_out, by_type)

    @property
    def num_parts(self) -> int:
        return len(self.bounds) - 1

    @property
    def num_nodes(self) -> int:
        return int(self.bounds[-1])

    def nodes(self) -> NDArray[np.int32]:
        """The stored index of the node at each position."""
        return np.load(self.folder / NODES, mmap_mode="r")

    def keys(self) -> NDArray[np.int64]:
        return np.load(self.folder / KEYS, mmap_mode="r")

    def topology(self, all_edges: bool = False) -> Topology:
        """The edges that training may see, or all. A row is in the order of (source's key, edge's key, direction).

        In a typed graph a row keeps its stored order.
        """
        return Topology.open(self._edges(all_edges) / TOPOLOGY)

    def gcn_degrees(self, all_edges: bool = False) -> NDArray[np.float64]:
        """The weight of each node's in-edges from other nodes, plus its loop weight."""
        return np.load(self._edges(all_edges) / GCN_DEGREES, mmap_mode="r")

    def loop_weights(self, all_edges: bool = False) -> NDArray[np.float64] | None:
        """The weight of each node's self loop, or 1 where it has none. None if that makes all ones."""
        path = self._edges(all_edges) / LOOP_WEIGHTS
        return np.load(path, mmap_mode="r") if path.exists() else None

    def _edges(self, all_edges: bool) -> Path:
        return self.folder / ALL_EDGES if all_edges and self.holds_out_edges else self.folder

    def feature_chunks(self, part: int, table: int = 0) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """Yield (offsets within the part, raw features) until each of the part's rows has come once.

        They are the rows of `StoredGraph.node_tables[table]`. A type without features yields nothing.
        """
        counts = self.pieces_by_type or (self.num_pieces,)
        for piece in range(sum(counts[:table]), sum(counts[: table + 1])):
            positions, values = (np.load(path, mmap_mode="r") for path in feature_files(self.folder, piece))
            step = max(1, CHUNK_BYTES // (4 * max(values.shape[1], 1)))
            first, last = np.searchsorted(positions, self.bounds[part : part + 2])
            for start in range(first, last, step):
                rows = slice(start, min(start + step, last))
                yield np.array(positions[rows], dtype=np.int64) - self.bounds[part], np.array(values[rows])

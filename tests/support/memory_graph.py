"""Graphs given as arrays, with the part of StoredGraph's interface that the stages after ingestion use."""

import hashlib
from dataclasses import dataclass

import numpy as np

from halograph.storage.graph import TRAIN, Fingerprints
from halograph.storage.topology import Topology


def _digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays if array is not None)).hexdigest()


@dataclass(frozen=True)
class MemoryGraph:
    num_nodes: int
    src: np.ndarray
    dst: np.ndarray
    weights: np.ndarray | None
    seeds: np.ndarray
    features: np.ndarray

    @classmethod
    def of(cls, n, src=(), dst=(), *, weighted=False, seeds=(), width=3):
        pairs = np.unique(np.asarray(dst, np.int64) * n + np.asarray(src, np.int64))
        weights = np.random.default_rng(0).uniform(0.5, 2, len(pairs)).astype(np.float32) if weighted else None
        features = np.arange(n * width, dtype=np.float32).reshape(n, width)
        return cls(n, pairs % n, pairs // n, weights, np.isin(np.arange(n), seeds), features)

    label_kind = "classes"
    unit = "nodes"
    holds_out_edges = has_edge_ids = False
    schema, timed, end_types, examples_are_nodes = None, False, None, True
    node_tables = property(lambda self: (self,))
    num_edges = property(lambda self: len(self.src))
    num_all_edges = num_edges
    weighted = property(lambda self: self.weights is not None)
    raw_width = property(lambda self: self.features.shape[1])

    @property
    def fingerprints(self):
        topology = _digest(self.num_nodes, self.src, self.dst, self.weights)
        return Fingerprints(topology, _digest(self.features), _digest(self.seeds))

    @property
    def report(self):
        pairs = set(zip(self.src, self.dst, strict=True))
        return {"edges": {"symmetric": all((dst, src) in pairs for src, dst in pairs)}}

    @property
    def feature_pieces(self):
        step = -(-self.num_nodes // 3)
        return tuple((start, min(start + step, self.num_nodes)) for start in range(0, self.num_nodes, step))

    def read_features(self, piece, rows=slice(None)):
        return self.features[slice(*self.feature_pieces[piece])][rows]

    def keys(self):
        return np.random.default_rng(1).integers(-(2**63), 2**63 - 1, self.num_nodes)

    def splits(self):
        return (self.seeds * TRAIN).astype(np.int8)

    def edge_table(self):
        return None

    def topology(self, all_edges=False):
        offsets = np.searchsorted(self.dst, np.arange(self.num_nodes + 1))
        return Topology(offsets, self.src.astype(np.int32), self.weights)

    def cut_share(self, owner):
        return np.mean(owner[self.src] != owner[self.dst])


def planted(communities, size, *, degree=10, noise=0.02):
    """Directed edges, self loops among them, between shuffled nodes: (community of each node, src, dst)."""
    generator = np.random.default_rng(2)
    n = communities * size
    dst = generator.integers(0, n, n * degree)
    src = dst // size * size + generator.integers(0, size, len(dst))
    src = np.where(generator.random(len(dst)) < noise, generator.integers(0, n, len(dst)), src)
    name = generator.permutation(n)
    return np.argsort(name) // size, name[src], name[dst]


def awkward_graphs():
    """The shapes that have crashed partitioners, by name."""
    generator = np.random.default_rng(3)
    src, dst = generator.integers(0, 90, (2, 400))
    return {
        "one node": MemoryGraph.of(1, [0], [0]),
        "three nodes": MemoryGraph.of(3, [0, 1], [1, 2], seeds=[1]),
        "no edges": MemoryGraph.of(40, seeds=range(8), width=0),
        "star": MemoryGraph.of(201, range(1, 201), [0] * 200, seeds=range(10)),
        "directed with loops and loners": MemoryGraph.of(100, src, dst, weighted=True, seeds=range(20)),
        "symmetric with loops": MemoryGraph.of(90, [*src, *dst], [*dst, *src], seeds=range(90)),
    }

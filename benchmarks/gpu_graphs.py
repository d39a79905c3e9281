"""The GPU benchmark's graphs, real or generated, and their orderings. Needs none of the pipeline's services."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import scipy.sparse
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee

from halograph.kernels.csr import Csr

DENSE, WEB = "ogbl-ddi", "cnr-2000"
# For a stand-in: nodes, edges drawn, the nodes in a community, and the power that skews the degrees.
SHAPES = {
    "tolokers": (11_758, 530_000, 11_758, 2.0),
    DENSE: (4_267, 1_500_000, 4_267, 2.5),
    WEB: (325_557, 2_800_000, 2_000, 3.0),
}
TINY_SHAPES = {DENSE: (12, 60, 12, 1.0), WEB: (12, 14, 6, 1.0)}


@dataclass(frozen=True)
class Edges:
    name: str
    matrix: scipy.sparse.csr_array  # symmetric, with sorted rows and no repeats

    @classmethod
    def of(cls, name, src, dst, nodes):
        pairs = (np.concatenate([dst, src]), np.concatenate([src, dst]))
        return cls(name, scipy.sparse.csr_array((np.ones(2 * len(src), bool), pairs), shape=(nodes, nodes)))

    @property
    def nodes(self):
        return self.matrix.shape[0]

    def csr(self, device):
        offsets, columns = torch.from_numpy(self.matrix.indptr), torch.from_numpy(self.matrix.indices)
        return Csr(offsets.to(device, torch.int64), columns.to(device, torch.int32), self.nodes)

    def edge_index(self, device):
        csr = self.csr(device)
        return torch.stack([csr.columns.long(), csr.rows()])

    def in_order(self, order):
        """`order` lists the old id of each new one."""
        return replace(self, matrix=self.matrix[order][:, order].sorted_indices())


def generate(name, nodes, draws, community, power):
    generator = np.random.default_rng(0)
    start = generator.integers(0, -(-nodes // community), draws) * community
    size = np.minimum(community, nodes - start)
    src, dst = start + (size * generator.random((2, draws)) ** power).astype(np.int64)
    return Edges.of(f"generated like {name}", src[src != dst], dst[src != dst], nodes)


def load(tiny=False):
    """By name, each real graph that is under $HALOGRAPH_DATA, and otherwise a stand-in whose own name says so."""
    folder, graphs = None if tiny else os.environ.get("HALOGRAPH_DATA"), {}
    for name, shape in (TINY_SHAPES if tiny else SHAPES).items():
        file = Path(folder or "", "graphs", name, "edges.parquet")
        if folder and file.is_file():
            src, dst = (column.to_numpy() for column in pq.read_table(file, columns=["src", "dst"]).columns)
            graphs[name] = Edges.of(name, src, dst, int(max(src.max(), dst.max())) + 1)
        else:
            graphs[name] = generate(name, *shape)
    return graphs


def _pipeline_orders(matrix):
    from halograph.tasks import reorder
    from halograph.tasks.map.adjacency import Adjacency
    from halograph.tasks.map.coarsen import Level

    graph = Adjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))
    level = Level(graph, np.ones((graph.num_nodes, 1), np.int64))
    with tempfile.TemporaryDirectory() as scratch:
        community = reorder._by_community(level, reorder.COMMUNITY_SIZES, Path(scratch))
    return {"rcm": reorder._reverse_cuthill_mckee(graph), "community": community}


def _stand_in_orders(matrix):
    """For a machine without the project's C++: SciPy's RCM, and within it the runs that label propagation finds."""
    rcm, nodes = reverse_cuthill_mckee(matrix, symmetric_mode=True), matrix.shape[0]
    labels, voters = np.argsort(rcm), matrix.astype(np.float32) + scipy.sparse.eye_array(nodes, dtype=np.float32)
    for _ in range(4):
        ballots = scipy.sparse.csr_array((np.ones(nodes, np.float32), labels, np.arange(nodes + 1)), matrix.shape)
        votes = (voters @ ballots).tocsr()
        labels = np.maximum.reduceat(votes.data.astype(np.int64) * nodes + votes.indices, votes.indptr[:-1]) % nodes
    return {"rcm (stand-in)": rcm, "community (stand-in)": rcm[np.argsort(labels[rcm], kind="stable")]}


def orderings(edges):
    """The graph with its ids shuffled, which is "none", and from there in each of the pipeline's orders."""
    shuffled = edges.in_order(np.random.default_rng(0).permutation(edges.nodes))
    try:
        orders = _pipeline_orders(shuffled.matrix)
    except ImportError:
        orders = _stand_in_orders(shuffled.matrix)
    orders = {"degree": np.argsort(-np.diff(shuffled.matrix.indptr), kind="stable"), **orders}
    return {"none": shuffled, **{name: shuffled.in_order(order) for name, order in orders.items()}}

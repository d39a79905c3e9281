"""Measure the GPU memory of each array that the kernels derive from a graph: its peak while built, and what is kept.

python -m benchmarks.gpu_memory
"""

import torch

from benchmarks.gpu import require_gpu, table
from halograph.kernels import Graph, indexing
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu import cusparse, extreme, hubs, tiles

DEGREE = 64
NODES = (2**15, 2**20)  # one chunk of edges, where scratch memory weighs most, and 32 chunks


def scattered(nodes, device):
    columns = torch.randint(nodes, (nodes * DEGREE,), device=device, dtype=torch.int32)
    return Csr(torch.arange(nodes + 1, device=device) * DEGREE, columns, nodes)


def banded(nodes, device):
    """Each row is shifted by 14 columns from the last, which gives the least density that is tiled."""
    columns = (torch.arange(nodes, device=device)[:, None] * 14 + torch.arange(DEGREE, device=device)) % nodes
    return Csr(torch.arange(nodes + 1, device=device) * DEGREE, columns.flatten().int(), nodes)


def builders(nodes, device):
    """(array, a function that builds it). What a function needs beforehand is not counted."""
    csr, ones = scattered(nodes, device), torch.ones(nodes, 1, device=device)
    edge_index = torch.stack([csr.columns.long(), csr.rows()])
    yield "Graph.from_edge_index", lambda: Graph.from_edge_index(edge_index, nodes)
    yield "Graph.from_csr", lambda: Graph.from_csr(csr.offsets, csr.columns, nodes)
    yield "transpose", lambda: csr.transposed
    yield "transpose with slots", lambda: indexing.transpose(csr.offsets, csr.columns, nodes, with_slots=True)
    structure = Graph.from_csr(csr.offsets, csr.columns, nodes)._structure
    yield "pattern with self loops", lambda: structure.pattern("one")
    yield "pattern in key order", structure.pattern_by_key
    yield "hubs", lambda: hubs.hubs_of(csr)
    winners = torch.zeros_like(ones, dtype=torch.int32)
    yield "positions for min and max", lambda: extreme.extreme_backward(csr, ones, winners, "neighbours").sum()
    matrix = Matrix(csr, None, ones[:, 0], ones[:, 0], ones[:, 0])
    yield "cuSPARSE matrix", lambda: cusparse._assemble(matrix, torch.float32)
    yield "density of a sparse graph", lambda: tiles.is_dense(csr)
    dense = banded(nodes, device)
    yield "tiles", lambda: tiles.tiles_of(dense)
    weighted = Matrix(dense, torch.ones(dense.num_edges, device=device))
    yield "tiles' edge weights", lambda: tiles.tile_values(weighted)


def measure(nodes, device):
    edges = nodes * DEGREE
    for name, build in builders(nodes, device):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = build()
        peak, kept = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
        del result
        yield {"array": name, "peak": peak / edges, "kept": kept / edges, "scratch MB": (peak - kept) / 1e6}


if __name__ == "__main__":
    gpu = require_gpu()
    print(torch.cuda.get_device_name(gpu))
    for count in NODES:
        print(table(f"Bytes an edge, at {count * DEGREE:,} edges", list(measure(count, gpu))))

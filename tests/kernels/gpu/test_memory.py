"""The bytes that a planner is told of, against what layers really take."""

import numpy as np
import pytest
import torch

from halograph.kernels import Graph, indexing, nn
from halograph.kernels.gpu import backend, hubs, memory, tiles
from halograph.trainer.cost import gpu_edges
from halograph.trainer.model.encoders import LightConv

WIDTH = 8
DEGREE = hubs.PIECE_EDGES + 1  # the most pieces for the fewest edges
NODE_BYTES = 64


class Light(torch.nn.Module):
    def forward(self, x, graph):
        return LightConv()((x, x), graph)


LAYERS = {
    "gcn": lambda: nn.GCNConv(WIDTH, WIDTH),
    "lightgcn": Light,
    "mean": lambda: nn.SAGEConv(WIDTH, WIDTH),
    "max": lambda: nn.SAGEConv(WIDTH, WIDTH, aggr="max"),
    "gat": lambda: nn.GATConv(WIDTH, WIDTH),
    "transformer": lambda: nn.TransformerConv(WIDTH, WIDTH),
}
CASES = pytest.mark.parametrize(
    ("aggregation", "weighted"),
    [*((name, False) for name in LAYERS), ("gcn", True), ("lightgcn", True), ("mean", True)],
)


def banded(device, nodes, stride, weighted):
    """Each row is shifted by `stride` columns from the last, and some have self loops."""
    columns = (torch.arange(nodes, device=device)[:, None] * stride + torch.arange(DEGREE, device=device)) % nodes
    offsets = torch.arange(nodes + 1, device=device) * DEGREE
    weights = torch.rand(nodes * DEGREE, device=device) if weighted else None
    keys = torch.randperm(nodes, device=device)
    return Graph.from_csr(offsets, columns.flatten(), nodes, weights=weights, keys=keys).with_backend("gpu")


def train(aggregation, graph):
    layer = LAYERS[aggregation]().to(graph.device)
    x = torch.randn(graph.num_src, WIDTH, device=graph.device, requires_grad=True)
    for _ in range(2):  # cuSPARSE takes over at the second product
        layer(x, graph).sum().backward()


@CASES
@pytest.mark.parametrize("tiled", [True, False], ids=["tiled", "untiled"])
def test_a_graph_keeps_no_more_than_is_planned(
    device, without_kernels, held_tensors, monkeypatch, aggregation, weighted, tiled
):
    monkeypatch.setattr(tiles, "FEWEST_EDGES", 0 if tiled else 2**31)
    monkeypatch.setattr(backend, "CUSPARSE_FEWEST_EDGES", 0)
    graph = banded(device, 1024, 25, weighted)
    train(aggregation, graph)
    held = sum(tensor.nbytes for tensor in held_tensors(graph))
    assert held <= gpu_edges.kept_bytes(aggregation, graph.num_edges, weighted) + NODE_BYTES * graph.num_src
    assert held >= 0.9 * gpu_edges.kept_bytes(aggregation, graph.num_edges, weighted, lean=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@CASES
@pytest.mark.parametrize("stride", [25, DEGREE], ids=["tiled", "untiled"])
@pytest.mark.parametrize("nodes", [2**14, 2**17])
def test_the_peak_is_within_the_plan(device, aggregation, weighted, stride, nodes):
    train(aggregation, banded(device, 1024, stride, weighted))  # cuBLAS takes its workspace
    before = torch.cuda.memory_allocated()
    graph = banded(device, nodes, stride, weighted)
    torch.cuda.reset_peak_memory_stats()
    train(aggregation, graph)
    edges, for_nodes = graph.num_edges, nodes * (NODE_BYTES + 12 * WIDTH * 4)
    planned = gpu_edges.kept_bytes(aggregation, edges, weighted) + gpu_edges.passing_bytes(aggregation, edges, WIDTH)
    assert torch.cuda.max_memory_allocated() - before <= planned + for_nodes


def test_a_planner_may_ask_about_every_rank_at_once():
    edges = np.array([0, 10**4, 10**9])
    assert gpu_edges.kept_bytes("gat", edges).tolist() == [gpu_edges.kept_bytes("gat", int(count)) for count in edges]
    passing = gpu_edges.passing_bytes("mean", edges, width=1)
    assert passing[0] == 0 and passing[1] > gpu_edges.SCRATCH * 10**4 and passing[2] < 10**9


def test_the_planner_has_the_kernels_constants():
    assert (gpu_edges.PIECE_EDGES, gpu_edges.CHUNK_EDGES) == (hubs.PIECE_EDGES, indexing.CHUNK_EDGES)
    assert (gpu_edges.SUMS, gpu_edges.EXTREMES) == (memory.SUMS, memory.EXTREMES)

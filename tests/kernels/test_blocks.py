"""A block that knows its whole graph gives the whole graph's results, however its nodes are numbered."""

import pytest
import torch

from halograph.kernels import Graph, nn
from halograph.kernels.graph import WholeGraph
from support.kernel_cases import assert_same, normal, results

NODES, WIDTH = 20, 6
LAYERS = {
    "gcn": lambda: nn.GCNConv(WIDTH, 4),
    "gcn widening": lambda: nn.GCNConv(WIDTH, 9),
    "sage sum": lambda: nn.SAGEConv(WIDTH, 4, aggr="sum"),
    "sage mean": lambda: nn.SAGEConv(WIDTH, 4),
    "sage max": lambda: nn.SAGEConv(WIDTH, 4, aggr="max"),
    "gin": lambda: nn.GINConv(torch.nn.Linear(WIDTH, 4)),
    "gat": lambda: nn.GATConv(WIDTH, 4, heads=2, dropout=0.4),
    "gatv2": lambda: nn.GATv2Conv(WIDTH, 4, heads=2, dropout=0.4),
    "transformer": lambda: nn.TransformerConv(WIDTH, 4, heads=2, dropout=0.4),
}
# ADJACENCY[i, j] is the weight of j -> i. Some nodes have loops.
ADJACENCY = (normal(NODES, NODES, seed=1) > 0.3) * (normal(NODES, NODES, seed=2).abs() + 0.1)
LOOPS = torch.where(ADJACENCY.diagonal() > 0, ADJACENCY.diagonal(), 1)
DEGREES = ADJACENCY.sum(1) - ADJACENCY.diagonal() + LOOPS
KEYS = (normal(NODES, seed=3) * 2**60).long()


def from_dense(adjacency, **options):
    matrix = adjacency.nonzero()
    offsets = torch.searchsorted(matrix[:, 0].contiguous(), torch.arange(len(adjacency) + 1))
    return Graph.from_csr(offsets, matrix[:, 1].int(), adjacency.shape[1], weights=adjacency[adjacency != 0], **options)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("backend", ["native", "reference", "dgl"])
def test_a_full_block_equals_its_rows_of_the_whole_graph(backend, name, request):
    if backend == "dgl":
        request.getfixturevalue("dgl")
    torch.manual_seed(0)
    layer, x = LAYERS[name]().double(), normal(NODES, WIDTH).round().requires_grad_()  # rounded, to make ties
    inputs = {"x": x, **dict(layer.named_parameters())}
    sources = torch.randperm(NODES)
    destinations = sources[:8]
    whole = WholeGraph(DEGREES[sources], LOOPS[destinations])
    block = from_dense(ADJACENCY[destinations][:, sources], keys=KEYS[sources], whole=whole)

    expected = layer(x, from_dense(ADJACENCY, keys=KEYS).with_stream(5))[destinations]
    actual = layer((x[sources], x[destinations]), block.with_stream(5).with_backend(backend))
    assert_same(results(actual, inputs), results(expected, inputs))


@pytest.fixture
def sampled():
    adjacency = ADJACENCY[:8] * (normal(8, NODES, seed=4) > -0.3)
    assert adjacency.diagonal().any()
    scale = ADJACENCY[:8].count_nonzero(1).double() / adjacency.count_nonzero(1).clamp(min=1)
    return adjacency, scale, from_dense(adjacency, whole=WholeGraph(DEGREES, LOOPS[:8], scale))


@pytest.mark.parametrize("explicit_weights", [False, True])
def test_sampled_gcn_scales_the_neighbours_and_keeps_one_loop(sampled, explicit_weights):
    adjacency, scale, block = sampled
    matrix = adjacency * scale[:, None]
    matrix.diagonal().copy_(LOOPS[:8])
    matrix = matrix * DEGREES[:8, None].rsqrt() * DEGREES.rsqrt()
    layer, x = LAYERS["gcn"]().double(), normal(NODES, WIDTH).requires_grad_()
    actual = layer((x, x[:8]), block, block.weights if explicit_weights else None)
    assert_same(results(actual, {"x": x}), results(matrix @ layer.lin(x) + layer.bias, {"x": x}))


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_a_sampled_sum_is_scaled_and_a_mean_is_not(sampled, aggr):
    adjacency, scale, block = sampled
    edges, x = (adjacency != 0).double(), normal(NODES, WIDTH)
    expected = edges @ x * (scale if aggr == "sum" else 1 / edges.sum(1).clamp(min=1))[:, None]
    torch.testing.assert_close(nn.GINConv(torch.nn.Identity(), aggr=aggr)((x, None), block), expected)
    sage = nn.SAGEConv(WIDTH, 2, aggr=aggr, root_weight=False).double()
    torch.testing.assert_close(sage(x, block), sage.lin_l(expected))


def test_gcn_refuses_options_that_whole_graph_degrees_cannot_serve(sampled):
    with pytest.raises(ValueError, match="improved=False"):
        nn.GCNConv(WIDTH, 4, improved=True)(torch.ones(NODES, WIDTH), sampled[2])

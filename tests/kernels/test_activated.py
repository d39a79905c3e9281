"""A layer that is told its activation, and that its destinations are its first sources, gives the same results."""

import pytest
import torch

from halograph.kernels import Graph, nn
from halograph.kernels.cpu import block_gat, prepare
from halograph.kernels.nn.activated import activated
from halograph.kernels.nn.arguments import block_rows
from support.kernel_cases import GRAPHS, assert_same, normal, results

LAYERS = {
    "gcn": lambda: nn.GCNConv(16, 24),
    "gcn that projects first": lambda: nn.GCNConv(16, 1),
    "sage": lambda: nn.SAGEConv(16, 24),
    "sage of an odd width": lambda: nn.SAGEConv(16, 21, "sum"),
    "sage that projects first": lambda: nn.SAGEConv(16, 1),
    "sage with options": lambda: nn.SAGEConv(16, 24, "mean", normalize=True, project=True),
    "sage without a root": lambda: nn.SAGEConv(16, 24, root_weight=False),
    "gat": lambda: nn.GATConv(16, 6, heads=3, dropout=0.3),
    "gat with a residual": lambda: nn.GATConv(16, 6, heads=3, residual=True),
    "gatv2": lambda: nn.GATv2Conv(16, 6, heads=3),
}


def block():
    edge_index, *sizes = GRAPHS["block"]
    return Graph.from_edge_index(edge_index, sizes).with_stream(3)


def with_second_derivatives(out, inputs):
    grads = torch.autograd.grad(out.sin().sum(), list(inputs.values()), create_graph=True)
    return results(torch.cat([out.flatten(), *(grad.flatten() for grad in grads)]), inputs)


@pytest.mark.parametrize("activation", ["relu", "elu"])
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_two_derivatives(monkeypatch, name, activation):
    monkeypatch.setattr(block_gat, "is_cheaper", lambda *_: True)
    torch.manual_seed(0)
    graph, layer, x = block(), LAYERS[name]().double(), normal(40, 16).requires_grad_()
    inputs, plain = {"x": x, **dict(layer.named_parameters())}, getattr(torch.nn.functional, activation)
    for measure in (results, with_second_derivatives):
        expected = measure(plain(layer((x, x[: graph.num_dst].clone()), graph.with_backend("reference"))), inputs)
        assert_same(measure(activated(layer, block_rows(x, graph), graph, activation), inputs), expected)


def test_a_hook_sees_the_result_before_its_activation():
    layer, seen = nn.GCNConv(16, 24).double(), []
    layer.register_forward_hook(lambda _, inputs, out: seen.append(out))
    out = activated(layer, normal(40, 16), block(), "relu")
    assert (seen[0] < 0).any() and torch.equal(out, seen[0].relu())


def test_attention_aggregates_first_on_sampled_blocks_only():
    assert block_gat.is_cheaper(30_000, 8_000, 48_000, 128, 4, 32)
    assert block_gat.is_cheaper(7_000, 4_500, 27_000, 10, 4, 32)
    assert not block_gat.is_cheaper(7_000, 4_500, 27_000, 1433, 4, 32)
    assert not block_gat.is_cheaper(11_000, 3_000, 260_000, 10, 4, 32)  # its edges' numbers would outweigh the rows


@pytest.mark.parametrize(("name", "aggregation"), [("gcn", "gcn"), ("sage", "mean")])
def test_a_prepared_block_leaves_the_layer_nothing_to_derive(monkeypatch, name, aggregation):
    graph, layer, x = block(), LAYERS[name]().double(), normal(40, 16).requires_grad_()
    expected = results(layer(x, block()), {"x": x})
    prepare.derive(graph, aggregation, torch.float64, backward=True)
    monkeypatch.setattr("halograph.kernels.csr.Cache.get", lambda cache, key, build: cache._values[key])
    assert_same(results(layer(x, graph), {"x": x}), expected)

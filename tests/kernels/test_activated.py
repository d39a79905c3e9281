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
    "gat that projects first": lambda: nn.GATConv(16, 5, heads=3, dropout=0.3),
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
    monkeypatch.setattr(block_gat, "is_cheaper", lambda *_: "projects first" not in name)
    monkeypatch.setattr(block_gat, "suits_projected", lambda *_: True)
    torch.manual_seed(0)
    graph, layer, x = block(), LAYERS[name]().double(), normal(40, 16).requires_grad_()
    inputs, plain = {"x": x, **dict(layer.named_parameters())}, getattr(torch.nn.functional, activation)
    for measure in (results, with_second_derivatives):
        expected = measure(plain(layer((x, x[: graph.num_dst].clone()), graph.with_backend("reference"))), inputs)
        assert_same(measure(activated(layer, block_rows(x, graph), graph, activation), inputs), expected)


@pytest.mark.parametrize("frozen", [None, "x", "lin.weight", "att_src"])
@pytest.mark.parametrize("channels", [5, 8])
@pytest.mark.parametrize("first", ["aggregates", "projects"])
def test_one_kernel_s_result_may_be_changed_in_place_whatever_is_frozen(monkeypatch, first, channels, frozen):
    monkeypatch.setattr(block_gat, "is_cheaper", lambda *_: first == "aggregates")
    monkeypatch.setattr(block_gat, "suits_projected", lambda *_: True)
    torch.manual_seed(0)
    graph, layer, x = block(), nn.GATConv(16, channels, heads=3).double(), normal(40, 16).requires_grad_()
    inputs = {"x": x, **dict(layer.named_parameters())}
    if frozen:
        inputs.pop(frozen).requires_grad_(False)
    expected = results(layer(x, graph.with_backend("reference")).relu(), inputs)
    assert_same(results(layer(x, graph).relu_(), inputs), expected)


def test_one_kernel_serves_processors_that_leave_dense_products_to_torch(monkeypatch):
    torch.manual_seed(0)
    graph, layer, x = block(), nn.GATConv(16, 32, heads=2).double(), normal(40, 16).requires_grad_()
    expected = results(layer(x, graph.with_backend("reference")), {"x": x})
    monkeypatch.setattr("halograph.kernels.dense._is_x86", lambda: False)
    monkeypatch.delattr("halograph.kernels.functional.attention")  # so that it cannot fall back
    assert_same(results(layer(x, graph), {"x": x}), expected)


def test_a_batch_of_features_is_not_taken_for_one_kernel_s_rows():
    torch.manual_seed(0)
    graph, layer, x = block(), nn.GATConv(16, 32, heads=2).double(), normal(2, 40, 16)
    expected = torch.stack([layer(member, graph).relu() for member in x])
    torch.testing.assert_close(activated(layer, x, graph, "relu"), expected)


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
    assert block_gat.suits_projected(7_000, 4_500, 27_000, 4, 32)
    assert not block_gat.suits_projected(11_000, 3_000, 260_000, 4, 32)
    assert not block_gat.suits_projected(7_000, 7_000, 27_000, 4, 32)


@pytest.mark.parametrize(("name", "aggregation"), [("gcn", "gcn"), ("sage", "mean")])
def test_a_prepared_block_leaves_the_layer_nothing_to_derive(monkeypatch, name, aggregation):
    graph, layer, x = block(), LAYERS[name]().double(), normal(40, 16).requires_grad_()
    expected = results(layer(x, block()), {"x": x})
    prepare.derive(graph, aggregation, torch.float64, backward=True)
    monkeypatch.setattr("halograph.kernels.csr.Cache.get", lambda cache, key, build: cache._values[key])
    assert_same(results(layer(x, graph), {"x": x}), expected)

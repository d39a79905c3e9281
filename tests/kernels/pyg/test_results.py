"""Each accelerated layer against plain PyG: outputs, every gradient, and which path the call took."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csc_tensor, to_torch_csr_tensor

from support.kernel_cases import assert_same
from support.pyg_cases import (
    DEVICE,
    LAYERS,
    OPTIONS,
    RELATIONS,
    TOLERANCE,
    WIDTH,
    arguments,
    assert_equal_to_pyg,
    graph,
    layer_twins,
    normal,
    per_edge,
    reasons,
    twins,
)

ATTENTION = ["gat", "gatv2", "transformer"]


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_on_awkward_graphs(name):
    blocks = [] if "gcn" in name.split() else ["block"]
    for graph_name in ("empty rows", "self loops", "parallel edges", "no edges", *blocks):
        assert_equal_to_pyg(layer_twins(name), *arguments(name, graph_name))


@pytest.mark.parametrize("name", LAYERS)
def test_pygs_message_passing_does_not_run(name, monkeypatch):
    fast, _ = layer_twins(name)
    monkeypatch.setattr(type(fast), "propagate", None)
    assert fast(*arguments(name)).isfinite().all()


@pytest.mark.parametrize("name", LAYERS)
def test_an_edge_index_object(name):
    x, edge_index, *more = arguments(name)
    for edges in (EdgeIndex(edge_index), EdgeIndex(edge_index, sparse_size=(len(x), len(x)))):
        assert_equal_to_pyg(layer_twins(name), x, edges, *more)


@pytest.mark.parametrize("name", ["sage", "sage max", "graph conv", "graph conv mean", "gin"])
def test_a_sorted_edge_index_object_which_pyg_multiplies_by(name):
    (x_src, x_dst), edge_index, *more = arguments(name, "block")
    edges = EdgeIndex(edge_index, sparse_size=(len(x_src), len(x_dst))).sort_by("col").values
    for x in ((x_src, x_dst), (x_src, None)):
        assert_equal_to_pyg(layer_twins(name), x, edges, *more)


@pytest.mark.parametrize("name", ["sage", "gin", "graph conv max", "gat ignoring edges"])
def test_no_destination_features(name):
    edge_index, *size = graph("block")
    x = (normal(size[0], WIDTH).requires_grad_(), None)
    assert_equal_to_pyg(layer_twins(name), x, edge_index, size=tuple(size))
    assert_equal_to_pyg(layer_twins(name), x, edge_index)


@pytest.mark.parametrize("name", ["gcn", "gcn weighted", "gcn cached", "light gcn", "sage", "graph conv", "gin"])
@pytest.mark.parametrize("convert", [to_torch_csr_tensor, to_torch_coo_tensor])
def test_a_sparse_matrix_and_its_entries(convert, name):
    edge_index, nodes, _ = graph()
    weights = normal(edge_index.shape[1]).abs()
    for values in (weights, torch.ones_like(weights)):
        adj_t = convert(edge_index.flip(0), values, nodes)
        assert_equal_to_pyg(layer_twins(name), normal(nodes, WIDTH).requires_grad_(), adj_t)


@pytest.mark.parametrize("name", ["gat", "gatv2", "transformer gated"])
def test_attention_on_a_sparse_matrix(name):
    edge_index, nodes, _ = graph()
    assert_equal_to_pyg(layer_twins(name), normal(nodes, WIDTH), to_torch_csr_tensor(edge_index.flip(0), None, nodes))


@pytest.mark.parametrize("name", ["sage", "sage max", "graph conv", "gin", "gat", "gatv2", "transformer gated"])
def test_a_transposed_csc_matrix_between_two_sides(name):
    (x_src, x_dst), edge_index, *_ = arguments(name, "block")
    adj_t = to_torch_csc_tensor(edge_index.unique(dim=1), size=(len(x_src), len(x_dst))).to(x_src.dtype).t()
    for x in (x_dst,) if name in ("gatv2", "transformer gated") else (x_dst, None):
        assert_equal_to_pyg(layer_twins(name), (x_src, x), adj_t)


@pytest.mark.parametrize("name", LAYERS)
def test_a_graph_without_nodes(name):
    x, edge_index, *more = arguments(name, "no edges")
    fast, plain = layer_twins(name)
    torch.testing.assert_close(fast(x[:0], edge_index, *more), plain(x[:0], edge_index, *more))


@pytest.mark.parametrize("name", ["gcn", "gcn weighted", *ATTENTION])
def test_sparse_features(name):
    x, *rest = arguments(name)
    assert_equal_to_pyg(layer_twins(name), x.detach().relu().to_sparse(), *rest)


@pytest.mark.parametrize("name", ["gcn", "gcn cached", "light gcn", "sage", "sage max", "graph conv", "gin", "gine"])
def test_a_batch_of_features(name):
    x, *rest = arguments(name)
    assert_equal_to_pyg(layer_twins(name), normal(3, *x.shape).requires_grad_(), *rest)


@pytest.mark.parametrize("name", ["sage max", "sage module", "gine max", "rgcn bases"])
def test_tied_neighbours_share_the_gradient(name):
    x, *rest = arguments(name, "parallel edges")
    assert_equal_to_pyg(layer_twins(name), x.detach().round().requires_grad_(), *rest)


@pytest.mark.parametrize("name", [*ATTENTION, "gat edges", "gatv2 edges"])
@pytest.mark.parametrize("flag", [True, False])
def test_returned_attention_weights(flag, name):
    assert_equal_to_pyg(layer_twins(name), *arguments(name), return_attention_weights=flag)


def test_relations_without_features():
    edge_index, nodes, _ = graph()
    pair = twins(pyg.RGCNConv(nodes, 4, RELATIONS, num_bases=2))
    ids = torch.arange(nodes, device=DEVICE).flip(0)
    for x in (None, ids, (None, ids)):
        assert_equal_to_pyg(pair, x, edge_index, *per_edge("rgcn", edge_index.shape[1]))


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("light gcn", "gine", "rgcn")])
def test_lazy_layers_draw_the_same_weights(name):
    pair = layer_twins(name, width=-1)
    for _ in range(2):
        assert_equal_to_pyg(pair, *arguments(name))


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives(name):
    found = []
    for layer in layer_twins(name):
        x, *rest = arguments(name)
        (first,) = torch.autograd.grad(layer(x, *rest).sin().sum(), x, create_graph=True)
        leaves = {"x": x, **dict(layer.named_parameters())}
        seconds = torch.autograd.grad(first.square().sum(), list(leaves.values()), materialize_grads=True)
        found.append(dict(zip(leaves, seconds, strict=True)))
    assert_same(*found, TOLERANCE)


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_gives_pygs_dtypes(name):
    fast, plain = (layer.float() for layer in layer_twins(name))
    given = [part.float() if part.is_floating_point() else part for part in arguments(name)]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(fast(*given), plain(*given), rtol=0.05, atol=0.1)
    assert reasons(fast) == [None]


def test_attention_dropout_keeps_the_mean_and_follows_the_seed():
    (fast, plain), (x, edge_index) = twins(pyg.GATConv(WIDTH, 4, dropout=0.5)), arguments("gat")
    with torch.no_grad():
        torch.manual_seed(0)
        draws = torch.stack([fast(x, edge_index) for _ in range(300)])
        torch.manual_seed(0)
        assert torch.equal(fast(x, edge_index), draws[0]) and not torch.equal(draws[0], draws[1])
        error = (draws.mean(0) - plain.eval()(x, edge_index)).abs()
    assert (error < 5 * draws.std(0) / 300**0.5).all()
    assert_equal_to_pyg((fast.eval(), plain), x, edge_index)


def test_a_cached_gcn_keeps_its_first_graph_until_it_is_reset():
    pair, x = layer_twins("gcn cached"), normal(5, WIDTH)
    for name in ("self loops", "no edges"):
        assert_equal_to_pyg(pair, x, graph(name)[0])
    torch.testing.assert_close(*(layer._cached_edge_index for layer in pair))
    for layer in pair:
        torch.manual_seed(0)
        layer.reset_parameters()
    assert_equal_to_pyg(pair, x, graph("no edges")[0])

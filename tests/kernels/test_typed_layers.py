"""The layers for typed graphs, against their specifications in `support.typed_layers`."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from halograph.kernels import Graph, grouped
from halograph.kernels.graph import GraphTypes
from halograph.kernels.nn.typed import TypedSizes
from support.typed_layers import (
    AGGREGATIONS,
    KINDS,
    RICH,
    SIZES,
    graph_of,
    new_layer,
    specified,
    trained_layer,
    typed_block,
    with_gradients,
)


@pytest.fixture(params=["native", "reference", "dgl"])
def backend(request):
    if request.param == "dgl":
        request.getfixturevalue("dgl")
    return request.param


def rows_of(block, width=5):
    return torch.randn(block.num_src, width, dtype=torch.float64, requires_grad=True)


def run(layer, x, graph):
    return with_gradients(layer((x, x[: graph.num_dst]), graph), layer, x=x)


@pytest.mark.parametrize("sizes", [SIZES, RICH], ids=["bare", "rich"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_and_its_gradients_follow_the_specification(kind, sizes, backend):
    block = typed_block(sampled=sizes is RICH)
    layer, x = trained_layer(kind, sizes), rows_of(block)
    got = run(layer, x, graph_of(block).with_backend(backend))
    assert_close(got, with_gradients(specified(layer, x, block), layer, x=x))


@pytest.mark.parametrize("kind", ["mean", "gat", "gatv2"])
def test_gradients_reach_the_edges_features(kind):
    block = typed_block()
    block.features.requires_grad_()
    layer, x = trained_layer(kind, RICH), rows_of(block)
    outs = layer(x, graph_of(block)), specified(layer, x, block)
    assert_close(*(with_gradients(out, layer, features=block.features) for out in outs))


def test_sums_of_a_sample_can_be_left_unscaled():
    block = typed_block(sampled=True)
    layer, x = trained_layer("sum", SIZES), rows_of(block)
    scaled, layer.scale_sums = layer(x, graph_of(block)), False
    assert_close(layer(x, graph_of(block)), specified(layer, x, block))
    assert not torch.allclose(layer(x, graph_of(block)), scaled)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("kind", ["mean", "sum", "gat", "gatv2", "transformer"])
@pytest.mark.parametrize("sizes", [SIZES, RICH], ids=["bare", "rich"])
def test_lower_precisions_stay_close(kind, sizes, dtype, error):
    block = typed_block(sampled=True)
    layer, x = trained_layer(kind, sizes), rows_of(block)
    expected = run(layer, x, graph_of(block))
    layer, x = copy.deepcopy(layer).float(), x.detach().to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        out = layer(x, graph_of(block, dtype))
    assert out.dtype == dtype
    for name, value in with_gradients(out, layer, x=x).items():
        assert (value - expected[name]).norm() <= error * (1 + expected[name].norm()), name


@pytest.mark.parametrize(("num_src", "num_dst"), [(0, 0), (4, 0), (4, 3)])
@pytest.mark.parametrize("kind", ["mean", "max", "gat", "gatv2", "transformer"])
@pytest.mark.parametrize("sizes", [SIZES, RICH], ids=["bare", "rich"])
def test_without_edges_every_weight_has_a_gradient(kind, sizes, num_src, num_dst, backend):
    block = typed_block(num_src, num_dst, 0, sampled=True)
    got = run(trained_layer(kind, sizes), rows_of(block), graph_of(block).with_backend(backend))
    assert got["out"].shape == (num_dst, 6) and got["out"].isfinite().all()
    unused = got if num_dst == 0 else {"terms.edge_weight", "terms.degree_weight", "weight", "att_edge"} & set(got)
    assert not any(got[name].any() for name in unused)


def test_absent_types_get_gradients_of_zero():
    block = typed_block()
    got = run(trained_layer("mean", RICH), rows_of(block), graph_of(block))
    for name in ("weight", "terms.edge_weight", "terms.degree_weight"):
        assert got[name].flatten(1).any(1).tolist() == [True, True, False, True, True, True]
    assert got["own_weight"].flatten(1).any(1).tolist() == [True, False, True]


def reordered(block, ids):
    block = copy.copy(block)
    for name in ("src", "dst", "edges", "features", "edge_keys"):
        setattr(block, name, getattr(block, name)[ids])
    return block


@pytest.mark.parametrize("kind", [*AGGREGATIONS, "gat"])
def test_edges_of_an_unseen_type_change_nothing(kind):
    block = typed_block()
    layer, x, seen = new_layer(kind, RICH).double(), rows_of(block), reordered(block, block.edges != 5)
    assert len(seen.src) < len(block.src)
    assert_close(layer(x, graph_of(block)), layer(x, graph_of(seen)))


@pytest.mark.parametrize("kind", KINDS)
def test_neither_the_order_of_edges_nor_a_pickle_matters_even_with_dropout(kind):
    block = typed_block()
    layer, x = trained_layer(kind, RICH, dropout=0.4), rows_of(block)
    other = pickle.loads(pickle.dumps(graph_of(reordered(block, torch.randperm(60)))))
    assert_close(run(layer, x, other.with_stream(3)), run(layer, x, graph_of(block).with_stream(3)))
    if kind not in AGGREGATIONS:
        assert not torch.allclose(layer(x, other.with_stream(3)), layer(x, other.with_stream(4)))


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += 1
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["native", "tiles"])
@pytest.mark.parametrize("kind", ["mean", "gat"])
def test_the_number_of_torch_calls_does_not_grow_with_the_relations(kind, dtype):
    counts = []
    for relations in (3, 300):
        block = typed_block(num_edges=900, edge_types=range(relations))
        layer = new_layer(kind, TypedSizes(3, relations + 1, 2, degrees=True)).to(dtype)
        x, graph = rows_of(block).detach().to(dtype).requires_grad_(), graph_of(block, dtype)
        with Calls() as calls:
            run(layer, x, graph)
        counts.append(calls.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 40), (37, 3), (64, 64)])
def test_a_product_in_tiles_is_that_of_each_group(monkeypatch, inputs, outputs):
    monkeypatch.setattr(grouped.dense, "is_native", lambda *tensors: False)
    sizes = (1, 2500, 7, 64, 1)
    shapes = (sum(sizes), inputs), (len(sizes), outputs, inputs), (sum(sizes), outputs)
    x, weights, addend = tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    got = grouped.linear(x, weights, grouped.Groups(sizes), addend)
    expected = addend + torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(sizes), weights, strict=True)])
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), tensors) for out in (got, expected)))


@pytest.mark.parametrize("sizes", [(100_000, 50_000, 3), (200,) * 500, (50_000, *[2] * 400)])
def test_tiles_add_few_rows_and_few_copies_of_the_weights(sizes):
    tiles = grouped.Groups(sizes).tiles(torch.device("cpu"))
    assert tiles.rows.numel() <= 1.15 * sum(sizes)
    assert len(tiles.groups) <= max(17 * len(sizes), 1.1 * sum(sizes) / grouped.LONGEST_TILE)


def test_types_are_read_back_in_the_order_given():
    block = typed_block()
    graph = graph_of(block)
    assert torch.equal(graph.node_types, block.nodes) and torch.equal(graph.edge_types, block.edges)
    moved = graph.to("meta")
    assert moved.node_types.is_meta and moved.edge_types.is_meta
    plain = Graph.from_edge_index(torch.tensor([[0], [1]]))
    assert plain.node_types is None and plain.edge_types is None


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ([0], [0], r"types.nodes must have shape \[2\]"),
        ([0, 0], [-1], "types.edges holds the type -1"),
        ([0, 0], [0.5], "types.edges must hold int64"),
        ([0, 3], [0], "has node type 3, but the layer knows only 0 to 2"),
        ([0, 0], [6], "has edge type 6, but the layer knows only 0 to 5"),
        ([0, 0], [0], "takes 2 features of each edge"),
        (None, None, "needs a graph with types"),
    ],
)
def test_bad_types_are_refused(nodes, edges, message):
    types = nodes and GraphTypes(torch.tensor(nodes), torch.tensor(edges))
    with pytest.raises((ValueError, TypeError), match=message):
        new_layer("mean", RICH)(torch.ones(2, 5), Graph.from_edge_index(torch.tensor([[0], [1]]), types=types))

"""Edges with an identity: their features and keys follow them, and each has a dropout mask of its own."""

import pickle

import pytest
import torch
import torch_geometric.nn as pyg

from halograph.kernels import Graph, functional, nn
from halograph.kernels.gpu import upload
from halograph.kernels.graph import WholeGraph
from support.kernel_cases import GRAPHS, TOLERANCES, assert_same, normal, results

NODES, EDGES, WIDTH, EDGE_WIDTH = 12, 90, 5, 3
# Many edges are parallel, some are loops, and the last two nodes have no in-edges.
SOURCES, DESTINATIONS = (normal(2, EDGES, seed=1).abs() * 1000).long() % torch.tensor([[NODES], [NODES - 2]])
EDGE_INDEX = torch.stack([SOURCES, DESTINATIONS])
FEATURES = normal(EDGES, EDGE_WIDTH, seed=2)
KEYS, EDGE_KEYS = (normal(NODES, seed=3) * 2**60).long(), (normal(EDGES, seed=4) * 2**60).long()
ATTENTION = pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])


@pytest.fixture(params=["native", "reference", "dgl"])
def backend(request):
    if request.param == "dgl":
        request.getfixturevalue("dgl")
    return request.param


def layer_of(name, source=nn, edge_dim=EDGE_WIDTH, **options):
    torch.manual_seed(0)
    return getattr(source, name)(WIDTH, 4, heads=2, edge_dim=edge_dim, **options).double()


def whole_graph():
    return Graph.from_edge_index(EDGE_INDEX, NODES, keys=KEYS, edge_features=FEATURES, edge_keys=EDGE_KEYS)


def block_for(nodes, num_dst, edge_index=EDGE_INDEX, whole=None, **per_edge):
    """The rows of the first `num_dst` of `nodes`, numbered by their place in it. Each row's edges are reversed."""
    sources, destinations = nodes.argsort()[edge_index]
    ids = (destinations < num_dst).nonzero().flatten().flip(0)
    ids = ids[destinations[ids].argsort(stable=True)]
    offsets = torch.searchsorted(destinations[ids], torch.arange(num_dst + 1))
    per_edge = {name: None if values is None else values[ids] for name, values in per_edge.items()}
    return Graph.from_csr(offsets, sources[ids], len(nodes), keys=KEYS[nodes], whole=whole, **per_edge)


def shuffled_nodes():
    return normal(NODES, seed=5).argsort()


def packed(graph, aggregation):
    sent = upload.pack([graph], aggregation, torch.float64)
    return sent.unpack(sent.buffer.clone())[0]


@pytest.mark.parametrize(
    "copy",
    [
        lambda graph: graph.with_stream(1).with_backend("reference"),
        lambda graph: pickle.loads(pickle.dumps(graph)),
        lambda graph: packed(graph, "gat"),
        lambda graph: packed(graph, None),
    ],
    ids=["views", "pickled", "packed", "packed as it is"],
)
def test_features_and_keys_stay_in_the_callers_order(copy):
    graph = copy(whole_graph())
    assert torch.equal(graph.edge_features, FEATURES) and torch.equal(graph.edge_keys, EDGE_KEYS)


def test_they_move_with_the_graph():
    moved = whole_graph().to("meta")
    assert moved.edge_features.is_meta and moved.edge_features.shape == FEATURES.shape and moved.edge_keys.is_meta


def test_they_follow_dgls_edge_ids(dgl):
    graph = Graph.from_dgl(dgl.graph((SOURCES, DESTINATIONS)), edge_features=FEATURES, edge_keys=EDGE_KEYS)
    assert torch.equal(graph.edge_features, FEATURES) and torch.equal(graph.edge_keys, EDGE_KEYS)


def test_they_are_copied_unless_they_are_being_learned():
    features, keys = FEATURES.clone(), EDGE_KEYS.clone()
    graph = Graph.from_edge_index(EDGE_INDEX, edge_features=features, edge_keys=keys)
    features.zero_(), keys.zero_()
    assert torch.equal(graph.edge_features, FEATURES) and torch.equal(graph.edge_keys, EDGE_KEYS)
    assert Graph.from_edge_index(EDGE_INDEX, edge_features=features.requires_grad_()).edge_features is features


@pytest.mark.parametrize(
    ("option", "error", "words"),
    [
        ({"edge_features": FEATURES[1:]}, ValueError, r"edge_features must have shape \[90, channels\]"),
        ({"edge_features": FEATURES[:, 0]}, ValueError, "one row for each edge"),
        ({"edge_features": FEATURES.long()}, TypeError, "edge_features must be float32"),
        ({"edge_features": FEATURES.to("meta")}, ValueError, "edge_features is on meta"),
        ({"edge_keys": EDGE_KEYS[1:]}, ValueError, r"edge_keys must have shape \[90\]"),
        ({"edge_keys": EDGE_KEYS.int()}, TypeError, "edge_keys must be int64"),
    ],
)
def test_bad_arguments(option, error, words):
    with pytest.raises(error, match=words):
        Graph.from_edge_index(EDGE_INDEX, **option)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_a_layer_uses_the_graphs_features_only_if_it_is_given_them(name):
    layer, x, graph = layer_of(name), normal(NODES, WIDTH), whole_graph()
    assert torch.equal(layer(x, graph), layer(x, EDGE_INDEX))
    assert not torch.equal(layer(x, graph), layer(x, graph, graph.edge_features))


@ATTENTION
def test_parallel_edges_and_loops_with_features_equal_pygs(name, backend):
    ours, theirs, x = layer_of(name), layer_of(name, pyg), normal(NODES, WIDTH).requires_grad_()
    ours.load_state_dict(theirs.state_dict())
    graph = whole_graph().with_backend(backend)
    actual = results(ours(x, graph, graph.edge_features), {"x": x, **dict(ours.named_parameters())})
    assert_same(actual, results(theirs(x, EDGE_INDEX, FEATURES), {"x": x, **dict(theirs.named_parameters())}))


@ATTENTION
@pytest.mark.parametrize("with_features", [True, False], ids=["features", "keys alone"])
@pytest.mark.parametrize("num_dst", [0, 1, 7])
def test_a_block_equals_its_rows_of_the_whole_graph_under_dropout(name, backend, with_features, num_dst):
    features = FEATURES if with_features else None
    layer = layer_of(name, dropout=0.4, edge_dim=EDGE_WIDTH if with_features else None)
    x, nodes = normal(NODES, WIDTH).requires_grad_(), shuffled_nodes()
    inputs = {"x": x, **dict(layer.named_parameters())}
    block = block_for(nodes, num_dst, edge_features=features, edge_keys=EDGE_KEYS).with_stream(5).with_backend(backend)

    expected = layer(x, whole_graph().with_stream(5).with_backend("reference"), features)[nodes[:num_dst]]
    actual = layer((x[nodes], x[nodes[:num_dst]]), block, block.edge_features)
    assert_same(results(actual, inputs), results(expected, inputs))


@ATTENTION
@pytest.mark.parametrize("case", ["no nodes", "no destinations", "no edges"])
def test_without_edges_every_parameter_still_gets_a_gradient(name, backend, case):
    """The ranks sum their gradients, and one of them may have nothing to do."""
    edge_index, num_src, num_dst = GRAPHS[case]
    graph = Graph.from_edge_index(edge_index, (num_src, num_dst), edge_features=FEATURES[:0], edge_keys=EDGE_KEYS[:0])
    layer, x = layer_of(name, dropout=0.4), normal(num_src, WIDTH).requires_grad_()
    graph = packed(graph.with_stream(5).with_backend(backend), name.removesuffix("Conv").lower())
    found = results(layer((x, x[:num_dst]), graph, graph.edge_features), {"x": x, **dict(layer.named_parameters())})
    assert found["out"].shape == (num_dst, 8)
    assert all(value is not None and value.isfinite().all() for value in found.values())


@ATTENTION
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_edge_features_under_autocast(name, backend, stored):
    layer, x, nodes = layer_of(name, dropout=0.4), normal(NODES, WIDTH).requires_grad_(), shuffled_nodes()

    def run(dtype, features):
        block = block_for(nodes, 7, edge_features=features, edge_keys=EDGE_KEYS).with_stream(5).with_backend(backend)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float64):
            out = layer.to(dtype)((x.to(dtype), x[:7].to(dtype)), block, block.edge_features)
        return results(out, {"x": x, "lin_edge": layer.lin_edge.weight})

    expected = run(torch.float64, FEATURES.to(stored).double())
    assert_same(run(torch.float32, FEATURES.to(stored)), expected, 2 * TOLERANCES[torch.bfloat16])


def kept_parallel_edges(backend, edge_keys, stream=0):
    """Whether each edge, of many from node 1 to node 0, is kept: its one-hot feature then reaches the output."""
    count = 512
    layer = nn.TransformerConv(1, count, dropout=0.5, edge_dim=count, bias=False, root_weight=False)
    torch.nn.init.eye_(layer.lin_edge.weight)
    graph = Graph.from_edge_index(torch.tensor([[1], [0]]).expand(2, count), edge_keys=edge_keys)
    return layer(torch.zeros(2, 1), graph.with_stream(stream).with_backend(backend), torch.eye(count))[0] != 0


def test_parallel_edges_share_a_mask_only_without_keys(backend):
    assert len(kept_parallel_edges(backend, None).unique()) == 1
    first, second = (kept_parallel_edges(backend, torch.arange(512), stream) for stream in (0, 1))
    for coins in (first, first == second, first[1:] == first[:-1]):
        assert 0.4 < coins.double().mean() < 0.6


def test_gat_returns_the_weights_that_it_dropped_by_edge_key():
    layer, x = layer_of("GATConv", dropout=0.5, bias=False), normal(NODES, WIDTH)
    out, ((sources, destinations), weights) = layer(x, whole_graph(), FEATURES, return_attention_weights=True)
    assert 0.35 < (weights == 0).double().mean() < 0.65
    messages = weights[..., None] * layer.lin(x).view(NODES, 2, 4)[sources]
    torch.testing.assert_close(out, torch.zeros_like(out).index_add(0, destinations, messages.flatten(1)))


@pytest.mark.parametrize("weighted", [False, True])
def test_lightgcn_equals_pygs_on_a_graph_and_on_its_blocks(backend, weighted):
    edge_index = EDGE_INDEX[:, SOURCES != DESTINATIONS]
    weights = normal(edge_index.shape[1]).abs() if weighted else None
    x, nodes = normal(NODES, WIDTH).requires_grad_(), shuffled_nodes()
    degrees = 1 + torch.bincount(edge_index[1], weights, NODES).double()
    graph = Graph.from_edge_index(edge_index, NODES, weights=weights)
    block = block_for(nodes, 7, edge_index, WholeGraph(degrees[nodes]), weights=weights)

    for each, order in [(graph, torch.arange(NODES)), (block, nodes), (packed(block, "lightgcn"), nodes)]:
        expected = pyg.LGConv()(x, edge_index, weights)
        actual = functional.spmm(each.with_backend(backend), x[order], "gcn_light")
        assert_same(results(actual, {"x": x}), results(expected[order[: each.num_dst]], {"x": x}))


def test_a_packed_block_without_edges_sums_to_zero(backend):
    graph = Graph.from_csr(torch.zeros(4, dtype=torch.int64), torch.zeros(0, dtype=torch.int32), 3)
    x = normal(3, WIDTH).requires_grad_()
    for aggregation, kind in (("sum", "sum"), ("lightgcn", "gcn_light")):
        found = results(functional.spmm(packed(graph, aggregation).with_backend(backend), x, kind), {"x": x})
        assert_same(found, {"out": torch.zeros_like(x), "d x": torch.zeros_like(x)})

"""The forms in which PyG programs pass edges and features to our own layers, and tensors that no kernel may read."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing._internal.two_tensor import TwoTensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csr_tensor

from halograph.kernels import Graph, nn
from halograph.kernels.cpu import native
from halograph.kernels.noise import dropout
from support.kernel_cases import GRAPHS, assert_same, normal, results

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS|BSR|invariant)", "ignore:`torch.jit")

WIDTH = 6
EDGES, NODES, _ = GRAPHS["empty rows"]
LAYERS = {
    "gcn": lambda library: library.GCNConv(WIDTH, 9),
    "gcn improved": lambda library: library.GCNConv(WIDTH, 4, improved=True),
    "sage": lambda library: library.SAGEConv(WIDTH, 4),
    "sage max": lambda library: library.SAGEConv(WIDTH, 4, aggr="max"),
    "gin": lambda library: library.GINConv(torch.nn.Linear(WIDTH, 4)),
    "gat": lambda library: library.GATConv(WIDTH, 4, heads=2),
    "gatv2": lambda library: library.GATv2Conv(WIDTH, 4, heads=2),
    "transformer": lambda library: library.TransformerConv(WIDTH, 4, heads=2),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def make(name):
    torch.manual_seed(0)
    ours, theirs = (LAYERS[name](library).double() for library in (nn, pyg))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def run(layer, x, edges, /, **leaves):
    return results(layer(x, edges), dict(layer.named_parameters()) | leaves)


@every_layer
def test_an_edge_index_object(name):
    (ours, theirs), x = make(name), normal(NODES, WIDTH)
    for edges in (EdgeIndex(EDGES), EdgeIndex(EDGES.int()).sort_by("col")[0]):
        assert_same(run(ours, x, edges), run(theirs, x, EDGES))


def test_the_size_that_an_edge_index_states_is_used():
    edges = EdgeIndex(torch.tensor([[0, 1], [1, 0]]), sparse_size=(5, 3))
    graph = Graph.from_edge_index(edges)
    assert (graph.num_src, graph.num_dst) == (5, 3)
    assert nn.SAGEConv(2, 4)((torch.ones(5, 2), None), edges).shape == (3, 4)


@every_layer
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo], ids=str)
def test_a_sparse_adjacency_matrix(layout, name):
    (ours, theirs), x = make(name), normal(NODES, WIDTH).requires_grad_()
    weighted = [] if name == "sage max" else [normal(EDGES.shape[1]).abs()]
    for values in (torch.ones(EDGES.shape[1], dtype=torch.float64), *weighted):
        adj_t = to_torch_csr_tensor(EDGES.flip(0), values, NODES)
        given = adj_t.to_dense().to_sparse(layout=layout)
        assert_same(run(ours, x, given, x=x), run(theirs, x, adj_t, x=x))


def test_a_sparse_matrix_passes_gradients_to_its_entries():
    (ours, theirs), x = make("gcn"), normal(NODES, WIDTH)
    edges = EDGES[:, EDGES[0] != EDGES[1]]
    values = normal(edges.shape[1]).abs().requires_grad_()
    adj_t = torch.sparse_coo_tensor(edges.flip(0), values, (NODES, NODES))
    assert_same(results(ours(x, adj_t), {"values": values}), results(theirs(x, edges, values), {"values": values}))


def test_a_sparse_matrix_with_a_wild_index_is_refused():
    offsets, others, values = torch.tensor([0, 1, 2]), torch.tensor([0, 10**9]), torch.ones(2)
    for build in (torch.sparse_csr_tensor, torch.sparse_csc_tensor):
        with pytest.raises(IndexError, match="index 1000000000"):
            nn.SAGEConv(2, 2)(torch.ones(2, 2), build(offsets, others, values, (2, 2), check_invariants=False))


@every_layer
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo], ids=str)
def test_sparse_features(layout, name):
    ours, _ = make(name)
    for edge_index, *sizes in (GRAPHS["empty rows"], GRAPHS["block"]):
        x, graph = normal(sizes[0], WIDTH).relu(), Graph.from_edge_index(edge_index, sizes)
        assert_same(run(ours, x.to_sparse(layout=layout), graph), run(ours, x, graph))


@every_layer
@pytest.mark.parametrize("batch", [(3,), (2, 2)], ids=str)
def test_a_batch_of_features_on_one_graph(batch, name):
    (ours, theirs), x = make(name), normal(*batch, NODES, WIDTH).requires_grad_()
    apart = torch.stack([theirs(member, EDGES) for member in x.flatten(0, -3)]).unflatten(0, batch)
    assert_same(run(ours, x, EDGES, x=x), results(apart, dict(theirs.named_parameters()) | {"x": x}))


def test_a_batch_returns_its_attention_weights_stacked():
    (ours, theirs), x = make("gat"), normal(2, NODES, WIDTH)
    _, (edge_index, weights) = ours(x, EDGES, return_attention_weights=True)
    torch.testing.assert_close((edge_index, weights[1]), theirs(x[1], EDGES, return_attention_weights=True)[1])


class Tagged(torch.Tensor):
    pass


@every_layer
@pytest.mark.parametrize(
    "disguise", [lambda x: x.as_subclass(Tagged), lambda x: torch._neg_view(-x)], ids=["subclass", "negated view"]
)
def test_subclasses_and_views_are_read_as_their_values(disguise, name):
    (ours, _), x = make(name), normal(NODES, WIDTH).requires_grad_()
    assert_same(run(ours, disguise(x), disguise(EDGES), x=x), run(ours, x, EDGES, x=x), tolerance=0)


@every_layer
def test_gradients_that_torch_has_not_written_out(name):
    (ours, _), x = make(name), normal(NODES, WIDTH).requires_grad_()
    out = ours(x, EDGES)
    grad = normal(*out.shape)
    for lazy, written in ((torch._neg_view(-grad), grad), (torch._efficientzerotensor(out.shape).double(), grad * 0)):
        torch.testing.assert_close(*(torch.autograd.grad(out, x, g, retain_graph=True) for g in (lazy, written)))


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


def fake(x):
    return torch._subclasses.FakeTensorMode().from_tensor(x)


@pytest.mark.parametrize(
    ("spoil", "words"), [(freed, "freed"), (fake, "FakeTensor"), (lambda x: TwoTensor(x, x), "TwoTensor")]
)
def test_tensors_without_memory_are_refused_everywhere(spoil, words):
    x, weights, keys = torch.ones(NODES, WIDTH), torch.ones(EDGES.shape[1]), torch.arange(NODES)
    offsets, sources = torch.tensor([0, 1]), torch.tensor([0])
    calls = [
        lambda: Graph.from_edge_index(spoil(EDGES)),
        lambda: Graph.from_edge_index(EDGES, NODES, weights=spoil(weights)),
        lambda: Graph.from_edge_index(EDGES, NODES, keys=spoil(keys)),
        lambda: Graph.from_csr(spoil(offsets), sources, 1),
        lambda: Graph.from_csr(offsets, spoil(sources), 1),
        lambda: nn.SAGEConv(WIDTH, 2)(spoil(x), EDGES),
        lambda: nn.SAGEConv(WIDTH, 2)((x, spoil(x)), EDGES),
        lambda: nn.GCNConv(WIDTH, 2)(x, EDGES, spoil(weights)),
        lambda: nn.GATConv(WIDTH, 2, edge_dim=1)(x, EDGES, spoil(weights)),
        lambda: dropout(spoil(x), keys, 0.5, 0),
        lambda: dropout(x, spoil(keys), 0.5, 0),
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    with pytest.raises(TypeError, match="cannot read"):
        native.address(spoil(x), x.dtype, *x.shape)


def test_a_layer_whose_weight_has_been_freed_is_refused():
    layer = nn.GCNConv(WIDTH, 2)
    layer.lin.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        layer(torch.ones(NODES, WIDTH), EDGES)


@pytest.mark.parametrize(
    ("name", "value"), [("flow", "target_to_source"), ("node_dim", 1), ("explain", True), ("aggr", "lstm")]
)
def test_a_setting_that_would_be_ignored_is_refused(name, value):
    for layer in (nn.GATConv(2, 2), nn.SAGEConv(2, 2)):
        with pytest.raises(ValueError, match=name):
            setattr(layer, name, value)


def test_a_hook_on_a_projection_is_called():
    layer, seen = nn.SAGEConv(WIDTH, 2), []
    layer.lin_l.register_forward_hook(lambda module, inputs, out: seen.append(inputs[0].shape))
    layer(torch.ones(NODES, WIDTH), EDGES)
    assert seen == [(NODES, WIDTH)]


def with_tangent(layer, x):
    with torch.autograd.forward_ad.dual_level():
        layer(torch.autograd.forward_ad.make_dual(x, x), EDGES)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("torch.jit.trace", lambda layer, x: torch.jit.trace(layer, (x, EDGES))),
        ("torch.jit.script", lambda layer, x: torch.jit.script(layer)),
        ("torch.export", lambda layer, x: torch.export.export(layer, (x, EDGES))),
        ("torch.func", lambda layer, x: torch.func.vmap(lambda one: layer(one, EDGES))(x[None])),
        ("forward-mode", with_tangent),
    ],
)
def test_what_cannot_follow_a_layer_is_refused_by_name(words, call):
    with pytest.raises(NotImplementedError, match=f"{words}.*accelerate"):
        call(nn.GATConv(WIDTH, 2), torch.ones(NODES, WIDTH))


def test_the_layers_run_in_hetero_conv():
    edge_index, users, items = GRAPHS["block"]
    x, kind = {"user": normal(users, WIDTH), "item": normal(items, WIDTH, seed=1)}, ("user", "rates", "item")
    torch.testing.assert_close(*(pyg.HeteroConv({kind: layer})(x, {kind: edge_index}) for layer in make("sage")))

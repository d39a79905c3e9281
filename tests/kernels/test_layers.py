"""The layers against PyG's: outputs and every gradient."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st

from halograph.kernels import Graph, dense, nn
from support.kernel_cases import GRAPHS, TOLERANCES, assert_same, assert_threads_change_nothing, normal, results

WIDTH, EDGE_DIM = 6, 3
# The class, the arguments after the input width, the options, and the per-edge input.
BASIC = {
    "gcn": ("GCNConv", (5,), {}, None),
    "gcn weighted": ("GCNConv", (5,), {}, "weight"),
    "sage": ("SAGEConv", (5,), {}, None),
    "sage max": ("SAGEConv", (5,), {"aggr": "max"}, None),
    "gin": ("GINConv", (), {"eps": 0.3, "train_eps": True}, None),
    "gat": ("GATConv", (5, 3), {}, None),
    "gatv2": ("GATv2Conv", (5, 3), {}, None),
    "transformer": ("TransformerConv", (5, 3), {}, None),
    "gat edges": ("GATConv", (5, 3), {"edge_dim": EDGE_DIM}, "attr"),
    "gatv2 edges": ("GATv2Conv", (5, 3), {"edge_dim": EDGE_DIM}, "attr"),
    "transformer edges": ("TransformerConv", (5, 3), {"edge_dim": EDGE_DIM}, "attr"),
}
LAYERS = BASIC | {
    "gcn widening": ("GCNConv", (9,), {}, None),
    "gcn widening weighted": ("GCNConv", (9,), {"bias": False}, "weight"),
    "gcn improved": ("GCNConv", (5,), {"improved": True}, None),
    "gcn improved weighted": ("GCNConv", (5,), {"improved": True}, "weight"),
    "gcn no loops": ("GCNConv", (5,), {"add_self_loops": False}, None),
    "gcn no loops weighted": ("GCNConv", (5,), {"add_self_loops": False}, "weight"),
    "gcn raw": ("GCNConv", (5,), {"normalize": False}, None),
    "gcn raw weighted": ("GCNConv", (5,), {"normalize": False}, "weight"),
    "sage sum": ("SAGEConv", (9,), {"aggr": "add", "normalize": True, "bias": False}, None),
    "sage min": ("SAGEConv", (5,), {"aggr": "min", "root_weight": False}, None),
    "sage projected": ("SAGEConv", (2,), {"project": True}, None),
    "gin mean": ("GINConv", (), {"aggr": "mean"}, None),
    "gat averaged": ("GATConv", (5, 3), {"concat": False, "residual": True, "negative_slope": -0.4}, None),
    "gat no loops": ("GATConv", (5,), {"add_self_loops": False, "bias": False, "edge_dim": EDGE_DIM}, "attr"),
    "gatv2 shared": ("GATv2Conv", (5, 2), {"share_weights": True, "residual": True, "negative_slope": 1.5}, None),
    "gatv2 no loops": ("GATv2Conv", (5, 2), {"add_self_loops": False, "concat": False, "bias": False}, None),
    "transformer gated": ("TransformerConv", (5, 2), {"beta": True, "concat": False}, None),
    "transformer no root": ("TransformerConv", (5, 2), {"root_weight": False, "bias": False}, None),
    **{
        f"gat loops filled by {name}": ("GATConv", (5, 2), {"edge_dim": EDGE_DIM, "fill_value": fill}, "attr")
        for name, fill in {
            **{name: name for name in ("add", "min", "max", "mul")},
            "number": 0.5,
            "tensor": torch.arange(3.0),
        }.items()
    },
}


def make(name, width=WIDTH, **more):
    """Our layer and PyG's, with the same random float64 parameters."""
    kind, arguments, options, _ = LAYERS[name]
    torch.manual_seed(0)
    ours, theirs = (
        getattr(library, kind)(torch.nn.Linear(width, 4) if kind == "GINConv" else width, *arguments, **options | more)
        for library in (nn, pyg)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ours.load_state_dict(theirs.state_dict())
    return ours.double(), theirs.double()


def edge_input(name, edges):
    kind = LAYERS[name][3]
    return kind and (normal(edges, seed=3).abs() + 0.1 if kind == "weight" else normal(edges, EDGE_DIM, seed=3))


def run(layer, edges, x, per_edge=None, rows=None):
    """`x` is a tensor or a pair."""
    parts = (*x, per_edge) if isinstance(x, tuple) else (x, None, per_edge)
    x_src, x_dst, per_edge = (None if part is None else part.detach().requires_grad_() for part in parts)
    out = layer((x_src, x_dst) if isinstance(x, tuple) else x_src, edges, *([] if per_edge is None else [per_edge]))
    return results(out[:rows], {"x_src": x_src, "x_dst": x_dst, "edge": per_edge, **dict(layer.named_parameters())})


def compare(name, edge_index, num_src, num_dst, backends=("native",)):
    ours, theirs = make(name)
    x, per_edge = normal(num_src, WIDTH, seed=1), edge_input(name, edge_index.shape[1])
    if num_src != num_dst and not name.startswith("gcn"):
        x = (x, normal(num_dst, WIDTH, seed=2))
    expected = run(theirs, edge_index, x, per_edge, rows=num_dst)  # PyG's GCN takes a block as a graph on its sources
    graph = Graph.from_edge_index(edge_index, (num_src, num_dst))
    for backend in backends:
        assert_same(run(ours, graph.with_backend(backend), x, per_edge), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_every_option_matches_pyg(name):
    for graph in ("empty rows", "self loops", "block"):
        compare(name, *GRAPHS[graph], backends=("native", "reference"))


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("graph", ["no edges", "parallel edges", "hubs"])
def test_awkward_graphs_match_pyg(graph, name):
    compare(name, *GRAPHS[graph])


@pytest.mark.parametrize("name", ["sage", "sage max", "gin", "gat", "gatv2", "transformer edges"])
def test_more_destinations_than_sources(name):
    compare(name, *GRAPHS["more destinations"])


@pytest.mark.parametrize("name", BASIC)
def test_the_dgl_back_end_matches_pyg(name, dgl):
    for graph in ("no edges", "empty rows", "self loops", "parallel edges", "block"):
        compare(name, *GRAPHS[graph], backends=("dgl",))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from(list(LAYERS)),
    pairs=st.lists(st.tuples(st.integers(0, 11), st.integers(0, 7)), min_size=1, max_size=60, unique=True),
    num_dst=st.sampled_from([8, 12]),
)
def test_random_graphs_match_pyg(name, pairs, num_dst):
    compare(name, torch.tensor(pairs).T, 12, num_dst)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("backend", ["native", "reference", "dgl"])
def test_empty_sides_keep_autograd_connected(backend, name):
    for graph in ("no nodes", "no destinations"):
        edge_index, num_src, num_dst = GRAPHS[graph]
        layer, x = make(name)[0], (normal(num_src, WIDTH), normal(num_dst, WIDTH))
        edges = Graph.from_edge_index(edge_index, (num_src, num_dst)).with_backend(backend)
        found = run(layer, edges, x, edge_input(name, 0))
        assert found.pop("out").shape[0] == 0
        if name.startswith("gcn"):
            del found["d x_dst"]
        assert all(grad is not None and not grad.any() for grad in found.values())


def test_the_last_of_a_nodes_loops_counts_in_gcn():
    ours, theirs = make("gcn")
    edge_index, x = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 1]]), normal(2, WIDTH)
    weights = torch.tensor([5.0, 2.0, 3.0, 0.5], dtype=torch.float64)
    expected = theirs(x, edge_index[:, 1:], weights[1:])
    torch.testing.assert_close(ours(x, edge_index, weights), expected)
    torch.testing.assert_close(ours(x, Graph.from_edge_index(edge_index, weights=weights)), expected)


@pytest.mark.parametrize("name", [name for name in LAYERS if name.endswith("weighted")])
def test_gcn_takes_the_graphs_weights(name):
    for graph in ("self loops", "block"):
        (ours, theirs), (edge_index, *sizes) = make(name), GRAPHS[graph]
        x, weights = normal(sizes[0], WIDTH), edge_input(name, edge_index.shape[1])
        expected = run(theirs, edge_index, x, weights, rows=sizes[1])
        d_weights = expected.pop("d edge")
        assert_same(run(ours, Graph.from_edge_index(edge_index, sizes, weights=weights), x), expected)
        learned = Graph.from_edge_index(edge_index, sizes, weights=weights.requires_grad_())
        torch.testing.assert_close(results(ours(x, learned), {"weights": weights})["d weights"], d_weights)


def test_a_cached_gcn_keeps_its_first_edges_as_pyg_does():
    (ours, theirs), x = make("gcn", cached=True), normal(5, WIDTH)
    for graph in ("self loops", "no edges"):
        torch.testing.assert_close(ours(x, GRAPHS[graph][0]), theirs(x, GRAPHS[graph][0]))


@pytest.mark.parametrize("name", ["sage", "gat", "gatv2", "transformer"])
def test_two_input_widths(name):
    (ours, theirs), (edge_index, num_src, num_dst) = make(name, (WIDTH, 4)), GRAPHS["block"]
    x = (normal(num_src, WIDTH), normal(num_dst, 4))
    assert_same(run(ours, edge_index, x), run(theirs, edge_index, x))


@pytest.mark.parametrize("name", ["sage", "gin", "gat"])
def test_no_destination_features(name):
    (ours, theirs), (edge_index, *size) = make(name), GRAPHS["block"]
    x = (normal(size[0], WIDTH), None)
    torch.testing.assert_close(ours(x, edge_index, size=tuple(size)), theirs(x, edge_index, size=tuple(size)))


@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith(("gat", "transformer"))])
def test_returned_weights_and_their_gradients_match_pyg(name):
    edge_index, num_nodes, _ = GRAPHS["empty rows"]
    x, per_edge = normal(num_nodes, WIDTH).requires_grad_(), edge_input(name, edge_index.shape[1])
    found = []
    for layer in make(name):
        _, (listed, weights) = layer(x, edge_index, per_edge, return_attention_weights=True)
        found.append(results(weights, {"x": x, **dict(layer.named_parameters())}) | {"edges": listed})
    assert_same(*found)


@pytest.mark.parametrize("name", BASIC)
def test_dgl_graphs_and_blocks_are_accepted(name, dgl):
    ours, _ = make(name)
    for graph in ("self loops", "block"):
        edge_index, num_src, num_dst = GRAPHS[graph]
        edges = tuple(edge_index.int())
        given = dgl.graph(edges, num_nodes=num_src) if num_src == num_dst else dgl.create_block(edges, num_src, num_dst)
        x, per_edge = normal(num_src, WIDTH), edge_input(name, edge_index.shape[1])
        assert_same(run(ours, given, (x, x[:num_dst]), per_edge), run(ours, edge_index, (x, x[:num_dst]), per_edge), 0)


@pytest.mark.parametrize("name", LAYERS)
def test_the_result_may_be_changed_in_place(name):
    (edge_index, nodes, _), found = GRAPHS["self loops"], []
    x, per_edge = normal(nodes, WIDTH).requires_grad_(), edge_input(name, 6)
    for layer in make(name):
        found.append(results(layer(x, edge_index, *([] if per_edge is None else [per_edge])).relu_(), {"x": x}))
    assert_same(*found)


@pytest.mark.parametrize("name", BASIC)
def test_strided_inputs(name):
    (ours, theirs), (edge_index, nodes, _) = make(name), GRAPHS["empty rows"]
    x, per_edge = normal(WIDTH, 2 * nodes).T[::2], edge_input(name, 2 * edge_index.shape[1])
    per_edge = None if per_edge is None else per_edge[::2]
    assert_same(run(ours, edge_index.T.contiguous().T, x, per_edge), run(theirs, edge_index, x, per_edge))


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrower_dtypes_converted_and_under_autocast(dtype, name):
    (ours, theirs), (edge_index, nodes, _) = make(name), GRAPHS["empty rows"]
    # Without the kink at 0, where rounding a score changes its gradient by a whole step.
    ours.negative_slope = theirs.negative_slope = 0.2 if dtype == torch.float32 else 1.0
    x, per_edge = normal(nodes, WIDTH, dtype=dtype), edge_input(name, edge_index.shape[1])
    per_edge = None if per_edge is None else per_edge.to(dtype)
    exact = run(theirs.to(dtype).double(), edge_index, x.double(), None if per_edge is None else per_edge.double())
    converted = run(ours.to(dtype), edge_index, x, per_edge)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        mixed = run(ours.float(), edge_index, x, per_edge)
    for found in (exact, converted, mixed):
        if "d att_dst" in found:  # which alone is zero without the kink, and so has no scale of its own
            found["d att_src"] = torch.cat([found["d att_src"], found.pop("d att_dst")])
    for found in (converted, mixed):
        assert found["out"].dtype == dtype
        assert_same(found, exact, 3 * TOLERANCES[dtype])


@pytest.mark.parametrize("name", ["gcn weighted", "sage", "gat edges", "gatv2 shared", "transformer"])
def test_second_derivatives(name):
    (layer, _), (edge_index, nodes, _) = make(name), GRAPHS["self loops"]
    inputs = [part.requires_grad_() for part in (normal(nodes, WIDTH), edge_input(name, 6)) if part is not None]
    assert torch.autograd.gradgradcheck(lambda x, *more: layer(x, edge_index, *more).sin(), inputs, fast_mode=True)


def test_the_second_derivative_of_a_maximum_is_refused():
    x = normal(5, WIDTH).requires_grad_()
    (grad,) = torch.autograd.grad(make("sage max")[0](x, GRAPHS["self loops"][0]).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()


@pytest.mark.parametrize("name", LAYERS)
def test_parameters_have_pygs_order_and_initial_spread(name):
    kind, arguments, options, _ = LAYERS[name]
    torch.manual_seed(0)
    arguments = (200, 200, *arguments[1:]) if arguments else (torch.nn.Linear(200, 200),)
    ours, theirs = (getattr(library, kind)(*copy.deepcopy(arguments), **options).state_dict() for library in (nn, pyg))
    assert list(ours) == list(theirs)
    for key in ours:
        assert float(ours[key].abs().max()) == pytest.approx(float(theirs[key].abs().max()), rel=0.06), key


@pytest.mark.parametrize("name", [name for name in BASIC if name != "gin"])
def test_an_input_width_of_minus_one_is_inferred(name):
    (kind, arguments, options, _), (edge_index, nodes, _) = LAYERS[name], GRAPHS["self loops"]
    x, per_edge, theirs = normal(nodes, WIDTH), edge_input(name, 6), make(name)[1]
    called, loaded = (getattr(nn, kind)(-1, *arguments, **options).double() for _ in range(2))
    assert run(called, edge_index, x, per_edge)["out"].isfinite().all()
    for layer in (called, loaded):
        layer.load_state_dict(theirs.state_dict())
        assert_same(run(layer, edge_index, x, per_edge), run(theirs, edge_index, x, per_edge))


@pytest.mark.parametrize("name", BASIC)
def test_whole_layers_do_not_depend_on_the_threads(name):
    (edge_index, nodes, _), layer = GRAPHS["hubs"], make(name, 64)[0].float()
    x, per_edge = normal(nodes, 64, dtype=torch.float32), edge_input(name, edge_index.shape[1])
    if name == "gin":
        layer.nn = torch.nn.Identity()  # the caller's module is torch's affair
    torch.use_deterministic_algorithms(not dense._is_x86())
    try:
        assert_threads_change_nothing(lambda: run(layer, edge_index, x, None if per_edge is None else per_edge.float()))
    finally:
        torch.use_deterministic_algorithms(False)

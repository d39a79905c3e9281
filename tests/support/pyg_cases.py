"""PyG's layers and their inputs, on a GPU if there is one, and the comparison of an accelerated model with its twin."""

import copy

import torch
import torch_geometric.nn as pyg

from halograph.kernels import accelerate, acceleration_report
from support import kernel_cases
from support.kernel_cases import assert_same

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPE = torch.float32 if DEVICE.type == "cuda" else torch.float64  # the GPU kernels leave float64 to plain torch
TOLERANCE = 1e-4 if DEVICE.type == "cuda" else 1e-11
WIDTH, EDGE_DIM, RELATIONS = 6, 3, 4

# name -> the layer for an input width, and its third argument
LAYERS = {
    "gcn": (lambda width: pyg.GCNConv(width, 4), None),
    "light gcn": (lambda width: pyg.LGConv(), None),
    "sage": (lambda width: pyg.SAGEConv(width, 4), None),
    "sage max": (lambda width: pyg.SAGEConv(width, 4, aggr="max"), None),
    "graph conv": (lambda width: pyg.GraphConv(width, 4), "weight"),
    "gin": (lambda width: pyg.GINConv(pyg.Linear(width, 4), train_eps=True), None),
    "gine": (lambda width: pyg.GINEConv(torch.nn.Linear(WIDTH, 4), edge_dim=EDGE_DIM), "attr"),
    "rgcn": (lambda width: pyg.RGCNConv(WIDTH, 4, RELATIONS), "type"),
    "gat": (lambda width: pyg.GATConv(width, 4, heads=2, residual=True), None),
    "gatv2": (lambda width: pyg.GATv2Conv(width, 4, heads=2), None),
    "transformer": (lambda width: pyg.TransformerConv(width, 4, heads=2, edge_dim=EDGE_DIM), "attr"),
}
OPTIONS = LAYERS | {
    "gcn weighted": (lambda width: pyg.GCNConv(width, 9, improved=True), "weight"),
    "gcn cached": (lambda width: pyg.GCNConv(width, 4, cached=True), None),
    "gcn cached weighted": (lambda width: pyg.GCNConv(width, 4, cached=True), "weight"),
    "gcn decomposed": (lambda width: pyg.GCNConv(width, 4, decomposed_layers=2), None),
    "gcn raw": (lambda width: pyg.GCNConv(width, 4, normalize=False, bias=False), "weight"),
    "light gcn weighted": (lambda width: pyg.LGConv(), "weight"),
    "light gcn raw": (lambda width: pyg.LGConv(normalize=False), None),
    "sage projected": (lambda width: pyg.SAGEConv(width, 9, "sum", project=True, normalize=True), None),
    "sage module": (lambda width: pyg.SAGEConv(width, 4, pyg.aggr.MinAggregation(), root_weight=False), None),
    "graph conv mean": (lambda width: pyg.GraphConv(width, 4, aggr="mean"), "weight"),
    "graph conv max": (lambda width: pyg.GraphConv(width, 4, aggr="max"), None),
    "gine max": (lambda width: pyg.GINEConv(torch.nn.Linear(width, 4), edge_dim=EDGE_DIM, aggr="max"), "attr"),
    "rgcn bases": (lambda width: pyg.RGCNConv(width, 4, RELATIONS, num_bases=2, aggr="max"), "type"),
    "rgcn blocks": (lambda width: pyg.RGCNConv(width, 4, RELATIONS, num_blocks=2, aggr="add"), "type"),
    "gat edges": (lambda width: pyg.GATConv(width, 4, heads=2, concat=False, edge_dim=EDGE_DIM), "attr"),
    "gat ignoring edges": (lambda width: pyg.GATConv((width, width), 4, add_self_loops=False), "attr"),
    "gatv2 edges": (lambda width: pyg.GATv2Conv(width, 4, 2, edge_dim=EDGE_DIM, share_weights=True), "attr"),
    "transformer gated": (lambda width: pyg.TransformerConv(width, 4, heads=2, beta=True), None),
}


def normal(*shape, seed=0):
    return kernel_cases.normal(*shape, seed=seed).to(DEVICE, DTYPE)


def graph(name="empty rows"):
    """A new edge_index each time, and the numbers of sources and destinations."""
    edge_index, *sizes = kernel_cases.GRAPHS[name]
    return edge_index.to(DEVICE, copy=True), *sizes


def per_edge(name, count):
    """The arguments after the edges."""
    return {
        None: lambda: (),
        "weight": lambda: (normal(count, seed=3).abs().add(0.1).requires_grad_(),),
        "attr": lambda: (normal(count, EDGE_DIM, seed=3).requires_grad_(),),
        "type": lambda: (torch.arange(count, device=DEVICE) % (RELATIONS - 1),),  # the last relation has no edge
    }[OPTIONS[name][1]]()


def arguments(name, graph_name="empty rows"):
    edge_index, num_src, num_dst = graph(graph_name)
    x = normal(num_src, WIDTH, seed=1).requires_grad_()
    x = x if num_src == num_dst else (x, normal(num_dst, WIDTH, seed=2).requires_grad_())
    return x, edge_index, *per_edge(name, edge_index.shape[1])


def twins(model):
    """An accelerated copy of the model, and the model."""
    model = model.to(DEVICE, DTYPE)
    return accelerate(copy.deepcopy(model)), model


def layer_twins(name, width=WIDTH):
    torch.manual_seed(0)
    return twins(OPTIONS[name][0](width))


def outcome(model, *args, call=None, **kwargs):
    """All the outputs, and the gradients of every input and parameter."""
    torch.manual_seed(1)  # for lazy layers
    outs = torch.utils._pytree.tree_leaves((model if call is None else call)(*args, **kwargs))
    leaves = {f"input {index}": leaf for index, leaf in enumerate(torch.utils._pytree.tree_leaves((args, kwargs)))}
    leaves = {name: leaf for name, leaf in leaves.items() if getattr(leaf, "requires_grad", False)}
    leaves |= {name: leaf for name, leaf in model.named_parameters() if not torch.nn.parameter.is_lazy(leaf)}
    loss = sum((out * normal(*out.shape, seed=9)).sum() for out in outs if out.requires_grad)
    grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return {f"out {index}": out.detach() for index, out in enumerate(outs)} | dict(zip(leaves, grads, strict=True))


def reasons(model):
    return [status.reason for status in acceleration_report(model)]


def assert_equal_to_pyg(pair, *args, reason=None, call=None, tolerance=TOLERANCE, **kwargs):
    """Also checks the path: our kernels, or PyG's for a reason that has these words."""
    fast, plain = pair
    actual, expected = outcome(fast, *args, call=call, **kwargs), outcome(plain, *args, **kwargs)
    assert_same(actual, expected, tolerance)
    assert {name: x.dtype for name, x in actual.items()} == {name: x.dtype for name, x in expected.items()}
    found = reasons(fast)
    assert found and all(words is None if reason is None else reason in (words or "") for words in found), found

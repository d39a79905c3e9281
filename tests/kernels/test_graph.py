"""Graph's life cycle, and the errors for bad input."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

from halograph.kernels import Graph, nn
from halograph.kernels.dgl_backend import require_dgl
from halograph.kernels.graph import WholeGraph

EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])
OFFSETS, SOURCES = torch.tensor([0, 1, 3]), torch.tensor([2, 0, 1], dtype=torch.int32)
X = torch.arange(12.0).view(3, 4)

BAD_CALLS = [
    (lambda: Graph.from_edge_index(EDGES, 2), IndexError, r"edge_index\[0\] has the index 2 at edge 2"),
    (lambda: Graph.from_edge_index(EDGES, (3, 2)), IndexError, "2 destination nodes"),
    (lambda: Graph.from_edge_index(EDGES - 1), IndexError, "index -1"),
    (lambda: Graph.from_edge_index(EDGES + 2**32, 3), IndexError, "index 4294967296"),
    (lambda: Graph.from_edge_index(EDGES + 2**32), ValueError, "between 0 and 2147483647"),
    (lambda: Graph.from_edge_index(EDGES.T), ValueError, "edge_index.T"),
    (lambda: Graph.from_edge_index(EDGES.float()), TypeError, "int64 or int32"),
    (lambda: Graph.from_edge_index(EDGES.tolist()), TypeError, "torch tensor"),
    (lambda: Graph.from_edge_index(EDGES.to("meta")), ValueError, "meta"),
    (lambda: Graph.from_edge_index(EDGES, 3.0), TypeError, "integer"),
    (lambda: Graph.from_edge_index(EDGES, (3, 3, 3)), ValueError, "num_src, num_dst"),
    (lambda: Graph.from_edge_index(EDGES, weights=torch.ones(2)), ValueError, "each edge"),
    (lambda: Graph.from_edge_index(EDGES, keys=torch.arange(2)), ValueError, "each source"),
    (lambda: Graph.from_edge_index(EDGES, (3, 4), keys=torch.arange(3)), ValueError, "first sources"),
    (lambda: Graph.from_csr(OFFSETS, SOURCES, 2), IndexError, "index 2 at edge 0"),
    (lambda: Graph.from_csr(OFFSETS, SOURCES[:2], 3), ValueError, "end at"),
    (lambda: Graph.from_csr(OFFSETS[:0], SOURCES, 3), ValueError, "start at 0"),
    (lambda: Graph.from_csr(torch.tensor([0, 9, 3]), SOURCES, 3), ValueError, "never fall"),
    (lambda: Graph.from_csr(OFFSETS, SOURCES, 3, whole=WholeGraph(torch.ones(2))), ValueError, "whole.degrees"),
    (lambda: Graph.from_dgl(EDGES), TypeError, "DGL graph"),
    (lambda: Graph.from_edge_index(EDGES).with_backend("fast"), ValueError, "native, reference, dgl"),
    (lambda: nn.GCNConv(4, 2)(X[:2], EDGES), IndexError, "2 source nodes"),
    (lambda: nn.GCNConv(4, 2)(X[:2], Graph.from_edge_index(EDGES)), ValueError, "each source node"),
    (lambda: nn.GCNConv(4, 2)(X[0], EDGES), ValueError, "nodes, channels"),
    (lambda: nn.GCNConv(4, 2)(X.numpy(), EDGES), TypeError, "torch tensor"),
    (lambda: nn.GCNConv(4, 2)(X.long(), EDGES), TypeError, "float32, float64"),
    (lambda: nn.GCNConv(4, 2)(X.double(), EDGES), TypeError, "layer is torch.float32"),
    (lambda: nn.GCNConv(4, 2)(X.to("meta"), EDGES), ValueError, "is on meta"),
    (lambda: nn.GCNConv(4, 2).to("meta")(X, EDGES), ValueError, "layer is on meta"),
    (lambda: nn.GCNConv(5, 2)(X, EDGES), ValueError, "5 input channels"),
    (lambda: nn.GCNConv(4, 2)(X, torch.eye(3).to_sparse_bsr(1)), TypeError, "COO, CSR or CSC"),
    (lambda: nn.GCNConv(4, 2)(X, torch.eye(3).to_sparse(), torch.ones(3)), ValueError, "its own weights"),
    (lambda: nn.GATConv(4, 2)(X, torch.ones(3, 3, 2).to_sparse(2)), ValueError, "as edge_attr"),
    (lambda: nn.SAGEConv(4, 2, "max")(X, 2 * torch.eye(3).to_sparse()), ValueError, "must all be 1"),
    (lambda: nn.SAGEConv(4, 2)((X[None], X), EDGES), ValueError, "same batch size"),
    (lambda: nn.GATConv(4, 2)(X[None][:0], EDGES), ValueError, "empty batch"),
    (lambda: nn.GCNConv(4, 2)(X, "edges"), TypeError, "Graph, an edge_index"),
    (lambda: nn.GCNConv(4, 2)(X, EDGES, torch.ones(4)), ValueError, "edge_weight"),
    (lambda: nn.GCNConv(4, 2)((X, torch.ones(5, 4)), EDGES), ValueError, "normalize=False"),
    (lambda: nn.SAGEConv(4, 2)((X, X[:2]), Graph.from_edge_index(EDGES)), ValueError, "x_dst"),
    (lambda: nn.SAGEConv(4, 2)(X, EDGES, size=(4, 3)), ValueError, "size is"),
    (lambda: nn.GINConv(torch.nn.Identity())((X, X[:, :1]), EDGES), ValueError, "1 and 4 channels"),
    (lambda: nn.GATConv(4, 2)(X, EDGES, torch.ones(3, 2)), ValueError, "without edge_dim"),
    (lambda: nn.GATConv(4, 2, edge_dim=2)(X, EDGES, torch.ones(4, 2)), ValueError, "each edge"),
    (lambda: nn.GATConv(4, 2, edge_dim=2)(X, EDGES, torch.ones(3, 5)), ValueError, "edge_dim=2"),
    (lambda: nn.GATv2Conv(4, 2)((X, None), EDGES), ValueError, "destinations' features"),
    (lambda: nn.TransformerConv(4, 2, edge_dim=2)(X, EDGES), ValueError, "needs edge_attr"),
    (lambda: nn.GCNConv(4, 2, aggr="max"), ValueError, "only aggr='add'"),
    (lambda: nn.GCNConv(4, 2, add_self_loops=True, normalize=False), ValueError, "normalize=True"),
    (lambda: nn.SAGEConv(4, 2, aggr="lstm"), ValueError, "not supported"),
    (lambda: nn.SAGEConv(4, 2, aggr=["mean", "max"]), ValueError, "not supported"),
    (lambda: nn.GATConv(4, 2, flow="target_to_source"), ValueError, "only flow"),
    (lambda: nn.GATv2Conv(4, 2, head=2), TypeError, "no argument 'head'"),
    (lambda: nn.GATConv(4, 2, heads=0), ValueError, "heads"),
    (lambda: nn.GATConv(4, 2, fill_value="median"), ValueError, "fill_value"),
    (lambda: nn.TransformerConv(4, 2, dropout=2), ValueError, "between 0 and 1"),
]


@pytest.mark.parametrize(("call", "error", "words"), BAD_CALLS, ids=[words for _, _, words in BAD_CALLS])
def test_bad_input_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_typed_dgl_graph_is_refused(dgl):
    typed = dgl.heterograph({("a", "likes", "b"): ([0], [1]), ("a", "knows", "a"): ([0], [1])})
    with pytest.raises(ValueError, match="2 edge types"):
        Graph.from_dgl(typed)
    graph = Graph.from_dgl(typed["likes"])
    assert (graph.num_src, graph.num_dst, graph.num_edges) == (2, 2, 1)


def test_later_changes_to_the_inputs_do_not_reach_the_graph():
    inputs = OFFSETS.clone(), SOURCES.clone(), torch.ones(3)
    graph, layer = Graph.from_csr(*inputs[:2], 3, weights=inputs[2]), nn.GCNConv(4, 2)
    for tensor in inputs:
        tensor.fill_(10**6)
    assert torch.equal(layer(X, graph), layer(X, Graph.from_csr(OFFSETS, SOURCES, 3)))


def test_views_share_caches_and_copies_stand_alone():
    graph, layer = Graph.from_edge_index(EDGES), nn.GATConv(4, 2, dropout=0.5)
    view = graph.with_stream(3).with_backend("reference")
    assert view._structure is graph._structure
    assert graph.to("cpu") is graph
    assert graph.to("meta").device.type == "meta"
    expected, copies = layer(X, view), [copy.deepcopy(view), pickle.loads(pickle.dumps(view))]
    del graph, view
    for other in copies:
        assert other.backend == "reference"
        assert torch.equal(layer(X, other), expected)


@pytest.mark.parametrize("layer", [nn.GCNConv(4, 2), nn.SAGEConv(4, 2, aggr="max"), nn.GATv2Conv(4, 2)], ids=type)
def test_a_graph_lives_until_the_backward_pass_and_needs_no_garbage_collection(layer):
    gc.disable()
    try:
        graph = Graph.from_edge_index(EDGES)
        structure, pattern = weakref.ref(graph._structure), weakref.ref(graph._structure.csr)
        loss = layer(X.clone().requires_grad_(), graph).sum()
        del graph
        loss.backward()
        del loss
        assert structure() is None
        assert pattern() is None
    finally:
        gc.enable()


def test_a_graph_first_used_for_inference_can_be_trained_on():
    layer, weights = nn.GCNConv(4, 2), torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        graph = Graph.from_edge_index(EDGES.clone())
        expected = layer(X, graph, weights)
    out = layer(X, graph, weights)
    out.square().sum().backward()
    assert torch.equal(out, expected)
    assert weights.grad.any()


def test_a_missing_dgl_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ImportError, match="pip install dgl"):
        require_dgl()


def test_layers_import_nothing_heavy_and_dgl_loads_quietly(tmp_path, dgl):
    program = """
import sys, torch
from halograph.kernels import Graph, nn
nn.GATConv(2, 2)(torch.ones(2, 2), torch.tensor([[0], [1]])).sum().backward()
heavy = {"prefect", "dask", "distributed", "mlflow", "dgl", "triton", "torch_geometric", "torch._dynamo"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
from halograph.kernels.dgl_backend import require_dgl
require_dgl()
"""
    environment = {name: value for name, value in os.environ.items() if name != "DGLBACKEND"} | {"HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())

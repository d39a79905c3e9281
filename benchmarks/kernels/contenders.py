"""Each library's ways of computing a layer. All take their parameters from one seeded PyG layer.

Whatever depends on the graph alone (sorting, formats, self loops, normalisation) is done before timing, for everyone,
except in the "plain" and "accelerated" configurations.
"""

import copy
import math
import warnings

import torch
import torch_geometric.nn as pyg
from torch.nn.functional import leaky_relu
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from halograph.kernels import Graph, accelerate, functional, nn
from halograph.kernels.dgl_backend import require_dgl

dgl = require_dgl()
warnings.filterwarnings("ignore", message="Sparse (CSR|invariant)")

HEADS = 4
CLASSES = {
    "gcn": "GCNConv",
    "sage-max": "SAGEConv",
    "gat": "GATConv",
    "gatv2": "GATv2Conv",
    "transformer": "TransformerConv",
}


def make_layer(library, layer, in_width, out_width, heads, **options):
    kind = getattr(library, CLASSES[layer])
    if layer == "sage-max":
        return kind(in_width, out_width, aggr="max", **options)
    if layer == "gcn":
        return kind(in_width, out_width, **options)
    return kind(in_width, out_width // heads, heads=heads, **options)


def _sorted(edge_index, nodes):
    return edge_index[:, (edge_index[1] * nodes + edge_index[0]).argsort()].contiguous()


def _looped(edge_index, nodes):
    return _sorted(add_self_loops(remove_self_loops(edge_index)[0], num_nodes=nodes)[0], nodes)


def _csr(edge_index, nodes, values=None, ids=torch.int64):
    """Rows are destinations; the edges must be sorted."""
    offsets = torch.searchsorted(edge_index[1].contiguous(), torch.arange(nodes + 1))
    values = torch.ones(edge_index.shape[1]) if values is None else values
    return torch.sparse_csr_tensor(offsets.to(ids), edge_index[0].to(ids), values, (nodes, nodes))


class _CachedProduct(torch.autograd.Function):
    """torch's CSR product, spared the transposition that its own backward pass repeats on every call."""

    @staticmethod
    def forward(ctx, x, matrix, transposed):
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx, grad):
        return ctx.transposed @ grad, None, None


def _torch_product(edge_index, nodes, values=None):
    order = (edge_index[0] * nodes + edge_index[1]).argsort()
    matrix = _csr(edge_index, nodes, values, torch.int32)
    transposed = _csr(edge_index.flip(0)[:, order], nodes, None if values is None else values[order], torch.int32)
    return lambda x: _CachedProduct.apply(x, matrix, transposed)


# Each function below takes the configuration, the layer's name, the seeded PyG layer (None for "sum") and the graph.
# It returns the function of x to time, and the module whose parameters that uses.


def halograph(config, layer, seeded, edge_index, nodes):
    if config == "accelerated":
        conv = accelerate(copy.deepcopy(seeded))
        return lambda x: conv(x, edge_index), conv
    graph = edge_index if config == "plain" else Graph.from_edge_index(edge_index, nodes)
    if layer == "sum":
        return lambda x: functional.aggregate(graph, x, "sum"), None
    heads = getattr(seeded, "heads", 1)
    conv = make_layer(nn, layer, seeded.in_channels, seeded.out_channels * heads, heads)
    conv.load_state_dict(seeded.state_dict())
    return lambda x: conv(x, graph), conv


def torch_csr(config, layer, seeded, edge_index, nodes):
    if config == "cached transpose":
        return _torch_product(edge_index, nodes), None
    matrix = _csr(edge_index, nodes)
    return lambda x: torch.sparse.mm(matrix, x, "sum"), None


def torch_geometric(config, layer, seeded, edge_index, nodes):
    conv = copy.deepcopy(seeded)
    if config == "plain":
        return lambda x: conv(x, edge_index), conv
    if layer in ("gcn", "gat", "gatv2"):
        edge_index, conv.add_self_loops = _looped(edge_index, nodes), False
    values = None
    if layer == "gcn":
        values, conv.normalize = gcn_norm(edge_index, num_nodes=nodes, add_self_loops=False)[1], False
    if config == "csr, cached transpose":
        product = _torch_product(edge_index, nodes, values)
        return lambda x: product(conv.lin(x)) + conv.bias, conv
    if config == "csr":
        matrix = _csr(edge_index, nodes, values)
        return lambda x: conv(x, matrix), conv
    run = torch.compile(conv, dynamic=False) if config == "compiled" else conv
    return lambda x: run(x, edge_index), conv


def _dgl_attention(layer, conv, graph):
    """The operators that dgl.nn's GATConv, GATv2Conv and DotGatConv call, without their checks on every call."""
    ops, shape = dgl.ops, (conv.heads, conv.out_channels)

    def attend(scores, value):
        return ops.u_mul_e_sum(graph, value, ops.edge_softmax(graph, scores)).flatten(1)

    def gat(x):
        value = conv.lin(x).unflatten(1, shape)
        source, destination = ((value * att).sum(2, keepdim=True) for att in (conv.att_src, conv.att_dst))
        return attend(leaky_relu(ops.u_add_v(graph, source, destination), 0.2), value) + conv.bias

    def gatv2(x):
        value, destination = conv.lin_l(x).unflatten(1, shape), conv.lin_r(x).unflatten(1, shape)
        scores = (leaky_relu(ops.u_add_v(graph, value, destination), 0.2) * conv.att).sum(2, keepdim=True)
        return attend(scores, value) + conv.bias

    def transformer(x):
        key, query, value = (lin(x).unflatten(1, shape) for lin in (conv.lin_key, conv.lin_query, conv.lin_value))
        return attend(ops.u_dot_v(graph, key, query) / math.sqrt(shape[1]), value) + conv.lin_skip(x)

    return {"gat": gat, "gatv2": gatv2, "transformer": transformer}[layer]


def deep_graph_library(config, layer, seeded, edge_index, nodes):
    dgl.use_libxsmm("no libxsmm" not in config)
    dgl.utils.set_num_threads(torch.get_num_threads())
    if layer in ("gcn", "gat", "gatv2"):
        edge_index = _looped(edge_index, nodes)
    graph = dgl.graph(tuple(edge_index), num_nodes=nodes, idtype=torch.int64 if "int64" in config else torch.int32)
    graph.create_formats_()
    ops, conv = dgl.ops, copy.deepcopy(seeded)
    if layer == "sum":
        return lambda x: ops.copy_u_sum(graph, x), None
    if layer == "gcn":
        scale = graph.in_degrees().float().rsqrt()[:, None]
        return lambda x: torch.addcmul(conv.bias, ops.copy_u_sum(graph, conv.lin(x) * scale), scale), conv
    if layer == "sage-max":
        empty = graph.in_degrees()[:, None] == 0
        fill = (lambda x: x.masked_fill(empty, 0)) if empty.any() else (lambda x: x)
        return lambda x: conv.lin_l(fill(ops.copy_u_max(graph, x))) + conv.lin_r(x), conv
    return _dgl_attention(layer, conv, graph), conv


LIBRARIES = {"halograph": halograph, "dgl": deep_graph_library, "pyg": torch_geometric, "torch": torch_csr}


def build(library, config, layer, edge_index, nodes, in_width, out_width, heads=HEADS):
    torch.manual_seed(0)
    seeded = None if layer == "sum" else make_layer(pyg, layer, in_width, out_width, heads)
    return LIBRARIES[library](config, layer, seeded, edge_index, nodes)

"""Small typed blocks, and the typed layers written out in plain torch, one type at a time."""

from types import SimpleNamespace

import torch
from torch.nn.functional import leaky_relu

from halograph.kernels.graph import Graph, GraphTypes
from halograph.kernels.nn import GATv2Conv, TransformerConv
from halograph.kernels.nn.typed import EDGE_VECTOR_WIDTH, TypedGATConv, TypedSAGEConv, TypedSizes, WithEdgeTypes

SIZES = TypedSizes(node_types=3, edge_types=6)
RICH = TypedSizes(node_types=3, edge_types=6, edge_width=2, degrees=True)
AGGREGATIONS = ("mean", "sum", "min", "max")
KINDS = (*AGGREGATIONS, "gat", "gatv2", "transformer")


def typed_block(num_src=14, num_dst=9, num_edges=60, edge_types=(0, 1, 3, 4, 5), sampled=False, seed=0):
    """Edges in no order, with loops, repeats, a destination without any, and no node of type 1."""
    torch.manual_seed(seed)
    src, dst = torch.randint(max(num_src, 1), (num_edges,)), torch.randint(max(num_dst - 1, 1), (num_edges,))
    src[:3] = dst[:3]
    edges = torch.tensor(edge_types)[torch.randint(len(edge_types), (num_edges,))]
    present = ((dst[:, None] == dst) & (edges[:, None] == edges)).sum(1).double()
    return SimpleNamespace(
        num_src=num_src,
        num_dst=num_dst,
        src=src,
        dst=dst,
        nodes=2 * torch.randint(2, (num_src,)),
        edges=edges,
        degrees=present + dst * edges if sampled else None,
        features=torch.randn(num_edges, 2, dtype=torch.float64),
        keys=torch.randperm(num_src),
        edge_keys=torch.randperm(num_edges),
    )


def graph_of(block, dtype=torch.float64):
    return Graph.from_edge_index(
        torch.stack([block.src, block.dst]),
        (block.num_src, block.num_dst),
        keys=block.keys,
        edge_keys=block.edge_keys,
        edge_features=None if block.features is None else block.features.to(dtype),
        types=GraphTypes(block.nodes, block.edges, block.degrees),
    )


def new_layer(kind, sizes, inputs=5, dropout=0.0):
    """With 6 outputs, as it is before training."""
    if kind in AGGREGATIONS:
        return TypedSAGEConv(inputs, 6, sizes, kind)
    if kind == "gat":
        return TypedGATConv(inputs, 3, sizes, heads=2, dropout=dropout)
    conv = {"gatv2": GATv2Conv, "transformer": TransformerConv}[kind]
    width = sizes.edge_width + EDGE_VECTOR_WIDTH
    return WithEdgeTypes(conv(inputs, 3, heads=2, dropout=dropout, edge_dim=width), inputs, 6, sizes)


def trained_layer(kind, sizes, inputs=5, dropout=0.0):
    """No weight is zero."""
    layer = new_layer(kind, sizes, inputs, dropout).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def _runs(block):
    """Each destination and type that have edges, those edges, and their number before sampling."""
    for node, kind in sorted(set(zip(block.dst.tolist(), block.edges.tolist(), strict=True))):
        ids = ((block.dst == node) & (block.edges == kind)).nonzero().flatten()
        yield (
            node,
            kind,
            ids,
            torch.tensor(float(len(ids) if block.degrees is None else block.degrees[ids[0]])).double(),
        )


def _terms(terms, block):
    out = terms.bias[block.nodes[: block.num_dst]]
    for node, kind, ids, degree in _runs(block):
        if terms.sizes.edge_width:
            out[node] += terms.edge_weight[kind] @ block.features[ids].mean(0)
        if terms.sizes.degrees:
            out[node] += terms.degree_weight[kind, :, 0] * degree.log1p()
    return out


def _sage(layer, x, block):
    out = torch.einsum("noi,ni->no", layer.own_weight[block.nodes[: block.num_dst]], x[: block.num_dst])
    for node, kind, ids, degree in _runs(block):
        rows = x[block.src[ids]]
        total = rows.mean(0) * degree if layer.scale_sums else rows.sum(0)
        gathered = {"mean": rows.mean(0), "sum": total, "min": rows.amin(0), "max": rows.amax(0)}[layer.aggr]
        out[node] += layer.weight[kind] @ gathered
    return out


def _gat(layer, x, block):
    value, rows = (x @ layer.lin.weight.T).unflatten(1, (layer.heads, -1)), []
    for node in range(block.num_dst):
        ids = ((block.dst == node) & (block.edges < layer.sizes.edge_types - 1)).nonzero().flatten()
        sources = torch.cat([block.src[ids], torch.tensor([node])])
        kinds = torch.cat([block.edges[ids] + 1, torch.tensor([0])])
        scores = (value[sources] * layer.att_src).sum(2) + (value[node] * layer.att_dst).sum(2)
        scores = scores + layer.type_vectors[kinds] @ layer.att_type.T
        if layer.sizes.edge_width:
            scores[:-1] += torch.einsum("ehf,ef->eh", layer.att_edge[kinds[:-1]], block.features[ids])
        rows.append((leaky_relu(scores, 0.05).softmax(0)[:, :, None] * value[sources]).sum(0).flatten())
    return torch.stack(rows) + layer.res(x[: block.num_dst])


def _with_edge_types(layer, x, block):
    edge = torch.cat([block.features[:, : layer.sizes.edge_width], layer.type_vectors[block.edges]], dim=1)
    plain = Graph.from_edge_index(torch.stack([block.src, block.dst]), (block.num_src, block.num_dst))
    return layer.conv(x, plain.with_backend("reference"), edge)


def specified(layer, x, block):
    messages = {TypedSAGEConv: _sage, TypedGATConv: _gat, WithEdgeTypes: _with_edge_types}[type(layer)]
    return messages(layer, x, block) + _terms(layer.terms, block)


def with_gradients(out, layer, **inputs):
    """The output, and by name the gradients of a weighted sum of it."""
    named = {**inputs, **dict(layer.named_parameters())}
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
    gradients = torch.autograd.grad((out * weights).sum(), list(named.values()))
    return {"out": out.detach(), **dict(zip(named, gradients, strict=True))}

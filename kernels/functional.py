"""Differentiable aggregation and attention on a `Graph`: what the layers are made of.

Per-edge tensors come in the caller's edge order. With `loops="one"` (see `GraphStructure`) they go on with a row for
each added loop, and the rows of the caller's own loops are ignored.
"""

from dataclasses import replace

import torch
from torch import Tensor

from halograph.kernels import checks, dgl_backend, ops, reference, ties
from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.graph import Graph
from halograph.kernels.tensors import plain

_ops = torch.ops.halograph


def _index(graph: Graph, name: str, loops: str, shape: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return _ops.index(graph._handle, name, loops, shape, graph.device)
    return graph._structure.index(name, loops)


def _edge_count(graph: Graph, loops: str) -> int:
    if loops == "given":
        return graph.num_edges
    added = min(graph.num_src, graph.num_dst) if loops == "one" else 0
    return graph.num_edges - graph._structure.num_loops + added


def edge_list(graph: Graph, loops: str) -> tuple[Tensor, Tensor]:
    """The edge_index in PyG's order (the caller's edges, then added loops), and their ids. Read only."""
    count = _edge_count(graph, loops)
    return _index(graph, "edge_index", loops, [2, count]), _index(graph, "listed_edges", loops, [count])


def last_loops(graph: Graph) -> Tensor:
    """For each destination the id of its last self loop, or `num_edges` if it has none."""
    return _index(graph, "last_loops", "given", [graph.num_dst])


def _in_slot_order(graph: Graph, values: Tensor, loops: str) -> Tensor:
    if loops == "given" and graph._is_in_slot_order:
        return values
    return values.index_select(0, _index(graph, "slot_edges", loops, [_edge_count(graph, loops)]))


def _side_by_side(x: Tensor) -> Tensor:
    """[..., nodes, channels] as [nodes, all channels]: a batch on one graph is aggregated in one pass."""
    return x.movedim(-2, 0).flatten(1)


def _stacked(out: Tensor, like: Tensor) -> Tensor:
    return out.reshape(out.shape[0], *like.shape[:-2], like.shape[-1]).movedim(0, -2).contiguous()


def spmm(
    graph: Graph,
    x: Tensor,
    kind: str = "sum",
    *,
    loops: str = "given",
    values: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A @ x + bias, where A has the edge `values`, or else is the constant `GraphStructure.matrix` of that `kind`."""
    if x.dim() > 2:
        out = _stacked(spmm(graph, _side_by_side(x), kind, loops=loops, values=values), x)
        return out if bias is None else out + bias.to(out.dtype)
    x = checks.features("x", x, graph.num_src, "source node", graph.device)
    wide = accumulation_dtype(x.dtype)
    if values is not None:
        values = _in_slot_order(graph, plain("the edge weights", values).to(wide), loops)
    if bias is not None:
        bias = checks.vector("bias", bias, x.shape[1], "channel", graph.device).to(wide)
    if graph.backend == "dgl":
        return dgl_backend.spmm(graph._structure, x, kind, loops, values, bias)
    if values is None and ops.is_eager(x):
        return ops.ConstantProduct.apply(x, bias, graph._structure.matrix(kind, loops, wide), False, graph.backend)
    return _ops.spmm(x, values, bias, graph._handle, kind, loops, False, graph.num_dst, graph.backend)


def spmm_and_first_rows(graph: Graph, x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """`spmm`, and the rows of x that are the destinations'."""
    if x.dim() > 2 or graph.backend == "dgl" or not (x.requires_grad and ops.is_eager(x)):
        return spmm(graph, x, kind), x[..., : graph.num_dst, :]
    x = checks.features("x", x, graph.num_src, "source node", graph.device)
    matrix = graph._structure.matrix(kind, "given", accumulation_dtype(x.dtype))
    return ops.ProductAndFirstRows.apply(x, matrix, graph.backend)


def aggregate(graph: Graph, x: Tensor, reduce: str, *, share_ties: bool = False) -> Tensor:
    """The "sum", "mean", "min" or "max" of each destination's sources; 0 where it has none.

    Of tied sources, the one with the smallest key gets the gradient, unless they are to share it.
    """
    if reduce in ("sum", "mean"):
        return spmm(graph, x, reduce)
    if reduce not in ("min", "max"):
        raise ValueError(f"unknown aggregation {reduce!r}: choose sum, mean, min or max")
    if x.dim() > 2:
        return _stacked(aggregate(graph, _side_by_side(x), reduce, share_ties=share_ties), x)
    x = checks.features("x", x, graph.num_src, "source node", graph.device)
    if share_ties:
        return ties.extreme(x, graph._handle, reduce == "max", graph.num_dst)
    if graph.backend == "dgl":
        return dgl_backend.extreme(graph._structure, x, reduce)
    arguments = (x, graph._handle, reduce == "max", graph.num_dst, graph.backend)
    return ops.EagerExtreme.apply(*arguments) if ops.is_eager(x) else _ops.extreme(*arguments)[0]


def dropout_stream(graph: Graph, p: float) -> Tensor | None:
    """The stream for one use of attention dropout: the graph's, or else one from torch's generator."""
    if p == 0:
        return None
    return torch.randint(2**62, (), device="cpu") if graph._stream is None else graph._stream


def _with_kernel_dtypes(problem: Attention) -> Attention:
    """Under autocast the inputs come in a mix of dtypes; `value` decides."""
    wide = accumulation_dtype(problem.value.dtype)
    dtype = wide if problem.score == "gat" else problem.value.dtype
    return Attention(
        problem.score,
        problem.value,
        None if problem.source is None else problem.source.to(dtype),
        problem.destination.to(dtype),
        None if problem.edge is None else problem.edge.to(dtype),
        None if problem.att is None else problem.att.to(wide),
        float(problem.negative_slope),
    )


def attention(
    graph: Graph, problem: Attention, *, loops: str = "given", p: float = 0.0, stream: Tensor | None = None
) -> Tensor:
    """[num_dst, H, C]. With a `stream` from `dropout_stream`, weights are dropped with probability p."""
    problem = _with_kernel_dtypes(problem)
    edge = None if problem.edge is None else _in_slot_order(graph, problem.edge, loops)
    if graph.backend == "dgl":
        mask = None if stream is None else ops.edge_mask(graph._handle, stream, p, loops)
        return dgl_backend.attention(graph._structure.pattern(loops), replace(problem, edge=edge, mask=mask))
    tensors = (problem.value, problem.source, problem.destination, edge, problem.att)
    settings = (problem.score, loops, problem.negative_slope, p, graph.backend)
    if ops.is_eager(problem.value):
        return ops.EagerAttention.apply(*tensors, graph._handle, stream, *settings)
    return _ops.attention(*tensors, graph._handle, stream, *settings)[0]


def attention_weights(
    graph: Graph, problem: Attention, *, loops: str = "given", p: float = 0.0, stream: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The edge_index and the weights [edges, H] that `attention` used, computed again in differentiable torch."""
    edge_index, ids = edge_list(graph, loops)
    problem = _with_kernel_dtypes(problem)
    if problem.edge is not None:
        problem = replace(problem, edge=problem.edge.index_select(0, ids))
    weights, _ = reference.softmax_weights(problem, edge_index[0], edge_index[1])
    if stream is not None:
        factors = _ops.edge_factors(edge_index, ids, graph._handle, stream, p, weights.shape[1], weights.dtype)
        weights = weights * factors
    return edge_index.clone(), weights.to(problem.value.dtype)

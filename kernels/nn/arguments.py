"""Turns the many forms of a layer's arguments into one, and refuses what is not supported."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from halograph.kernels import checks
from halograph.kernels.compact import is_compact
from halograph.kernels.graph import Graph, is_dgl_graph
from halograph.kernels.nn import adjacency
from halograph.kernels.tensors import is_pyg_index, plain

Features = Tensor | tuple[Tensor, Tensor | None]
Channels = int | tuple[int, int]
Edges = Any  # a Graph, an edge_index, a sparse adj_t, or a DGL graph or block
Size = tuple[int | None, int | None] | None
Attended = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]

# The options of PyG's MessagePassing, each with the values that mean what these layers do.
_INHERITED: dict[str, tuple[Any, ...]] = {
    "aggr": ("add", "sum"),
    "aggr_kwargs": (None, {}),
    "flow": ("source_to_target",),
    "node_dim": (-2, 0),
    "decomposed_layers": (1,),
    "explain": (None, False),
}
_USE_PYG = "Use PyG's layer with halograph.kernels.accelerate"


class Inputs(NamedTuple):
    """A call's checked arguments. Features are [..., nodes, channels], or sparse or compact [nodes, channels]."""

    x_src: Tensor
    x_dst: Tensor | None
    graph: Graph
    weights: Tensor | None = None  # the entries of a sparse adjacency matrix, unless they are all 1
    is_nested: bool = False  # whether x_dst is known to be the first rows of x_src


class BlockRows(NamedTuple):
    """A pair `(x_src, x_dst)` from `block_rows`. The layers know from its type that they may take both from x_src."""

    x_src: Tensor
    x_dst: Tensor


def block_rows(x: Any, graph: Graph) -> BlockRows:
    """`x` has a row for each source, dense or compact."""
    return BlockRows(x, x[: graph.num_dst])


class Layer(torch.nn.Module):
    """Refuses the settings of PyG's MessagePassing that would otherwise be stored and ignored."""

    flow = "source_to_target"
    _aggregates_freely = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "aggr" and self._aggregates_freely:
            value = aggregation(value)
        elif name in _INHERITED:
            refuse_unsupported(self, {name: value})
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> None:
        raise NotImplementedError(f"Halograph's layers cannot run under torch.jit.script. {_USE_PYG}")


def refuse_unsupported(layer: torch.nn.Module, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _INHERITED:
            raise TypeError(f"{type(layer).__name__} has no argument {name!r}")
        if value not in _INHERITED[name]:
            raise ValueError(
                f"{type(layer).__name__} supports only {name}={_INHERITED[name][0]!r}, not {value!r}. {_USE_PYG}"
            )


def aggregation(aggr: object) -> str:
    if aggr not in ("add", "sum", "mean", "min", "max"):
        raise ValueError(f"aggr={aggr!r} is not supported: choose 'sum' (or 'add'), 'mean', 'min' or 'max'")
    return "sum" if aggr == "add" else str(aggr)


def positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value


def both_sides(channels: Channels) -> tuple[int, int]:
    source, destination = channels if isinstance(channels, (tuple, list)) else (channels, channels)
    return source, destination


def convert(edges: Edges, num_src: int, num_dst: int) -> Graph:
    """The sizes are for an edge_index, as the other forms have their own."""
    if adjacency.is_sparse(edges):
        return adjacency.graph_of(edges)
    if isinstance(edges, Tensor):
        return Graph.from_edge_index(edges, (num_src, num_dst))
    if is_dgl_graph(edges):
        return Graph.from_dgl(edges)
    raise TypeError(
        "the edges must be a Graph, an edge_index tensor, a torch.sparse matrix or a DGL graph, "
        f"not {type(edges).__name__}"
    )


def _convert_untraced(edges: Edges, num_src: int, num_dst: int) -> Graph:
    return (torch.compiler.disable(convert) if torch.compiler.is_compiling() else convert)(edges, num_src, num_dst)


def _node_features(name: str, x: Features) -> Tensor:
    if is_compact(x):
        return cast(Tensor, x)  # compact rows stand in for one
    if not isinstance(x, Tensor):
        raise TypeError("x must be a torch tensor, or a pair (x_src, x_dst) of them")
    if not adjacency.is_sparse(x):
        x = plain(name, x)
    elif x.dim() != 2 or x.dense_dim() or x.layout not in (torch.sparse_coo, torch.sparse_csr):
        x = x.to_dense()
    if x.dim() < 2:
        raise ValueError(f"{name} must have shape [nodes, channels] or [batch, nodes, channels], not {list(x.shape)}")
    checks.storage_dtype(name, x)
    return x


def _check_rows(name: str, x: Tensor, rows: int, each: str, graph: Graph) -> None:
    checks.on_device(name, x, graph.device)
    if x.shape[-2] != rows:
        raise ValueError(f"{name} must have {rows} rows, one row for each {each} node, but has shape {list(x.shape)}")


def _first_rows(x: Tensor, rows: int) -> Tensor:
    if rows >= x.shape[-2]:
        return x
    if is_compact(x):
        return cast(Tensor, x[:rows])
    if adjacency.is_sparse(x):
        return x.to_sparse_coo().index_select(0, torch.arange(rows, device=x.device))
    return x[..., :rows, :]


def resolve(
    x: Features, edges: Edges, size: Size = None, to_graph: Callable[[Edges, int, int], Graph] = _convert_untraced
) -> Inputs:
    """On a block, one tensor serves both sides."""
    if context := checks.unsupported_context():
        raise NotImplementedError(f"Halograph's layers cannot run under {context}. {_USE_PYG}")
    paired = isinstance(x, (tuple, list))
    if paired and len(x) != 2:
        raise ValueError(f"x must be a tensor or a pair (x_src, x_dst), not {len(x)} values")
    first, second = (x, None) if isinstance(x, Tensor) or not paired else x
    x_src = _node_features("x_src" if paired else "x", first)
    x_dst = None if second is None else x_src if second is first else _node_features("x_dst", second)

    num_src, num_dst = (None, None) if size is None else size
    weights = None
    if adjacency.is_sparse(edges):
        edges = adjacency.checked(edges)
        weights = adjacency.weights_of(edges)
    elif paired and x_dst is None and num_dst is None and is_pyg_index(edges):
        num_dst = edges.num_cols
    if isinstance(edges, Graph):
        graph = edges
    else:
        rows = (x_src if x_dst is None else x_dst).shape[-2]
        graph = to_graph(edges, x_src.shape[-2], rows if num_dst is None else num_dst)
    if (num_src is not None and num_src != graph.num_src) or (num_dst is not None and num_dst != graph.num_dst):
        raise ValueError(f"size is {size} but there are {graph.num_src} sources and {graph.num_dst} destinations")

    _check_rows("x_src" if paired else "x", x_src, graph.num_src, "source", graph)
    if not paired:
        x_dst = _first_rows(x_src, graph.num_dst)
    if x_dst is not None:
        _check_rows("x_dst", x_dst, graph.num_dst, "destination", graph)
        if x_dst.shape[:-2] != x_src.shape[:-2]:
            raise ValueError(f"x_src {list(x_src.shape)} and x_dst {list(x_dst.shape)} must have the same batch size")
    return Inputs(x_src, x_dst, graph, weights, not paired or type(x) is BlockRows)


def for_each_in_batch(attend: Callable[[Inputs], Attended], inputs: Inputs) -> Attended:
    """Attention differs between the members of a batch, so they run one by one. Returned weights are stacked too."""
    x_src, x_dst, graph, *_ = inputs
    if x_src.dim() == 2:
        return attend(inputs)
    if x_src.shape[0] == 0:
        raise ValueError(f"x is an empty batch, of shape {list(x_src.shape)}")
    sources = x_src.unbind()
    destinations = sources if x_dst is x_src else [None] * len(sources) if x_dst is None else x_dst.unbind()
    members = zip(sources, destinations, strict=True)
    results: list[Any] = [for_each_in_batch(attend, Inputs(source, own, graph)) for source, own in members]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    edge_index = results[0][1][0]
    return torch.stack([out for out, _ in results]), (edge_index, torch.stack([weights for _, (_, weights) in results]))


def edge_features(edge_attr: Tensor | None, edge_dim: int | None, graph: Graph) -> Tensor | None:
    """[num_edges, edge_dim], checked."""
    if edge_attr is None:
        return None
    if edge_dim is None:
        raise ValueError("edge_attr was given to a layer built without edge_dim: set edge_dim, or leave edge_attr out")
    edge_attr = plain("edge_attr", edge_attr)
    if edge_attr.dim() == 1:
        edge_attr = edge_attr[:, None]
    edge_attr = checks.features("edge_attr", edge_attr, graph.num_edges, "edge", graph.device)
    if edge_dim != -1 and edge_attr.shape[1] != edge_dim:
        raise ValueError(
            f"edge_attr has {edge_attr.shape[1]} channels but the layer was built with edge_dim={edge_dim}"
        )
    return edge_attr

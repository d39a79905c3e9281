"""Turns the many forms of a layer's arguments into one, and refuses what is not supported."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import checks
from halograph.kernels.graph import Graph, is_dgl_graph

Features = Tensor | tuple[Tensor, Tensor | None]
Channels = int | tuple[int, int]
Edges = Any  # a Graph, an edge_index, or a DGL graph or block
Size = tuple[int | None, int | None] | None
Attended = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]

# The options of PyG's MessagePassing, each with the values that mean what these layers do.
_INHERITED: dict[str, tuple[Any, ...]] = {
    "aggr": ("add", "sum"),
    "aggr_kwargs": (None, {}),
    "flow": ("source_to_target",),
    "node_dim": (-2, 0),
    "decomposed_layers": (1,),
}


def refuse_unsupported(layer: torch.nn.Module, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _INHERITED:
            raise TypeError(f"{type(layer).__name__} has no argument {name!r}")
        if value not in _INHERITED[name]:
            raise ValueError(f"{type(layer).__name__} supports only {name}={_INHERITED[name][0]!r}, not {value!r}")


def aggregation(aggr: object) -> str:
    if aggr not in ("add", "sum", "mean", "min", "max"):
        raise ValueError(f"aggr={aggr!r} is not supported: choose 'sum' (or 'add'), 'mean', 'min' or 'max'")
    return "sum" if aggr == "add" else str(aggr)


def positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value


def both_sides(channels: Channels) -> tuple[int, int]:
    source, destination = channels if isinstance(channels, tuple | list) else (channels, channels)
    return source, destination


def _convert(edges: Edges, num_src: int, num_dst: int) -> Graph:
    if isinstance(edges, Tensor):
        return Graph.from_edge_index(edges, (num_src, num_dst))
    if is_dgl_graph(edges):
        return Graph.from_dgl(edges)
    raise TypeError(f"the edges must be a Graph, an edge_index tensor or a DGL graph, not {type(edges).__name__}")


def resolve(x: Features, edges: Edges, size: Size = None) -> tuple[Tensor, Tensor | None, Graph]:
    """The checked features of sources and destinations, and the graph. On a block, one tensor serves both sides."""
    paired = isinstance(x, tuple | list)
    if paired and len(x) != 2:
        raise ValueError(f"x must be a tensor or a pair (x_src, x_dst), not {len(x)} values")
    x_src, x_dst = (x, None) if isinstance(x, Tensor) or not paired else x
    if not isinstance(x_src, Tensor) or not isinstance(x_dst, Tensor | None):
        raise TypeError("x must be a torch tensor, or a pair (x_src, x_dst) of them")
    if x_src.dim() != 2 or (x_dst is not None and x_dst.dim() != 2):
        shape = x_src.shape if x_dst is None or x_src.dim() != 2 else x_dst.shape
        raise ValueError(f"x must have shape [nodes, channels], not {list(shape)}")

    num_src, num_dst = (None, None) if size is None else size
    if isinstance(edges, Graph):
        graph = edges
    else:
        rows = (x_src if x_dst is None else x_dst).shape[0]
        convert = torch.compiler.disable(_convert) if torch.compiler.is_compiling() else _convert
        graph = convert(edges, x_src.shape[0], rows if num_dst is None else num_dst)
    if (num_src is not None and num_src != graph.num_src) or (num_dst is not None and num_dst != graph.num_dst):
        raise ValueError(f"size is {size} but there are {graph.num_src} sources and {graph.num_dst} destinations")

    checks.features("x_src" if paired else "x", x_src, graph.num_src, "source node", graph.device)
    if not paired:
        x_dst = x_src if graph.num_dst == graph.num_src else x_src[: graph.num_dst]
    if x_dst is not None:
        checks.features("x_dst", x_dst, graph.num_dst, "destination node", graph.device)
    return x_src, x_dst, graph


def edge_features(edge_attr: Tensor | None, edge_dim: int | None, graph: Graph) -> Tensor | None:
    """[num_edges, edge_dim], checked."""
    if edge_attr is None:
        return None
    if edge_dim is None:
        raise ValueError("edge_attr was given to a layer built without edge_dim: set edge_dim, or leave edge_attr out")
    if isinstance(edge_attr, Tensor) and edge_attr.dim() == 1:
        edge_attr = edge_attr[:, None]
    checks.features("edge_attr", edge_attr, graph.num_edges, "edge", graph.device)
    if edge_dim != -1 and edge_attr.shape[1] != edge_dim:
        raise ValueError(
            f"edge_attr has {edge_attr.shape[1]} channels but the layer was built with edge_dim={edge_dim}"
        )
    return edge_attr

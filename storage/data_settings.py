"""The `data` section of a job file."""

from dataclasses import dataclass
from typing import Literal

from halograph.storage.setting import setting


@dataclass(frozen=True, kw_only=True)
class EdgeSettings:
    path: str = setting(doc="The edge table.", path=True)
    src: str = setting("src", doc="Column of source ids. Messages flow from source to destination.")
    dst: str = setting("dst", doc="Column of destination ids.")
    weight: str | None = setting(None, doc="Column of edge weights. Repeated edges merge, and their weights add.")
    undirected: bool = setting(False, doc="Add each edge's reverse where it is missing.")


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    path: str = setting(doc="The node table.", path=True)
    id: str = setting("id", doc="Column of node ids.")
    features: tuple[str, ...] = setting(("features",), doc="Feature columns.")
    label: str | None = setting("label", doc="Column of classes. Null means unlabelled.")
    split: str | None = setting("split", doc="Column of `train`, `val`, `test` or null.")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    edges: EdgeSettings = setting(doc="Where the edges are.")
    nodes: NodeSettings | None = setting(None, doc="Where the nodes are.")
    normalize: Literal["none", "row", "standard"] = setting("none", doc="How features are scaled.")
    dangling: Literal["error", "drop"] = setting("error", doc="What to do with an edge that names an unknown node.")

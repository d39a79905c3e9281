"""A job's types of nodes and edges: which there are, which is learned, and which keys they may have."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from halograph.storage.errors import InputError
from halograph.storage.settings.data import (
    AUTO,
    DataSettings,
    EdgeTypeSettings,
    NodeSettings,
    NodeTypeSettings,
    TableSettings,
    TargetSettings,
)

PLAIN_NODES, PLAIN_EDGES = "node", "edge"  # the types of a plain graph with times
_ALIKE = 0.8  # as `users` is to `user`


@dataclass(frozen=True)
class GraphTypes:
    """Of a job that `has_schema`, in the order of their names. The nodes include those that only edges name."""

    nodes: dict[str, NodeTypeSettings]
    edges: dict[str, EdgeTypeSettings]  # without the references
    is_plain: bool  # whether the job has `nodes` and `edges`

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        if not data.is_typed:
            edge = EdgeTypeSettings(**vars(data.edge_table), src_type=PLAIN_NODES, dst_type=PLAIN_NODES)
            return cls({PLAIN_NODES: NodeTypeSettings(**vars(data.nodes or NodeSettings()))}, {PLAIN_EDGES: edge}, True)
        nodes = {name: NodeTypeSettings() for name in _mentions(data).values()} | (data.node_types or {})
        return cls(dict(sorted(nodes.items())), dict(sorted((data.edge_types or {}).items())), False)

    def node_key(self, name: str) -> str:
        """Its section of the job file."""
        return "data.nodes" if self.is_plain else f"data.node_types.{name}"

    def edge_key(self, name: str) -> str:
        return "data.edges" if self.is_plain else f"data.edge_types.{name}"

    def learned(self, target: TargetSettings | None, *, of_nodes: bool) -> str:
        """The node type, or else the edge type, that the examples are of."""
        names = list(self.nodes if of_nodes else self.edges)
        given, kind = target.type if target else None, "a node type" if of_nodes else "one of data.edge_types"
        if given in names:
            return str(given)
        if given is None and len(meant := self._implied(target, of_nodes=of_nodes) or names) == 1:
            return meant[0]
        if not names:
            raise InputError(
                "This task learns from a table of edges, and data.edge_types has none. Name the table there, with its "
                "src_type and dst_type."
            )
        if given is None:
            raise InputError(f"target.type is missing. It says what is learned, and is {kind}: {', '.join(names)}.")
        close = _closest(given, names, 0.6)
        advice = f"Did you mean {close}?" if close else f"They are: {', '.join(names)}."
        if of_nodes and given in self.edges:
            advice += f" To learn from {given}, set task to link_prediction, edge_classification or edge_regression."
        elif given in self.nodes and self.nodes[given].references:
            advice += f" To learn the pairs that the rows of {given} refer to, list its table there too."
        raise InputError(f"target.type is {given!r}, but in this task must be {kind}. {advice}")

    def _implied(self, target: TargetSettings | None, *, of_nodes: bool) -> list[str]:
        """The types whose label the job names, or whose id columns it names as it does those of `target.path`."""
        entries: Mapping[str, TableSettings] = self.nodes if of_nodes else self.edges
        labelled = [name for name, each in entries.items() if vars(each)["label"] not in (AUTO, None)]
        if labelled or not (target and target.path):
            return labelled
        ids = {key: getattr(target, key) for key in (("id",) if of_nodes else ("src", "dst"))}
        if any(isinstance(column, int) or column in (AUTO, key) for key, column in ids.items()):
            return []  # a position, or a name that any table might have
        return [name for name, each in entries.items() if ids.items() <= vars(each).items()]


def check_type_names(data: DataSettings) -> None:
    declared, mentions = data.node_types or {}, _mentions(data)
    named = {f"data.node_types.{name}": name for name in declared} | mentions
    for key, name in (named | {f"data.edge_types.{name}": name for name in data.edge_types or {}}).items():
        if not re.fullmatch(r"[\w-]+( [\w-]+)*", name):
            raise InputError(f"{key}: a type's name has letters, digits, dashes and underscores, unlike {name!r}.")
    for key, name in mentions.items():
        if name not in declared and (close := _closest(name, declared, _ALIKE)):
            raise InputError(
                f"{key} is {name!r}, which is not among data.node_types. Did you mean {close}? If it is a type of its "
                f"own without a table, list it there as `{name}: {{}}`."
            )
    for name, nodes in declared.items():
        if nodes.path is None and name not in mentions.values():
            raise InputError(
                f"data.node_types.{name} has no table, and no edge type or reference names it. Give it a path, or "
                "leave it out."
            )
    if not mentions:
        raise InputError("Nothing joins the tables of data.node_types. Give them references, or add data.edge_types.")


def under_key(message: str, key: str) -> str:
    """Types are read by the code for plain graphs, whose messages name `data.nodes` or `data.edges`."""
    plain = "nodes" if key.startswith("data.node") else "edges"
    return re.sub(rf"(?<![\w/.'])data\.{plain}\b", lambda _: key, message)


@contextmanager
def naming(*keys: str) -> Iterator[None]:
    """Refusals name these sections of the job: see `under_key`."""
    try:
        yield
    except InputError as error:
        for key in keys:
            error.args = (under_key(str(error), key),)
        raise


def _mentions(data: DataSettings) -> dict[str, str]:
    """Each key that names a node type, and that type."""
    found: dict[str, str] = {}
    for name, nodes in (data.node_types or {}).items():
        found |= {f"data.node_types.{name}.references.{x}": to for x, to in (nodes.references or {}).items()}
    for name, edges in (data.edge_types or {}).items():
        found |= {f"data.edge_types.{name}.{end}": getattr(edges, end) for end in ("src_type", "dst_type")}
    return found


def _closest(name: str, names: Iterable[str], cutoff: float) -> str | None:
    def plain(text: str) -> str:
        return unicodedata.normalize("NFKC", text[:100]).casefold()

    by_plain = {plain(each): each for each in names}
    close = difflib.get_close_matches(plain(name), by_plain, 1, cutoff)
    return by_plain[close[0]] if close else None

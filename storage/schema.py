"""The types of a stored graph: its tables of nodes and of edges, and the kinds of message that pass between them.

All nodes share one numbering. The node types follow one another in the order of their names, and within a type the
nodes are in id order. A graph with times is stored this way even where it has only one type of each.
"""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.feature_rows import EdgeTable, FeatureRows, as_ranges, read_column
from halograph.storage.keys import node_keys

NODE_ROWS_FILE = "rows.parquet"
MOST_MESSAGE_TYPES = 2**15 - 2  # they are stored in 16 bits, and a model keeps one more for those that it has not seen

# A moment is a time as a number: microseconds since 1970 for dates, and otherwise the column's own numbers.
Moments = NDArray[np.float64]
ALWAYS, NEVER = -np.inf, np.inf  # the moments of what has no time, and of a row whose time is missing


def node_type_folder(graph: Path, number: int) -> Path:
    return graph / "node_types" / f"{number:03}"


def edge_type_folder(graph: Path, number: int) -> Path:
    return graph / "edge_types" / f"{number:03}"


@dataclass(frozen=True)
class NodeType(FeatureRows):
    """The nodes from `start` up to `stop`. Its methods and pieces count rows from 0. It may have no columns."""

    noun: ClassVar[str] = "node"

    name: str
    folder: Path
    start: int
    stop: int
    has_times: bool
    key: str  # its section of the job file
    columns: list[dict[str, Any]] = field(repr=False)  # as those of a plain `StoredGraph`
    feature_pieces: tuple[tuple[int, int], ...] = field(repr=False)  # none without columns

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def section(self) -> str:
        return self.key

    def ids(self) -> pa.Array:
        """The user's ids, in the user's type."""
        return read_column(self.folder / NODE_ROWS_FILE, "id")

    def keys(self) -> NDArray[np.int64]:
        return np.array(read_column(self.folder / NODE_ROWS_FILE, "key"))

    def feature_splits(self) -> NDArray[np.int8]:
        return np.array(read_column(self.folder / NODE_ROWS_FILE, "split"))

    def moments(self) -> Moments:
        """When each node came to exist."""
        if not self.has_times:
            return np.full(self.count, ALWAYS)
        return np.array(read_column(self.folder / NODE_ROWS_FILE, "moment"))


@dataclass(frozen=True)
class EdgeType:
    """A table of edges, or a reference. That one is named `TYPE.COLUMN`, and runs from the row that holds it."""

    name: str
    src_type: int  # places among the schema's `nodes`
    dst_type: int
    count: int  # of its kept rows
    is_reference: bool
    has_times: bool  # of its own, which a reference has not
    table: EdgeTable | None = None  # if its rows have features
    first_row: int = 0  # `Topology.ids` counts the rows of all such tables, one after another


@dataclass(frozen=True)
class MessageType:
    """One way along an edge type, or along one value of its `relation` column. Its name is what a model goes by."""

    name: str
    edge_type: int  # a place among the schema's `edges`
    is_reverse: bool  # an undirected type between like nodes has no reverse: its one message type runs both ways


@dataclass(frozen=True)
class Times:
    """Of a graph whose examples each see only what came before them."""

    are_dates: bool
    span: float  # from the earliest moment to that of the last training example, and above 0
    as_of: float  # the moment of `predict.as_of`, or else the first after all rows
    first_published: int = 0  # the examples from here on get a prediction: those that `predict.as_of` added, or all

    @property
    def unit(self) -> float:
        """What settings count time in, as a length between moments: a day, or 1."""
        return 86_400e6 if self.are_dates else 1.0


@dataclass(frozen=True)
class Schema:
    nodes: tuple[NodeType, ...]
    edges: tuple[EdgeType, ...]
    messages: tuple[MessageType, ...]
    target: int  # a place among `nodes` in a task on nodes, and otherwise among `edges`
    times: Times | None = None  # None where the examples have no times, even if rows have

    @cached_property
    def bounds(self) -> NDArray[np.int64]:
        """[types + 1]: type t has the nodes from `bounds[t]` up to `bounds[t + 1]`."""
        return np.array([0, *(each.stop for each in self.nodes)], np.int64)

    def types_of(self, nodes: NDArray[np.integer]) -> NDArray[np.int16]:
        """Of these stored indices."""
        return (np.searchsorted(self.bounds, nodes, "right") - 1).astype(np.int16)

    def ends_of(self, message: MessageType) -> tuple[int, int]:
        """The node types that it runs from and to."""
        edge = self.edges[message.edge_type]
        return (edge.dst_type, edge.src_type) if message.is_reverse else (edge.src_type, edge.dst_type)

    def message_keys(self) -> NDArray[np.int64]:
        """For random draws, which must not change when a new relation moves the others' numbers."""
        return node_keys(pa.array([each.name for each in self.messages], pa.large_string()))

    def to_json(self) -> dict[str, Any]:
        def rows(table: FeatureRows) -> dict[str, Any]:
            return {"columns": table.columns, "feature_pieces": table.feature_pieces, "key": table.section}

        nodes = [
            {name: getattr(x, name) for name in ("name", "start", "stop", "has_times")} | rows(x) for x in self.nodes
        ]
        return {
            "nodes": nodes,
            "edges": [{**vars(each), "table": each.table and rows(each.table)} for each in self.edges],
            "messages": [asdict(each) for each in self.messages],
            "target": self.target,
            "times": self.times and asdict(self.times),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], graph: Path) -> Self:
        def rows(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
            return {**entry, "folder": folder, "feature_pieces": as_ranges(entry["feature_pieces"])}

        nodes = [NodeType(**rows(entry, node_type_folder(graph, at))) for at, entry in enumerate(stored["nodes"])]
        edges = []
        for at, entry in enumerate(stored["edges"]):
            table = entry["table"] and EdgeTable(**rows(entry["table"], edge_type_folder(graph, at)))
            edges.append(EdgeType(**{**entry, "table": table}))
        messages = tuple(MessageType(**entry) for entry in stored["messages"])
        return cls(tuple(nodes), tuple(edges), messages, stored["target"], stored["times"] and Times(**stored["times"]))

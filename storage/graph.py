"""The graph that ingestion stores, as later stages read it.

A node's index is its rank in sorted id order. The folder holds:

    nodes.parquet       id, key, label and split, one row a node
    examples.parquet    where the labels have a table of their own: the node and perhaps the time of each of its rows
    edges/*.parquet     src, dst (node indices) and perhaps weight, sorted by dst and then src across the files
    features/*.parquet  the raw float32 matrix of a range of nodes, row after row in one column
    arrays/             the edges again, for memory mapping; made on demand, and again if lost or damaged

Edges with labels, times, features or a relation each have an `id` too (see `Topology`). For the last two there is:

    edge_table/         the rows' features, keys and splits: see `EdgeTable`

In a pair task the nodes have no labels, and their splits only say what transforms are fitted on. There are:

    pairs.parquet       src, dst, relation, key, label, split, and perhaps time and moment, one row an example
    pair_arrays/        the same again, for memory mapping
    all_edges/          if links are held out: `edges/` and `arrays/` again, with every known edge
    asked.parquet       links: the pairs of `target.path`
    negatives.parquet   links: the pairs of `target.negatives`, each with its split and perhaps its link

A typed graph, and any graph with times, has a `Schema`. Its ids, features and times are kept by type:

    node_types/N/       rows.parquet (id, key, the split that its features count as, perhaps moment) and features/
    edge_types/N/       as edge_table/, for a type whose rows have features

Its nodes.parquet has no ids, and its edges have a `type` and perhaps a `moment`, in the order of `Topology`.
Where examples have times, those of every task are in pairs.parquet: a node's is a pair of that node with itself, and
each event of a link is a row of its own.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.derived import derived, mapped, start_npy
from halograph.storage.feature_rows import EdgeTable, FeatureRows, as_ranges, read_column
from halograph.storage.pairs import EDGES, NODES, GivenNegatives, Pairs, Unit
from halograph.storage.schema import Moments, NodeType, Schema
from halograph.storage.stages import read_manifest
from halograph.storage.topology import Topology

NO_SPLIT, TRAIN, VAL, TEST = 0, 1, 2, 3
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
NODE_TYPE, EDGE_TYPE = "node", "edge"
NODES_FILE = "nodes.parquet"
EXAMPLES_FILE = "examples.parquet"
PAIRS_FILE = "pairs.parquet"
ASKED_FILE = "asked.parquet"
NEGATIVES_FILE = "negatives.parquet"
EDGE_TABLE = "edge_table"
ALL_EDGES = "all_edges"
DEGREE_COLUMN = "(degrees)"  # the features of a graph that has no others
DEGREE_COLUMNS = ("(in-degree)", "(out-degree)")  # the features that `data.degrees` adds
_PAIR_COLUMNS = ("src", "dst", "relation")


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of the stored content, kept apart so that new features or labels never rerun a partitioner."""

    topology: str  # ids, edges and weights
    features: str  # of nodes and edges
    labels: str  # labels and splits, and all that is stored of pairs


@dataclass(frozen=True)
class Ids:
    """The user's ids of consecutive nodes, in the user's type."""

    values: pa.Array
    start: int

    def take(self, nodes: NDArray[np.integer]) -> pa.Array:
        """Of these stored indices."""
        return self.values.take(nodes - self.start)


@dataclass(frozen=True)
class StoredGraph(FeatureRows):
    """A finished ingest stage. It holds the manifest only; the methods read the data."""

    noun: ClassVar[str] = "node"
    folder: Path
    num_nodes: int
    num_edges: int  # of `topology()`
    weighted: bool
    fingerprints: Fingerprints
    label_kind: str  # the reader in `tasks/ingest/labels/` that stored the labels
    classes: tuple[Any, ...]  # the user's label values, sorted; none where the labels are numbers
    label_type: pa.DataType
    # The raw matrix from left to right: name, kind, width, gaps, largest, and for a category its categories.
    # The kinds are number, list, category, hashed category, date, tags, text and embedding: see `storage/inputs/`.
    columns: list[dict[str, Any]] = field(repr=False)
    feature_pieces: tuple[tuple[int, int], ...] = field(repr=False)  # (start, stop) of consecutive node ranges
    edge_pieces: int = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    unit: Unit = NODES  # what an example is
    num_pairs: int = 0
    relations: tuple[Any, ...] = field(default=(), repr=False)  # the user's values, sorted
    undirected: bool = False  # in a pair task: whether (a, b) and (b, a) are one link
    two_sided: bool = False  # links: no node is both a source and a destination
    # The edges and pieces of `topology(all_edges=True)`, if that has more than `topology()`.
    all_edges: tuple[int, int] | None = field(default=None, repr=False)
    edge_rows: EdgeTable | None = field(default=None, repr=False)
    has_edge_ids: bool = False  # whether `topology()` has `ids`, and so may have parallel edges
    schema: Schema | None = field(default=None, repr=False)  # with one, `columns` and `feature_pieces` are empty

    @classmethod
    def open(cls, folder: Path | str) -> Self:
        manifest = read_manifest(Path(folder))
        nodes, edges = manifest["nodes"][NODE_TYPE], manifest["edges"][EDGE_TYPE]
        if manifest["format_version"] == 1:  # it had only classes, and counted the splits only by class
            nodes["label_kind"], labels = "classes", manifest["report"]["labels"]
            labels["split_sizes"] = {split: sum(counts) for split, counts in labels["splits"].items()}
        pairs, table = manifest.get("pairs", {}), edges.get("table")
        rows = table and EdgeTable(Path(folder) / EDGE_TABLE, table["columns"], as_ranges(table["pieces"]))
        schema = Schema.from_json(manifest["schema"], Path(folder)) if "schema" in manifest else None
        if schema and pairs.get("unit") == EDGES:
            rows = schema.edges[schema.target].table
        return cls(
            folder=Path(folder),
            num_nodes=nodes["count"],
            num_edges=edges["count"],
            weighted=edges["weighted"],
            fingerprints=Fingerprints(**manifest["fingerprints"]),
            label_kind=nodes["label_kind"],
            classes=tuple(nodes["classes"]),
            label_type=pa.type_for_alias(nodes["label_type"]),
            columns=nodes["columns"],
            feature_pieces=as_ranges(nodes["feature_pieces"]),
            edge_pieces=edges["pieces"],
            report=manifest["report"],
            unit=pairs.get("unit", NODES),
            num_pairs=pairs.get("count", 0),
            relations=tuple(edges.get("relations", ())),
            undirected=pairs.get("undirected", False),
            two_sided=pairs.get("two_sided", False),
            all_edges=(edges["all"]["count"], edges["all"]["pieces"]) if "all" in edges else None,
            edge_rows=rows,
            has_edge_ids=edges.get("identified", table is not None),
            schema=schema,
        )

    @property
    def timed(self) -> bool:
        """Whether each example has a time, and sees only what came strictly before it."""
        return self.schema is not None and self.schema.times is not None

    @property
    def examples_are_nodes(self) -> bool:
        """Whether example i is node i. Otherwise the examples are `pairs()`."""
        return self.unit == NODES and not self.timed

    @property
    def node_tables(self) -> tuple[FeatureRows, ...]:
        """What holds the nodes' features: each node type, or the plain graph itself."""
        return self.schema.nodes if self.schema else (self,)

    @property
    def end_types(self) -> tuple[NodeType, NodeType] | None:
        """In a typed graph, the types of the examples' sources and destinations. For nodes, the target's twice."""
        if self.schema is None:
            return None
        nodes, target = self.schema.nodes, self.schema.target
        if self.unit == NODES:
            return nodes[target], nodes[target]
        return nodes[self.schema.edges[target].src_type], nodes[self.schema.edges[target].dst_type]

    @property
    def num_labelled(self) -> int:
        return int(self.report["labels"]["labelled"])

    @property
    def num_all_edges(self) -> int:
        """Of `topology(all_edges=True)`."""
        return self.all_edges[0] if self.all_edges else self.num_edges

    @property
    def holds_out_edges(self) -> bool:
        """Whether training sees fewer edges than the final predictions."""
        return self.all_edges is not None

    @property
    def split_by_time(self) -> bool:
        return bool(self.report["labels"]["split_by"] == "time")

    @property
    def pairs_are_edge_rows(self) -> bool:
        """Whether example i is row i of the edge table, and so has that row's features and carries its messages."""
        return self.unit == EDGES and not self.report["labels"].get("own_table")

    def ids(self) -> pa.Array:
        """The user's ids, in the user's type. Where there are several node types they are text, and may repeat."""
        if self.schema is None:
            return self._node_column("id")
        by_type = [each.ids() for each in self.schema.nodes]
        return by_type[0] if len(by_type) == 1 else pa.concat_arrays([x.cast(pa.large_string()) for x in by_type])

    def end_ids(self) -> tuple[Ids, Ids]:
        """For the examples' sources and for their destinations."""
        if self.end_types is None:
            return (Ids(self.ids(), 0),) * 2
        first, second = self.end_types
        of_first = Ids(first.ids(), first.start)
        return of_first, of_first if second is first else Ids(second.ids(), second.start)

    def node_moments(self) -> Moments:
        """When each node of a typed graph came to exist."""
        assert self.schema is not None
        return np.concatenate([each.moments() for each in self.schema.nodes])

    def keys(self) -> NDArray[np.int64]:
        return np.array(self._node_column("key"))

    def labels(self) -> NDArray[Any]:
        """A value or a row for each example, as the reader that `label_kind` names describes them."""
        if self.examples_are_nodes:
            return _as_array(self._node_column("label"))
        return np.array(mapped(self._pair_arrays, "label"))

    def splits(self) -> NDArray[np.int8]:
        """TRAIN, VAL, TEST or NO_SPLIT for each example: a node, or one of `pairs()`. An unlabelled one is in none."""
        return self.feature_splits() if self.examples_are_nodes else np.array(mapped(self._pair_arrays, "split"))

    def feature_splits(self) -> NDArray[np.int8]:
        return np.array(self._node_column("split"))

    def examples(self) -> pa.Table | None:
        """Where examples are nodes: the `node` index, and perhaps the `time`, of each prediction. None for all nodes.

        They are the rows of the job's target table, or else the nodes of the target type.
        """
        if not self.examples_are_nodes:
            return None
        if self.report["labels"].get("own_table"):
            return self._table(EXAMPLES_FILE)
        return self.end_types and pa.table({"node": np.arange(self.end_types[0].start, self.end_types[0].stop)})

    def pairs(self) -> Pairs:
        """The examples of a pair task, memory-mapped: each row of their table, or each distinct link."""
        return Pairs(*(mapped(self._pair_arrays, name) for name in _PAIR_COLUMNS))

    def pair_keys(self) -> NDArray[np.int64]:
        """Distinct, and the same in any order of the rows. Memory-mapped."""
        return mapped(self._pair_arrays, "key")

    def pair_times(self) -> pa.Array | None:
        """As the user wrote them. A link has that of its earliest row."""
        return self._times(PAIRS_FILE)

    def pair_moments(self) -> NDArray[np.float64] | None:
        """The examples' times as numbers that sort as they do. Unless the graph is `timed`, NaN stands for none."""
        has_times = not self.examples_are_nodes and "moment" in pq.read_schema(self.folder / PAIRS_FILE).names
        return np.array(read_column(self.folder / PAIRS_FILE, "moment")) if has_times else None

    def example_moments(self) -> Moments:
        """The same in a `timed` graph, where each example has one."""
        return np.array(read_column(self.folder / PAIRS_FILE, "moment"))

    def published(self) -> NDArray[np.intp]:
        """The places among `pairs()` of the examples that get a prediction."""
        times = self.schema and self.schema.times
        return np.arange(times.first_published if times else 0, self.num_pairs)

    def sides(self) -> NDArray[np.int8]:
        """SOURCE, DESTINATION or EITHER for each node."""
        return np.array(self._node_column("side")) if self.two_sided else np.zeros(self.num_nodes, np.int8)

    def asked_pairs(self) -> Pairs | None:
        """Links: the rows of `target.path`, in their order."""
        return _pairs_in(self._table(ASKED_FILE)) if self._has("asked") else None

    def asked_times(self) -> pa.Array | None:
        return self._times(ASKED_FILE) if self._has("asked") else None

    def asked_moments(self) -> Moments:
        """Of `asked_pairs`, in a `timed` graph."""
        return np.array(read_column(self.folder / ASKED_FILE, "moment"))

    def given_negatives(self, split: int) -> GivenNegatives | None:
        """Links: what `target.negatives` has for VAL or TEST."""
        if not self._has("negatives"):
            return None
        table = self._table(NEGATIVES_FILE)
        chosen = np.isin(table["split"].to_numpy(), (split, NO_SPLIT))
        link = table["link"].to_numpy()[chosen] if "link" in table.column_names else None
        return GivenNegatives(_pairs_in(table)[chosen], link)

    def edge_table(self) -> EdgeTable | None:
        """None unless the edges have features or a relation. In a typed graph: that of an edge task's target."""
        return self.edge_rows

    def topology(self, all_edges: bool = False) -> Topology:
        """The in-edges that training may see, or all that are known, memory-mapped.

        In a plain graph each node's are in the order of their sources, and parallel ones in that of their keys and
        then directions.
        """
        folder, size = self.folder, (self.num_edges, self.edge_pieces)
        if all_edges and self.all_edges:
            folder, size = folder / ALL_EDGES, self.all_edges
        return Topology.open(derived(folder / "arrays", partial(self._write_topology, folder, *size)))

    def _has(self, table: str) -> bool:
        return table in self.report.get("pairs", {})

    def _node_column(self, name: str) -> pa.Array:
        return read_column(self.folder / NODES_FILE, name)

    def _table(self, name: str) -> pa.Table:
        with pq.ParquetFile(self.folder / name) as file:
            return file.read(use_threads=False)

    def _times(self, name: str) -> pa.Array | None:
        return read_column(self.folder / name, "time") if "time" in pq.read_schema(self.folder / name).names else None

    @cached_property
    def _pair_arrays(self) -> Path:
        """Verified once for this object, as the trainer asks for them often."""

        def write(draft: Path) -> None:
            for name in (*_PAIR_COLUMNS, "key", "label", "split"):
                np.save(draft / f"{name}.npy", _as_array(read_column(self.folder / PAIRS_FILE, name)))

        return derived(self.folder / "pair_arrays", write)

    def _write_topology(self, folder: Path, count: int, pieces: int, draft: Path) -> None:
        arrays: dict[str, tuple[str, type]] = {"src": ("sources", np.int32)}
        arrays |= {"weight": ("weights", np.float32)} if self.weighted else {}
        arrays |= {"id": ("ids", np.int64)} if self.has_edge_ids else {}
        arrays |= {"type": ("types", np.int16)} if self.schema else {}
        arrays |= {"moment": ("moments", np.float64)} if self.timed else {}
        offsets = np.zeros(self.num_nodes + 1, np.int64)
        with ExitStack() as stack:
            files = {
                column: stack.enter_context(start_npy(draft / f"{name}.npy", dtype, count))
                for column, (name, dtype) in arrays.items()
            }
            for edges in read_edges(folder, range(pieces)):
                add_counts(offsets[1:], edges["dst"])
                for column, file in files.items():
                    file.write(edges[column].data)
        np.save(draft / "offsets.npy", np.cumsum(offsets))


def _as_array(column: pa.Array) -> NDArray[Any]:
    if pa.types.is_fixed_size_list(column.type):
        return np.array(column.flatten()).reshape(len(column), column.type.list_size)
    return np.array(column)


def _pairs_in(table: pa.Table) -> Pairs:
    return Pairs(*(table[name].to_numpy() for name in _PAIR_COLUMNS))


def add_counts(counts: NDArray[np.int64], rising: NDArray[np.int32]) -> None:
    """Count sorted node indices into `counts`, touching only those that are there."""
    if len(rising):
        lasts = np.append(np.flatnonzero(rising[1:] != rising[:-1]), len(rising) - 1)
        counts[rising[lasts]] += np.diff(lasts, prepend=-1)


def edge_file(folder: Path, piece: int) -> Path:
    return folder / "edges" / f"{piece:05}.parquet"


def read_edges(folder: Path, pieces: Iterable[int]) -> Iterator[dict[str, NDArray[Any]]]:
    for piece in pieces:
        with pq.ParquetFile(edge_file(folder, piece), pre_buffer=False) as file:
            table = file.read(use_threads=False)
        yield {name: table[name].to_numpy() for name in table.column_names}


def write_columns(path: Path, columns: dict[str, Any]) -> None:
    """Write columns without nulls. With no null masks or dictionaries, Parquet is written at memory speed."""
    table = pa.table(columns)
    schema = pa.schema([column.with_nullable(False) for column in table.schema])
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table.cast(schema), path, use_dictionary=False, write_statistics=False, compression="snappy")

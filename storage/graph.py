"""The graph that ingestion stores, as later stages read it.

A node's index is its rank in sorted id order. The folder holds:

    nodes.parquet       id, key, label and split, one row a node
    examples.parquet    where the labels have a table of their own: the node and perhaps the time of each of its rows
    edges/*.parquet     src, dst (node indices) and perhaps weight, sorted by dst and then src across the files
    features/*.parquet  the raw float32 matrix of a range of nodes, row after row in one column
    arrays/             the edges again, for memory mapping; made on demand, and again if lost or damaged
"""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike, NDArray

from halograph.storage.checksums import CHECKSUMS, Damaged, record_checksums, verify_recorded
from halograph.storage.files import sync
from halograph.storage.stages import read_manifest
from halograph.storage.topology import Topology

NO_SPLIT, TRAIN, VAL, TEST = 0, 1, 2, 3
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
NODE_TYPE, EDGE_TYPE = "node", "edge"
NODES_FILE = "nodes.parquet"
EXAMPLES_FILE = "examples.parquet"
DEGREE_COLUMN = "(degrees)"  # the features of a graph that has no others
DEGREE_COLUMNS = ("(in-degree)", "(out-degree)")  # the features that `data.degrees` adds


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of the stored content, kept apart so that new features or labels never rerun a partitioner."""

    topology: str  # ids, edges and weights
    features: str
    labels: str  # labels and splits


@dataclass(frozen=True)
class StoredGraph:
    """A finished ingest stage. It holds the manifest only; the methods read the data."""

    folder: Path
    num_nodes: int
    num_edges: int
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

    @classmethod
    def open(cls, folder: Path | str) -> Self:
        manifest = read_manifest(Path(folder))
        nodes, edges = manifest["nodes"][NODE_TYPE], manifest["edges"][EDGE_TYPE]
        if manifest["format_version"] == 1:  # it had only classes, and counted the splits only by class
            nodes["label_kind"], labels = "classes", manifest["report"]["labels"]
            labels["split_sizes"] = {split: sum(counts) for split, counts in labels["splits"].items()}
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
            feature_pieces=tuple((start, stop) for start, stop in nodes["feature_pieces"]),
            edge_pieces=edges["pieces"],
            report=manifest["report"],
        )

    @property
    def raw_width(self) -> int:
        return sum(column["width"] for column in self.columns)

    @property
    def num_labelled(self) -> int:
        return int(self.report["labels"]["labelled"])

    def ids(self) -> pa.Array:
        """The user's ids, in the user's type."""
        return self._node_column("id")

    def keys(self) -> NDArray[np.int64]:
        return np.array(self._node_column("key"))

    def labels(self) -> NDArray[Any]:
        """A value or a row for each node, as the reader that `label_kind` names describes them."""
        column = self._node_column("label")
        if pa.types.is_fixed_size_list(column.type):
            return np.array(column.flatten()).reshape(self.num_nodes, -1)
        return np.array(column)

    def examples(self) -> pa.Table | None:
        """The `node` index, and perhaps the `time`, of each row of the job's target table. None if it has none."""
        if not self.report["labels"].get("own_table"):
            return None
        with pq.ParquetFile(self.folder / EXAMPLES_FILE) as file:
            return file.read(use_threads=False)

    def splits(self) -> NDArray[np.int8]:
        """TRAIN, VAL, TEST or NO_SPLIT. An unlabelled node is in no split."""
        return np.array(self._node_column("split"))

    def read_features(self, piece: int) -> NDArray[np.float32]:
        """Raw values [nodes of the piece, raw_width]: NaN for a gap, a category as its index, terms as hashes."""
        start, stop = self.feature_pieces[piece]
        values = np.empty((stop - start) * self.raw_width, np.float32)
        filled = 0
        with pq.ParquetFile(feature_file(self.folder, piece)) as file:
            for batch in file.iter_batches(1 << 20, use_threads=False):
                values[filled : filled + len(batch)] = batch.column(0).to_numpy()
                filled += len(batch)
        return values.reshape(stop - start, self.raw_width)

    def topology(self) -> Topology:
        """In-edges, memory-mapped, with each node's sources in rising order."""
        arrays = self.folder / "arrays"
        try:
            verify_recorded(arrays)
        except Damaged:
            self._write_arrays(arrays)
        return Topology.open(arrays)

    def _node_column(self, name: str) -> pa.Array:
        with pq.ParquetFile(self.folder / NODES_FILE) as file:
            return file.read([name], use_threads=False).column(0).combine_chunks()

    def _write_arrays(self, arrays: Path) -> None:
        """Each file appears by a rename, and has the same bytes whoever wins a race to write it."""
        draft = arrays / f".{uuid.uuid4().hex[:8]}"
        draft.mkdir(parents=True)
        try:
            offsets = np.zeros(self.num_nodes + 1, np.int64)
            with ExitStack() as stack:
                files = {"src": stack.enter_context(_start_npy(draft / "sources.npy", np.int32, self.num_edges))}
                if self.weighted:
                    files["weight"] = stack.enter_context(_start_npy(draft / "weights.npy", np.float32, self.num_edges))
                for edges in read_edges(self.folder, range(self.edge_pieces)):
                    add_counts(offsets[1:], edges["dst"])
                    for name, file in files.items():
                        file.write(edges[name].data)
            np.save(draft / "offsets.npy", np.cumsum(offsets))
            written = list(draft.iterdir())
            record_checksums(draft, written)
            for path in [*written, draft / CHECKSUMS]:
                sync(path)
                path.replace(arrays / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _start_npy(path: Path, dtype: DTypeLike, length: int) -> BinaryIO:
    file = path.open("wb")
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(file, header)
    return file


def add_counts(counts: NDArray[np.int64], rising: NDArray[np.int32]) -> None:
    """Count sorted node indices into `counts`, touching only the range that they span."""
    if len(rising):
        counts[rising[0] : int(rising[-1]) + 1] += np.bincount(rising - rising[0])


def feature_file(folder: Path, piece: int) -> Path:
    return folder / "features" / f"{piece:05}.parquet"


def edge_file(folder: Path, piece: int) -> Path:
    return folder / "edges" / f"{piece:05}.parquet"


def read_edges(folder: Path, pieces: Iterable[int]) -> Iterator[dict[str, NDArray[Any]]]:
    for piece in pieces:
        with pq.ParquetFile(edge_file(folder, piece)) as file:
            table = file.read(use_threads=False)
        yield {name: table[name].to_numpy() for name in table.column_names}


def write_columns(path: Path, columns: dict[str, Any]) -> None:
    """Write columns without nulls. With no null masks or dictionaries, Parquet is written at memory speed."""
    table = pa.table(columns)
    schema = pa.schema([column.with_nullable(False) for column in table.schema])
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table.cast(schema), path, use_dictionary=False, write_statistics=False, compression="snappy")

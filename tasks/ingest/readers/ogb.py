"""The Open Graph Benchmark's `raw/` folder, and the node split beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.settings.data import TableSettings
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.readers.arrays import EDGES_FILE, NODES_FILE, to_arrow, write_tables
from halograph.tasks.ingest.readers.delimited import open_delimited
from halograph.tasks.ingest.readers.files import InputFile
from halograph.tasks.ingest.values import Origin, to_float32, to_numbers

_PLAIN_CSV = TableSettings(path="", header=False, separator=",", skip_rows=0, decimal=".")


def unpack(files: list[InputFile], folder: Path) -> None:
    found = {str(file.ogb_name).partition(".csv")[0]: file for file in files}
    counts = found["raw/num-node-list"]
    if "raw/edge" not in found:
        raise InputError(f"{counts.name} has no edge.csv.gz beside it. Only OGB's graphs of one node type are read.")
    sizes = _whole(counts)
    if sizes.size != 1:
        raise InputError(f"{counts.name} lists {sizes.size:,} graphs, and Halograph trains on one.")
    count = int(sizes.item())
    limits.check_size(counts.name, folder, nodes=count)
    declared = int(_whole(found["raw/num-edge-list"]).sum()) if "raw/num-edge-list" in found else None
    write_tables(folder / EDGES_FILE, _edges(found["raw/edge"], declared))

    columns = {"id": pa.array(np.arange(count))}
    if "raw/node-label" in found:
        labels = _whole(found["raw/node-label"])
        _check_rows(found["raw/node-label"], len(labels), count)
        classes = labels.shape[1] == 1 and not (np.nan_to_num(labels) % 1).any()
        columns["label"] = pa.array(labels[:, 0], from_pandas=True).cast(pa.int64()) if classes else to_arrow(labels)
    scheme = min((name.rpartition("/")[0] for name in found if name.endswith("/train")), default=None)
    for split in ("train", "valid", "test") if scheme else ():
        if file := found.get(f"{scheme}/{split}"):
            members = _whole(file)[:, 0]
            if not ((members >= 0) & (members < count)).all():
                raise InputError(f"{file.name} names a node outside 0 to {count - 1:,}. Download the set again.")
            columns[f"{split}_mask"] = pa.array(np.bincount(members.astype(np.int64), minlength=count) > 0)
    nodes = pa.table(columns)
    write_tables(folder / NODES_FILE, _with_features(nodes, found.get("raw/node-feat")))


def _matrices(file: InputFile) -> Iterator[NDArray[Any]]:
    for part in open_delimited(file, "data.edges", _PLAIN_CSV, frozenset(), None):
        for batch in part.batches(part.columns):
            columns = [to_numbers(values, Origin(file.name, name, part.key, ".")) for name, values in batch.items()]
            yield np.stack(columns, axis=1)


def _whole(file: InputFile) -> NDArray[Any]:
    return np.concatenate(list(_matrices(file)) or [np.empty((0, 1))])


def _check_rows(file: InputFile, rows: int, declared: int | None) -> None:
    if declared is not None and rows != declared:
        raise InputError(f"{file.name} has {rows:,} rows, but the set declares {declared:,}. Download it again.")


def _edges(file: InputFile, declared: int | None) -> Iterator[pa.Table]:
    rows = 0
    for pairs in _matrices(file):
        rows += len(pairs)
        if pairs.shape[1] != 2:
            raise InputError(f"{file.name} has {pairs.shape[1]} columns instead of two. Download it again.")
        yield pa.table({"src": pairs[:, 0], "dst": pairs[:, 1]})
    _check_rows(file, rows, declared)


def _with_features(nodes: pa.Table, file: InputFile | None) -> Iterator[pa.Table]:
    if file is None:
        yield nodes
        return
    rows = 0
    for features in _matrices(file):
        if rows + len(features) <= len(nodes):
            yield nodes.slice(rows, len(features)).append_column("features", to_arrow(to_float32(features)))
        rows += len(features)
    _check_rows(file, rows, len(nodes))

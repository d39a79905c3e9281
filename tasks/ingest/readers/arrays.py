"""Graphs held as arrays (npz, npy, Matrix Market), rewritten as an edge table and a node table."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halograph.storage.errors import InputError
from halograph.tasks.ingest import limits, names
from halograph.tasks.ingest.readers.files import InputFile, plain_copy, reading
from halograph.tasks.ingest.readers.lines import text_blocks

EDGES_FILE, NODES_FILE = "edges.parquet", "nodes.parquet"
_GROUP_VALUES = 2 << 20
# The names under which DGL, PyG, OGB and the benchmark suites keep each node column, as `names.plain` gives them.
_NODE_ARRAYS = {
    "features": ("features", "feat", "feats", "feature", "x", "nodefeatures", "nodefeat", "attrmatrix"),
    "label": ("label", "labels", "y", "nodelabels", "nodelabel"),
    "train_mask": ("trainmask", "trainmasks"),
    "val_mask": ("valmask", "valmasks", "validmask"),
    "test_mask": ("testmask", "testmasks"),
}
WEIGHT_ARRAYS = (*names.WEIGHTS, "w")


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    writer = None
    for table in tables:
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False, write_statistics=False)
        writer.write_table(table)
    if writer is not None:
        writer.close()


def to_arrow(values: Any) -> pa.Array:
    """A vector as a column, and a dense or sparse matrix as a column of lists."""
    values = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    values = values.astype(str if values.dtype.kind == "S" else values.dtype.newbyteorder("="), copy=False)
    width = int(np.prod(values.shape[1:]))
    flat = pa.array(values.reshape(-1))
    return flat if width == 1 else pa.FixedSizeListArray.from_arrays(flat, width)


def write_arrays(path: Path, columns: Mapping[str, Any], name: str) -> None:
    """Write arrays of equal length, a slice at a time."""
    lengths = {key: values.shape[0] if values.shape else None for key, values in columns.items()}
    if len(set(lengths.values())) > 1 or None in lengths.values():
        raise InputError(f"{name} has arrays of unequal lengths: {lengths}. Each needs one row a node, or an edge.")
    width = sum(int(np.prod(values.shape[1:])) for values in columns.values())
    limits.check_width(name, width)
    step, rows = max(_GROUP_VALUES // width, 1), max(length or 1 for length in lengths.values())

    def slices() -> Iterator[pa.Table]:
        for start in range(0, rows, step):
            yield pa.table({key: to_arrow(values[start : start + step]) for key, values in columns.items()})

    write_tables(path, slices())


def write_nodes(folder: Path, count: int, columns: Mapping[str, Any], name: str, first_id: int = 0) -> None:
    """A node's id is its row number."""
    limits.check_size(name, folder, nodes=count)
    columns = dict(columns)
    for key, mask in columns.items():
        if key.endswith("_mask") and mask.ndim == 2:  # several public splits: take the first
            columns[key] = mask[:, 0] if len(mask) == count else mask[0]
    write_arrays(folder / NODES_FILE, {"id": np.arange(first_id, first_id + count), **columns}, name)


def pick(arrays: Mapping[str, Any], known: Iterable[str]) -> str | None:
    """The key of the array that has the first of these plain names."""
    keys = {names.plain(key): key for key in arrays}
    return next((keys[name] for name in known if name in keys), None)


def node_arrays(arrays: Mapping[str, Any]) -> dict[str, str]:
    """For each node column, the key of the array that holds it."""
    found = {column: pick(arrays, known) for column, known in _NODE_ARRAYS.items()}
    return {column: key for column, key in found.items() if key is not None}


def unpack_npy(file: InputFile, folder: Path, for_nodes: bool) -> None:
    with reading(file.name):
        values = np.load(plain_copy(file, folder / "copy"), mmap_mode="r", allow_pickle=False)
        if for_nodes:
            write_nodes(folder, len(np.atleast_1d(values)), {"features": values}, file.name)
        else:
            write_arrays(folder / EDGES_FILE, _endpoints(values, "", file.name), file.name)


def unpack_npz(file: InputFile, folder: Path, for_nodes: bool) -> None:
    with reading(file.name), np.load(plain_copy(file, folder / "copy"), allow_pickle=False) as arrays:
        limits.check_memory(file.name, "arrays", 2 * sum(member.file_size for member in arrays.zip.infolist()))
        nodes = {column: arrays[key] for column, key in node_arrays(arrays).items()}
        features = _sparse(arrays, ("attr", "attrmatrix", "features", *[""] * for_nodes), file.name)
        if features is not None:
            nodes["features"] = features.tocsr()
        count = next((nodes[key].shape[0] for key in ("features", "label") if key in nodes), None)
        matrix = _sparse(arrays, ("adj", "adjmatrix", *[""] * (not for_nodes)), file.name)
        if matrix is not None:
            count = _write_matrix(folder, matrix, file.name)
        elif not for_nodes:
            write_arrays(folder / EDGES_FILE, _edge_arrays(arrays, file.name), file.name)
        if declared := pick(arrays, ("numnodes", "numnodeslist")):
            count = int(arrays[declared].sum())
        if count is not None:
            write_nodes(folder, count, nodes, file.name)


def unpack_matrix_market(file: InputFile, folder: Path, for_nodes: bool) -> None:
    """Ids count from 1, as in the file. A symmetric matrix gives both directions."""
    import scipy.io
    import scipy.sparse

    copy = folder / "copy.mtx"
    with copy.open("wb") as stream:
        stream.writelines(block.replace("\xa0".encode(), b" ") for block in text_blocks(file, None, "data.edges"))
    with reading(file.name):
        rows, _, entries, *_ = scipy.io.mminfo(copy)
        limits.check_size(file.name, folder, nodes=rows)
        limits.check_memory(file.name, f"{entries:,} entries", 48 * entries)
        matrix = scipy.sparse.coo_array(scipy.io.mmread(copy, spmatrix=False))
        if not for_nodes:
            _write_matrix(folder, matrix, file.name, first_id=1)
        write_nodes(folder, rows, {"features": matrix.tocsr()} if for_nodes else {}, file.name, first_id=1)


def _write_matrix(folder: Path, matrix: Any, name: str, first_id: int = 0) -> int:
    """Entry (i, j) is an edge from i to j. Gives the number of nodes."""
    rows, columns = matrix.shape
    if rows != columns:
        raise InputError(f"{name} is a {rows:,} by {columns:,} matrix, but an adjacency matrix is square.")
    matrix = matrix.tocoo()
    edges = {"src": matrix.row + first_id, "dst": matrix.col + first_id, "weight": matrix.data}
    if matrix.dtype.kind == "c":
        del edges["weight"]
    write_arrays(folder / EDGES_FILE, edges, name)
    return int(rows)


def _sparse(arrays: Mapping[str, Any], prefixes: Iterable[str], name: str) -> Any:
    """The matrix whose parts have one of these prefixes, as `adj_indptr` has, or None."""
    import scipy.sparse

    for prefix in prefixes:
        keys = {part: pick(arrays, [prefix + part]) for part in ("indptr", "indices", "row", "col", "data", "shape")}
        if not (keys["indptr"] and keys["indices"]) and not (keys["row"] and keys["col"] and keys["shape"]):
            continue
        parts = {part: arrays[key] for part, key in keys.items() if key}
        if "indptr" not in parts:
            data = parts.get("data", np.ones(len(parts["row"]), np.float32))
            return scipy.sparse.coo_array((data, (parts["row"], parts["col"])), tuple(parts["shape"]))
        layout = arrays["format"].astype(str).item() if "format" in arrays else "csr"
        if layout not in ("csr", "csc"):
            raise InputError(f"{name} holds a {layout} matrix. Save it as CSR, CSC or COO.")
        data = parts.get("data", np.ones(len(parts["indices"]), np.float32))
        shape = tuple(parts.get("shape", [len(parts["indptr"]) - 1] * 2))
        matrix = getattr(scipy.sparse, f"{layout}_array")((data, parts["indices"], parts["indptr"]), shape)
        matrix.check_format(full_check=True)
        if matrix.nnz != len(parts["indices"]):
            raise InputError(f"{name} has {len(parts['indices']):,} indices, but its indptr ends at {matrix.nnz:,}.")
        return matrix
    return None


def _edge_arrays(arrays: Mapping[str, Any], name: str) -> dict[str, Any]:
    source, target = pick(arrays, (*names.SOURCES, "row")), pick(arrays, (*names.TARGETS, "col"))
    pairs = pick(arrays, ("edgeindex", "edges", "edgelist", *["arr0"] * (len(arrays) == 1)))
    if pairs:
        edges = _endpoints(arrays[pairs], names.plain(pairs), name)
    elif source and target:
        edges = {"src": arrays[source], "dst": arrays[target]}
    else:
        raise InputError(
            f"{name} has the arrays {names.listing(list(arrays))}, and none is known to hold edges. "
            "Save them as `edge_index`, as `src` and `dst`, or as `indptr` and `indices`."
        )
    weight = pick(arrays, WEIGHT_ARRAYS)
    return edges | ({"weight": arrays[weight]} if weight else {})


def _endpoints(pairs: Any, key: str, name: str) -> dict[str, Any]:
    if pairs.ndim != 2 or 2 not in pairs.shape or (pairs.shape == (2, 2) and key in ("", "arr0")):
        raise InputError(
            f"{name} has an array of shape {pairs.shape}, where edges need (2, E) or (E, 2), and (2, 2) could be "
            "either. Save it in an npz file, as `src` and `dst`."
        )
    by_rows = pairs.shape[0] == 2 and (pairs.shape[1] != 2 or key == "edgeindex")
    return dict(zip(("src", "dst"), pairs if by_rows else pairs.T, strict=True))

"""The graphs to measure on, as arrays in a scratch folder that every measuring process maps."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.kernels import tables
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.data import DataSettings, EdgeSettings
from halograph.storage.settings.job import ORDERINGS
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest
from halograph.tasks.reorder import load_order, reorder


def _table_folder(name):
    folder = Path(os.environ.get("HALOGRAPH_DATA", ""), "tables", name)
    return folder if name in tables.EDGES and folder.is_dir() else None


def known_graphs():
    """The names under $HALOGRAPH_DATA/graphs, smallest first, and then the large graphs under tables/."""
    folder = os.environ.get("HALOGRAPH_DATA")
    files = Path(folder).glob("graphs/*/edges.parquet") if folder else ()
    names = [file.parent.name for file in sorted(files, key=lambda file: pq.read_metadata(file).num_rows)]
    return names + [name for name in tables.EDGES if _table_folder(name)]


def edge_file(name):
    file = (
        Path(name)
        if Path(name).is_file()
        else Path(os.environ.get("HALOGRAPH_DATA", ""), "graphs", name, "edges.parquet")
    )
    if not file.is_file():
        raise SystemExit(f"{name} is neither an edge file nor a graph under $HALOGRAPH_DATA")
    return file


def _save(src, dst, nodes, file):
    """Sorted by destination and then source, which suits every library, and without repeats."""
    pairs = np.sort(dst.astype(np.int64) * nodes + src)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    np.save(file, np.stack([pairs % nodes, pairs // nodes]))
    return file


def save_edges(name, scratch):
    """Reads Parquet, or CSV with a header: the first two columns are integer sources and destinations."""
    if folder := _table_folder(name):
        src, dst = tables.read(folder)
    elif (file := edge_file(name)).suffix == ".parquet":
        src, dst = (column.to_numpy() for column in pq.read_table(file).columns[:2])
    else:
        src, dst = np.loadtxt(file, np.int64, delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2).T
    nodes = int(max(src.max(), dst.max())) + 1
    return _save(src, dst, nodes, scratch / "edges.npy"), nodes


def node_table_shape(name):
    """(features, classes) of a labelled graph, or None."""
    if _table_folder(name):
        return None
    file = edge_file(name).with_name("nodes.parquet")
    if not file.is_file():
        return None
    first = next(pq.ParquetFile(file).iter_batches(1, columns=["features"]))
    return len(first["features"][0]), len(pq.read_table(file, columns=["label"])["label"].drop_null().unique())


def save_orderings(edges_file, nodes, scratch):
    """The graph with its ids as given, shuffled, and then put in each of the pipeline's orders: name -> file."""
    edges = np.load(edges_file)
    src, dst = np.random.default_rng(0).permutation(nodes)[edges]
    files = {"as given": edges_file, "shuffled": _save(src, dst, nodes, scratch / "shuffled.npy")}
    pq.write_table(pa.table({"src": src, "dst": dst}), scratch / "shuffled.parquet")
    with StageStore(scratch / "workspace") as store, ThreadPoolExecutor(1) as pool:
        data = DataSettings(edges=EdgeSettings(path=str(scratch / "shuffled.parquet")))
        graph = StoredGraph.open(ingest(data, store, pool).folder)
        folder, ids = reorder(graph, ORDERINGS, store, pool).folder, graph.ids().to_numpy()
        for method in ORDERINGS:
            if method != "none":
                position = np.zeros(nodes, np.int64)
                position[ids[load_order(folder, method)]] = np.arange(len(ids))
                files[method] = _save(position[src], position[dst], nodes, scratch / f"{method}.npy")
    return files

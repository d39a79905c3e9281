import gzip
import json
import os
import shutil
import signal
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest import ingest, limits, sources, stage
from halograph.tasks.ingest.guard import check_shrinkage, row_counts
from support.ingesting import edges_of, features_of, labels_of

EDGES = "src,dst\n1,2\n2,3\n"
NODES = "id,age,label\n1,30,a\n2,40,b\n3,50,a\n"


def as_text(columns, separator):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(separator.join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)


def as_json(columns):
    return "".join(
        json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in zip(*columns.values(), strict=True)
    )


WRITERS = [
    lambda columns: columns,
    lambda columns: as_text(columns, ","),
    lambda columns: gzip.compress(as_text(columns, "\t").encode("utf-16")),
    as_json,
]


def scatter(load, name, columns, random):
    """The rows in a random order, over a random number of files, each in a random format."""
    order = random.permutation(len(next(iter(columns.values()))))
    for at, rows in enumerate(np.split(order, np.sort(random.integers(len(order), size=random.integers(4))))):
        part = {column: [values[row] for row in rows] for column, values in columns.items()}
        load.write(f"{name}/{at}", WRITERS[random.integers(len(WRITERS))](part))
    return load.folder / name


@pytest.mark.parametrize("seed", range(12))
def test_row_order_file_split_and_format_never_change_the_graph(load, small_chunks, seed):
    random = np.random.default_rng(seed)
    ids = (random.choice(10**6, 200, replace=False) - 1000).tolist()
    ids = [ids, [f"n{node}é" for node in ids], [str(node) for node in ids[1:]] + ["007"]][seed % 3]
    src, dst = ([ids[at] for at in random.integers(top, size=1200)] for top in (200, 12))
    edges = {"src": src, "dst": dst, "w": (10 ** random.uniform(-8, 8, 1200)).tolist()}
    nodes = {
        "id": ids,
        "size": [None if value > 1.5 else value for value in random.normal(size=200).tolist()],
        "colour": random.choice(["red", "NA", "blue"], 200).tolist(),
        "label": [None if value == 3 else 5 * value for value in random.integers(4, size=200).tolist()],
    }
    settings = {"edge": {"weight": "w", "undirected": seed % 2 == 1}, "node": {"features": ("size", "colour")}}
    plain = load(edges, nodes, **settings)

    weights = Counter()
    for *pair, weight in zip(*edges.values(), strict=True):
        weights[tuple(pair)] += weight
    reverses = {(dst, src): weight for (src, dst), weight in weights.items()} if seed % 2 else {}
    assert edges_of(plain) == pytest.approx(reverses | weights, rel=1e-6)
    rows = [ids.index(node) for node in plain.ids().to_pylist()]
    assert labels_of(plain) == [nodes["label"][row] for row in rows]
    np.testing.assert_array_equal(features_of(plain)[:, 0], np.array(nodes["size"], np.float32)[rows])

    other = load(scatter(load, "e", edges, random), scatter(load, "n", nodes, random), **settings)
    assert other.folder != plain.folder
    assert (other.fingerprints, other.columns, other.report) == (plain.fingerprints, plain.columns, plain.report)
    assert other.ids().equals(plain.ids()) and edges_of(other) == edges_of(plain)
    alone = [load(table, **settings) for table in (edges, load.folder / "e")]
    assert alone[0].fingerprints == alone[1].fingerprints


def test_reuse_follows_the_content_and_the_settings_that_shape_the_store(load):
    first = load.stage(load.settings(EDGES, NODES))
    assert not first.reused
    moved = load.write("moved.csv", EDGES)
    assert load.stage(load.settings(moved, NODES, normalize="row", fill="zero", max_shrink=0.1)).reused
    assert not load.stage(load.settings(moved, NODES, edge={"undirected": True})).reused

    status = moved.stat()
    moved.write_text(EDGES.replace("2,3", "1,3"))
    os.utime(moved, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not load.stage(load.settings(moved, NODES)).reused


@pytest.mark.parametrize(
    ("edges", "nodes", "changed"),
    [
        (EDGES + "3,1\n", NODES, {"topology"}),
        (EDGES, NODES.replace("30", "31"), {"features"}),
        (EDGES, NODES.replace("50,a", "50,b"), {"labels"}),
    ],
)
def test_topology_features_and_labels_are_fingerprinted_apart(load, edges, nodes, changed):
    before, after = vars(load(EDGES, NODES).fingerprints), vars(load(edges, nodes).fingerprints)
    assert {part for part in before if before[part] != after[part]} == changed


@pytest.mark.parametrize("change", ["rewritten", "rewritten unnoticed", "rewritten and restored", "joined by another"])
def test_a_file_that_changes_while_it_is_read_leaves_no_stage(load, monkeypatch, change):
    path, store_edges = load.write("edges/a.csv", EDGES), stage.store_edges
    os.utime(path, (0, 0))

    if change == "rewritten unnoticed":  # by a file system with coarse times
        monkeypatch.setattr(sources, "version_of", lambda file: "")

    def meddle(*arguments):
        load.write("edges/b.csv" if change == "joined by another" else "edges/a.csv", "src,dst\n3,1\n")
        stored = store_edges(*arguments)
        if change == "rewritten and restored":
            path.write_text(EDGES)
        return stored

    monkeypatch.setattr(stage, "store_edges", meddle)
    assert "changed while it was being read" in load.refusal(path.parent, NODES)


def test_a_graph_beyond_the_limits_is_refused_before_it_is_read(load, monkeypatch):
    monkeypatch.setattr(stage, "scan_nodes", None)
    assert "100,001 feature values a node" in load.refusal(EDGES, {"id": [1], "features": [np.zeros(100_001)]})
    nodes = {"id": range(1000), "features": list(np.zeros((1000, 64)))}
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
        assert "about 1,000 nodes, 64 features, 2 edges" in load.refusal(EDGES, nodes)
    monkeypatch.setattr(limits, "memory_limit", lambda: 50_000)
    assert "1,000 nodes, for which one process needs" in load.refusal(EDGES, nodes)
    with pytest.raises(InputError, match=r"needs about 100\.0 GB of memory"):
        limits.check_size("nodes", load.folder, nodes=10**9)


def test_the_guard_stops_only_a_sharp_fall(load):
    graph, guarded = load(EDGES, NODES, edge={"undirected": True}), load.settings(EDGES, max_shrink=0.25)
    assert row_counts(graph) == {"nodes": 3, "edges": 2, "labelled": 3}
    check_shrinkage(graph, None, guarded)
    check_shrinkage(graph, {"nodes": 4, "edges": 0, "labelled": 1}, guarded)
    fallen = {"nodes": 3, "edges": 2, "labelled": 6}
    check_shrinkage(graph, fallen, load.settings(EDGES))
    with pytest.raises(InputError, match=r"labelled nodes fell from 6 to 3 \(50%\).*data.max_shrink"):
        check_shrinkage(graph, fallen, guarded)


@pytest.mark.slow
def test_on_dask_a_killed_worker_costs_time_and_nothing_else(load, store):
    from distributed import Client, LocalCluster

    random = np.random.default_rng(0)
    edges = {name: random.integers(100_000, size=6_000_000) for name in ("src", "dst")}
    data = load.settings(edges, {"id": random.permutation(100_000), "size": random.random(100_000)})
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        workers, killed, done = client.run(os.getpid), [], threading.Event()

        def kill_the_writer():
            while not done.is_set():
                busy = [address for address, tasks in client.processing().items() if tasks]
                if busy and list(store.root.glob("ingest/*.draft/scratch/run-*")):
                    os.kill(workers[busy[0]], signal.SIGKILL)
                    return killed.append(busy[0])
                time.sleep(0.005)

        killer = threading.Thread(target=kill_the_writer)
        killer.start()
        try:
            graph = StoredGraph.open(ingest(data, store, client.get_executor()).folder)
        finally:
            done.set()
            killer.join()
        assert killed
        with pytest.raises(InputError, match="line 2"):
            ingest(load.settings(load.write("short.csv", "src,dst\n1\n2,3\n")), store, client.get_executor())
    assert graph.num_edges == len(np.unique(edges["src"] * 100_000 + edges["dst"]))
    shutil.rmtree(graph.folder)
    assert StoredGraph.open(load.stage(data).folder).fingerprints == graph.fingerprints

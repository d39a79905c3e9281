import os
from pathlib import Path

import numpy as np
import pytest
import torch

from halograph.storage.errors import InputError
from halograph.storage.graph import TEST, TRAIN, VAL
from halograph.tasks.ingest.memory import export_graph
from support.ingesting import edges_of, features_of, labels_of

ENDS = torch.tensor([[0, 2], [1, 1]])
FEATURES = torch.arange(8.0).reshape(4, 2)
LABELS = torch.tensor([1, 0, 1, 0])
WEIGHTS = torch.tensor([0.5, 2.0])
MASKS = {f"{name}_mask": torch.tensor([0, 0, 1, 2]) == at for at, name in enumerate(("train", "val", "test"))}


@pytest.fixture
def dgl():
    os.environ.setdefault("DGLBACKEND", "pytorch")
    return pytest.importorskip("dgl")


def dgl_graph(dgl):
    graph = dgl.graph(tuple(ENDS), num_nodes=4)
    graph.ndata.update({"feat": FEATURES, "label": LABELS, "_ID": torch.arange(4), **MASKS})
    graph.edata["w"] = WEIGHTS
    return graph


def check(graph):
    assert edges_of(graph) == {(0, 1): 0.5, (2, 1): 2.0}
    assert np.array_equal(features_of(graph), FEATURES)
    assert (labels_of(graph), graph.splits().tolist()) == (LABELS.tolist(), [TRAIN, TRAIN, VAL, TEST])


def exported(load, graph):
    entries = export_graph(graph, load.folder / "export")
    return load(Path(entries["edges"].pop("path")), Path(entries["nodes"]["path"]), edge=entries["edges"])


def test_a_dgl_graph_in_memory(load, dgl):
    check(exported(load, dgl_graph(dgl)))
    typed = dgl.heterograph({("user", "buys", "item"): tuple(ENDS)})
    with pytest.raises(InputError, match="to_homogeneous"):
        export_graph(typed, load.folder)


def test_pyg_data_in_memory(load):
    from torch_geometric.data import Data, HeteroData

    features = FEATURES.bfloat16().to_sparse()
    check(exported(load, Data(x=features, edge_index=ENDS, y=LABELS, edge_weight=WEIGHTS, **MASKS)))
    for other, advice in ((HeteroData(), "to_homogeneous"), (Data(x=FEATURES), "edge_index"), ([1], "a list")):
        with pytest.raises(InputError, match=advice):
            export_graph(other, load.folder)


@pytest.mark.slow
def test_a_dgl_file_whole_and_truncated(load, dgl):
    path = load.folder / "graph.bin"
    dgl.save_graphs(str(path), [dgl_graph(dgl)])
    check(load(path, edge={"weight": "weight"}))
    assert "edges.data cannot be read" in load.refusal(path.read_bytes()[:200])


@pytest.mark.slow
def test_a_dgl_data_set_by_name(load, dgl, monkeypatch):
    """DGL builds this set from NetworkX, with no download."""
    monkeypatch.setenv("DGL_DOWNLOAD_DIR", str(load.folder / "dgl"))
    graph = load("dgl://karate-club")
    assert (graph.num_nodes, graph.num_edges, graph.classes) == (34, 156, (0, 1))
    assert load.stage(load.settings("dgl://karate-club")).reused
    assert "Try KarateClubDataset" in load.refusal("dgl://karateclap")

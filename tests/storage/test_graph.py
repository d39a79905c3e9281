import json
import pickle
import shutil

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.keys import node_keys
from support.ingesting import Ingester, edges_of

EDGES = "src,dst,w\nc,a,1\nb,a,2\na,c,3\n"


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


def test_a_graph_can_be_sent_to_a_worker(load):
    graph = pickle.loads(pickle.dumps(load(EDGES)))
    assert np.array_equal(graph.keys(), node_keys(graph.ids()))
    assert isinstance(graph.topology().sources, np.memmap)
    assert graph.topology().sources.tolist() == [1, 2, 0]


@pytest.mark.parametrize("lost", ["the folder", "weights.npy", "the end of sources.npy"])
def test_the_arrays_are_disposable(load, lost):
    data = load.settings(EDGES, edge={"weight": "w"})
    graph = StoredGraph.open(load.stage(data).folder)
    arrays = graph.folder / "arrays"
    if lost == "the folder":
        shutil.rmtree(arrays)
    elif lost == "weights.npy":
        (arrays / lost).unlink()
    else:
        (arrays / "sources.npy").write_bytes((arrays / "sources.npy").read_bytes()[:-4])
    assert edges_of(graph) == {("c", "a"): 1, ("b", "a"): 2, ("a", "c"): 3}
    assert load.stage(data).reused


def test_a_later_format_is_refused(load):
    manifest = load(EDGES).folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        StoredGraph.open(manifest.parent)

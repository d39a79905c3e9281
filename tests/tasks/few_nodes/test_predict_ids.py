"""A few nodes' rows are those of the full prediction."""

import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.few_nodes.explain import explain
from halograph.tasks.few_nodes.ids import find_nodes, split_ids
from halograph.tasks.few_nodes.predict import predict_rows
from halograph.tasks.ingest import features
from halograph.trainer.device import HOST
from halograph.trainer.local.neighbourhoods import Neighbourhoods
from halograph.trainer.local.scoring import score_nodes
from halograph.trainer.model.model import Model
from support.few_nodes import VERSION, assert_same_rows, train
from support.ingesting import Ingester
from support.jobs import write_job

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_model"
IDS = ["n100", "n3", "n239", "n17", "n0"]  # with the hub, an isolated node and unlabelled ones
MODERN = {"type": "sage", "projection": True, "head": True, "label_inputs": True, "residual": True, "layer_norm": True}
EVERY_COLUMN = {"embeddings": True, "columns": ["label", "split", "class_scores", "model_version"]}
CASES = {
    "gcn": {},
    "weighted gcn": {"weighted": True, "model": {"layers": 3}},
    "sage with max": {"model": {"type": "sage", "aggr": "max"}},
    "gin": {"model": {"type": "gin"}},
    "gat": {"model": {"type": "gat", "heads": 2}},
    "gatv2 of one layer": {"model": {"type": "gatv2", "layers": 1}},
    "transformer": {"model": {"type": "transformer", "heads": 2}},
    "own class": {"model": {"type": "gated:GatedSage"}},
    "threshold": {"classes": 2},
    "label inputs": {"model": MODERN},
    "lists of classes": {"labels": "list", "model": MODERN},
    "regression": {"labels": "number", "model": MODERN},
}
PREDICT = {"threshold": {"threshold": 0.01}, "regression": {"columns": ["label", "split"]}}


def rows_of(trained, ids):
    return predict_rows(trained.job, trained.graph, trained.model, VERSION, ids)


@pytest.mark.parametrize("case", CASES)
def test_the_rows_are_those_of_the_full_prediction(tmp_path, monkeypatch, case):
    monkeypatch.syspath_prepend(EXAMPLE)
    predict = EVERY_COLUMN | PREDICT.get(case, {})
    trained = train(write_job(tmp_path, train={"epochs": 2}, predict=predict, **CASES[case]))
    assert_same_rows(rows_of(trained, IDS), trained.predictions, IDS)
    assert_same_rows(rows_of(trained, ["n239"]), trained.predictions, ["n239"])


@pytest.mark.parametrize("model", [{"type": "gatv2"}, {"layers": 0}])
def test_learned_vectors_and_edge_features_count_for_a_few_nodes_too(tmp_path, model):
    job = write_job(tmp_path, model=model, train={"epochs": 2}, predict={"embeddings": True})
    trained = train(job, {"data.nodes.embedding": 4, "data.edges.features": ["w"] if "type" in model else []})
    assert_same_rows(rows_of(trained, IDS), trained.predictions, IDS)
    explained = explain(trained.graph, trained.model, "n3")
    assert abs(explained.totals.unexplained) < 0.05 * abs(explained.score - explained.reference_score)


def test_small_chunks_change_nothing_and_only_the_pieces_of_the_neighbourhood_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "PIECE_BYTES", 10 * 12 * 4)
    trained = train(write_job(tmp_path, weighted=True, train={"epochs": 2}))
    model, nodes = Model.load(trained.model, HOST), np.arange(trained.graph.num_nodes, dtype=np.int32)[::-1]
    around = Neighbourhoods(trained.graph, chunk_bytes=4000)
    assert len(around.chunks(nodes)) > 10
    expected = trained.predictions["probabilities"].to_pylist()[::-1]
    np.testing.assert_allclose(score_nodes(model, around, nodes)["scores"], expected, atol=1e-6)

    read, read_features = [], StoredGraph.read_features
    monkeypatch.setattr(StoredGraph, "read_features", lambda graph, at: read.append(at) or read_features(graph, at))
    rows_of(trained, ["n239"])
    assert len(read) == 1 and len(trained.graph.feature_pieces) == 24


def test_a_target_tables_times_come_along_and_a_node_that_it_lacks_is_scored_too(tmp_path):
    job = write_job(tmp_path, train={"epochs": 2}, target={"path": "target.parquet", "time": "time"})
    nodes = pq.read_table(tmp_path / "nodes.parquet")
    times = [datetime.datetime(2031, 5, 1) + datetime.timedelta(hours=hour) for hour in range(150)]
    target = nodes.select(["id", "label", "split"]).take(np.arange(150)[::-1]).append_column("time", pa.array(times))
    pq.write_table(target, tmp_path / "target.parquet")
    pq.write_table(nodes.select(["id", "features"]), tmp_path / "nodes.parquet")
    trained = train(job)
    rows = rows_of(trained, ["n7", "n100", "n200"])
    assert_same_rows(rows[:2], trained.predictions, ["n7", "n100"])
    assert rows["time"][2].as_py() is None and rows["prediction"][2].as_py()


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (["b,a,b", "c", "a"], ["b", "a", "c"]),
        (["a, b,"], ["a", "b"]),
        (['"Doe, Jane",x', '" y"', 'O"Neil'], ["Doe, Jane", "x", " y", 'O"Neil']),
        (["1\r\n2\n3\n"], ["1", "2", "3"]),
    ],
)
def test_ids_are_csv(options, ids):
    assert split_ids(options) == ids


@pytest.mark.parametrize("options", [[""], [",", " "], ['"a,b']])
def test_no_ids_and_open_quotes_are_refused(options):
    with pytest.raises(InputError, match="--ids"):
        split_ids(options)


@pytest.mark.parametrize(
    "ids", [[7, -2, 30], ["007", "7", "é, x"], pa.array([2**64 - 1, 0, 5], pa.uint64()), pa.array([3, 1, 2], pa.int8())]
)
def test_an_id_is_found_by_its_text_and_unknown_ones_are_named(tmp_path, ids):
    graph, values = Ingester(tmp_path)({"src": ids[:2], "dst": ids[1:]}), pa.array(ids).to_pylist()
    assert graph.ids().take(find_nodes(graph, list(map(str, values)))).to_pylist() == values
    with pytest.raises(InputError, match=r"no node with the id '07', 'x\\udcff'\."):
        find_nodes(graph, ["07", str(values[0]), "x\udcff"])

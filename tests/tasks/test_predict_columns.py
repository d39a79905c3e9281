import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.predictions import save_scores
from halograph.tasks.predict import gather_predictions, predictions_schema, publish
from halograph.tasks.predict_columns import ExtraColumns
from halograph.trainer.objectives import objective_of
from support.jobs import assign, change_nodes, write_job

ALL = ["label", "split", "class_scores", "model_version"]


def predictions(job, pool, columns=ALL, **overrides):
    """From made-up scores."""
    overrides = {"predict.columns": columns, **overrides}
    assignment = assign(job, 1, overrides)
    graph, card = StoredGraph.open(assignment.graph), assignment.card()
    scores = np.random.default_rng(0).random((graph.num_nodes, objective_of(card.target).width), np.float32)
    save_scores(assignment.scores, "scores", 0, len(scores), [scores])
    gather_predictions(assignment, job.with_name("out.parquet"), pool, columns, 7)
    table = pq.read_table(job.with_name("out.parquet"))
    promised = predictions_schema(graph, card, load_job(job, overrides).predict)
    assert [(x.name, x.type) for x in promised] == [(x.name, x.type) for x in table.schema]
    return table


@pytest.mark.parametrize(("labels", "classes"), [("class", "ant bee cat"), ("list", "ant bee cat dog"), ("number", "")])
def test_every_task_gives_the_users_labels_and_a_column_for_each_class(tmp_path, pool, labels, classes):
    job = write_job(tmp_path, labels=labels)
    table, scores = predictions(job, pool), [f"score_{name}" for name in classes.split()]
    released = ["id", "prediction", *["probabilities"] * bool(scores)]
    assert table.column_names == [*released, "label", "split", *scores, "model_version"]
    given = {row["id"]: row for row in pq.read_table(tmp_path / "nodes.parquet").to_pylist()}
    for row in table.to_pylist():
        node = given[row["id"]]
        assert (row["label"], row["model_version"]) == (node["label"], 7)
        assert row["split"] == (None if node["label"] is None else node["split"])
        assert [row[name] for name in scores] == row.get("probabilities", [])
    assert predictions(job, pool, []).column_names == released


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (pa.array([10, None, -3], pa.int16()), ["score_-3", "score_10"]),
        (pa.array([True, None, False]), ["score_false", "score_true"]),
        (pa.array([1.0, None, 0.0]), ["score_0", "score_1"]),
        (pa.array([[], None, list(range(2, 12))]), [f"score_{number}" for number in range(2, 12)]),
    ],
)
def test_labels_keep_their_type_in_the_order_of_a_target_table(tmp_path, pool, values, names):
    job = write_job(tmp_path, nodes=30, target={"path": "target.parquet"})
    target = pa.table({"id": ["n9", "n2", "n17"], "time": [3, 2, 1], "label": values, "split": ["train"] * 3})
    pq.write_table(target, tmp_path / "target.parquet")
    table = predictions(job, pool, ["class_scores", "label"])
    assert table.column_names == ["id", "time", "prediction", "probabilities", *names, "label"]
    assert table["id"].to_pylist() == ["n9", "n2", "n17"] and table["label"].to_pylist() == values.to_pylist()
    assert table["label"].type == values.type
    publish(tmp_path / "out.parquet", str(tmp_path / "out.csv"))
    assert (tmp_path / "out.csv").read_text().splitlines()[2].endswith(",")  # no label is an empty cell


def test_data_without_labels_gives_nulls_of_the_models_type(tmp_path):
    job = write_job(tmp_path, nodes=30)
    change_nodes(job, label=np.arange(30) % 2)
    target = assign(job, 1).card().target
    bare = StoredGraph.open(assign(job, 1, {"data.nodes.label": None}).graph)
    predicted = objective_of(target).columns(np.float32([[0.2, 0.8]]))
    found = pa.table(ExtraColumns(["label", "split", "model_version"], bare, target, None)(np.array([3]), predicted))
    assert found.to_pylist() == [{"label": None, "split": None, "model_version": None}]
    assert found.schema.types == [pa.int64(), pa.string(), pa.int64()]

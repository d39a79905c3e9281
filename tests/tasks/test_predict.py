import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage import exports
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.ingest import ingest
from halograph.tasks.predict import check_destination, publish
from halograph.tasks.train.as_trained import without_labels
from support.jobs import assign
from support.s3 import s3, s3_endpoint  # noqa: F401


def test_a_destination_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    for url, message in [
        (str(tmp_path), "is the folder"),
        (f"{tmp_path}/file/out.parquet", "cannot write"),
        (f"{tmp_path}/out.xlsx", "a format that Halograph does not write"),
        (f"{tmp_path}/out.json.gz", "a format that Halograph does not write"),
        ("nosuch://bucket/out.parquet", "cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            check_destination(url)
    check_destination(f"{tmp_path}/new/out.parquet")
    assert list((tmp_path / "new").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("scores.csv", pd.read_csv),
        ("SCORES.CSV.gz", pd.read_csv),
        ("scores.tsv", lambda path: pd.read_csv(path, sep="\t")),
        ("scores.jsonl", lambda path: pd.read_json(path, lines=True)),
        ("scores.feather", pd.read_feather),
        ("scores.2031-05-24", pd.read_parquet),
        ("csv", pd.read_parquet),
    ],
)
def test_predictions_are_published_in_the_format_that_their_name_promises(tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(exports, "BATCH_ROWS", 2)
    columns = {
        "id": ['a,"b"', "é\tc", "d\ne"],
        "prediction": [['x"', "y"], [], ["y"]],
        "probabilities": [[0.25, 0.75], [1.0, 2.0**-30], [0.5, 0.5]],
    }
    numbers = pa.array(columns["probabilities"], pa.list_(pa.float32(), 2))
    pq.write_table(pa.table(columns | {"probabilities": numbers}), tmp_path / "own.parquet")
    check_destination(str(tmp_path / name))
    publish(tmp_path / "own.parquet", str(tmp_path / name))
    found = read(tmp_path / name)
    lists = found.drop(columns="id").map(lambda cell: json.loads(cell) if isinstance(cell, str) else list(cell))
    assert list(found.columns) == list(columns) and found.id.tolist() == columns["id"]
    assert lists.prediction.tolist() == columns["prediction"]
    assert lists.probabilities.tolist() == [pytest.approx(row) for row in columns["probabilities"]]


@pytest.mark.slow
def test_predictions_replace_the_earlier_ones_on_s3(s3, tmp_path):  # noqa: F811
    url = f"{s3.url}/nightly/predictions.parquet"
    for content in (b"yesterday", b"today"):
        (tmp_path / "local").write_bytes(content)
        check_destination(url)
        publish(tmp_path / "local", url)
    s3.files.invalidate_cache()
    assert s3.files.cat(s3.files.find(s3.url)) == {url.removeprefix("s3://"): b"today"}


@pytest.mark.parametrize("tomorrow", ["id,b,a\nx,1,2\ny,3,4\n", "id,a,b,kind\nx,2,1,1\ny,4,3,soon\n"])
def test_a_range_of_features_still_means_the_models_columns_when_the_labels_are_gone(tmp_path, store, pool, tomorrow):
    (tmp_path / "edges.csv").write_text("src,dst\nx,y\n")
    (tmp_path / "nodes.csv").write_text("id,a,b,kind,split\nx,2,1,p,train\ny,4,3,q,train\n")
    (tmp_path / "job.yaml").write_text(
        "data: {edges: {path: edges.csv}, nodes: {path: nodes.csv, features: [1..-1], label: kind}}"
    )
    card = assign(tmp_path / "job.yaml", 1).card()
    (tmp_path / "nodes.csv").write_text(tomorrow)
    graph = StoredGraph.open(ingest(without_labels(load_job(tmp_path / "job.yaml").data, card), store, pool).folder)
    assert card.transform.bind(graph)(graph.read_features(0)).tolist() == [[2, 1], [4, 3]]

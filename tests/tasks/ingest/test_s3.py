import gzip

import pytest

from support.ingesting import edges_of, features_of
from support.s3 import s3, s3_endpoint  # noqa: F401

pytestmark = pytest.mark.slow


def test_folders_patterns_and_new_content_on_s3(load, s3):  # noqa: F811
    nodes = load.write("nodes.parquet", {"id": [3, 2, 1], "size": [3.0, 2.0, 1.0]})
    s3.files.pipe(f"{s3.url}/nodes/part-0.parquet", nodes.read_bytes())
    s3.files.pipe(f"{s3.url}/nodes/_SUCCESS", b"")
    s3.files.pipe(f"{s3.url}/edges-0.csv.gz", gzip.compress(b"src,dst\n1,2\n"))
    paths = f"{s3.url}/edges-*", f"{s3.url}/nodes"
    graph = load(*paths)
    assert (set(edges_of(graph)), features_of(graph).tolist()) == ({(1, 2)}, [[1], [2], [3]])
    assert load.stage(load.settings(*paths)).reused

    s3.files.pipe(f"{s3.url}/edges-0.csv.gz", gzip.compress(b"src,dst\n1,3\n"))
    s3.files.pipe(f"{s3.url}/edges-1.csv", b"src,dst\n3,2\n")
    assert set(edges_of(load(*paths))) == {(1, 3), (3, 2)}

    s3.files.pipe(f"{s3.url}/nodes/part-0.parquet", nodes.read_bytes()[:-9])
    assert f"{s3.url}/nodes/part-0.parquet cannot be read" in load.refusal(*paths)
    assert "no such file" in load.refusal(f"{s3.url}/absent.csv")


def test_wrong_keys_are_not_mistaken_for_a_missing_file(load, s3, monkeypatch):  # noqa: F811
    s3.files.pipe(f"{s3.url}/edges.csv", b"src,dst\n1,2\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert "credentials" in load.refusal(f"{s3.url}/edges.csv")

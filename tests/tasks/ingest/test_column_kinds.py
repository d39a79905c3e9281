"""Reading text, tags, dates, many categories and degrees."""

import datetime
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.reports.data_report import report_markdown, size_warnings
from halograph.storage.inputs.terms import term_hashes
from halograph.tasks.ingest import embedding, nodes
from halograph.tasks.ingest.tags import tags_of
from halograph.tasks.ingest.text import terms_of
from halograph.tasks.ingest.values import Origin
from support.ingesting import features_of

EDGE = "src,dst\n0,1\n"


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("The NETWORKS, of_2024!", ["the", "netwo", "-ks", "of", "2024"]),
        ("Stra\u00dfe cafe\u0301 \uff21\uff22 sku12345", ["stras", "-se", "caf\u00e9", "ab", "sku12345"]),
        ("TV中国好", ["tv", "中", "中国", "国", "国好", "好"]),
        ("हिंदी ok\U0001f44d", ["हिंदी", "ok", "\U0001f44d"]),
        (" ?! ", []),
    ],
)
def test_terms_in_any_script(text, terms):
    assert terms_of(pa.array(["x", text, ""])).to_pylist() == [["x"], terms, []]


def test_the_hash_of_a_term_never_changes():
    assert term_hashes(pa.array(["netwo", "中国"])).tolist() == [3906497, 1123022]


@pytest.mark.parametrize(
    "written",
    [
        ["new york", "7", "7", None],
        "7; new york",
        "new york|7|",
        '["new york", 7.0, null]',
        "['7', 'new york']",
        "['7' 'new york']",
        '{7,"new york"}',
        "[7, new york]",
    ],
)
def test_tags_however_they_are_written(written):
    found = tags_of(pa.array([written, None]), Origin("file", "column", "key"))
    assert found.to_pylist() == [["7", "new york"], []]


def test_a_long_text_is_cut_and_chunks_of_any_width_agree(load, monkeypatch):
    monkeypatch.setattr(nodes, "_TERMS_A_CHUNK", 1)
    graph = load(EDGE, {"id": [2, 1, 0], "bio": ["a b", "a " * 9999, None]}, node={"text": ("bio",)})
    assert (features_of(graph) > 0).sum(axis=1).tolist() == [0, 512, 2]
    assert "text, of up to 512 terms" in report_markdown(graph)
    assert size_warnings(graph, load.settings(EDGE)) == []
    assert "lower data.text_width" in size_warnings(graph, load.settings(EDGE, text_width=10**9))[0]


@pytest.mark.parametrize(
    "values",
    [
        [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), None],
        pa.array([1706659200, 1706745600, None], pa.timestamp("s", "Asia/Tokyo")),
        ["31/01/2024", "01/02/2024", "infinity"],
        [1706659200, 1706745600, None],
        [1706659200e3, 1706745600e3, None],
        ["20240131", "20240201", ""],
    ],
)
def test_dates_however_they_are_written(load, values):
    graph = load(EDGE, {"id": range(3), "day": values}, node={"dates": ("day",)})
    np.testing.assert_array_equal(features_of(graph), [[19753, 0], [19754, 0], [np.nan, np.nan]])


def test_auto_features_take_dates_only_with_the_newer_scalings(load):
    table = {"id": [0, 1], "day": [datetime.date(2024, 1, 31)] * 2, "x": [1, 2]}
    for normalize, expected in (("standard", ["x"]), ("quantile", ["x", "day"])):
        assert [column["name"] for column in load(EDGE, table, normalize=normalize).columns] == expected


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"dates": ("year",)}, "under data.nodes.features instead"),
        ({"dates": ("bio",)}, "'soon', which is no number or date"),
        ({"text": ("bio",), "tags": ("bio",)}, "under both data.nodes.text and data.nodes.tags"),
        ({"text": ("bio",), "label": "bio"}, "names 'bio', the label"),
        ({"text": ("boi",)}, "Correct data.nodes.text"),
        ({"text": ("nested",)}, "Export them as text"),
        ({"tags": ("nested",)}, "takes lists of words or numbers"),
        ({"text": ("bio",), "text_model": "/no/such/folder"}, "there is no such folder"),
    ],
)
def test_a_column_that_is_not_what_the_job_says_is_refused(load, node, expected):
    table = {"id": [0, 1], "year": [1999, 2001], "bio": ["soon", "soon"], "nested": [[[1]], [[2]]]}
    assert expected in load.refusal(EDGE, table, node={"features": (), **node})


def test_many_categories_are_the_same_in_one_file_or_several(load):
    shops = [f"s{at}" for at in range(1500)]
    for part, rows in enumerate((slice(0, 1100), slice(1100, 1499), slice(1499, 1500))):
        load.write(f"parts/{part}.parquet", {"id": range(1500)[rows], "shop": shops[rows]})
    tables = ({"id": range(1500), "shop": shops}, load.folder / "parts")
    whole, parts = (load(EDGE, table, node={"features": ("shop",)}) for table in tables)
    assert whole.fingerprints == parts.fingerprints and "Over 1,000 different values" in report_markdown(whole)


def test_degrees_stand_beside_the_features_and_follow_the_edges(load):
    table = {"id": [2, 1, 0], "x": [7, 6, 5]}
    graph = load("src,dst\n0,1\n2,1\n", table, degrees=True)
    np.testing.assert_allclose(features_of(graph), [[5, 0, np.log(2)], [6, np.log(3), 0], [7, 0, np.log(2)]])
    assert load(EDGE, table, degrees=True).fingerprints.features != graph.fingerprints.features


def test_text_is_embedded_once_whatever_edges_labels_and_order_do(load, monkeypatch):
    embedded = []

    def encode(texts, **options):
        embedded.extend(texts)
        return np.array([[len(text), text.count("a")] for text in texts])

    monkeypatch.setattr(embedding, "_load", lambda model: SimpleNamespace(encode=encode))
    monkeypatch.setattr(embedding, "TEXTS_A_CALL", 2)
    node, bios = {"text": ("bio",), "text_model": "tiny"}, ["aab", "b", None, "aab", "abbb"]
    for part, rows in enumerate((slice(0, 2), slice(2, 5))):
        load.write(f"parts/{part}.parquet", {"id": range(5)[rows], "bio": bios[rows]})
    graph = load(EDGE, load.folder / "parts", node=node)
    assert features_of(graph).tolist() == [[3, 2], [1, 0], [0, 0], [3, 2], [4, 1]]
    table = {"id": range(5)[::-1], "bio": bios[::-1], "label": [0, 1, 0, 1, 0]}
    assert load("src,dst\n1,2\n", table, node=node).fingerprints.features == graph.fingerprints.features
    assert sorted(embedded) == ["", "aab", "abbb", "b"]
    load(EDGE, table, node=node | {"text_model": "other"})
    assert len(embedded) == 8


def test_a_model_in_a_folder_goes_by_its_content(load):
    first, second = (load.write(f"{name}/weights", "same").parent for name in "ab")
    assert embedding.model_identity(str(first)) == embedding.model_identity(str(second))
    load.write("b/weights", "changed")
    assert embedding.model_identity(str(first)) != embedding.model_identity(str(second))


@pytest.mark.parametrize(("written", "is_folder"), [("org/model", False), ("models/mine", True), ("./absent", True)])
def test_a_text_model_is_a_name_or_a_folder_beside_the_job(load, written, is_folder):
    load.write("models/mine/weights", "some")
    job = load.write("job.yaml", f"data: {{edges: {{path: e}}, nodes: {{path: n, text: bio, text_model: {written}}}}}")
    assert load_job(job).data.nodes.text_model == (f"{load.folder}/{written}" if is_folder else written)


def test_a_text_model_needs_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    node = {"text": ("bio",), "text_model": "tiny"}
    assert "halograph[text]" in load.refusal(EDGE, {"id": [0, 1], "bio": ["a", "b"]}, node=node)

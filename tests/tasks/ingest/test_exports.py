"""What pandas, Spark and warehouses write."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from halograph.storage.checksums import read_sealed, write_sealed
from halograph.storage.graph import TEST, TRAIN, VAL
from halograph.tasks.ingest.readers import parquet
from support.ingesting import edges_of, features_of, labels_of

EDGE = "src,dst\n1,2\n"
FRAME = pd.DataFrame({"id": [1, 2, 3], "size": [0.5, np.nan, 2.0], "label": pd.array([7, None, 9], "Int64")})
COUNTED = FRAME.drop(columns="id").set_index(pd.RangeIndex(1, 4, name="id"))
WRITERS = {
    "csv": FRAME.to_csv,
    "csv, saved twice": FRAME.reset_index(names="Unnamed: 0.1").to_csv,
    "csv of floats": lambda path: FRAME.astype(float).to_csv(path, index=False, na_rep="NULL"),
    "csv with the ids as index": FRAME.set_index("id").to_csv,
    "parquet with a shuffled index": FRAME.iloc[[2, 0, 1]].to_parquet,
    "parquet whose ids are only in the metadata": lambda path: COUNTED.to_parquet(path, row_group_size=2),
    "parquet with a named row number": FRAME.rename_axis("row").to_parquet,
    "parquet of categories": FRAME.astype({"label": "category"}).to_parquet,
    "parquet from dask": FRAME.assign(__null_dask_index__=[0, 1, 2]).to_parquet,
    "feather": COUNTED.to_feather,
    "orc": FRAME.to_orc,
    "json lines": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "json, indented": lambda path: FRAME.to_json(path, orient="records", indent=2),
    **{
        f"json by {orient}": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
}


@pytest.mark.parametrize("form", WRITERS)
def test_a_frame_however_pandas_saves_it(load, form, monkeypatch):
    monkeypatch.setattr(parquet, "_PART_VALUES", 1)
    WRITERS[form](load.folder / "nodes")
    graph = load(EDGE, load.folder / "nodes")
    assert (graph.ids().to_pylist(), labels_of(graph)) == ([1, 2, 3], [7, None, 9])
    np.testing.assert_array_equal(features_of(graph), [[0.5], [np.nan], [2]])


@pytest.mark.parametrize(
    "form", ["[np.float32({}), np.float32({})]", "tensor([{}, {}])", "array([{}, {}], dtype=float32)"]
)
def test_vectors_that_were_printed_with_their_types(load, form):
    graph = load(EDGE, f'id,features\n1,"{form.format(0.5, -1)}"\n2,"{form.format(2.0, 3)}"\n')
    assert features_of(graph).tolist() == [[0.5, -1], [2, 3]]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [(np.arange(2000.0), "middle was left out"), ("(3,[0,2],[1.0,2.0])", "sparse vector of Spark")],
)
def test_vectors_that_printing_spoilt_are_no_categories(load, cell, expected):
    assert expected in load.refusal(EDGE, pd.DataFrame({"id": [1, 2], "features": [cell] * 2}).to_csv())


def open_ended_accounts():
    closed = [datetime.datetime(2024, 1, 1 + at) for at in range(18)] + [datetime.datetime(9999, 12, 31)] * 2
    return pa.table({"id": range(20), "label": [0, 1] * 10, "closed": pa.array(closed, pa.timestamp("us"))})


def test_sparks_far_future_is_the_newest(load):
    path = load.folder / "nodes"
    pq.write_table(open_ended_accounts(), path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert load(EDGE, path, node={"split_time": "closed"}).splits().tolist() == [TRAIN] * 12 + [VAL] * 4 + [TEST] * 4


def test_a_far_date_that_wrapped_around_is_refused(load):
    pyarrow.orc.write_table(open_ended_accounts(), load.folder / "nodes")
    assert "9999-12-31" in load.refusal(EDGE, load.folder / "nodes", node={"split_time": "closed"})
    assert load(EDGE, load.folder / "nodes", node={"features": ()}).num_nodes == 20  # the column is never read
    pq.write_table(open_ended_accounts(), load.folder / "nodes", use_deprecated_int96_timestamps=True)
    wrapped = pq.read_table(load.folder / "nodes")
    assert "9999-12-31" in load.refusal(
        EDGE, dict(zip(wrapped.column_names, wrapped.columns, strict=True)), node={"split_time": "closed"}
    )


def time_split(load, times, refused=False):
    nodes = {"id": range(1, len(times) + 1), "label": [0] * len(times), "at": times}
    settings = {"split_time": "at", "split_shares": (0.34, 0.33, 0.33)}
    return load.refusal(EDGE, nodes, node=settings) if refused else load(EDGE, nodes, node=settings).splits().tolist()


@pytest.mark.parametrize(
    "rising",
    [
        ["12 Jun 2024", "1 Jul 2024", "3 January 2025"],
        ["Sept 30, 2024", "October 1st, 2024 9:05 AM", "Oct 1, 2024 1:00 PM"],
        ["12-JUN-2024 12.30.00.000000 AM", "12-JUN-2024 01.00.00.000000 AM", "12JUN2024:12:30:00"],
        ["Wed, 12 Jun 2024 09:30:00 GMT", "Wed Jun 12 09:31:00 +0000 2024", "Wed Jun 12 09:32:00 2024"],
        ["2024-06-12 09:00:00.000 +0200", "2024-06-12 08:00:00 UTC", "2024-06-12 02:00:00.1234567 -07:00"],
        ["2024-06-12 09:00:00 Europe/Paris", "2024-06-12T08:00Z", "2024-06-12 05:00:00.000 America/New_York"],
        ["02/01/2024", "13/01/2024", "01/02/2024"],
        ["1/2/2024", "1/13/2024 0:00", "2/1/2024"],
        ["2024-6-9", "2024-6-10", "2024-10"],
        ["2023Q4", "2024Q1", "2024-02-01"],
        ["-infinity", "0001-01-01", "infinity"],
        [datetime.date(1, 1, 1), datetime.date(2024, 1, 1), datetime.date(9999, 12, 31)],
    ],
    ids=lambda times: str(times[0]),
)
def test_dates_whose_meaning_is_plain(load, rising):
    assert time_split(load, rising[::-1]) == [TEST, VAL, TRAIN]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["01/02/2024", "03/02/2024"], "no value shows whether day or month comes first"),
        (["13/02/2024", "02/13/2024"], "day first in '13/02/2024', but the month first in '02/13/2024'"),
        (["12-JUN-24", "13-JUN-24"], "only two digits"),
        (["2024-02-30", "2024-01-01"], "'2024-02-30', which is no number or date"),
        (["2024-02-01 25:00", "soon"], "25:00', which is no number or date"),
        (["2024-02-01 10:00 Mars/Olympus", "2024-01-01"], "unknown time zone"),
    ],
)
def test_other_dates_are_refused_with_the_true_cause(load, times, expected):
    assert expected in time_split(load, times, refused=True)


def test_the_files_of_a_table_settle_its_dates_together(load):
    load.write("nodes/a.csv", "id,label,at\n1,x,01/02/2024\n2,x,02/01/2024\n")
    load.write("nodes/b.csv", "id,label,at\n3,x,13/01/2024\n")
    settings = {"split_time": "at", "split_shares": (0.34, 0.33, 0.33)}
    assert load(EDGE, load.folder / "nodes", node=settings).splits().tolist() == [TEST, TRAIN, VAL]
    load.write("nodes/c.csv", "id,label,at\n4,x,1718184600\n")
    assert "plain numbers in some places and dates in others" in load.refusal(
        EDGE, load.folder / "nodes", node=settings
    )


def test_a_warehouses_folder(load):
    load.write("edges/0000_part_00", EDGE)
    load.write("edges/manifest", json.dumps({"entries": [{"url": "0000_part_00"}]}, indent=2))
    assert set(edges_of(load(load.folder / "edges"))) == {(1, 2)}
    load.write("edges/features.csv", "1,0.5,0.25,1\n2,0.5,0.75,1\n")
    assert "If it is a table of its own" in load.refusal(load.folder / "edges")
    load.write("edges/metadata/v1.metadata.json", "{}")
    assert "Iceberg" in load.refusal(load.folder / "edges")


def as_released(stage):
    manifest = read_sealed(stage.folder / "manifest.json")
    del manifest["readers_version"]
    write_sealed(stage.folder / "manifest.json", manifest)


@pytest.mark.parametrize(
    ("edges", "nodes", "settings", "stands"),
    [
        (EDGE, "id,size,label\n1,2,a\n2,3,b\n", {}, True),
        ({"src": ["a"], "dst": ["b"]}, None, {}, True),
        ({"src": ["1"], "dst": ["2.0"]}, None, {}, False),
        (EDGE + "1,3\n", "id\n1\n2\n", {"dangling": "drop"}, False),
        (EDGE, "id,label,at\n1,a,5\n2,b,6\n", {"node": {"split_time": "at"}}, False),
        ("#\n# GMT Wed Jun 12 09:30:00 2024\n# \n1 2\n", None, {}, False),
        ("Source,Target,Type\n1,2,Undirected\n", None, {}, False),
    ],
)
def test_a_stage_of_the_first_release_is_reused_unless_it_may_be_misread(load, edges, nodes, settings, stands):
    data = load.settings(edges, nodes, **settings)
    as_released(load.stage(data))
    assert [load.stage(data).reused for _ in range(2)] == [stands, True]

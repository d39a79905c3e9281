import datetime

import numpy as np
import pyarrow as pa
import pytest

from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from support.ingesting import features_of, labels_of

EDGE = "src,dst\n1,2\n"
NAN = np.nan


def test_every_row_keeps_its_own_id_over_many_files_and_pieces(load, small_chunks):
    ids = np.random.default_rng(0).permutation(1000)
    for at, part in enumerate(np.split(ids, 10)):
        load.write(f"nodes/{at}.parquet", {"id": part, "value": part * 1.0, "label": part % 7})
    graph = load(EDGE, load.folder / "nodes")
    assert len(graph.feature_pieces) > 1
    assert graph.ids().to_pylist() == features_of(graph)[:, 0].tolist() == list(range(1000))
    assert labels_of(graph) == [node % 7 for node in range(1000)]

    load.write("nodes/again.parquet", {"id": [ids[0]], "value": [-1.0], "label": [0]})
    message = load.refusal(EDGE, load.folder / "nodes")
    assert all(part in message for part in (f"id {ids[0]} ", "0.parquet", "again.parquet"))


def test_a_node_needs_an_id(load):
    assert "after node 1" in load.refusal(EDGE, "id,x\n1,5\n,6\n2,7\n")


def test_lists_numbers_and_categories_sit_side_by_side(load):
    table = {"id": [2, 1, 3], "v": [[1, 2], None, [3, None]], "ok": [True, False, None], "c": ["y", "x", None]}
    graph = load(EDGE, table, node={"features": ("v", "ok", "c")})
    np.testing.assert_array_equal(features_of(graph), [[NAN, NAN, 0, 0], [1, 2, 1, 1], [3, NAN, NAN, NAN]])
    described = [(c["name"], c["kind"], c["gaps"], c["gap_example"]) for c in graph.columns]
    assert described == [("v", "list", 3, 1), ("ok", "number", 1, 3), ("c", "category", 1, 3)]
    assert graph.columns[2]["categories"] == ["x", "y"]


@pytest.mark.parametrize("form", ['"[{}, {}]"', "[{}  {}]", '"{{{},{}}}"', "{};{}", '"{},{}"', "{} {}"])
def test_lists_in_text(load, form):
    graph = load(EDGE, f"id,features\n1,{form.format(0.5, -1)}\n2,{form.format('1e2', 3)}\n")
    assert features_of(graph).tolist() == [[0.5, -1], [100, 3]]


def test_spark_vectors(load):
    sparse = {"type": 0, "size": 3, "indices": [0, 2], "values": [5.0, 6.0]}
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
    graph = load(EDGE, {"id": [1, 2, 3], "features": [dense, sparse, None]})
    np.testing.assert_array_equal(features_of(graph), [[1, 2, 3], [5, 0, 6], [NAN] * 3])


def test_na_is_a_gap_among_numbers_and_a_word_among_words_in_any_file(load):
    load.write("nodes/a.csv", "id,size,region,v\n1,NA,NA,\n")
    load.write("nodes/b.csv", "id,size,region,v\n2,4,EU,1;2\n")
    graph = load(EDGE, load.folder / "nodes", node={"features": ("size", "region", "v")})
    np.testing.assert_array_equal(features_of(graph), [[NAN, 1, NAN, NAN], [4, 0, 1, 2]])
    assert graph.columns[1]["categories"] == ["EU", "NA"]


def test_a_word_among_numbers_is_refused_unless_they_are_categories(load):
    table = "id,zip\n1,01234\n2,N1\n3,1234\n"
    assert all(part in load.refusal(EDGE, table) for part in ("'zip'", "'N1'", "node 2", "data.nodes.categories"))
    assert load(EDGE, table, node={"categories": ("zip",)}).columns[0]["categories"] == ["01234", "1234", "N1"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [([[1, 2]], [[1, 2, 3]], "lists of 3 numbers in"), ([1.5], ["red"], "words such as 'red'")],
)
def test_files_must_agree_on_a_column(load, first, second, expected):
    load.write("nodes/a", {"id": [1], "features": first})
    load.write("nodes/b", {"id": [2], "features": second})
    assert expected in load.refusal(EDGE, load.folder / "nodes")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[1], [1, 2]], "1 at node 1 and 2 at node 2"),
        (["$5.00", "$6.10"], "'$5.00', which is not a number"),
        ([datetime.time(9, 30)] * 2, "time64"),
    ],
)
def test_what_cannot_be_a_feature_is_refused(load, values, expected):
    assert expected in load.refusal(EDGE, {"id": range(1, len(values) + 1), "features": values})


def test_degrees_stand_in_for_missing_features(load):
    rows = features_of(load("src,dst\n1,3\n2,3\n3,1\n"))
    np.testing.assert_allclose(rows[:, :2], np.log1p([[1, 1], [0, 1], [2, 1]]), rtol=1e-6)
    assert rows[:, 2:].argmax(axis=1).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("values", "classes", "kind"),
    [
        ("10\n9\nNA", (9, 10), pa.int64()),
        ("1.0\n0.0\n", (0, 1), pa.int64()),
        ("True\nfalse\n", (False, True), pa.bool_()),
        ("b\na\n", ("a", "b"), pa.string()),
        ("7\n007\n", ("007", "7"), pa.string()),
        (pa.array([10, 9, None], pa.int16()), (9, 10), pa.int16()),
        ([1.0, 0.0, NAN], (0.0, 1.0), pa.float64()),
        (["1", "0", ""], ("0", "1"), pa.string()),
        ([True, False, None], (False, True), pa.bool_()),
        ([[4], [3], []], (3, 4), pa.int64()),
    ],
)
def test_labels_keep_the_users_values(load, values, classes, kind):
    if isinstance(values, str):
        table = "id,label\n" + "".join(f"{at},{value}\n" for at, value in enumerate(values.split("\n"), 1))
    else:
        table = {"id": [1, 2, 3], "label": values}
    graph = load(EDGE, table)
    assert (repr(graph.classes), graph.label_type) == (repr(classes), kind)
    assert (graph.labels().tolist(), graph.splits()[2]) == ([1, 0, -1], NO_SPLIT)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("id,label\n1,0.5\n2,1\n", "fractional"),
        ("id;label\n1;0,5\n2;1\n", "fractional"),
        ({"id": [1, 2], "label": [1e-9, 1.0]}, "fractional"),
        ({"id": [1, 2], "label": [b"\xff", b"a"]}, "not text"),
        ({"id": [1, 2], "label": [np.inf, 1.0]}, "infinite"),
        ({"id": [1, 2], "label": [{"a": 1}, {"a": 2}]}, "a class or a list of classes"),
        ({"id": range(10_001), "label": range(10_001)}, "limit is 10,000"),
        ("id,label,split\n1,a,train\n2,b,holdout\n", "'holdout'"),
        ("id,label,train_mask,test_mask\n1,a,1,0\n2,b,1,1\n", "node 2 in a second split"),
    ],
)
def test_bad_labels_and_splits_are_refused(load, table, expected):
    assert expected in load.refusal(EDGE, table)


def test_other_values_can_mean_unlabelled(load):
    graph = load(EDGE, "id,label\n1,-1\n2,unknown\n3,2\n", node={"unlabelled": (-1, "unknown")})
    assert labels_of(graph) == [None, None, 2]


def test_split_names_in_any_case(load):
    table = {
        "id": range(1, 7),
        "label": [0] * 5 + [None],
        "split": ["Train", " valid", "VALIDATION", "test", None, "test"],
    }
    graph = load(EDGE, table)
    assert graph.splits().tolist() == [TRAIN, VAL, VAL, TEST, NO_SPLIT, NO_SPLIT]
    assert graph.report["labels"]["unlabelled_in_split"] == 1


def test_a_hash_split_has_its_shares_and_new_nodes_move_no_old_one(load):
    def splits(ids):
        graph = load(EDGE, {"id": ids, "label": ids % 2}, node={"split_shares": (0.5, 0.1, 0.4)})
        return dict(zip(graph.ids().to_pylist(), graph.splits().tolist(), strict=True))

    before, after = splits(np.arange(20_000)), splits(np.arange(-200, 20_000)[::-1])
    assert before.items() <= after.items()
    np.testing.assert_allclose(np.bincount(list(before.values())) / 20_000, [0, 0.5, 0.1, 0.4], atol=0.01)


@pytest.mark.parametrize("shares", [(0.6, 0.2, 0.2), (0.9, 0.1, 0.0)])
def test_small_classes_reach_every_split_and_only_their_nodes_move(load, shares):
    labels = np.repeat(np.arange(42), [1000, 2, *range(3, 13), *[3] * 30])
    table = {"id": range(len(labels)), "label": labels}
    plain, spread = (load(EDGE, table, node={"split_shares": shares, "stratify": on}) for on in (False, True))
    counts = [np.array(list(graph.report["labels"]["splits"].values())) for graph in (plain, spread)]
    drawn = np.array(shares) > 0
    assert not counts[0][drawn, 2:].all() and counts[1][drawn, 2:].all() and not counts[1][~drawn].any()
    assert counts[1][:, 1].tolist() == [1, 1, 0]
    moved = plain.splits() != spread.splits()
    assert not moved[labels == 0].any() and moved.sum() <= (counts[0][drawn] == 0).sum() + 5


def test_small_classes_reach_every_split_where_a_node_has_several(load):
    labels = [[0, 1 + at // 4] if at < 80 else [0] for at in range(200)]
    graph = load(EDGE, {"id": range(200), "label": labels}, node={"stratify": True})
    assert all(min(counts) > 0 for counts in graph.report["labels"]["splits"].values())


@pytest.mark.parametrize(
    "times",
    [
        [5, 1, 1, 4, 2],
        [datetime.date(2024, 1, day) for day in (5, 1, 1, 4, 2)],
        ["2024-03-01T00:30:00Z", "2024/01/01", "2024-01-01", "2024-03-01 01:00:00+02:00", "2024-02-01 08:00"],
    ],
)
def test_a_time_split_trains_on_the_oldest(load, times):
    graph = load(EDGE, {"id": range(1, 6), "label": [0] * 5, "at": times}, node={"split_time": "at"})
    assert graph.splits().tolist() == [TEST, TRAIN, TRAIN, VAL, TRAIN]
    assert graph.report["features"]["from_degrees"]


@pytest.mark.parametrize(("time", "expected"), [("01/02/2024", "'01/02/2024'"), ("", "no time for 1 labelled")])
def test_unclear_or_missing_times_are_refused(load, time, expected):
    assert expected in load.refusal(EDGE, f"id,label,at\n1,a,2024-01-01\n2,b,{time}\n", node={"split_time": "at"})

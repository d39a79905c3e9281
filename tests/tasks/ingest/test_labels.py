"""Labels that are numbers or lists, and labels in a table of their own."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from halograph.flows.reports.data_report import report_markdown, report_warnings
from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL, StoredGraph
from halograph.storage.settings.data import TargetSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest
from halograph.tasks.ingest.labels.class_lists import list_separator
from support.ingesting import features_of, labels_of

EDGES = "src,dst\n1,2\n2,3\n"
NODES = "id,x\n1,10\n2,20\n3,30\n4,40\n"
REGRESSION = "node_regression"


@pytest.fixture
def read(load):
    def read(nodes, task="node_classification", target=None, keys=None, **settings):
        target = target and TargetSettings(path=str(load.write("target.data", target)), **keys or {})
        with StageStore(load.workspace) as store, ThreadPoolExecutor(1) as pool:
            return StoredGraph.open(ingest(load.settings(EDGES, nodes, **settings), store, pool, task, target).folder)

    return read


def lists_of(graph):
    flags = np.unpackbits(graph.labels(), axis=1, count=len(graph.classes))
    rows = zip(flags, graph.splits(), strict=True)
    return [[graph.classes[at] for at in np.flatnonzero(row)] if split else None for row, split in rows]


@pytest.mark.parametrize(
    ("table", "node"),
    [
        ("id,label\n3,\n1,16777217.25\n2,-4\n", {}),
        ("id;label\n3;NA\n1;16777217,25\n2;-4\n", {}),
        ("id,label\n3,unknown\n1,16777217.25\n2,-4\n", {"unlabelled": ("unknown",)}),
        ({"id": [3, 1, 2], "label": [-999, 16777217.25, -4]}, {"unlabelled": (-999,)}),
        ({"id": [3, 1, 2], "label": [np.nan, 16777217.25, -4]}, {}),
        ({"id": [3, 1, 2], "label": [[], [16777217.25], [-4.0]]}, {}),
    ],
)
def test_numbers_keep_more_digits_than_float32_has(read, table, node):
    graph = read(table, REGRESSION, node=node)
    np.testing.assert_array_equal(graph.labels(), [16777217.25, -4, np.nan])
    assert (graph.classes, graph.num_labelled, graph.splits()[2]) == ((), 2, NO_SPLIT)
    assert "| -4 |" in report_markdown(graph)


@pytest.mark.parametrize(
    ("labels", "node", "message"),
    [
        (["1.5", "high", "2"], {}, "column 'label', holds 'high'.*data.nodes.unlabelled"),
        ([1.0, np.inf, 2.0], {}, "infinite or too large"),
        ([1.0, 1e200, 2.0], {}, r"such as 1e\+200"),
        ([[1.0, 2.0]] * 3, {}, "regression predicts one number"),
        ([datetime.date(2030, 1, 1)] * 3, {}, "date32"),
        ([1.0, 2.0, 3.0], {"label_separator": ";"}, "label_separator is set"),
    ],
)
def test_what_is_no_number_is_refused_with_the_cause(read, labels, node, message):
    with pytest.raises(InputError, match=message):
        read({"id": [1, 2, 3], "label": labels}, REGRESSION, node=node)


def test_fractions_in_a_classification_job_point_to_regression(read):
    with pytest.raises(InputError, match="set task to node_regression"):
        read("id,label\n1,0.5\n2,1\n3,2\n")


def test_the_same_files_are_read_anew_for_another_task(read):
    table = "id,label\n1,5\n2,7\n3,5\n"
    assert (read(table).labels().tolist(), read(table, REGRESSION).labels().tolist()) == ([0, 1, 0], [5, 7, 5])


def test_a_feature_that_repeats_the_number_is_named(read):
    graph = read("id,copy,near,label\n1,0.1,0.1,0.1\n2,7.3,7.4,7.3\n3,9,9,\n", REGRESSION)
    assert graph.report["features"]["equal_to_label"] == ["copy"]


@pytest.mark.parametrize(
    ("table", "node"),
    [
        ({"id": [2, 1, 4, 3], "label": [["b"], ["b", "a", "a"], None, []]}, {}),
        ({"id": [2, 1, 4, 3], "label": [["b", "?"], ["b", "a"], ["?"], []]}, {"unlabelled": ("?",)}),
        ("id,label\n2,b\n1,b; a\n4,\n3,[]\n", {"label_separator": ";"}),
        ("id,label\n2,['b']\n1,\"['b', 'a']\"\n4,\n3,[]\n", {"label_separator": ","}),
        ('id,label\n2,{b}\n1,"{b,a}"\n4,\n3,{}\n', {"label_separator": ","}),
    ],
)
def test_an_empty_list_is_a_label_and_a_null_is_none(read, table, node):
    graph = read(table, node=node)
    assert lists_of(graph) == [["a", "b"], ["b"], [], None]
    assert (graph.num_labelled, graph.report["labels"]["counts"]) == (3, [1, 2])


@pytest.mark.parametrize("kind", [int, float, bool])
def test_rows_of_flags_name_classes_by_position(read, kind):
    flags = [[kind(flag) for flag in row] for row in ([1, 0, 1], [0, 0, 0], [0, 1, 1])]
    assert lists_of(read({"id": [1, 2, 3], "label": flags})) == [[0, 2], [], [1, 2]]


def test_lists_are_whole_across_many_chunks(load, small_chunks):
    random = np.random.default_rng(0)
    lists = [sorted(random.choice(20, random.integers(4), replace=False).tolist()) for _ in range(1500)]
    lists[:700] = [each[:1] for each in lists[:700]]  # the first chunks alone would pass for single classes
    graph = load(EDGES, {"id": range(1500), "label": lists})
    assert lists_of(graph) == lists


def test_text_that_looks_like_lists_stays_one_class_and_is_warned_of(read):
    graph = read("id,label\n1,a|b\n2,b\n3,a\n")
    assert graph.classes == ("a", "a|b", "b")
    assert any('label_separator to "|"' in warning for warning in report_warnings(graph))
    assert list_separator(["Paris, France", "Lyon, France", 7]) is None


def test_a_target_table_labels_its_nodes_and_keeps_its_order(read):
    graph = read(
        "id,x,label\n1,10,7\n2,20,8\n3,30,7\n4,40,8\n", target="id,churned,split\n4,no,test\n1,,\n2,yes,train\n"
    )
    assert labels_of(graph) == [None, "yes", None, "no"]
    assert graph.splits().tolist() == [NO_SPLIT, TRAIN, NO_SPLIT, TEST]
    assert graph.examples().to_pydict() == {"node": [3, 0, 1]}
    assert features_of(graph).tolist() == [[10], [20], [30], [40]]  # the node table's own label is no feature
    assert "'churned'" in report_markdown(graph)


def test_new_labels_in_the_target_table_make_a_new_stage_with_the_same_topology_and_features(read):
    before, after = (read(NODES, target=f"id,label\n1,a\n2,{label}\n").fingerprints for label in "bc")
    assert (before.topology, before.features) == (after.topology, after.features)
    assert before.labels != after.labels


def test_a_target_tables_times_split_it_and_are_kept_as_written(read):
    days = [datetime.date(2030, 1, day) for day in (9, 1, 5, 2)]
    target = {"user": [1, 2, 3, 4], "spend": [1.5, 2.5, 0.0, 4.0], "when": days}
    graph = read(NODES, REGRESSION, target, {"id": "user", "time": "when", "split_shares": (0.5, 0.25, 0.25)})
    assert graph.splits().tolist() == [TEST, TRAIN, VAL, TRAIN]
    assert graph.examples()["time"].equals(pa.chunked_array([days]))
    assert any("the graph has none" in warning for warning in report_warnings(graph))


def test_without_a_node_table_a_labelled_node_needs_no_edge(read):
    graph = read(None, target={"id": [9, 1], "label": [["a", "b"], ["b"]]})
    assert (graph.ids().to_pylist(), lists_of(graph)) == ([1, 2, 3, 9], [["b"], None, None, ["a", "b"]])


def test_rows_for_unknown_nodes_are_dropped_only_on_request(read):
    graph = read(NODES, target="id,label\n9,a\n2,b\n1,a\n", dangling="drop")
    assert graph.examples().to_pydict() == {"node": [1, 0]}
    assert any("unknown node: 1, such as 9" in warning for warning in report_warnings(graph))


@pytest.mark.parametrize(
    ("nodes", "target", "keys", "message"),
    [
        (NODES, "id,label\n9,a\n2,b\n", {}, "1 of the 2 rows.*such as 9.*data.dangling"),
        (NODES, "id,label\nu1,a\nu2,b\n", {}, "2 of the 2 rows.*Check target.id"),
        (None, "id,label\nu1,a\nu2,b\n", {}, "No id in .* is in any edge"),
        (NODES, "id,label\n1,a\n1,b\n", {}, "id 1 has more than one row"),
        (NODES, "id,label\n1,a\n,b\n", {}, "null or empty ids"),
        (NODES, "id,paid,left\n1,0,1\n2,1,1\n", {}, "each may be the label. Set target.label"),
        (NODES, "id,churned\n1,0\n2,1\n", {"label": "churn"}, "Did you mean 'churned'.*target.label"),
        (NODES, "id,label,split\n1,a,later\n", {}, "set target.split to null"),
        (NODES, "id,label\n1,0.5\n2,1\n", {}, "another column in target.label"),
    ],
)
def test_a_bad_target_table_is_refused_with_the_cause(read, nodes, target, keys, message):
    with pytest.raises(InputError, match=message):
        read(nodes, target=target, keys=keys)

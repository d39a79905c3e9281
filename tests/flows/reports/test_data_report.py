import numpy as np
import pytest

from halograph.flows.reports.data_report import report_markdown, report_warnings
from halograph.tasks.ingest import features
from support.ingesting import Ingester

RING = {"src": range(200), "dst": [*range(1, 200), 0]}
LABELS = np.arange(200) % 3
NODES = {"id": range(200), "size": np.arange(200) % 7, "label": LABELS}


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path)


def test_the_report_has_counts_and_examples(load):
    edges = "from,to,note\na,b,\na,b,\nc,b,\nb,b,\na,z,\n"
    nodes = "id,age,label,split\na,1,x|y,train\nb,,x|y,val\nc,3,z,train\nd,4,,\n"
    lines = report_markdown(load(edges, nodes, dangling="drop")).splitlines()
    assert {
        "| Nodes | 4 | ids from 'id' |",
        "| Edges | 3 | directed |",
        "| Repeated edges, merged | 1 | 'a' to 'b' |",
        "| Dangling edges, dropped | 1 | 'z' |",
        "| Self loops | 1 |  |",
        "| Isolated nodes | 1 | 'd' |",
        "| in | 0 | 0 | 0.8 | 3 | 'b' |",
        "Unused edge columns: 'note'.",
        "| age | a number, up to 4 in size | 1 | at node 'b' |",
        "| All | 3 | 100% | 2 | 1 | 0 |",
        "| 'x\\|y' | 2 | 66.7% | 1 | 1 | 0 |",
        "- No labelled node is in the test split.",
    } <= set(lines)


def test_sound_data_has_no_warnings_with_labels_or_without(load):
    assert report_warnings(load(RING, NODES)) == report_warnings(load(RING)) == []
    assert "No node has a label" in report_markdown(load(RING))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"size": LABELS}, "'size' equals the label"),
        ({"size": np.array(["b", "c", "a"])[LABELS]}, "'size' equals the label"),
        ({"size": [[at, -5 * label] for at, label in enumerate(LABELS)]}, "'size[1]' equals the label"),
        ({"size": [1] * 200}, "The same at every node"),
        ({"size": ["Oslo", "oslo"] * 100}, "'Oslo', 'oslo' are spelt almost alike"),
        ({"label": LABELS - 1}, "data.nodes.unlabelled"),
        ({"label": ["a", "A"] * 100}, "spelt almost alike"),
        ({"label": [0] * 200}, "two classes"),
        ({"label": [0] * 190 + [1] * 10}, "Class 1 has 10 nodes, against 190"),
        ({"split": np.array(["train", "val", "test"])[LABELS]}, "No training node has the class 1, 2"),
    ],
)
def test_each_doubt_gets_one_warning(load, monkeypatch, change, expected):
    monkeypatch.setattr(features, "PIECE_BYTES", 200)
    (warning,) = report_warnings(load(RING, NODES | change, node={"features": ("size",)}))
    assert expected in warning


def test_a_feature_that_differs_from_the_label_once_is_no_copy(load, monkeypatch):
    monkeypatch.setattr(features, "PIECE_BYTES", 4)
    table = {"id": range(12), "size": [*LABELS[:11], 9], "label": LABELS[:12]}
    assert not load("src,dst\n0,1\n", table).report["features"]["equal_to_label"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": [at // 2 * 37 for at in range(60)]}, "If they are amounts, set task to node_regression"),
        ({"Label": [f"Member {at}" for at in range(60)]}, "Nearly every node has a class of its own"),
        ({"page_id": [at * 977 for at in range(60)]}, "Named like an identifier, but used as an amount: 'page_id'"),
    ],
)
def test_a_column_in_the_wrong_role_is_warned_of(tmp_path, columns, expected):
    graph = Ingester(tmp_path)({"src": range(59), "dst": range(1, 60)}, {"id": range(60), **columns})
    (warning,) = report_warnings(graph)
    assert expected in warning

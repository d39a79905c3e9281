import numpy as np
import pytest

from halograph.flows.reports.data_report import report_markdown, report_warnings
from support.ingesting import Ingester

DRAW = np.random.default_rng(0)
ROWS = 3000
SRC, DST = DRAW.integers(300, size=(2, ROWS))
PAIRS = {"src": SRC, "dst": DST}
AMOUNT, NOISE = DRAW.normal(size=(2, ROWS))
SPLIT = DRAW.choice(["train", "val", "test"], ROWS, p=[0.8, 0.1, 0.1])
TRIPLES = "src,dst,kind,split\na,b,x,train\na,b,x,train\nb,c,x,train\nc,b,y,val\nc,d,x,test\na,c,x,train\n"


@pytest.fixture
def links(tmp_path):
    return Ingester(tmp_path, "link_prediction")


@pytest.fixture
def edges(tmp_path):
    return Ingester(tmp_path, "edge_classification")


def warned(graph, words):
    return any(words in warning for warning in report_warnings(graph))


def test_the_report_on_links_counts_what_is_held_out(links):
    report = report_markdown(links(TRIPLES, edge={"relation": "kind"}))
    assert {
        "| Relations | 2 | 'x', 'y' |",
        "| Rows on the same ends, kept | 1 | 'a' to 'b' |",
        "| Train | 3 | 60.0% | 0 |",
        "| Test | 1 | 20.0% | 1 |",
        "| Held-out links | 2 | they carry no message until the final predictions |",
        "| Nodes that only held-out links touch | 1 | 'd' |",
        "| Rows that carry messages in training | 3 |  |",
        "| Training rows on a held-out pair | 1 | they carry no message either |",
        "| 'x' | 3 | 0 | 1 |",
        "- No training link has the relation 'y', so the model cannot learn it.",
    } <= set(report.splitlines())
    assert "Split by the column 'split'" in report and "1 of 2 held-out links have a node that no training" in report
    assert "label" not in report.lower() and "(relation)" not in report


def test_sound_links_have_no_warnings_and_two_sides_are_counted(links):
    graph = links({"user": SRC % 50, "item": DST + 1000})
    assert "two sides, 50 sources and 300 destinations" in report_markdown(graph)
    assert report_warnings(graph) == report_warnings(links(PAIRS)) == []


@pytest.mark.parametrize(
    ("table", "collides"),
    [
        ({"src": SRC % 100, "dst": DST}, True),
        ({"src": DST * 7, "dst": SRC % 100 + 1}, True),
        ({"user_id": SRC, "product_id": DST}, True),
        ({"user_id": SRC, "friend_id": DST}, False),
        ({"src": SRC % 100, "dst": SRC % 100 + DST + 1}, False),  # each pair once, the lower id first
        ({"src": [*SRC % 100, *DST[DST < 100]], "dst": [*DST, *SRC[DST < 100] % 100]}, False),  # a crawl of friends
    ],
)
def test_ends_that_were_numbered_apart_get_a_warning(links, table, collides):
    assert warned(links(table), "give each kind a prefix in the export") == collides


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (PAIRS | {"label": SRC % 2}, "whatever its 'label'"),
        ({"src": [*SRC, *DST], "dst": [*DST, *SRC]}, "set data.edges.undirected to true"),
        ({"src": SRC % 30, "dst": DST % 30, "split": SPLIT}, "repeat or reverse a held-out link"),
        (PAIRS | {"split": np.where(SPLIT == "val", "train", SPLIT)}, "No link is in the val split"),
    ],
)
def test_links_that_are_probably_not_meant_get_a_warning(links, table, words):
    assert warned(links(table), words)


def test_the_report_on_edges_speaks_of_edges(edges):
    table = "src,dst,amount,label,split\na,b,1,ok,train\na,b,,bad,train\nb,c,3,ok,val\nc,a,4,,test\n"
    report = report_markdown(edges(table, edge={"features": ("amount",)}))
    assert {
        "| amount | a number, up to 4 in size | 1 | at edge 'a' to 'b' |",
        "Classes in 'label': 2. Unlabelled edges: 1. Split by the data's own split.",
        "| Class | Edges | Share | Train | Val | Test |",
        "| 'ok' | 2 | 66.7% | 1 | 1 | 0 |",
        "- No labelled edge is in the test split.",
        "- Edges that have a split but no label, and so are left out of it: 1.",
    } <= set(report.splitlines())
    assert "Missing or infinite feature values: 1, in 'amount'" in report


@pytest.mark.parametrize(
    ("label", "feature", "named"),
    [
        (AMOUNT > 1, AMOUNT, "'x'"),
        (np.abs(AMOUNT) > 1, AMOUNT, "'x'"),
        (SRC % 12 < 3, [f"reason {at % 12}" for at in SRC], "'x'"),
        (AMOUNT > 1, list(np.column_stack([NOISE, AMOUNT])), "'x[1]'"),
        (AMOUNT, np.exp(AMOUNT), "'x'"),
        (AMOUNT, AMOUNT > 0, "'x'"),
        (AMOUNT > 1, AMOUNT + 0.3 * NOISE, None),
        (AMOUNT, AMOUNT + 0.3 * NOISE, None),
        (AMOUNT > 2.2, NOISE, None),  # always answering no is 99% right
        (AMOUNT > 1, np.where(SPLIT == "train", NOISE, AMOUNT), None),  # held-out labels are not looked at
    ],
)
def test_an_edge_feature_that_gives_the_label_away_is_named(tmp_path, label, feature, named):
    load = Ingester(tmp_path, "edge_classification" if label.dtype == bool else "edge_regression")
    graph = load(PAIRS | {"label": label, "x": feature, "split": SPLIT}, edge={"features": ("x",)})
    assert warned(graph, f"{named} gives the label away") if named else not warned(graph, "gives the label away")


def test_edges_split_by_time_are_told_that_later_rows_carry_messages(edges):
    table = PAIRS | {"label": AMOUNT > 0, "at": range(ROWS)}
    assert warned(edges(table, edge={"split_time": "at"}), "later rows still carry messages")
    assert report_warnings(edges(table)) == []

"""Rows and examples with times."""

from math import inf

import numpy as np
import pyarrow as pa
import pytest
import yaml

from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from support.tables import LABEL_DAYS, add_rows, change_table, day, read_table, write_shop, write_table
from support.typed_ingesting import in_days, ingested, messages_of, names_of, node_type, refusal

USER, REVIEW = "data.node_types.user", "data.node_types.review"
OF_ORDERS = {"target": {"type": "order"}}


@pytest.fixture
def job(tmp_path):
    return write_shop(tmp_path, timed=True)


def days_of(graph, name):
    return in_days(node_type(graph, name).moments()).tolist()


def examples_of(graph):
    names = names_of(graph)
    return [(names[node][1], at) for node, at in zip(graph.pairs().src, in_days(graph.pair_moments()), strict=True)]


def test_a_target_table_has_an_example_for_each_node_and_time(job):
    graph, table = ingested(job), read_table(job, "labels")
    assert examples_of(graph) == [(f"u{user}", at) for at in LABEL_DAYS for user in range(60)]
    assert graph.pair_times().equals(table["time"].combine_chunks()) and len(set(graph.pair_keys())) == 300
    assert [(*graph.classes, None)[code] for code in graph.labels()] == table["label"].to_pylist()
    by_day = np.repeat([TRAIN, TRAIN, TRAIN, VAL, TEST], 60)
    assert (graph.splits() == np.where(graph.labels() < 0, NO_SPLIT, by_day)).all()
    orders = node_type(graph, "order")
    assert ((orders.feature_splits() == TRAIN) == (in_days(orders.moments()) < 70)).all()
    rated = next(each.table for each in graph.schema.edges if each.table)
    assert ((rated.feature_splits() == TRAIN) == (read_table(job, "rated")["at"].to_numpy() < day(70))).all()
    times = graph.schema.times
    assert times.are_dates and times.span == (70 - min(days_of(graph, "user"))) * 86_400e6
    assert times.as_of == graph.topology().moments.max() + 1


def test_splits_at_dates_and_a_column_against_time(job):
    graph = ingested(job, {"target.val_from": str(day(55)), "target.test_from": "2024-03-26"})
    assert graph.splits()[1::60].tolist() == [TRAIN, VAL, VAL, TEST, TEST]
    assert graph.report["labels"]["not_chronological"] == 0
    change_table(job, "labels", split=np.repeat(["train", "val", "train", "val", "test"], 60))
    assert ingested(job).report["labels"]["not_chronological"] == 56


def test_a_nodes_own_label_is_an_example_at_its_own_time(job):
    change_table(job, "orders", label=np.arange(400) % 2)
    graph, written = ingested(job, OF_ORDERS), read_table(job, "orders")["ordered_at"].to_numpy()
    assert examples_of(graph) == list(enumerate(in_days(written.astype(np.int64))))
    assert ((node_type(graph, "order").feature_splits() == TRAIN) == (graph.splits() == TRAIN)).all()
    change_table(job, "reviews", label=np.arange(100) % 2)
    inherited = ingested(job, {"target": {"type": "review"}}).pair_times().to_numpy()
    assert (inherited == written[read_table(job, "reviews")["order_id"].to_numpy()]).all()


def test_as_of_adds_the_nodes_that_exist_by_then(job):
    joined = dict(zip(*read_table(job, "users").select(["user_id", "joined_at"]).to_pydict().values(), strict=True))
    existing = {(user, 15) for user, at in joined.items() if np.datetime64(at) <= day(15)}
    graph = ingested(job, {"predict.as_of": "2024-01-16"})
    assert graph.schema.times.first_published == 300 and set(examples_of(graph)[300:]) == existing
    assert (graph.splits()[300:] == NO_SPLIT).all() and (graph.pair_times()[300:].to_numpy() == day(15)).all()
    for time, count in (("joined_at", len(existing)), (None, 60)):
        scoring = ingested(job, {"predict.as_of": "2024-01-16", "target": {"type": "user"}, f"{USER}.time": time})
        assert scoring.timed and scoring.num_pairs == count and scoring.schema.times.first_published == 0


def test_an_unlabelled_example_without_a_time_sees_all_rows(job):
    add_rows(job, "labels", user_id=["u1"])
    graph = ingested(job)
    assert graph.pair_moments()[-1] == graph.schema.times.as_of and graph.pair_times()[-1].as_py() is None


@pytest.mark.parametrize(
    ("time", "expected"), [("auto", [50, 60, -inf, inf, inf, 50]), ("order_id", [50, 50, inf, inf, inf, inf])]
)
def test_a_row_inherits_the_latest_time_that_it_refers_to(job, time, expected):
    add_rows(job, "orders", order_id=[500, 501, 502], ordered_at=[day(50), day(60), None])
    keys = {"order_id": [500, 500, None, 502, 999, None], "again": [None, 501, None, None, None, None]}
    write_table(job, "reviews", {"review_id": range(6), "answers": [5, None, 2, None, None, 0], **keys})
    references = {"order_id": "order", "again": "order", "answers": "review"}
    graph = ingested(job, {f"{REVIEW}.references": references, f"{REVIEW}.time": time, "data.dangling": "drop"})
    assert days_of(graph, "review") == expected
    assert graph.report["node_types"]["review"]["time"]["undated"] == expected.count(inf)


def test_a_long_chain_of_replies_inherits_quickly(job):
    count = 50_000
    first, others = np.arange(count) == 0, np.arange(count) > 0
    keys = {"order_id": pa.array(np.zeros(count, int), mask=others), "to": pa.array(np.arange(count) - 1, mask=first)}
    write_table(job, "reviews", {"review_id": range(count), **keys})
    graph = ingested(job, {f"{REVIEW}.references.to": "review"})
    assert set(days_of(graph, "review")) == {days_of(graph, "order")[0]}


def test_one_instant_is_one_moment_in_any_unit(job):
    instants = day(40) + np.random.default_rng(0).integers(10**9, size=400)
    change_table(job, "orders", ordered_at=instants.astype("M8[ns]"))
    assert (node_type(ingested(job), "order").moments() == instants.astype(np.int64)).all()


def test_a_later_reverse_does_not_take_an_undirected_edges_own_away(job):
    write_table(
        job, "follows", {"src": ["u0", "u1", "u2", "u3"], "dst": ["u1", "u0", "u3", "u2"], "at": day([40] * 3 + [90])}
    )
    graph = ingested(job, {"data.edge_types.follows.undirected": True})
    found = sorted((src[1], dst[1], at) for kind, src, dst, at in messages_of(graph) if kind == "follows")
    ends = [("u0", "u1"), ("u1", "u0"), ("u2", "u3"), ("u3", "u2")]
    assert found == sorted([(*pair, 40) for pair in ends] + [(*pair, 90) for pair in ends[2:]])


@pytest.mark.parametrize("undirected", [False, True])
def test_a_plain_graph_with_times_keeps_its_keys_and_its_direction(job, undirected):
    def plain(**times):
        edges = {"path": "follows.parquet", "undirected": undirected} | times
        tree = {"data": {"edges": edges, "nodes": {"path": "users.parquet"}}, "target": {"path": "labels.parquet"}}
        job.write_text(yaml.safe_dump(tree))
        return ingested(job)

    write_table(job, "labels", read_table(job, "labels")[:60])
    graph, without = plain(time="at"), plain()
    assert graph.timed and without.schema is None and (graph.keys() == without.keys()).all()
    pairs = {(src, dst) for _, src, dst, _ in messages_of(graph)}
    assert [each.name for each in graph.schema.messages] == ["edge"] and len(pairs) == without.num_edges


@pytest.mark.parametrize(
    ("table", "row", "overrides", "expected"),
    [
        ("labels", {"user_id": ["u1"], "time": [day(40)]}, {}, "repeat another's id and time, such as that of 'u1'"),
        ("labels", {"user_id": ["u1"], "label": ["ant"]}, {}, "1 labelled examples have no time in the column 'time'"),
        ("labels", {"user_id": ["x"], "time": [day(1)]}, {}, "of 301 rows, there are 1 with an id that is not among"),
        (None, None, {"data.node_types.item.time": "price"}, "but plain numbers in the column 'price'"),
        (None, None, {"predict.as_of": 20240101}, "plain numbers in predict.as_of (20240101)"),
        (None, None, {"predict.as_of": "soon"}, "predict.as_of is 'soon', but must be a date"),
        (None, None, {"predict.as_of": "1999-01-01"}, "Name a later time"),
        (None, None, {"target.val_from": "2024-03-01", "target.test_from": "2024-02-01"}, "must be earlier than"),
        (None, None, {"target.time": None, "target.label": "label", "predict.as_of": "2024-02-01"}, "Set target.time"),
        (None, None, {"data.edge_types.tagged.weight": "item_id"}, "data.edge_types.tagged.weight is set, but where"),
    ],
)
def test_what_cannot_honour_time_is_refused(job, table, row, overrides, expected):
    if table:
        add_rows(job, table, **row)
    assert expected in refusal(job, overrides)


def test_labels_whose_time_is_not_found_do_not_see_the_future_unasked(job):
    write_table(job, "labels", read_table(job, "labels")[:60].rename_columns(["user_id", "as_at", "label"]))
    timeless = {f"{USER}.time": None, "target.label": "label"}
    assert "Name one in target.time" in refusal(job, timeless)
    assert not ingested(job, timeless | {"target.time": None}).timed

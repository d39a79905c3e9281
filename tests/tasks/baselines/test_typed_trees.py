"""The baselines' trees on typed graphs: their aggregates, and what never reaches them."""

import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.baselines import related, trees, typed
from halograph.tasks.baselines.aggregates import COUNTED_WINDOWS, LAST_ROWS, SUMMED_WINDOW
from halograph.tasks.baselines.choice import choose_columns
from halograph.tasks.baselines.sampling import Limits, sample
from halograph.tasks.baselines.stage import baselines, memory_needed
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.model_card import draft_card
from halograph.trainer import boosting
from halograph.trainer.objectives import objective_of
from support.tables import add_rows, change_table, day, keep_rows, read_table, write_shop

LIMITS = Limits(rows=1000, text_width=100)
BOTH = ["trees", "trees_with_neighbours"]


@pytest.fixture(autouse=True)
def few_quick_rounds(monkeypatch):
    monkeypatch.setattr(boosting, "MOST_ROUNDS", boosting.FEWEST_ROUNDS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def prepared(job_file):
    job = load_job(job_file)
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        graph = StoredGraph.open(ingest_job(job, store, pool).folder)
        return graph, objective_of(draft_card(job, graph, pool).target)


def metrics_of(job_file):
    graph, objective = prepared(job_file)
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        return baselines(load_job(job_file), graph, objective.target, store, pool).manifest["metrics"]


class Inputs:
    """Of a job's examples. `all` has every aggregate, before any is chosen."""

    def __init__(self, job_file, labels=None):
        self.graph, objective = graph, _ = prepared(job_file)
        self.keys, known = graph.keys() if graph.examples_are_nodes else graph.pair_keys(), graph.splits() == TRAIN
        table = trees._label_table(
            graph, objective, graph.labels() if labels is None else labels, np.flatnonzero(known)
        )
        training, scratch = sample(np.flatnonzero(known), self.keys, 1000), Path(tempfile.mkdtemp(dir=job_file.parent))
        self.rows = typed.TypedRows(graph, known, training, table, 1, LIMITS, scratch)

    def along(self, examples, *steps):
        """Each step is an edge type's name, and whether its messages run in reverse."""
        schema = self.graph.schema
        numbers = {(schema.edges[x.edge_type].name, x.is_reverse): at for at, x in enumerate(schema.messages)}
        return self.rows._along(0, tuple(numbers[step] for step in steps), examples)

    def all(self, examples):
        rows = self.rows
        blocks = [rows._own(examples), *(rows._along(*path, examples) for path in sorted(rows._paths))]
        if rows._at_ends:
            is_training = self.graph.splits()[examples] == TRAIN
            by_split = [rows._at_ends.rows(examples[chosen]) for chosen in (is_training, ~is_training)]
            return np.hstack([*blocks, np.vstack(by_split)[np.argsort(np.argsort(~is_training, kind="stable"))]])
        return np.hstack([*blocks, rows._history(examples)] if self.graph.timed else blocks)


def specified(rows, columns, moment, span):
    """`rows` are all of one example's related rows, at any `moment`."""
    rows = rows[rows.moment < moment].sort_values("moment")
    ages, values = moment - rows.moment, rows[columns]
    activity = [len(rows), ages.min() / span, ages.max() / span, *((ages <= x * span).sum() for x in COUNTED_WINDOWS)]
    whole = [values.mean(), values.sum(), values.min(), values.max()]
    recent = [*(values.tail(count).mean() for count in LAST_ROWS), values[ages <= SUMMED_WINDOW * span].sum()]
    return np.concatenate([activity, *whole, *recent])


def test_aggregates_are_those_of_the_rows_strictly_before_each_example(tmp_path, monkeypatch):
    monkeypatch.setattr(related, "VALUES_AT_ONCE", 500)
    job = write_shop(tmp_path, task="node_regression", timed=True, users=12, orders=150, data={"fill": "mean"})
    # No two of a table's rows share a time, so "the last three" is clear. Some share one with examples.
    change_table(
        job, "orders", ordered_at=day(25) + np.random.default_rng(0).permutation(150) * np.timedelta64(12, "h")
    )
    change_table(job, "rated", at=day(30 + np.random.default_rng(1).permutation(72)))
    change_table(job, "items", looks=None)
    change_table(job, "reviews", stars=pa.array(range(37), mask=np.arange(37) % 4 == 0))
    found = Inputs(job)
    graph, examples = found.graph, np.arange(found.graph.num_pairs)

    def frame(name, time=None):
        rows = read_table(job, name).to_pandas()
        return rows.assign(moment=rows[time].astype("datetime64[us]").astype("int64")) if time else rows

    items, reviews = frame("items"), frame("reviews")
    orders = frame("orders", "ordered_at").merge(items, how="left")
    orders["items"] = orders.item_id.notna().astype(float)
    reviews["gap"] = reviews.stars.isna().astype(float)
    by_order = reviews.groupby("order_id").gap.agg(reviews="size", gaps="mean").reset_index()
    orders = orders.merge(by_order, how="left").fillna({"reviews": 0})
    rated = frame("rated", "at").merge(items)
    rated[["app", "web"]] = pd.get_dummies(rated.channel, dtype=float)
    users = np.array(graph.end_ids()[0].take(graph.pairs().src))

    def expected(rows, columns):
        each = zip(users, graph.example_moments(), strict=True)
        return np.array([specified(rows[rows.user_id == x], columns, at, graph.schema.times.span) for x, at in each])

    def check(actual, wanted):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)

    to_orders, activity = ("order.user_id", False), 3 + len(COUNTED_WINDOWS)
    check(found.along(examples, to_orders), expected(orders, ["amount"]))
    check(found.along(examples, ("rated", True)), expected(rated, ["price", "effort", "app", "web"]))
    to_items = found.along(examples, to_orders, ("order.item_id", True))
    check(to_items, expected(orders, ["items", "price"])[:, activity:])
    to_reviews = found.along(examples, to_orders, ("review.order_id", False)).reshape(len(examples), -1, 3)
    check(to_reviews[..., ::2].reshape(len(examples), -1), expected(orders, ["reviews", "gaps"])[:, activity:])
    known = graph.splits() == TRAIN
    labels = pd.DataFrame({"user_id": users, "moment": graph.example_moments()})[known]
    labels["label"] = prepared(job)[1].label_rows(graph.labels()[known], graph)[:, 0]
    check(found.rows._history(examples), expected(labels, ["label"]))

    monkeypatch.setattr(related, "MOST_ROWS", 3)  # beyond the limit, the count is of all and the mean of the latest
    whole = expected(orders, ["amount"])
    check(found.along(examples, to_orders)[:, [0, activity]], whole[:, [0, activity + 5]])


@pytest.mark.parametrize(
    ("task", "seed"), [("node_classification", 0), slow("node_regression", 1), ("edge_classification", 2)]
)
def test_rows_at_or_after_an_examples_time_change_none_of_its_inputs(tmp_path, monkeypatch, task, seed):
    monkeypatch.setattr(related, "MOST_ROWS", 5)
    job = write_shop(
        tmp_path, task=task, timed=True, seed=seed, target={"val_from": "2024-03-21", "test_from": "2024-04-01"}
    )
    draw, before = np.random.default_rng(seed), Inputs(job)
    cut = day((55, 70, 85)[seed])

    def noisy(name, time, column):
        rows = read_table(job, name).to_pandas()
        change_table(job, name, **{column: np.where(rows[time] >= cut, draw.normal(size=len(rows)), rows[column])})

    noisy("orders", "ordered_at", "amount")
    for name in ("follows", "rated"):
        times = np.array(read_table(job, name)["at"])
        keep_rows(job, name, (times <= cut) | (draw.random(len(times)) < 0.5))
    users, items = [f"u{x}" for x in draw.integers(60, size=90)], draw.integers(30, size=90)
    when, orders = cut + draw.integers(3, size=90) * np.timedelta64(1, "D"), np.arange(1000, 1090)
    add_rows(job, "orders", order_id=orders, user_id=users, item_id=items, amount=draw.random(90), ordered_at=when)
    add_rows(job, "reviews", review_id=orders, order_id=orders, stars=draw.integers(9, size=90))
    add_rows(job, "follows", src=users, dst=users[::-1], at=when)
    add_rows(job, "rated", user_id=users, item_id=items, effort=draw.random(90), channel=["app"] * 90, at=when)
    if task == "node_classification":
        rows = read_table(job, "labels").to_pandas()
        change_table(job, "labels", label=pa.array(rows.label.mask(rows.time >= cut, "ant")))
    after = Inputs(job)

    moments, limit = before.graph.example_moments(), cut.astype("int64")
    _, old, new = np.intersect1d(before.keys, after.keys, return_indices=True)
    is_early = moments[old] <= limit
    assert is_early.sum() > 100 and (moments[old] == limit).any()
    np.testing.assert_array_equal(before.all(old[is_early]), after.all(new[is_early]))
    assert not np.array_equal(before.all(old[~is_early]), after.all(new[~is_early]), equal_nan=True)


@pytest.mark.parametrize(
    ("task", "timed"),
    [
        ("node_classification", False),
        ("node_classification", True),
        slow("edge_classification", False),
        slow("edge_classification", True),
    ],
)
def test_no_example_sees_its_own_label_or_a_held_out_one(tmp_path, task, timed):
    job = write_shop(tmp_path, task=task, timed=timed)
    before = Inputs(job)
    labels, splits = before.graph.labels(), before.graph.splits()
    examples = np.flatnonzero(splits)
    own = examples[splits[examples] == TRAIN][:1]
    held_out = Inputs(job, np.where(splits > TRAIN, labels == 0, labels))
    np.testing.assert_array_equal(before.all(examples), held_out.all(examples))
    labels[own] = labels[own] == 0
    changed = Inputs(job, labels)
    if task.startswith("edge"):  # the mean of all training labels is the same for every example, and so tells nothing
        changed.rows._at_ends._overall = before.rows._at_ends._overall
    np.testing.assert_array_equal(before.all(own), changed.all(own))
    assert not np.array_equal(before.all(examples), changed.all(examples), equal_nan=True)


@pytest.mark.parametrize(
    ("task", "timed", "metric", "least"),
    [
        slow("node_classification", False, "accuracy", 0.9),
        slow("node_regression", True, "r2", 0.9),
        ("edge_classification", True, "roc_auc", 0.9),
        slow("edge_regression", False, "r2", 0.8),
    ],
)
def test_trees_learn_every_task(tmp_path, task, timed, metric, least):
    found = metrics_of(write_shop(tmp_path, task=task, timed=timed, users=120, orders=1200))
    assert list(found) == BOTH
    alone, with_related = (found[name]["test"][metric] for name in BOTH)
    assert with_related > least and (task.startswith("edge") or with_related > alone + 0.1)


def test_a_target_without_features_learns_lists_of_classes_from_its_related_rows(tmp_path):
    job = write_shop(tmp_path, users=120, orders=1200)
    lists = [label and [label, *["dog"] * (label != "ant")] for label in read_table(job, "users")["label"].to_pylist()]
    change_table(job, "users", age=None, taste=None, label=lists)
    found = metrics_of(job)
    assert list(found) == BOTH[1:] and found["trees_with_neighbours"]["test"]["micro_f1"] > 0.9


@pytest.mark.slow
def test_a_wide_related_table_is_summarised_and_the_order_of_rows_changes_nothing(tmp_path):
    job, draw = write_shop(tmp_path, users=120, orders=1200), np.random.default_rng(0)
    wide = draw.normal(size=(1200, 200))
    wide[:, 77] = read_table(job, "orders")["amount"]
    change_table(job, "orders", amount=list(wide))
    change_table(job, "items", looks=None)
    found = metrics_of(job)
    assert found["trees_with_neighbours"]["test"]["accuracy"] > 0.9
    for name in ("users", "orders", "rated", "follows"):
        keep_rows(job, name, draw.permutation(len(read_table(job, name))))
    assert metrics_of(job) == found


@pytest.mark.slow
def test_classes_without_trees_are_told_apart_by_the_related_labels(tmp_path, monkeypatch):
    for module in (boosting, trees):
        monkeypatch.setattr(module, "MOST_CLASSES", 1)
    graph, objective = prepared(write_shop(tmp_path, timed=True))
    found = trees.evaluate(graph, objective, LIMITS, tmp_path)
    assert found["trees_with_neighbours"]["test"]["accuracy"] > 0.9 > 0.7 > found["trees"]["test"]["accuracy"]


def test_of_too_many_aggregates_the_counts_and_the_most_telling_stay():
    draw = np.random.default_rng(0)
    label, (count, noise, other) = draw.normal(size=200), draw.normal(size=(3, 200))
    first = np.column_stack([count, noise, np.where(noise > 1, np.nan, -label), np.full(200, np.nan)])
    second = np.column_stack([np.ones(200), other, label + other, label + other])
    assert [list(x) for x in choose_columns([first, second], label[:, None], 3)] == [[0, 2], [2]]
    assert [list(x) for x in choose_columns([first, second], label[:, None], 99)] == [[0, 1, 2], [1, 2]]


@pytest.mark.slow
def test_the_memory_check_covers_what_the_stage_takes(tmp_path):
    graph, objective = prepared(write_shop(tmp_path, timed=True, users=1000, orders=50_000))
    limits = Limits(rows=50_000, text_width=100)
    tracemalloc.start()
    try:
        trees.evaluate(graph, objective, limits, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < memory_needed(graph, limits)


def test_weights_relations_and_undirected_edges_serve_a_job_without_validation(tmp_path):
    edge_types = {
        "follows": {"undirected": True, "weight": "closeness"},
        "rated": {"relation": "channel", "features": []},
    }
    job = write_shop(tmp_path, data={"edge_types": edge_types}, model={"type": "gcn"})
    change_table(job, "users", split=["test"] * 15 + ["train"] * 45)
    change_table(job, "follows", closeness=np.arange(180) % 3 + 0.5)
    found = metrics_of(job)["trees_with_neighbours"]
    assert found["val"] == {} and found["test"]["accuracy"] > 0.9

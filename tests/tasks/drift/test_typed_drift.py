"""Drift in related tables, and in tables that grow."""

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.drift import DriftSettings
from halograph.storage.stages import StageStore
from halograph.tasks.drift.compare import changes
from halograph.tasks.drift.measure import measure_features, measure_scores
from halograph.tasks.ingest import ingest_job
from support.jobs import account_here, assign
from support.tables import add_rows, change_table, day, read_table, write_shop

ORDERS, NIGHT = 3000, 200


def profile(job_file, pool, overrides=None):
    with StageStore(job_file.parent / "workspace") as store:
        return measure_features(StoredGraph.open(ingest_job(load_job(job_file, overrides), store, pool).folder), pool)


def drifted(then, now):
    return {name: change.part for name, change in changes(then, now).items() if change.drift > DriftSettings().limit}


def test_columns_are_named_by_their_type(tmp_path, pool):
    job = write_shop(tmp_path)
    then = profile(job, pool)
    of_nodes = {"user.age", "user.taste", "item.price", "item.looks", "order.amount", "review.stars"}
    assert then.keys() == of_nodes | {"rated.effort", "rated.channel"}
    change_table(job, "orders", amount=read_table(job, "orders")["amount"].to_numpy() * 100)
    change_table(job, "rated", channel=["shop"] * len(read_table(job, "rated")))
    assert drifted(then, profile(job, pool)) == {"order.amount": "", "rated.channel": ""}


def test_a_plain_graph_keeps_its_names_when_it_gets_times(tmp_path, pool):
    edges = {"path": "follows.parquet", "time": "at"}
    data = {"edges": edges, "nodes": {"path": "users.parquet", "id": "user_id", "time": "joined_at"}}
    assert profile(write_shop(tmp_path, timed=True), pool, {"data": data, "target.type": None}).keys() == {
        "age",
        "taste",
    }


@pytest.mark.parametrize(
    ("amounts", "channel", "found"),
    [
        (lambda usual: usual, "app", set()),  # one channel alone is a season, and no fault
        (lambda usual: usual[usual > 1.5], "web", set()),
        (lambda usual: usual * 100, "APP", {"order.amount", "rated.channel"}),
        (lambda usual: usual * np.nan, "app", {"order.amount"}),
        (lambda usual: usual * 0, "app", {"order.amount"}),
    ],
)
def test_one_broken_night_shows_in_a_long_history_and_a_usual_one_does_not(tmp_path, pool, amounts, channel, found):
    job = write_shop(tmp_path, timed=True, users=600, orders=ORDERS)
    then, when = profile(job, pool), day([101] * NIGHT)
    values = np.resize(amounts(read_table(job, "orders")["amount"].to_numpy()), NIGHT)
    ends = {"user_id": [f"u{number}" for number in range(NIGHT)], "item_id": np.arange(NIGHT)}
    add_rows(job, "orders", order_id=ORDERS + np.arange(NIGHT), amount=values, ordered_at=when, **ends)
    add_rows(job, "rated", effort=np.linspace(-2, 2, NIGHT), channel=[channel] * NIGHT, at=when, **ends)
    assert drifted(then, profile(job, pool)) == dict.fromkeys(found, "in the newest rows")


def test_scores_as_of_one_date_are_compared_only_with_their_like(tmp_path, pool):
    job = write_shop(tmp_path, timed=True, task="node_regression", train={"epochs": 1})

    def scores(as_of):
        assignment = assign(job, 1, {"predict.as_of": as_of})
        account_here(assignment)
        return measure_scores(assignment, pool)["prediction"]

    assert {part: found.rows for part, found in scores("2024-04-11").items()} == {"as of one date": 60}
    assert {part: found.rows for part, found in scores(None).items()} == {"": 300}

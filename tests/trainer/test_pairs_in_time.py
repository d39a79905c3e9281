"""Links and edges whose examples each have a time."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.tasks.train.model_card import check_trainable
from halograph.tasks.train.recipe import settled
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.examples import examples_in, timed_link_scoring
from halograph.trainer.links.events import Timeline
from halograph.trainer.links.ranking import Budget
from support.jobs import account_here, account_of, assign
from support.tables import add_rows, change_table, day, keep_rows, read_table, write_shop, write_table
from support.typed_jobs import with_owners
from support.typed_pairs import assert_same, output_of, scored_again, write_events

EXACT = {"train.precision": "float64", "train.epochs": 1, "train.fanouts": [3, 2], "model.layers": 2}
WITH_LABELS = {"model.head": True, "model.label_inputs": True, "data.degrees": True}
KINDS = {"data.edges.relation": "kind"}


def frame(job, name):
    return read_table(job, name).to_pandas()


def disturb(job, name, column, moment, draw, spared=False, **values):
    """At or after `moment`: remove half the rows but the `spared`, change their `values`, and add new pairs."""
    rows = frame(job, name)
    is_late = (rows[column] >= moment) & ~np.asarray(spared)
    for key, value in values.items():
        rows.loc[is_late, key] = value
    first, second = rows.columns[:2]
    added = rows[rows[column] >= moment].sample(60, replace=True, random_state=draw)
    added[second] = draw.choice(rows[second], 60)
    added[first] = draw.choice(rows[first], 60)
    added.iloc[:30, rows.columns.get_loc(column)] = moment
    write_table(job, name, pd.concat([rows[~is_late | (draw.random(len(rows)) < 0.5)], added], ignore_index=True))


def assert_only_later_scores_change(before, after, is_early):
    change = np.abs(np.asarray(after) - np.asarray(before))
    assert is_early.sum() > 20 and change[is_early].max() < 1e-12
    assert (change[~is_early] > 1e-9).mean() > 0.5


@pytest.mark.parametrize("typed", [True, False])
def test_rows_at_or_after_an_edges_time_change_nothing_in_its_score(tmp_path, typed):
    draw, settings = np.random.default_rng(typed), EXACT | WITH_LABELS
    if typed:
        job, name, time, moment = write_shop(tmp_path, task="edge_regression", timed=True), "rated", "at", day(60)
        change_table(job, name, split=np.where(frame(job, name)["at"] < day(80), "train", "test"))
    else:
        job, name, time, moment = write_events(tmp_path, task="edge_regression"), "events", "time", 40
    trained, rows = assign(job, 1, settings), frame(job, name)
    account_here(trained)
    before, is_spared = output_of(trained)[0].to_pandas(), (rows[time] == moment) | (draw.random(len(rows)) < 0.2)
    # The spared rows come first, and stay there. Their labels change too.
    keep_rows(job, name, np.argsort(~is_spared.to_numpy(), kind="stable"))
    rows = frame(job, name)
    change_table(job, name, label=rows.label.mask(rows[time] >= moment, -9.0))
    disturb(job, name, time, moment, draw, np.arange(len(rows)) < is_spared.sum(), **{"effort": 1e6} if typed else {})
    if typed:
        disturb(job, "follows", "at", moment, draw)
        add_rows(job, "orders", order_id=[-1], user_id=["u5"], item_id=[2], amount=[1e6], ordered_at=[moment])
    after = scored_again(trained, job, settings)[1][: is_spared.sum()]
    is_early = (rows[time][: len(after)] <= moment).to_numpy()
    assert (rows[time][: len(after)] == moment).any() and len(before) == len(rows)
    assert_only_later_scores_change(before.prediction[is_spared], after.prediction, is_early)


def test_a_later_label_of_a_pair_leaves_its_stored_earlier_ones_known(tmp_path):
    job, settings = write_events(tmp_path, task="edge_regression"), EXACT | WITH_LABELS
    trained, rows = assign(job, 1, settings), frame(job, "events")
    account_here(trained)
    expected = output_of(trained)[0].to_pandas().prediction
    change_table(job, "events", label=rows.label.mask(rows.split == "train"))
    np.testing.assert_allclose(scored_again(trained, job, settings)[1].prediction, expected, atol=1e-9)


@pytest.mark.parametrize(("seed", "typed", "settings"), [(0, True, {}), (1, False, {}), (2, False, KINDS)])
def test_rows_at_or_after_a_links_time_change_nothing_in_its_score(tmp_path, seed, typed, settings):
    draw, settings = np.random.default_rng(seed), settings | EXACT | {"target.path": "asked.parquet"}
    if typed:
        job, name, time, moment = write_shop(tmp_path, task="link_prediction", timed=True), "rated", "at", day(60)
    else:
        job, name, time, moment = write_events(tmp_path, seed=seed), "events", "time", 50
    rows = frame(job, name)
    early = rows[rows[time] < moment].sample(200, replace=True, random_state=draw)
    asked = early.drop(columns=["split", "effort", "channel", time], errors="ignore")
    asked = asked.rename(columns={"user_id": "src", "item_id": "dst"})
    asked["time"] = np.where(np.arange(200) < 20, moment, draw.choice(rows[time], 200))
    write_table(job, "asked", asked.reset_index(drop=True))
    trained = assign(job, 1, settings | {"data.degrees": True})
    account_here(trained)
    before = output_of(trained)[0].to_pandas()
    assert before[["src", "dst", "time"]].to_numpy().tolist() == asked[["src", "dst", "time"]].to_numpy().tolist()
    disturb(job, name, time, moment, draw, **{"effort": 1e6} if typed else {"kind": 0})
    after = scored_again(trained, job, settings)[1]
    assert_only_later_scores_change(before.score, after.score, (before.time <= moment).to_numpy())


@pytest.mark.parametrize(
    "settings", [{}, KINDS, {"data.edges.undirected": True}], ids=["directed", "kinds", "both ways"]
)
def test_the_best_new_links_are_those_that_score_best_when_asked_for_at_that_time(tmp_path, settings):
    job, settings = write_events(tmp_path, nodes=70, events=200), settings | EXACT | {"predict.as_of": 30}
    trained = assign(job, 1, settings | {"predict.top_k": 5})
    account_here(trained)
    found, rows = output_of(trained)[0].to_pandas(), frame(job, "events")
    past, keys = rows[rows.time < 30], ["src", "dst", *["kind"] * ("data.edges.relation" in settings)]
    values = [np.union1d(rows.src, rows.dst), np.union1d(past.src, past.dst), [0, 1]]
    assert len(values[1]) < len(values[0])
    back = past.rename(columns={"src": "dst", "dst": "src"})
    known = pd.concat([past, back]) if "data.edges.undirected" in settings else past
    new = pd.MultiIndex.from_product(values[: len(keys)], names=keys).difference(known.set_index(keys).index)
    write_table(job, "asked", new.to_frame(index=False).query("src != dst").assign(time=30).reset_index(drop=True))
    asked = scored_again(trained, job, settings | {"target.path": "asked.parquet"})[1]
    best = asked.sort_values(["src", "score"], ascending=[True, False]).groupby("src").head(5)
    np.testing.assert_allclose(found.score, best.score, atol=1e-6)
    checked = found.merge(asked, on=["src", "dst", *["relation"] * (len(keys) - 2)])
    np.testing.assert_allclose(checked.score_x, checked.score_y, atol=1e-6)
    replies = found.merge(back, on=["src", "dst"])
    assert len(checked) == len(found) and bool(len(replies)) != ("data.edges.undirected" in settings)


@pytest.mark.slow
def test_random_links_score_at_chance_and_repeated_ones_above_both_baselines(tmp_path):
    settings = {"train.epochs": 3, "train.loss": "binary", "data.degrees": True, "train.lr": 0.03}
    random = account_here(assign(write_events(tmp_path / "random", nodes=50, events=2500, repeats=0), 1, settings))
    for metrics in (random.test, *(each["test"] for each in random.baselines.values())):
        assert metrics["average_precision"] == pytest.approx(0.5, abs=0.05) and metrics["mrr"] < 0.12
    account = account_here(assign(write_events(tmp_path / "repeated", nodes=50, events=800, repeats=0.9), 1, settings))
    for key in ("mrr", "average_precision"):
        assert account.test[key] > account.baselines["repeats"]["test"][key] > 1.5 * random.test[key]


def test_the_baselines_count_what_came_before_each_event(tmp_path):
    job = write_events(tmp_path)
    account, rows = account_here(assign(job, 1, {"train.epochs": 1})), frame(job, "events")
    ranks = {"popularity": [], "repeats": []}
    for event in rows[rows.split == "test"].itertuples():
        past, now = rows[rows.time < event.time], rows[(rows.time == event.time) & (rows.src == event.src)]
        wrong = np.setdiff1d(np.union1d(past.src, past.dst), [event.src, *now.dst])
        scores = {"popularity": np.bincount(past.dst, minlength=40)}
        scores["repeats"] = np.isin(np.arange(40), past.dst[past.src == event.src])
        for name, score in scores.items():
            ranks[name].append(
                1 + (score[wrong] > score[event.dst]).sum() + (score[wrong] == score[event.dst]).sum() / 2
            )
    for name, found in ranks.items():
        assert account.baselines[name]["test"]["mrr"] == pytest.approx(np.mean(1 / np.array(found)))
    assert account.ranking["test"]["candidates"] == 39 and account.ranking["in_time"]


@pytest.mark.parametrize(("name", "destination"), [("rated", "item"), ("follows", "user")])
def test_negatives_are_of_the_destinations_type_and_exist_by_then(tmp_path, name, destination):
    job = write_shop(tmp_path, task="link_prediction", timed=True, orders=40, target={"type": name})
    keep_rows(job, "tagged", [0])
    assignment = assign(job, 1, {"train.batch_size": 1000, "train.negatives": 6})
    part = Part(assignment, Transport(torch.device("cpu"), Events()))
    batch = examples_in(part.stored).schedule(part, assignment.train, whole=False).batch(0)
    sources, destinations = part.stored.end_ids()
    if destination == "user":
        since = frame(job, "users").set_index("user_id").joined_at
    else:
        orders = frame(job, "orders").rename(columns={"ordered_at": "at"})
        since = pd.concat([frame(job, "rated"), orders]).groupby("item_id")["at"].min()
        since[0] = day(-1)  # its tag has no time
    events = {tuple(row) for row in frame(job, name).iloc[:, [0, 1, -1]].to_numpy()}
    is_used, drawn = ~np.isin(np.arange(batch.answers[:, 1:].size), batch.left_out).reshape(-1, 6), set()
    for source, answers, used in zip(batch.sources, batch.answers, is_used, strict=True):
        assert (batch.moments[answers] == batch.moments[source]).all()
        at = pd.Timestamp(int(batch.moments[source]), unit="us")
        asks = sources.take(part.nodes[batch.seeds[[source]]])[0].as_py()
        true, *wrong = destinations.take(part.nodes[batch.seeds[answers[np.append(True, used)]]]).to_pylist()
        assert (asks, true, at) in events and len(set(wrong)) == len(wrong) and (since[[true, *wrong]] < at).all()
        assert not any((asks, each, at) in events or each == asks for each in wrong)
        drawn |= set(wrong)
    assert len(drawn) > 0.9 * len(since) and 0.8 < is_used.mean() < 1


@pytest.mark.parametrize("for_each", [False, True])
def test_given_negatives_are_scored_as_of_each_event(tmp_path, for_each):
    job = write_events(tmp_path)
    rows = frame(job, "events")
    held_out = rows[rows.split != "train"][["src", "dst"]].drop_duplicates()
    own = pd.concat(held_out.add_prefix("pos_").assign(src=held_out.src, dst=dst) for dst in (1, 2, 3))
    write_table(job, "wrong", own.reset_index(drop=True) if for_each else {"src": [4, 5, 6], "dst": [1, 2, 3]})
    account = account_here(assign(job, 1, {"train.epochs": 1, "target.negatives": "wrong.parquet"}))
    ranks = []
    for event in rows[rows.split == "test"].itertuples():
        counts = np.bincount(rows.dst[rows.time < event.time], minlength=40)
        ranks.append(1 + (counts[1:4] > counts[event.dst]).sum() + (counts[1:4] == counts[event.dst]).sum() / 2)
    assert account.baselines["popularity"]["test"]["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert account.ranking["against"] == "given negatives" and account.ranking["test"]["candidates"] == 4


@pytest.mark.parametrize("task", ["link_prediction", "edge_regression"])
def test_a_stored_model_gives_its_own_scores_again_and_as_champion(tmp_path, monkeypatch, task):
    monkeypatch.setattr(timed_link_scoring, "FULL", Budget(0, 30))
    job = write_events(tmp_path, task=task)
    settings = EXACT | (WITH_LABELS if task == "edge_regression" else {})
    trained = assign(job, 1, settings)
    expected = account_here(trained)
    account, rows = scored_again(trained, job, settings)
    assert account.test == pytest.approx(expected.test, rel=1e-9)
    pd.testing.assert_frame_equal(rows, output_of(trained)[0].to_pandas())
    challenger = assign(job, 1, {"train.epochs": 1, "train.seed": 1, "train.fanouts": [5], "model.hidden": 4})
    rescored = account_here(replace(challenger, champion=trained.model))
    assert rescored.champion_val == pytest.approx(expected.val, rel=1e-9)
    assert task != "link_prediction" or rescored.ranking["val"]["ranked_queries"] == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings"), [("link_prediction", {"model.link_head": "mlp"}), ("edge_classification", WITH_LABELS)]
)
def test_any_workers_give_one_result_though_some_have_no_example(tmp_path, task, settings):
    job = write_shop(tmp_path, task=task, timed=True)
    settings = settings | EXACT | {"predict.embeddings": True, "train.epochs": 2}
    alone = assign(job, 1, settings)
    expected, wanted = account_here(alone), output_of(alone)
    for workers in (2, 3):
        assignment = with_owners(job, workers, settings, never={"item": 0, "user": workers - 1})
        assert_same(account_of(assignment, workers), output_of(assignment), expected, wanted)


def test_a_timeline_counts_strictly_earlier_moments():
    draw = np.random.default_rng(0)
    (things, moments), (asked, at) = draw.integers(1, 9, (2, 60)), draw.integers(10, size=(2, 200))
    timeline = Timeline(things, moments.astype(float))
    counts, last = timeline.before(asked, at.astype(float))
    is_same = things == asked[:, None]
    earlier = is_same & (moments < at[:, None])
    assert (counts == earlier.sum(1)).all() and (last == np.where(earlier, moments, -np.inf).max(1)).all()
    assert (timeline.happens_at(asked, at.astype(float)) == (is_same & (moments == at[:, None])).any(1)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.negatives_by": "popularity"}, "train.negatives_by"),
        ({"train.loss": "listwise"}, "an event has one answer"),
        ({"train.mask_batch": False}, "never sees its own message"),
        ({"train.delay": 3}, "train.delay"),
        ({}, "No training link leads to a node that existed before it"),
    ],
)
def test_what_links_in_time_cannot_honour_is_refused(tmp_path, settings, message):
    job = write_events(tmp_path)
    change_table(job, "events", dst=np.arange(400) + 40)
    with pytest.raises(InputError, match=message):
        check_trainable(load_job(job, settings), StoredGraph.open(assign(job, 1).graph))


@pytest.mark.parametrize(
    ("task", "key"), [("link_prediction", "train.loss"), ("edge_regression", "model.label_inputs")]
)
def test_what_auto_chooses_in_time_trains(tmp_path, task, key):
    job = (
        write_shop(tmp_path, task=task, timed=True) if task == "link_prediction" else write_events(tmp_path, task=task)
    )
    auto = {"model": {"type": "auto"}, "train": {"epochs": 1}}
    chosen = settled(load_job(job, auto), StoredGraph.open(assign(job, 1).graph))[1]
    assert chosen[key] and len(chosen["train.fanouts"]) == chosen["model.layers"] == 2
    assert account_here(assign(job, 1, {"train.epochs": 1} | chosen)).test


def test_edges_of_a_table_of_their_own_are_scored_as_of_its_times(tmp_path):
    job = write_events(tmp_path, task="edge_regression")
    rows = frame(job, "events")
    expected = account_here(assign(job, 1, EXACT))
    write_table(job, "asked", rows[::-1].reset_index(drop=True))
    change_table(job, "events", label=None, split=None)
    assignment = assign(job, 1, EXACT | {"target.path": "asked.parquet", "train.batch_size": 1000})
    assert account_here(assignment).baselines["ends"]["test"] == pytest.approx(expected.baselines["ends"]["test"])
    found = output_of(assignment)[0].to_pandas()
    assert found[["src", "dst", "time"]].equals(frame(job, "asked")[["src", "dst", "time"]])

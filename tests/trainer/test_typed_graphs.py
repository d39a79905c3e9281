"""Node tasks on typed graphs, with and without times, through the stages and the ranks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.tasks.train.typed_card import message_warnings
from support.jobs import account_here, account_of, assign, losses, write_job
from support.tables import add_rows, change_table, day, keep_rows, read_table, write_shop
from support.typed_jobs import predictions_of, scored_by, with_owners

EXACT = {"train.precision": "float64", "train.epochs": 3}
AROUND = {f"model.{key}": True for key in ("projection", "residual", "layer_norm", "head", "label_inputs")}
IN_TIME = {
    "sage with degrees and labels": AROUND | {"data.degrees": True, "data.normalize": "piecewise"},
    "attention over uniform draws": {"model.type": "gat", "model.heads": 2, "train.neighbours": "uniform"},
    "gcn": {"model.type": "gcn", "data.edge_types.rated.features": []},
}


@pytest.mark.parametrize(
    ("timed", "settings"), [(False, {}), (False, {"model.type": "gat", "train.mode": "sampled"}), (True, {})]
)
def test_a_users_group_is_learned_from_the_other_tables(tmp_path, timed, settings):
    job = write_shop(tmp_path, timed=timed, users=150, orders=1500)
    change_table(job, "users", taste=None)
    account = account_here(assign(job, 1, settings | {"train.epochs": 6 if timed else 40, "model.dropout": 0.1}))
    assert account.test["accuracy"] > 0.85 > 0.5 > account.baselines["constant"]["test"]["accuracy"]


def test_predictions_have_the_target_types_own_ids_alone(tmp_path):
    job = write_shop(tmp_path, target={"type": "item"})
    change_table(job, "items", label=np.arange(30) % 3)
    assignment = assign(job, 1, {"train.epochs": 1})
    account_here(assignment)
    assert predictions_of(assignment)["id"].equals(read_table(job, "items")["item_id"])


def test_predictions_in_time_follow_the_target_table_or_else_the_date_asked_for(tmp_path):
    job = write_shop(tmp_path, timed=True)
    keep_rows(job, "labels", np.random.default_rng(0).permutation(300))
    trained = assign(job, 1, {"train.epochs": 1, "predict.embeddings": True})
    account_here(trained)
    labels, rows = read_table(job, "labels"), predictions_of(trained)
    assert rows.column_names[:2] == ["id", "time"] and len(rows["embedding"][0]) == 8
    assert rows["id"].to_pylist() == labels["user_id"].to_pylist() and rows["time"].equals(labels["time"])

    nightly = scored_by(trained, job, {"predict.as_of": str(day(70))[:10]}).to_pandas().set_index("id")
    earlier = rows.to_pandas().query("time == @nightly.time.iloc[0]").set_index("id").loc[nightly.index]
    assert len(nightly) == 60
    np.testing.assert_allclose(np.stack(nightly.probabilities), np.stack(earlier.probabilities), atol=1e-6)

    users = read_table(job, "users").to_pandas()
    young = scored_by(trained, job, {"predict.as_of": str(day(10))[:10]})
    assert set(users.user_id[users.joined_at < day(10)]) <= set(young["id"].to_pylist())
    assert not set(users.user_id[users.joined_at > day(10)]) & set(young["id"].to_pylist())


def disturb_from(job, moment, draw):
    """Remove, change and add rows of every table with times, all at or after `moment`. Some are exactly at it."""

    def later(count):
        return moment + draw.integers(3, size=count) * np.timedelta64(1, "D")

    def users(count):
        return [f"u{number}" for number in draw.integers(60, size=count)]

    def is_late(name, column):
        return read_table(job, name)[column].to_numpy() >= moment

    late_orders = read_table(job, "orders")["order_id"].to_numpy()[is_late("orders", "ordered_at")]
    gone = draw.choice(late_orders, len(late_orders) // 2, replace=False)
    keep_rows(job, "orders", ~np.isin(read_table(job, "orders")["order_id"], gone))
    keep_rows(job, "reviews", ~np.isin(read_table(job, "reviews")["order_id"], gone))
    for name, time in (("follows", "at"), ("rated", "at"), ("labels", "time")):
        is_asked = name == "labels" and read_table(job, name)[time].to_numpy() == moment
        keep_rows(job, name, ~is_late(name, time) | is_asked | (draw.random(len(read_table(job, name))) < 0.5))

    def change(name, column, late, value):
        change_table(job, name, **{column: np.where(late, value, read_table(job, name)[column].to_numpy())})

    change("orders", "amount", is_late("orders", "ordered_at"), 1e6)
    change("rated", "channel", is_late("rated", "at"), "a new channel")
    change("reviews", "stars", np.isin(read_table(job, "reviews")["order_id"], late_orders), -50)
    change("labels", "label", is_late("labels", "time"), "bee")

    ids = -1 - np.arange(50)  # they sort first, so every node's number moves
    add_rows(job, "users", user_id=["a newcomer"], age=[99.0], taste=[[9.0] * 3], joined_at=[moment])
    add_rows(job, "orders", order_id=ids, user_id=users(50), item_id=-ids % 30, amount=ids, ordered_at=later(50))
    add_rows(job, "reviews", review_id=ids, order_id=ids, stars=ids)
    add_rows(job, "follows", src=["a newcomer"] * 50, dst=users(50), at=later(50))
    add_rows(job, "rated", user_id=users(50), item_id=-ids % 30, effort=ids, channel=["app"] * 50, at=later(50))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(IN_TIME)))
def test_rows_at_or_after_an_examples_time_change_nothing_in_its_score(tmp_path, seed, name):
    draw, settings = np.random.default_rng(seed), IN_TIME[name] | {"train.fanouts": [3, 2]} | EXACT
    job, moment = write_shop(tmp_path, timed=True, seed=seed), day(draw.choice([55, 70]))
    change_table(job, "labels", split=np.repeat(["train", "train", "train", "val", "test"], 60))
    trained = assign(job, 1, settings)
    account_here(trained)
    before = scored_by(trained, job, settings).to_pandas().set_index(["time", "id"]).probabilities
    disturb_from(job, moment, draw)
    after = scored_by(trained, job, settings).to_pandas().set_index(["time", "id"]).probabilities

    is_early = after.index.get_level_values("time") <= moment
    change = np.abs(np.stack(after) - np.stack(before.loc[after.index])).max(axis=1)
    assert is_early.sum() >= 120 and change[is_early].max() < 1e-12
    assert (change[~is_early] > 1e-9).mean() > 0.9


def test_a_row_just_before_an_examples_time_does_change_its_score(tmp_path):
    job = write_shop(tmp_path, timed=True)
    trained = assign(job, 1, EXACT)
    account_here(trained)
    before = scored_by(trained, job, EXACT).to_pandas()
    add_rows(job, "orders", order_id=[-1], user_id=["u5"], amount=[7.0], ordered_at=[day(55) - np.timedelta64(1, "us")])
    after = scored_by(trained, job, EXACT).to_pandas()
    changed = before[np.abs(np.stack(after.probabilities) - np.stack(before.probabilities)).max(axis=1) > 1e-9]
    assert ((changed.id == "u5") & (changed.time == day(55))).any() and changed.time.min() == day(55)


def test_rows_after_the_training_period_change_neither_the_transforms_nor_the_training(tmp_path):
    job, settings = write_shop(tmp_path, timed=True), IN_TIME["sage with degrees and labels"] | EXACT
    change_table(job, "labels", split=np.repeat(["train", "train", "val", "val", "test"], 60))
    first = assign(job, 1, settings)
    disturb_from(job, day(56), np.random.default_rng(0))
    second = assign(job, 1, settings)
    assert first.card().types == second.card().types
    np.testing.assert_allclose(losses(account_here(second)), losses(account_here(first)), rtol=1e-9)


def test_an_order_at_its_own_time_sees_its_user_but_no_later_order(tmp_path):
    job = write_shop(tmp_path, timed=True, users=150, orders=1500)
    orders = read_table(job, "orders").to_pandas()
    group = orders.user_id.str[1:].astype("Int64") % 3
    change_table(job, "orders", label=pa.array(group), amount=np.zeros(1500), item_id=pa.nulls(1500, pa.int64()))
    change_table(job, "users", taste=list(np.eye(3, dtype="f4")[np.arange(150) % 3]))
    assignment = assign(job, 1, {"target": {"type": "order"}, "train.epochs": 3, "model.dropout": 0})
    assert account_here(assignment).test["accuracy"] > 0.95
    assert StoredGraph.open(assignment.graph).timed and len(predictions_of(assignment)) == 1500


@pytest.mark.parametrize(
    ("timed", "settings"),
    [
        (False, AROUND | {"data.degrees": True}),
        (False, {"model.type": "gat", "train.mode": "sampled", "train.fanouts": [3, 2]}),
        (True, IN_TIME["sage with degrees and labels"] | {"train.fanouts": [3, 2]}),
    ],
    ids=["full", "sampled", "in time"],
)
def test_any_workers_give_one_result_though_some_lack_a_type_or_all_examples(tmp_path, timed, settings):
    job, settings = write_shop(tmp_path, timed=timed), settings | EXACT
    alone = assign(job, 1, settings)
    expected = account_here(alone)
    for workers in (2, 3):
        # The first worker has no item and no tag, and the last no user, and so no example and no `follows`.
        assignment = with_owners(job, workers, settings, never={"item": 0, "tag": 0, "user": workers - 1})
        graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
        assert len(set(graph.schema.types_of(parts.nodes()[: parts.bounds[1]]))) == len(graph.schema.nodes) - 2
        account = account_of(assignment, workers)
        np.testing.assert_allclose(losses(account), losses(expected), rtol=1e-9)
        assert account.test == pytest.approx(expected.test, rel=1e-9)
        found, wanted = (np.stack(predictions_of(x)["probabilities"].to_numpy()) for x in (assignment, alone))
        np.testing.assert_allclose(found, wanted, atol=1e-7)


def test_full_mode_on_two_workers_gives_the_embeddings_and_scores_of_inference_over_every_type(tmp_path):
    job, settings = write_shop(tmp_path), AROUND | EXACT | {"predict.embeddings": True}
    trained = with_owners(job, 2, settings, never={"item": 0})
    account_of(trained, 2)
    found, wanted = predictions_of(trained), scored_by(trained, job, settings)
    assert found["id"].equals(wanted["id"]) and len(found) == 60
    for name in ("probabilities", "embedding"):
        np.testing.assert_allclose(found[name].to_pylist(), wanted[name].to_pylist(), atol=1e-7)


@pytest.mark.parametrize("mode", ["full", "sampled"])
def test_a_plain_graph_given_as_one_type_gives_the_plain_result(tmp_path, mode):
    job = write_job(tmp_path, model={"type": "sage"}, train={"mode": mode, "epochs": 3})
    plain = assign(job, 1, {"data.edges.undirected": True})
    edges = {"path": "edges.parquet", "src_type": "thing", "dst_type": "thing"}
    typed = assign(job, 1, {"data": {"node_types": {"thing": {"path": "nodes.parquet"}}, "edge_types": {"e": edges}}})
    assert losses(account_here(typed)) == losses(account_here(plain))
    assert predictions_of(typed).equals(predictions_of(plain))


def test_the_relations_of_a_plain_graph_get_weights_of_their_own(tmp_path):
    """A node's class is the relation of its one edge, and nothing else tells."""
    job, kinds = write_job(tmp_path), np.random.default_rng(0).integers(3, size=240)
    ids = [f"n{number}" for number in range(240)]
    pq.write_table(pa.table({"src": ["n0"] * 240, "dst": ids, "kind": kinds}), tmp_path / "edges.parquet")
    pq.write_table(pa.table({"id": ids, "features": np.ones(240), "label": kinds}), tmp_path / "nodes.parquet")
    settings = {"model.type": "sage", "data.edges.relation": "kind", "model.dropout": 0, "train.epochs": 40}
    assert account_here(assign(job, 1, settings)).test["accuracy"] == 1


def test_a_users_own_class_sees_the_types_by_name(tmp_path, monkeypatch):
    (tmp_path / "by_type.py").write_text(OWN_CLASS)
    monkeypatch.syspath_prepend(tmp_path)
    job = write_shop(tmp_path)
    account_here(assign(job, 1, {"model.type": "by_type:Spy", "model.layers": 1, "train.epochs": 1}))
    from by_type import SEEN

    assert {("order", "order.user_id", "user"), ("tag", "tagged (reverse)", "item")} <= SEEN
    assert {each for each in SEEN if each[1] == "follows"} == {("user", "follows", "user")}


OWN_CLASS = """
import torch
from halograph.kernels.functional import edge_list

SEEN = set()

class Layer(torch.nn.Linear):
    def forward(self, x, graph):
        sources, destinations = graph.node_types[edge_list(graph, "given")[0]].tolist()
        for source, edge, destination in zip(sources, graph.edge_types.tolist(), destinations):
            SEEN.add((self.types.nodes[source], self.types.edges[edge], self.types.nodes[destination]))
        return super().forward(x[1])

class Spy(torch.nn.Module):
    def __init__(self, in_features, classes, settings, types):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(in_features, classes)])
        self.layers[0].types = types
"""


@pytest.mark.parametrize(
    ("timed", "settings", "message"),
    [
        (True, {"train.mode": "full"}, "each would see rows from after its time"),
        (True, {"cache.embedding_max_age": 2}, "may have seen an example's future"),
        (False, {"train.neighbours": "uniform"}, "the examples have no times"),
        (False, {"model.type": "gcn"}, "data.edge_types.rated.features is set, but gcn would ignore it"),
        (False, {"model.type": "gin", "data.degrees": True, "data.edge_types.rated.features": []}, "take degrees"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, timed, settings, message):
    with pytest.raises(InputError, match=message):
        assign(write_shop(tmp_path, timed=timed), 1, settings)


def test_a_warm_start_begins_at_the_earlier_scores_though_a_table_has_gained_a_column(tmp_path):
    job = write_shop(tmp_path, timed=True)
    earlier = assign(job, 1, EXACT)
    expected = account_here(earlier)
    change_table(job, "orders", discount=np.random.default_rng(0).random(400))
    later = assign(job, 1, EXACT | {"train.epochs": 1, "train.lr": 1e-12}, warm=earlier.card())
    assert sum(later.card().inputs.type_widths) == sum(earlier.card().inputs.type_widths) + 1
    account = account_here(replace(later, warm_start=earlier.model, champion=earlier.model))
    assert account.val == pytest.approx(expected.val, rel=1e-6)
    assert account.champion_val == pytest.approx(expected.val, rel=1e-9)


def test_edges_that_begin_after_the_training_period_add_no_noise(tmp_path):
    job, settings = write_shop(tmp_path, timed=True), EXACT | {"data.degrees": True}
    change_table(job, "follows", at=day(np.full(180, 90)))
    trained = assign(job, 1, settings)
    account_here(trained)
    [warning] = message_warnings(trained.card(), StoredGraph.open(trained.graph))
    assert "passes over the edges 'follows'" in warning
    keep_rows(job, "follows", [0])
    with_all, with_one = predictions_of(trained), scored_by(trained, job, settings)
    np.testing.assert_allclose(*(np.stack(x["probabilities"].to_numpy()) for x in (with_all, with_one)), atol=1e-12)

"""`halograph init` on related tables."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import yaml

from halograph.flows.config.first_job import write_job
from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.ingest.survey.proposal import Choices
from halograph.tasks.ingest.survey.related import key_columns
from support.cli import halograph
from support.jobs import account_here, assign

USERS, ITEMS, ORDERS = 150, 60, 900
KEYS = {
    "orders.user_id": "users",
    "orders.item_id": "items",
    "reviews.order_id": "orders",
    "follows.src": "users",
    "follows.dst": "users",
}


def days(numbers):
    return np.datetime64("2023-01-01", "us") + np.asarray(numbers) * np.timedelta64(1, "D")


def shop(seed=0):
    """All ids count from 1, so that every small number is found among them."""
    draw = np.random.default_rng(seed)

    def some(count, rows):
        return draw.integers(1, count + 1, rows)

    users = {"user_id": np.arange(1, USERS + 1), "age": 17 + some(60, USERS), "joined": days(some(99, USERS))}
    orders = {"order_id": np.arange(1, ORDERS + 1), "user_id": some(USERS, ORDERS), "item_id": some(ITEMS, ORDERS)}
    orders |= {"pieces": some(5, ORDERS), "placed": days(100 + np.sort(some(200, ORDERS)))}
    churn = {"user_id": np.tile(users["user_id"], 5), "asked": days([200, 220, 240, 260, 280]).repeat(USERS)}
    tables = {
        "users": users,
        "items": {"item_id": np.arange(1, ITEMS + 1), "price": draw.random(ITEMS)},
        "orders": orders,
        "reviews": {"order_id": some(ORDERS, 700), "stars": some(5, 700)},
        "follows": {"src": some(USERS, 500), "dst": some(USERS, 500)},
        "churn": churn | {"label": some(2, 5 * USERS)},
    }
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


class Written:
    def __init__(self, folder, tables, suffix="parquet", **choices):
        for name, table in tables.items():
            path = folder / "shop" / f"{name}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            (table.to_csv if suffix == "csv" else table.to_parquet)(path, index=False)
        self.path = folder / "job.yaml"
        self.path.unlink(missing_ok=True)
        self.text = write_job([str(folder / "shop")], self.path, Choices(**choices)).read_text()
        self.job = yaml.safe_load(self.text)
        self.nodes, self.edges = (self.job["data"].get(key, {}) for key in ("node_types", "edge_types"))

    @property
    def keys(self):
        found = {f"{x}.{key}": to for x, each in self.nodes.items() for key, to in each.get("references", {}).items()}
        return found | {f"{x}.{e[end]}": e[f"{end}_type"] for x, e in self.edges.items() for end in ("src", "dst")}

    def ingested(self):
        with StageStore(self.path.parent / "work") as store, ThreadPoolExecutor(1) as pool:
            return StoredGraph.open(ingest_job(load_job(self.path), store, pool).folder)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_shop_gets_a_job_that_ingests(tmp_path, suffix):
    tables = shop()
    tables["orders"]["item_id"] = tables["orders"]["item_id"].mask(np.arange(ORDERS) % 9 == 0)  # now floats
    tables["orders"].loc[:2, "user_id"] = 9999
    tables["items"]["page"] = [f"http://localhost/shelf/{at % 3}" for at in range(ITEMS)]
    tables["reviews"]["grade"] = ["1", "2", "3", "spam"] * 175
    written = Written(tmp_path, tables | {"rates": pd.DataFrame({"rate": [0.5, 0.7]})}, suffix)
    assert written.keys == KEYS and list(written.edges) == ["follows"]
    assert {name: (each["id"], each.get("time")) for name, each in written.nodes.items()} == {
        "users": ("user_id", "joined"),
        "items": ("item_id", None),
        "orders": ("order_id", "placed"),
        "reviews": (None, "order_id"),
    }
    assert (written.nodes["items"]["features"], written.nodes["reviews"]["categories"]) == (["price"], ["grade"])
    assert [written.job["target"][key] for key in ("type", "id", "time")] == ["users", "user_id", "asked"]
    for remark in (f"Left out: rates.{suffix} (no key", "'page'", "3 rows name an unknown", "100 are empty", "no time"):
        assert remark in written.text
    graph = written.ingested()
    assert graph.timed and (graph.num_nodes, graph.num_labelled) == (USERS + ITEMS + ORDERS + 700, 5 * USERS)


@pytest.mark.parametrize("seed", range(4))
def test_the_values_alone_show_the_keys(tmp_path, seed):
    tables, renamed = shop(seed), {}
    for name, table in tables.items():
        new = {column: f"{name[0]}{at}" for at, column in enumerate(table) if column != "label"}
        renamed |= {f"{name}.{old}": f"{name}.{column}" for old, column in new.items()}
        tables[name] = table.rename(columns=new)
    written = Written(tmp_path, tables)
    assert written.keys == {renamed[key]: to for key, to in KEYS.items()}
    assert (written.job["target"]["type"], written.nodes["orders"]["features"]) == ("users", ["o3"])


def test_the_values_overrule_misleading_names(tmp_path):
    tables = shop()
    tables["orders"] = tables["orders"].rename(columns={"user_id": "item_id", "item_id": "user_id"})
    keys = Written(tmp_path, tables).keys
    assert (keys["orders.item_id"], keys["orders.user_id"]) == ("users", "items")


def test_amounts_and_own_ids_that_fit_by_chance_are_no_keys(tmp_path):
    tables, draw = shop(), np.random.default_rng(1)
    tables["orders"] = tables["orders"].assign(quantity=draw.integers(1, ITEMS + 1, ORDERS), coupon_id=[1, 2, 3] * 300)
    tables["reviews"]["words"] = draw.integers(1, ITEMS + 3, 700)
    tables["shops"] = pd.DataFrame({"id": np.arange(1, ITEMS + 1), "owner_user": draw.integers(1, 9, ITEMS)})
    written = Written(tmp_path, tables)
    assert written.keys == KEYS | {"shops.owner_user": "users"}
    assert "as keys to no table: 'coupon_id'" in written.text


@pytest.mark.parametrize("spell", [lambda ids: ids**2 * 7 + 10**6, lambda ids: "k" + ids.astype(str)])
def test_a_few_scattered_or_written_ids_prove_a_key(tmp_path, spell):
    tables = shop()
    tables["items"]["item_id"] = spell(tables["items"]["item_id"])
    tables["orders"]["what"] = spell(tables["orders"].pop("item_id") % 9 + 1)
    assert Written(tmp_path, tables).keys["orders.what"] == "items"


def test_a_table_may_refer_to_itself_or_extend_another(tmp_path):
    tables, earlier = shop(), (np.arange(USERS) * np.random.default_rng(0).random(USERS) * 0.9).round()
    tables["users"]["via"] = np.where(earlier > 0, earlier, np.nan)
    tables["items"]["parent_id"] = [None] * 3 + [1, 2, 3] * 19
    tables["profiles"] = pd.DataFrame({"user_id": np.arange(1, USERS + 1), "height": np.linspace(1.5, 2, USERS)})
    written = Written(tmp_path, tables)
    assert written.keys == KEYS | {"users.via": "users", "items.parent_id": "items", "profiles.user_id": "users"}
    assert written.ingested().num_labelled == 5 * USERS


def test_births_and_plans_are_features_and_later_dates_are_left_out(tmp_path):
    tables = shop()
    tables["users"] = (
        tables["users"].assign(d=days(-365 * tables["users"]["age"]), last_seen=days(290)).drop(columns="joined")
    )
    tables["items"]["until"] = days(40_000 + np.arange(ITEMS))
    tables["orders"].insert(1, "sent", tables["orders"]["placed"] + pd.to_timedelta(np.arange(ORDERS) % 7, "D"))
    tables["orders"]["due"] = tables["orders"]["placed"] + pd.Timedelta(days=30)
    written = Written(tmp_path, tables)
    found = [(written.nodes[name].get("time"), written.nodes[name]["dates"]) for name in ("users", "items", "orders")]
    assert found == [(None, ["d"]), (None, ["until"]), ("placed", ["due"])]
    assert "which leaks: 'sent'" in written.text and "which leaks: 'last_seen'" in written.text


def test_of_several_targets_none_is_chosen_and_none_becomes_a_feature(tmp_path):
    tables = shop()
    churn = tables.pop("churn").rename(columns={"asked": "time"})
    tables |= {"tasks/left": churn, "tasks/spent": churn.assign(label=np.linspace(0, 9, len(churn)))}
    written = Written(tmp_path, tables)
    assert "target" not in written.job and written.keys == KEYS
    assert "# target: {path: shop/tasks/spent.parquet, type: users}  # with task: node_regression" in written.text
    written.path.write_text(written.text.replace("# target: {path: shop/tasks/left", "target: {path: shop/tasks/left"))
    assert written.ingested().classes == (1, 2)
    chosen = Written(tmp_path, {}, target="tasks/spent.parquet").job
    assert (chosen["task"], chosen["target"]["type"], chosen["name"]) == ("node_regression", "users", "spent")


def test_a_column_can_be_the_label_and_its_twin_is_left_out(tmp_path):
    tables = shop()
    tables["orders"] = tables["orders"].assign(bulk=tables["orders"]["pieces"] > 3, rest=np.linspace(0, 1, ORDERS))
    written = Written(tmp_path, tables, label="bulk")
    assert (written.job["target"], written.nodes["orders"]["features"]) == ({"type": "orders"}, ["rest"])
    assert "label away: 'pieces'" in written.text and "churn.parquet (labels" in written.text
    assert written.ingested().num_labelled == ORDERS


@pytest.mark.parametrize(
    ("choices", "task"),
    [
        ({"task": "link_prediction", "target": "orders"}, "link_prediction"),
        ({"task": "edge_regression", "label": "pieces"}, "edge_regression"),
        ({"target": "follows"}, "link_prediction"),
    ],
)
def test_a_table_with_two_keys_can_be_learned_as_edges(tmp_path, choices, task):
    tables = {name: table for name, table in shop().items() if name != "reviews"}
    if choices.get("target") == "follows":
        tables["follows"]["at"] = days(100 + np.arange(500) % 200)
    written = Written(tmp_path, tables, **choices)
    assert written.job["task"] == task and written.job["target"]["type"] == choices.get("target", "orders")
    assert written.ingested().timed


def test_a_table_in_several_files_is_one_type(tmp_path):
    tables = shop()
    orders, follows = tables.pop("orders"), tables.pop("follows")
    tables |= {"orders_2023": orders[:400], "orders_2024": orders[400:]}
    tables |= {"follows/monday": follows[:250], "follows/tuesday": follows[250:]}
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/broken.parquet").write_bytes(b"PAR1 cut short")
    written = Written(tmp_path, tables)
    assert written.keys == KEYS and written.nodes["orders"]["path"] == "shop/orders_[0-9]*.parquet"
    assert "Left out: broken.parquet, as it cannot be read" in written.text


def test_long_tables_are_read_in_part_and_no_key_is_called_dangling_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(key_columns, "_ID_ROWS", 200)
    tables = shop()
    orders = tables.pop("orders")
    (tmp_path / "shop").mkdir()
    orders.to_parquet(tmp_path / "shop/orders.parquet", row_group_size=100)
    written = Written(tmp_path, tables)
    assert written.keys == KEYS and "in the rows read" in written.text and "dangling" not in written.job["data"]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"target": "user"}, "neither a file nor one of the tables: 'churn', 'follows'"),
        ({"label": "colour"}, "'colour', which is no column of"),
        ({"target": "users"}, "unclear which column .* holds the labels"),
        ({"target": "reviews", "task": "link_prediction"}, "a table with two keys.*its keys are 'order_id'"),
        ({"target": "follows", "task": "link_prediction", "label": "src"}, "links have no labels"),
    ],
)
def test_options_are_checked_against_the_tables(tmp_path, choices, message):
    with pytest.raises(InputError, match=message):
        Written(tmp_path, shop(), **choices)
    assert not (tmp_path / "job.yaml").exists()


def test_three_tables_are_typed_only_if_a_plain_job_cannot_read_them(tmp_path):
    tables = shop()
    users = tables["users"].assign(parent_id=[None, *[1] * (USERS - 1)])
    labels = tables["churn"][:USERS].drop(columns="asked")
    hubs = pd.DataFrame({"fan": tables["follows"]["src"], "idol": tables["follows"]["dst"] % 9 + 1})
    assert (
        Written(tmp_path / "plain", {"users": users, "edges": hubs, "labels": labels}).job["data"]["edges"]["dst"]
        == "idol"
    )
    tables = {"users": users, "orders": tables["orders"].drop(columns="item_id"), "churn": tables["churn"]}
    assert list(Written(tmp_path / "typed", tables).nodes) == ["orders", "users"]


def test_nodes_with_edges_in_split_files_are_not_taken_for_types(tmp_path):
    tables = shop()
    splits = dict.fromkeys(("train", "val", "test"), tables["follows"])
    with pytest.raises(InputError, match="give them a column `split`"):
        Written(tmp_path, {"users": tables["users"], **splits}, task="link_prediction")


@pytest.mark.slow
def test_published_races_train_once_the_target_is_named(tmp_path, real_data):
    halograph("init", real_data / "tables/rel-f1", "--target", "tasks/driver-top3.parquet", cwd=tmp_path)
    types = yaml.safe_load((tmp_path / "job.yaml").read_text())["data"]["node_types"]
    kinds = {"raceId": "races", "driverId": "drivers", "constructorId": "constructors", "statusId": "status"}
    kinds |= {"circuitId": "circuits", "year": "seasons"}
    assert len(types) == 13
    for name, each in types.items():
        columns = pd.read_parquet(real_data / f"tables/rel-f1/{name}.parquet").columns
        assert each.get("references", {}) == {key: to for key, to in kinds.items() if key in columns and to != name}
    small = {"model.type": "sage", "model.layers": 1, "model.hidden": 16, "train.epochs": 4, "train.batch_size": 256}
    account = account_here(assign(tmp_path / "job.yaml", 1, small))
    assert account.val["roc_auc"] > 0.7

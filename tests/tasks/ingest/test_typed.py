"""Typed graphs: nodes, references, messages and their partition, against the tables read in plain Python."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from math import inf

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from halograph.storage.graph import NO_SPLIT, TRAIN
from halograph.storage.partition import PartitionedGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import edges as merging
from halograph.tasks.ingest.row_ids import content_hashes
from halograph.tasks.map.adjacency import undirected
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.reorder import reorder
from support.ingesting import features_of
from support.tables import add_rows, change_table, day, keep_rows, read_table, write_shop, write_table
from support.typed_ingesting import in_days, ingested, messages_of, names_of, node_type, refusal

TABLES = ("users", "items", "orders", "reviews", "follows", "rated", "tagged")
USER, ORDER, REVIEW = (f"data.node_types.{name}" for name in ("user", "order", "review"))
FOLLOWS, RATED = "data.edge_types.follows", "data.edge_types.rated"


def expected_messages(job, timed):
    rows = {name: read_table(job, name).to_pylist() for name in TABLES}

    def days(row, column):
        return float(in_days(np.datetime64(row[column], "us").astype(np.int64))) if column in row else -inf

    born = {("user", row["user_id"]): days(row, "joined_at") for row in rows["users"]}
    born |= {("order", row["order_id"]): days(row, "ordered_at") for row in rows["orders"]}
    born |= {("review", row["review_id"]): born["order", row["order_id"]] for row in rows["reviews"]}
    kinds = {
        "order.user_id": ("orders", "order", "order_id", "user", "user_id"),
        "order.item_id": ("orders", "order", "order_id", "item", "item_id"),
        "review.order_id": ("reviews", "review", "review_id", "order", "order_id"),
        "follows": ("follows", "user", "src", "user", "dst"),
        "rated": ("rated", "user", "user_id", "item", "item_id"),
        "tagged": ("tagged", "item", "item_id", "tag", "tag"),
    }
    messages = Counter()
    for name, (table, src_type, src, dst_type, dst) in kinds.items():
        for row in (row for row in rows[table] if row[dst] is not None):
            ends = (src_type, row[src]), (dst_type, row[dst])
            for kind, (first, second) in ((name, ends), (f"{name} (reverse)", ends[::-1])):
                message = kind, first, second, max(days(row, "at"), born.get(first, -inf)) if timed else None
                messages[message] = messages[message] + 1 if timed or name == "rated" else 1
    return messages


@pytest.mark.parametrize("timed", [False, True])
def test_every_row_and_reference_passes_messages_both_ways_in_order(tmp_path, monkeypatch, timed):
    monkeypatch.setattr(merging, "RUN_EDGES", 500)
    job = write_shop(tmp_path, timed=timed)
    graph = ingested(job)
    assert Counter(messages_of(graph)) == expected_messages(job, timed) and graph.edge_pieces > 3
    topology, keys = graph.topology(), graph.keys()
    moments = topology.moments if timed else np.zeros(graph.num_edges)
    targets = np.repeat(np.arange(graph.num_nodes), topology.in_degrees())
    order = list(zip(targets, topology.types, moments, keys[topology.sources], strict=True))
    assert order == sorted(order) and len(set(keys)) == graph.num_nodes
    columns = {each.name: [column["name"] for column in each.columns] for each in graph.schema.nodes}
    assert columns == {
        "item": ["price", "looks"],
        "order": ["amount"],
        "review": ["stars"],
        "tag": [],
        "user": ["age", "taste"],
    }
    report = graph.report["edge_types"]["order.item_id"]
    assert (report["null"], report["self_loops"]) == (read_table(job, "orders")["item_id"].null_count, 0)


def test_an_edge_finds_its_own_row_among_those_of_several_types(tmp_path):
    job = write_shop(tmp_path)
    change_table(job, "follows", since=np.arange(180.0))
    graph = ingested(job, {f"{FOLLOWS}.features": ["since"]})
    follows, rated = read_table(job, "follows").to_pylist(), read_table(job, "rated").to_pylist()
    ends = [(x["src"], x["dst"]) for x in follows] + [(x["user_id"], x["item_id"]) for x in rated]
    for (kind, src, dst, _), number in zip(messages_of(graph), graph.topology().ids, strict=True):
        if kind.startswith(("follows", "rated")):
            assert ends[number // 2][:: -1 if number % 2 else 1] == (src[1], dst[1])
        else:
            assert number == -1
    stored = next(each for each in graph.schema.edges if each.name == "rated")
    assert stored.first_row == 180
    np.testing.assert_allclose(stored.table.rows()[:, 0], [row["effort"] for row in rated], 1e-6)


def test_labels_and_splits_are_the_target_types_alone(tmp_path):
    job = write_shop(tmp_path)
    change_table(job, "items", label=np.arange(30), split=np.arange(30))
    graph = ingested(job)
    users, nodes = read_table(job, "users").to_pydict(), graph.examples()["node"].to_numpy()
    found = {names_of(graph)[node][1]: (*graph.classes, None)[graph.labels()[node]] for node in nodes}
    assert found == dict(zip(users["user_id"], users["label"], strict=True))
    assert (np.delete(graph.splits(), nodes) == NO_SPLIT).all() and (np.delete(graph.labels(), nodes) == -1).all()
    assert (node_type(graph, "user").feature_splits() == graph.splits()[nodes]).all()
    assert (node_type(graph, "item").feature_splits() == TRAIN).all() and node_type(graph, "item").raw_width == 6


def test_a_target_table_names_nodes_of_the_target_type(tmp_path):
    job = write_shop(tmp_path, target={"type": "order", "path": "late.parquet"})
    write_table(job, "late", {"late": [True, False, None], "order_id": [7, 3, 5]})
    graph = ingested(job)
    nodes = graph.examples()["node"].to_numpy()
    assert [names_of(graph)[node] for node in nodes] == [("order", 7), ("order", 3), ("order", 5)]
    assert graph.labels()[nodes].tolist() == [1, 0, -1]


@pytest.mark.parametrize("timed", [False, True])
def test_the_order_of_the_rows_changes_nothing(tmp_path, timed):
    job = write_shop(tmp_path, timed=timed, data={"node_types": {"review": {"id": None, "features": ["stars"]}}})

    def stored():
        graph = ingested(job)
        ids, rated = graph.topology().ids, next(each.table for each in graph.schema.edges if each.table)
        of_nodes = [features_of(each).tolist() for each in graph.schema.nodes if each.columns]
        return messages_of(graph), graph.keys().tolist(), of_nodes, rated.keys()[ids[ids >= 0] // 2].tolist()

    before = stored()
    for name in TABLES:
        keep_rows(job, name, np.random.default_rng(1).permutation(len(read_table(job, name))))
    assert stored() == before


def test_rows_without_ids_are_known_by_their_content(tmp_path):
    job, without = write_shop(tmp_path), {f"{REVIEW}.id": "auto"}
    write_table(job, "reviews", {"order_id": [1, 1, 1, 2], "stars": [5, 5, 4, 5]})
    before = set(node_type(ingested(job, without), "review").keys())
    write_table(job, "reviews", {"order_id": [None, 2.0, 1.0, 1.0, 1.0], "stars": [None, 5, 4, 5, 5]})
    after = set(node_type(ingested(job, without), "review").keys())
    assert len(before) == 4 and before < after
    (tmp_path / "reviews.csv").write_text("order_id,stars\n1.0,5\n2.0,5\nNaN,\n1.0,4\n1.0,5\n")
    assert set(node_type(ingested(job, without | {f"{REVIEW}.path": "reviews.csv"}), "review").keys()) == after


def test_content_tells_apart_long_keys_and_the_order_within_lists():
    keys = pa.array([2**60, 2**60 + 1, None, 7])
    assert content_hashes({"key": keys}).equals(content_hashes({"key": keys.cast(pa.string())}))
    for column in (keys, pa.array([[1, 2], [2, 1], [], [1, 2, 0]])):
        assert len(content_hashes({"column": column}).unique()) == 4


@pytest.mark.parametrize("null", ["", "NULL", "\\N", "NaN"])
@pytest.mark.parametrize("form", ["{}", "{}.0"])
def test_foreign_keys_match_however_nulls_made_them_look(tmp_path, null, form):
    job = write_shop(tmp_path, data={"node_types": {"review": {"path": "r.csv", "references": {"shop": "shop"}}}})
    seven = form.format(7)
    (tmp_path / "r.csv").write_text(f"review_id,order_id,shop\n0,{seven},{null}\n1,{null},{seven}\n")
    found = {message[:3] for message in messages_of(ingested(job)) if message[1][0] == "review"}
    assert found == {("review.order_id", ("review", 0), ("order", 7)), ("review.shop", ("review", 1), ("shop", 7))}


def test_a_dangling_key_is_refused_or_loses_only_its_edge(tmp_path):
    job = write_shop(tmp_path)
    edges = ingested(job).num_edges
    add_rows(job, "orders", order_id=[900], user_id=["nobody"], item_id=[3])
    assert "column 'user_id': 1 of 380 references name no user, such as 'nobody'" in refusal(job)
    graph = ingested(job, {"data.dangling": "drop"})
    assert graph.num_edges == edges + 2 and graph.report["edge_types"]["order.user_id"]["dangling"] == 1


def test_a_reference_that_is_always_null_is_a_type_without_edges(tmp_path):
    job = write_shop(tmp_path, timed=True)
    change_table(job, "orders", item_id=pa.nulls(400))
    graph = ingested(job)
    assert Counter(messages_of(graph)) == expected_messages(job, timed=True)
    assert "order.item_id" in [each.name for each in graph.schema.messages]


def test_relations_and_undirected_types_name_their_messages_and_merge(tmp_path):
    job = write_shop(tmp_path, data={"edge_types": {"follows": {"relation": "how", "weight": "w"}}})
    rows = {"src": ["u0", "u0", "u0", "u1"], "dst": ["u1"] * 4, "how": ["likes", "likes", "mutes", "likes"]}
    write_table(job, "follows", rows | {"w": [1.0, 2.0, 4.0, 8.0]})

    def weights(graph):
        edges = zip(messages_of(graph), graph.topology().weights, strict=True)
        return {(kind, src[1], dst[1]): weight for (kind, src, dst, _), weight in edges if kind.startswith("follows")}

    forwards = {("follows: likes", "u0", "u1"): 3, ("follows: mutes", "u0", "u1"): 4, ("follows: likes", "u1", "u1"): 8}
    graph = ingested(job)
    assert weights(graph) == forwards | {(f"{kind} (reverse)", b, a): w for (kind, a, b), w in forwards.items()}
    assert graph.report["edge_types"]["follows"]["repeats"] == 1 and np.median(graph.topology().weights) == 1
    both_ways = forwards | {(kind, b, a): w for (kind, a, b), w in forwards.items()}
    assert weights(ingested(job, {f"{FOLLOWS}.undirected": True})) == both_ways


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({f"{USER}.id": "uid"}, f"{USER}.id"),
        ({f"{USER}.path": "none.csv"}, f"{USER} is "),
        ({f"{USER}.id": None}, "needs ids, as predictions are made under them. It has the columns 'user_id'"),
        ({f"{REVIEW}.id": "stars"}, f"Keep one row for each node, or set {REVIEW}.id to null"),
        ({f"{ORDER}.id": None}, "needs ids, as review names its rows"),
        ({f"{ORDER}.references.buyer": "user"}, f"{ORDER}.references"),
        ({f"{ORDER}.references.user_id": "item", "data.dangling": "drop"}, f"Check {ORDER}.references.user_id"),
        ({f"{ORDER}.features": ["item_id"]}, f"both a reference and a feature. Give it one role in {ORDER}"),
        ({f"{ORDER}.dates": ["amount"]}, f"{ORDER}.features instead of {ORDER}.dates"),
        ({f"{RATED}.features": ["efort"]}, f"{RATED}.features"),
        ({f"{RATED}.src_type": "item"}, "That leaves none"),
        ({f"{ORDER}.time": "item_id"}, "but item has no times. Set data.node_types.item.time"),
    ],
)
def test_a_refusal_names_the_types_key(tmp_path, overrides, expected):
    message = refusal(write_shop(tmp_path), overrides)
    assert expected in message and "data.nodes" not in message and "data.edges" not in message


def test_the_format_does_not_change_the_graph(tmp_path):
    job = write_shop(tmp_path, timed=True)
    pyarrow.csv.write_csv(read_table(job, "orders"), tmp_path / "orders.csv")
    fingerprints = ingested(job).fingerprints
    assert ingested(job, {f"{ORDER}.path": "orders.csv"}).fingerprints == fingerprints
    change_table(job, "orders", ordered_at=pa.array(day(np.full(400, 35))))
    changed = ingested(job).fingerprints
    assert changed.topology != fingerprints.topology and changed.features != fingerprints.features


def test_a_partition_keeps_each_rows_order_and_each_types_width(tmp_path):
    graph = ingested(write_shop(tmp_path, timed=True))
    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(1) as pool:
        mapping = map_nodes(graph, dict.fromkeys("abc", 1.0), "equal", store, pool)
        stage = partition(graph, mapping, reorder(graph, ["rcm"], store, pool), "rcm", store, pool)
        adjacency = undirected(graph, store, pool).open()
    parts = PartitionedGraph.open(stage.folder)
    nodes, stored, moved = parts.nodes(), graph.topology(), parts.topology()
    for position, node in enumerate(nodes):
        old, new = slice(*stored.offsets[node : node + 2]), slice(*moved.offsets[position : position + 2])
        assert nodes[moved.sources[new]].tolist() == stored.sources[old].tolist()
        assert all((getattr(moved, x)[new] == getattr(stored, x)[old]).all() for x in ("types", "moments", "ids"))
        neighbours = adjacency.neighbours[slice(*adjacency.offsets[node : node + 2])]
        assert sorted(neighbours) == sorted(set(stored.sources[old]) - {node})
    for table, each in enumerate(graph.schema.nodes):
        rows = np.full((each.count, each.raw_width), np.nan, np.float32)
        for part in range(3):
            for offsets, raw in parts.feature_chunks(part, table):
                rows[nodes[parts.bounds[part] + offsets] - each.start] = raw
        assert np.array_equal(rows, features_of(each)) if each.columns else not list(parts.feature_chunks(0, table))

"""Edges with an identity: their labels, features and keys, from the table to the partition."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL, StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.settings.data import NodeSettings, TargetSettings
from halograph.storage.stages import StageStore
from halograph.storage.transform import FeatureTransform
from halograph.tasks import partition as partitioning
from halograph.tasks.ingest.labels import user_labels
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.reorder import reorder
from support.ingesting import Ingester, edges_of, pairs_of

PAYMENTS = """payer,payee,amount,via,label,split
a,b,1,card,ok,train
a,b,3,cash,bad,train
b,a,90,wire,ok,test
c,c,2,card,,val
"""
FEATURES = {"features": ("amount", "via")}


@pytest.fixture
def load(tmp_path):
    return Ingester(tmp_path, "edge_classification")


def messages_of(graph):
    """(source, destination, row, whether against it), in sorted order."""
    ids, topology = graph.ids().to_pylist(), graph.topology()
    targets = np.repeat(ids, topology.in_degrees()).tolist()
    edges = zip(topology.sources, targets, topology.ids.tolist(), strict=True)
    return sorted((ids[src], dst, *divmod(edge, 2)) for src, dst, edge in edges)


def test_each_row_is_an_example_and_two_messages(load):
    graph = load(PAYMENTS, edge=FEATURES)
    assert pairs_of(graph, graph.pairs()) == [("a", "b"), ("a", "b"), ("b", "a"), ("c", "c")]
    assert user_labels(graph).to_pylist() == ["ok", "bad", "ok", None]
    assert graph.splits().tolist() == [TRAIN, TRAIN, TEST, NO_SPLIT]
    forwards = [("a", "b", 0, 0), ("a", "b", 1, 0), ("b", "a", 2, 0), ("c", "c", 3, 0)]
    assert messages_of(graph) == sorted([*forwards, ("b", "a", 0, 1), ("b", "a", 1, 1), ("a", "b", 2, 1)])
    assert graph.edge_table().rows().tolist() == [[1, 0], [3, 1], [90, 2], [2, 0]]
    assert np.array_equal(graph.edge_table().keys(), graph.pair_keys())
    assert graph.pairs_are_edge_rows and not graph.holds_out_edges and graph.num_labelled == 3


def test_rows_with_a_label_or_a_time_never_merge(load):
    ends = {"src": "payer", "dst": "payee"}
    with_features = messages_of(load(PAYMENTS, edge=FEATURES))
    for label in ("label", None):
        graph = load(PAYMENTS, edge=ends | {"label": label})
        assert messages_of(graph) == with_features and graph.edge_table() is None
        assert (graph.report["edges"]["parallel"], graph.report["edges"]["repeats"]) == (1, 0)
    load.task, all_train = "link_prediction", ends | {"split": None, "split_shares": (1, 0, 0)}
    assert messages_of(load(PAYMENTS, edge=all_train | {"split_time": "amount"})) == with_features[:-1]  # but the loop
    assert edges_of(load(PAYMENTS, edge=all_train | {"weight": "amount"})) == {("a", "b"): 94, ("b", "a"): 94}


def test_labels_may_be_lists_or_numbers(load):
    table = "src,dst,y\na,b,1;2\nb,c,\nc,d,2\nd,a,?\n"
    lists = load(table, edge={"label": "y", "label_separator": ";", "unlabelled": ("?",)})
    assert user_labels(lists).to_pylist() == [[1, 2], None, [2], None]
    load.task = "edge_regression"
    assert user_labels(load(table.replace(";", "."), edge={"label": "y"})).to_pylist() == [1.2, None, 2, None]


def test_edge_transforms_are_fitted_on_training_rows_and_node_transforms_on_their_ends(load):
    data = load.settings(PAYMENTS + "c,d,5,card,ok,val\n", "id,age\na,1\nb,3\nc,70\nd,90\n", edge=FEATURES)
    data = replace(data, normalize="standard")
    graph = StoredGraph.open(load.stage(data).folder)
    table = graph.edge_table()
    assert FeatureTransform.fit(graph, data).mean == (2,)
    assert FeatureTransform.fit(table, data).bind(table)(table.rows()[:3]).tolist() == [
        [-1, 1, 0],
        [1, 0, 1],
        [88, 0, 0],
    ]
    by_row = FeatureTransform.fit(table, replace(data, normalize="row"))
    assert by_row.bind(table)(table.rows())[:, 0].tolist() == [1, 3, 90, 2, 5]


def test_a_gap_in_an_edge_feature_follows_data_fill(load):
    data = load.settings(PAYMENTS.replace("90", ""), edge=FEATURES)
    table = StoredGraph.open(load.stage(data).folder).edge_table()
    with pytest.raises(InputError, match=r"1 in 'amount' \(as at edge \['b', 'a'\]\)"):
        FeatureTransform.fit(table, data)
    assert FeatureTransform.fit(table, replace(data, fill="mean")).bind(table)(table.rows())[2, 0] == 2


def test_a_feature_that_repeats_the_label_is_reported(load):
    rows = "".join(f"{at},{at + 1},{at % 2},{at % 2 * 5},{at}\n" for at in range(8))
    graph = load(f"src,dst,label,copy,other\n{rows}", edge={"features": ("*",)})
    assert [column["name"] for column in graph.edge_table().columns] == ["copy", "other"]
    assert graph.report["edge_features"]["equal_to_label"] == ["copy"]


def test_by_time_equal_times_stay_together_and_by_hash_a_pair_does(load):
    table = {"src": [1, 2, 3, 4, 5, 6], "dst": [2] * 6, "at": [9, 1, 1, 1, 5, None], "label": [0, 1, 0, 1, 0, None]}
    graph = load(table, edge={"split_time": "at", "split_shares": (0.4, 0.4, 0.2)})
    assert graph.splits().tolist() == [TEST, TRAIN, TRAIN, TRAIN, VAL, NO_SPLIT]
    assert graph.pair_times().to_pylist() == table["at"] and graph.split_by_time
    first, second = np.arange(100), np.arange(100, 200)
    splits = load({"src": [*first, *second], "dst": [*second, *first], "label": [0] * 100 + [1] * 100}).splits()
    assert np.array_equal(splits[:100], splits[100:]) and set(splits) == {TRAIN, VAL, TEST}


def test_with_a_target_table_the_edges_only_carry_messages(load):
    target = {"path": "payee,payer,fraud,split\nd,a,yes,train\na,b,no,test\nd,a,,\n"}
    graph = load(PAYMENTS, edge={"src": "payer", "dst": "payee", **FEATURES}, target=target)
    assert pairs_of(graph, graph.pairs()) == [("a", "d"), ("b", "a"), ("a", "d")]
    assert user_labels(graph).to_pylist() == ["yes", "no", None] and len(set(graph.pair_keys())) == 3
    assert len(messages_of(graph)) == 7 and not graph.pairs_are_edge_rows
    assert graph.edge_table().feature_splits().tolist() == [TRAIN] * 4


def test_a_label_or_split_that_the_job_does_not_read_is_no_end_and_matches_no_pattern(load):
    graph = load("payer,payee,late,label,split\na,b,1,0,2\n", edge={"features": ("late", "l*", "s*")}, target=PAIRS)
    assert [column["name"] for column in graph.edge_table().columns] == ["late"]


def test_zeros_and_gaps_of_either_sign_give_one_key(load):
    tables = [{"src": [1, 2], "dst": [2, 3], "x": np.copysign([0, np.nan], sign)} for sign in (1, -1)]
    assert len({tuple(load(table, edge={"features": ("x",)}).pair_keys()) for table in tables}) == 1


def test_dropped_rows_leave_the_others_aligned(load):
    graph = load(PAYMENTS.replace("a,b,3", "a,zz,3"), "id\na\nb\nc\n", edge=FEATURES, dangling="drop")
    assert graph.edge_table().rows()[:, 0].tolist() == [1, 90, 2]
    assert user_labels(graph).to_pylist() == ["ok", "ok", None] and graph.report["edges"]["dangling"] == 1


def test_in_a_node_task_a_reverse_is_added_only_where_no_row_runs_that_way(load):
    load.task, table = "node_classification", "src,dst,x\na,b,1\nb,a,2\nb,c,3\nb,c,4\nc,c,5\n"
    forwards = [("a", "b", 0, 0), ("b", "a", 1, 0), ("b", "c", 2, 0), ("b", "c", 3, 0), ("c", "c", 4, 0)]
    graph = load(table, edge={"features": ("x",)})
    assert messages_of(graph) == forwards and not graph.report["edges"]["symmetric"]
    graph = load(table, edge={"features": ("x",), "undirected": True})
    assert messages_of(graph) == sorted([*forwards, ("c", "b", 2, 1), ("c", "b", 3, 1)])
    assert graph.report["edges"]["reverses_added"] == 2


def many_rows():
    """With parallel rows, and rows that differ in nothing but their label or split."""
    draw = np.random.default_rng(0)
    columns = {name: draw.integers(top, size=900) for name, top in {"src": 40, "dst": 8, "x": 2, "label": 2}.items()}
    words = {"via": ["card", "cash"], "split": ["train", "train", "train", "train", "train", "val", "test"]}
    columns["dst"] += columns["src"] // 2
    return columns | {name: draw.choice(values, 900) for name, values in words.items()} | {"w": columns["x"] + 1.0}


def as_ranks_see(load, graph, workers, ordering, all_edges):
    """For each node's key: its in-edges in order, each as all that follows it."""
    with StageStore(load.workspace) as store, ThreadPoolExecutor(1) as pool:
        mapping = map_nodes(graph, {f"w{rank}": 1.0 for rank in range(workers)}, "equal", store, pool)
        stage = partitioning.partition(graph, mapping, reorder(graph, [ordering], store, pool), ordering, store, pool)
    parts, table = PartitionedGraph.open(stage.folder), graph.edge_table()
    topology, keys = parts.topology(all_edges), parts.keys()
    rows, against = np.divmod(topology.ids, 2)
    follows = [keys[topology.sources], table.keys()[rows], against, topology.weights, *table.rows()[rows].T]
    follows += [graph.labels()[rows], graph.splits()[rows]] if graph.pairs_are_edge_rows else []
    edges = list(zip(*(values.tolist() for values in follows), strict=True))
    assert np.array_equal(parts.gcn_degrees(all_edges), topology.gcn_terms()[0])
    return {key: edges[topology.offsets[at] : topology.offsets[at + 1]] for at, key in enumerate(keys.tolist())}


@pytest.mark.parametrize(("task", "all_edges"), [("edge_classification", False), ("link_prediction", True)])
def test_identity_survives_row_order_files_and_parts(load, small_chunks, monkeypatch, task, all_edges):
    monkeypatch.setattr(partitioning, "CHUNK_EDGES", 200)
    load.task, table, edge = task, many_rows(), {"features": ("x", "via"), "weight": "w"}
    graph = load(table, edge=edge)
    expected = as_ranks_see(load, graph, 1, "none", all_edges)
    assert all(edges == sorted(edges) for edges in expected.values())
    assert sum(map(len, expected.values())) == graph.num_all_edges > 1700
    assert len(set(graph.edge_table().keys().tolist())) == 900

    for at, rows in enumerate(np.array_split(np.random.default_rng(1).permutation(900), 3)):
        load.write(f"parts/{at}.parquet", {name: values[rows] for name, values in table.items()})
    shuffled = load(load.folder / "parts", edge=edge)
    assert as_ranks_see(load, shuffled, 2, "degree", all_edges) == expected
    assert as_ranks_see(load, shuffled, 3, "rcm", not all_edges) == as_ranks_see(load, graph, 1, "none", False)


def test_held_out_labels_and_new_rows_change_no_training_key(load):
    table, edge = many_rows(), {"features": ("x", "via")}
    training = table["split"] == "train"
    before = load(table, edge=edge).pair_keys()[training]
    table["label"] = np.where(training, table["label"], 1 - table["label"])
    new = {"src": 99, "dst": 0, "x": 0, "label": 0, "via": "barter", "split": "train", "w": 1}
    after = load({name: np.append(values, new[name]) for name, values in table.items()}, edge=edge).pair_keys()
    assert np.array_equal(after[:-1][training], before)


def test_lost_and_damaged_arrays_are_made_again(load):
    graph = load(PAYMENTS, edge=FEATURES)
    keys, rows = graph.pair_keys().copy(), graph.edge_table().rows().copy()
    shutil.rmtree(graph.folder / "pair_arrays")
    np.save(graph.edge_table().folder / "arrays" / "rows.npy", rows + 1)
    again = StoredGraph.open(graph.folder)
    assert np.array_equal(again.pair_keys(), keys) and np.array_equal(again.edge_table().rows(), rows)


def test_learned_vectors_need_no_node_table_and_no_new_stage(load):
    data = load.settings(PAYMENTS, edge=FEATURES)
    assert load.stage(replace(data, nodes=NodeSettings(embedding=8))).key == load.stage(data).key
    data = load.settings(PAYMENTS, "id\na\nb\nc\n", edge=FEATURES)
    assert load.stage(replace(data, nodes=replace(data.nodes, embedding=8))).key == load.stage(data).key


@pytest.mark.parametrize(
    ("kind", "keys", "said"),
    [
        (NodeSettings, {"embedding": -1}, "data.nodes.embedding is -1"),
        (NodeSettings, {"embedding": 8, "features": ("age",)}, "data.nodes.path is missing"),
        (TargetSettings, {}, "target.path is missing"),
        (TargetSettings, {"negatives": "n.csv", "src": "a"}, "target.path is missing"),
    ],
)
def test_sections_without_a_path_are_checked(kind, keys, said):
    with pytest.raises(InputError, match=said):
        kind(**keys)


PLAIN = "src,dst,y,x\na,b,1,2\nb,c,0,oops\n"
PAIRS = {"path": "src,dst,label\na,b,1\n"}


@pytest.mark.parametrize(
    ("task", "settings", "said"),
    [
        ("edge", {"edge": {"label": "y", "features": ("Y",)}}, "both the label and a feature"),
        ("edge", {"edge": {"label": "y", "categories": (2,)}}, "both the label and a feature"),
        ("edge", {"edge": {"label": "y", "weight": "y"}}, "both the label and the weight"),
        ("edge", {"edge": {"label": "y", "relation": "y"}}, "both the label and the relation"),
        ("edge", {"edge": {"label": "y", "features": ("y*",)}}, "matches only columns"),
        ("edge", {"edge": {"label": "dst"}}, "data.edges.dst and data.edges.label are both"),
        (
            "edge",
            {"edge": {"features": ("x",)}},
            "an edge from 'b'. If these are categories, add the column to data.edges",
        ),
        ("edge", {"edge": {"features": ("z",)}}, "Correct data.edges.features"),
        ("edge", {"edge": {"label": "y"}, "target": PAIRS}, "the examples come from target.path"),
        ("edge", {"target": {"path": PLAIN}}, "each may be the label"),
        ("edge", {"target": PAIRS | {"id": "src"}}, "target.id is set"),
        ("edge", {"target": {"negatives": PLAIN}}, "this task ranks no links"),
        ("node", {"target": {"negatives": PLAIN}}, "this task ranks no links"),
        ("node", {"target": PAIRS | {"src": "src"}}, "target.src is set"),
        ("node", {"edge": {"label": "y"}}, "data.edges.label is set, but this task is about nodes"),
        ("node", {"edge": {"split": "y"}}, "data.edges.split is set"),
        ("node", {"edge": {"split_time": "y"}}, "all edges whatever their time"),
    ],
)
def test_bad_input_is_refused(load, task, settings, said):
    load.task = f"{task}_classification"
    assert said in load.refusal(PLAIN, **settings)

"""Edges and links as the examples of a typed graph."""

import numpy as np
import pytest

from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from halograph.storage.pairs import DESTINATION, EITHER, SOURCE
from support.tables import day, read_table, write_shop, write_table
from support.typed_ingesting import in_days, ingested, messages_of, names_of, node_type

LINKS = "link_prediction"


def ends_of(graph, pairs):
    names = names_of(graph)
    return [(names[src], names[dst]) for src, dst in zip(pairs.src, pairs.dst, strict=True)]


def ratings(job):
    return [(("user", row["user_id"]), ("item", row["item_id"])) for row in read_table(job, "rated").to_pylist()]


@pytest.mark.parametrize("timed", [False, True])
def test_each_row_of_the_target_type_is_an_example_with_its_own_features(tmp_path, timed):
    job = write_shop(tmp_path, task="edge_classification", timed=timed)
    graph, table = ingested(job), read_table(job, "rated")
    assert ends_of(graph, graph.pairs()) == ratings(job) and graph.timed == graph.split_by_time == timed
    assert [(*graph.classes, None)[code] for code in graph.labels()] == table["label"].to_pylist()
    rows = graph.edge_table()
    assert graph.pairs_are_edge_rows and (rows.keys() == graph.pair_keys()).all()
    assert [column["name"] for column in rows.columns] == ["effort", "channel"]
    assert (rows.feature_splits()[graph.splits() == TRAIN] == TRAIN).all()
    assert (rows.feature_splits()[graph.splits() >= VAL] != TRAIN).all()


def test_edges_may_be_labelled_in_a_table_of_their_own(tmp_path):
    job = write_shop(tmp_path, task="edge_regression", timed=True, target={"path": "own.parquet"})
    write_table(job, "own", {"user_id": ["u1", "u2"], "item_id": [7, 7], "y": [1.5, None], "time": day([50, 60])})
    graph = ingested(job)
    assert ends_of(graph, graph.pairs()) == [(("user", "u1"), ("item", 7)), (("user", "u2"), ("item", 7))]
    assert in_days(graph.pair_moments()).tolist() == [50, 60] and graph.splits().tolist() == [TRAIN, NO_SPLIT]
    assert graph.timed and not graph.pairs_are_edge_rows


def test_nothing_on_a_held_out_pair_carries_messages_in_training(tmp_path):
    twin = {"path": "rated.parquet", "src": "item_id", "dst": "user_id", "src_type": "item", "dst_type": "user"}
    job = write_shop(tmp_path, task=LINKS, data={"edge_types": {"shown": twin}})
    graph = ingested(job)
    assert sorted(ends_of(graph, graph.pairs())) == sorted(set(ratings(job)))
    held_out = {frozenset(pair) for pair in ends_of(graph, graph.pairs()[graph.splits() >= VAL])}
    known = messages_of(graph, all_edges=True)
    assert messages_of(graph) == [message for message in known if frozenset(message[1:3]) not in held_out]
    assert len({kind for kind, *ends, _ in known if frozenset(ends) in held_out}) == 4
    sides = {each.name: set(graph.sides()[each.start : each.stop]) for each in graph.schema.nodes}
    assert (sides["user"], sides["item"], sides["order"]) == ({SOURCE}, {DESTINATION}, {EITHER})
    users = node_type(graph, "user")
    assert set(users.start + np.flatnonzero(users.feature_splits())) == set(graph.pairs().src[graph.splits() == TRAIN])


def test_undirected_links_between_like_nodes_are_one_message_type(tmp_path):
    job = write_shop(tmp_path, task=LINKS, target={"type": "follows"})
    graph = ingested(job, {"data.edge_types.follows.undirected": True})
    given = {(row["src"], row["dst"]) for row in read_table(job, "follows").to_pylist() if row["src"] != row["dst"]}
    found = [(src[1], dst[1]) for kind, src, dst, _ in messages_of(graph, True) if kind.startswith("follows")]
    assert sorted(found) == sorted(given | {pair[::-1] for pair in given})
    assert graph.undirected and not graph.two_sided


def test_each_event_of_a_link_is_an_example_and_carries_messages(tmp_path):
    job = write_shop(tmp_path, task=LINKS, timed=True, target={"path": "asked.parquet"})
    write_table(job, "asked", {"user_id": ["u1", "u2"], "item_id": [7, 8], "time": [day(50), None]})
    graph = ingested(job, {"predict.as_of": "2024-03-01"})
    assert ends_of(graph, graph.pairs()) == ratings(job) and len(set(graph.pair_keys())) == 360
    assert not graph.holds_out_edges and sum(kind == "rated" for kind, *_ in messages_of(graph)) == 360
    by_split = [graph.pair_moments()[graph.splits() == split] for split in (TRAIN, VAL, TEST)]
    assert by_split[0].max() < by_split[1].min() <= by_split[1].max() < by_split[2].min()
    assert in_days(graph.asked_moments()).tolist() == [50, 60] and in_days(graph.schema.times.as_of) == 60


def test_negatives_given_for_a_link_hold_for_each_of_its_held_out_events(tmp_path):
    job = write_shop(tmp_path, task=LINKS, timed=True, target={"negatives": "negatives.parquet"})
    rows = {"user_id": ["u1", "u1", "u2", "u1"], "item_id": [7, 7, 8, 7], "at": day([40, 50, 60, 70])}
    write_table(job, "rated", rows | {"split": ["train", "val", "val", "test"]})
    users = ["u1", "u2", "u1"]
    write_table(job, "negatives", {"src": users, "dst": [1, 2, 3], "pos_src": users, "pos_dst": [7, 8, 7]})
    graph = ingested(job, {"data.edge_types.rated.features": []})

    def given(split):
        negatives = graph.given_negatives(split)
        return sorted(zip(negatives.link, (dst[1] for _, dst in ends_of(graph, negatives.pairs)), strict=True))

    assert (given(VAL), given(TEST)) == ([(1, 1), (1, 3), (2, 2)], [(3, 1), (3, 3)])

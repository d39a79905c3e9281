"""Links and edges on typed graphs without times."""

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.predict import PredictSettings
from halograph.tasks.predict import embeddings_schema, predictions_schema
from halograph.tasks.train.recipe import settled
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.examples import examples_in
from support.jobs import account_here, account_of, assign, losses
from support.pair_jobs import write_link_job
from support.tables import add_rows, read_table, write_shop
from support.typed_jobs import with_owners
from support.typed_pairs import assert_same, output_of

# A softmax gives no gradient to a bias that all items share. Adam with weight decay would magnify its rounding errors.
EXACT = {"train.precision": "float64", "train.epochs": 2}


@pytest.mark.parametrize(("name", "source", "destination"), [("rated", "user", "item"), ("follows", "user", "user")])
def test_links_keep_to_their_ends_types(tmp_path, name, source, destination):
    job = write_shop(tmp_path, task="link_prediction", target={"type": name})
    assignment = assign(job, 1, {"train.epochs": 1, "predict.top_k": 100, "predict.embeddings": True})
    account, graph = account_here(assignment), StoredGraph.open(assignment.graph)
    ids = {kind: read_table(job, f"{kind}s")[f"{kind}_id"].to_pylist() for kind in (source, destination)}
    assert account.ranking["against"] == f"all nodes of the type {destination}"
    assert account.ranking["test"]["candidates"] == len(ids[destination])

    links, embeddings = output_of(assignment)
    known = set(zip(*(column.to_pylist() for column in read_table(job, name).columns[:2]), strict=True))
    new = {(a, b) for a in ids[source] for b in ids[destination] if a != b} - known
    assert sorted(zip(links["src"].to_pylist(), links["dst"].to_pylist(), strict=True)) == sorted(new)
    assert links.schema.equals(predictions_schema(graph, assignment.card(), PredictSettings()))
    assert embeddings.schema.types[:-1] == embeddings_schema(graph).types[:-1]
    if source == destination:
        assert embeddings.column_names == ["id", "embedding"] and embeddings["id"].to_pylist() == sorted(ids[source])
    else:
        rows = {(row["type"], row["id"]): row["embedding"] for row in embeddings.to_pylist()}
        assert set(rows) == {(kind, str(each)) for kind in ids for each in ids[kind]}
        best = links.to_pylist()[0]
        assert np.dot(rows["user", best["src"]], rows["item", str(best["dst"])]) == pytest.approx(best["score"], 1e-4)

    part = Part(assignment, Transport(torch.device("cpu"), Events()))
    batch = examples_in(graph).schedule(part, assignment.train, whole=True).batch(0)
    assert {graph.schema.nodes[x].name for x in part.node_types[batch.wanted[batch.negatives]].flat} == {destination}


def test_a_steps_links_are_hidden_in_every_edge_type(tmp_path):
    job = write_shop(tmp_path, task="link_prediction")
    twin = {"path": "rated.parquet", "src_type": "item", "dst_type": "user", "src": "item_id", "dst": "user_id"}
    assignment = assign(job, 1, {"data.edge_types.twin": twin})
    part = Part(assignment, Transport(torch.device("cpu"), Events()))
    batch = examples_in(part.stored).schedule(part, assignment.train, whole=False).batch(0)
    links = part.pairs[batch.examples]

    def messages_between_them(sampler):
        block = sampler.block(part.owned)
        ends = zip(part.owned.repeat(np.diff(block.offsets)), block.nodes[block.sources], strict=True)
        own = set(map(frozenset, zip(links.src, links.dst, strict=True)))
        return [kind for pair, kind in zip(ends, block.types, strict=True) if frozenset(pair) in own]

    assert len(set(messages_between_them(part.sampler))) == 4
    assert not messages_between_them(part.sampler.hiding(batch.hidden))


def test_users_and_items_as_two_types_do_as_their_plain_form(tmp_path):
    settings = {"model.type": "lightgcn", "model.hidden": 32, "model.link_head": "cosine", "train.mask_batch": False}
    settings |= {"train.lr": 0.05, "train.epochs": 4}
    job = write_link_job(tmp_path, nodes=480, features=False, two_sided=True, undirected=False)
    edges = {"path": "edges.parquet", "src_type": "user", "dst_type": "item"}
    forms = {"edges": {"path": "edges.parquet"}}, {"edge_types": {"visited": edges}}
    plain, typed = (account_here(assign(job, 1, {"data": data} | settings)) for data in forms)
    for name, by_split in plain.baselines.items():
        assert typed.baselines[name]["test"] == pytest.approx(by_split["test"])
    assert losses(typed) == pytest.approx(losses(plain), rel=0.05)  # their keys differ, and so do their draws
    assert typed.test["loss"] == pytest.approx(plain.test["loss"], rel=0.05)
    assert typed.test["recall_at_10"] > 2 * typed.baselines["popularity"]["test"]["recall_at_10"]


def test_auto_gives_vectors_to_both_ends_where_links_are_many(tmp_path):
    job = write_shop(tmp_path, task="link_prediction")
    draw, auto = np.random.default_rng(0), {"model": {"type": "auto"}}

    def widths(**settings):
        graph = StoredGraph.open(assign(job, 1).graph)
        chosen, _ = settled(load_job(job, auto | settings), graph)
        return {name: entry.embedding for name, entry in chosen.data.node_types.items() if entry.embedding}

    assert not widths()
    users = [f"u{number}" for number in draw.integers(60, size=600)]
    add_rows(
        job, "rated", user_id=users, item_id=draw.integers(30, size=600), effort=np.zeros(600), channel=["app"] * 600
    )
    assert widths() == {"item": 64, "user": 64}
    assert widths(**{"data.node_types.user.embedding": 0}) == {"item": 64}


def test_edges_are_predicted_under_each_types_own_ids(tmp_path):
    job = write_shop(tmp_path, task="edge_classification", users=120)
    assignment = assign(job, 1, {"train.epochs": 10, "predict.embeddings": True, "model.dropout": 0})
    account, rated = account_here(assignment), read_table(job, "rated")
    rows, embeddings = output_of(assignment)
    assert rows["src"].to_pylist() == rated["user_id"].to_pylist() and rows["dst"].equals(rated["item_id"])
    assert account.test["roc_auc"] > 0.95 and len(embeddings) == 180


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings"),
    [("link_prediction", {}), ("edge_regression", {"train.mode": "sampled", "train.fanouts": [3, 2]})],
)
def test_any_workers_give_one_result(tmp_path, task, settings):
    job, settings = write_shop(tmp_path, task=task), settings | EXACT | {"predict.embeddings": True}
    alone = assign(job, 1, settings)
    expected, wanted = account_here(alone), output_of(alone)
    for workers in (2, 3):
        assignment = with_owners(job, workers, settings, never={"item": 0, "user": workers - 1})
        assert_same(account_of(assignment, workers), output_of(assignment), expected, wanted)

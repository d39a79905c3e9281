"""What is refused, or warned of, before a job on edges trains or is scored."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import ingest_job
from halograph.tasks.train.model_card import (
    check_scorable,
    check_trainable,
    draft_card,
    input_warnings,
    ready_to_score,
    validation_warnings,
)
from support.edge_jobs import edges_of
from support.pair_jobs import change_edges, write_edge_job, write_link_job


def ingested(job_file, overrides=None):
    job = load_job(job_file, overrides)
    with StageStore(job_file.parent / "workspace") as store, ThreadPoolExecutor(1) as pool:
        return job, StoredGraph.open(ingest_job(job, store, pool).folder)


def card_of(job_file, overrides=None, warm=None):
    job, graph = ingested(job_file, overrides)
    check_trainable(job, graph)
    with ThreadPoolExecutor(1) as pool:
        return draft_card(job, graph, pool, warm)


def with_pairs_apart(job_file):
    """Moves the labels to a table of their own, and returns the keys that say so."""
    edges = pq.read_table(job_file.with_name("edges.parquet"))
    pq.write_table(edges.select(["src", "dst", "label", "split"]), pairs := job_file.with_name("pairs.parquet"))
    change_edges(job_file, label=None, split=None)
    return {"target.path": str(pairs)}


def test_layers_that_pass_no_edge_features_on_say_so(tmp_path):
    job = write_edge_job(tmp_path)
    for kind in ("gcn", "sage", "gin"):
        [warning] = input_warnings(card_of(job, {"model.type": kind}))
        assert f"own score only, as {kind} passes none" in warning
    for kind in ("gat", "gatv2", "transformer"):
        card = card_of(job, {"model.type": kind})
        assert (input_warnings(card), card.inputs.edge_width) == ([], card.edge_transform.width + 1)
    assert input_warnings(card_of(job, {"model.layers": 0})) == []


def test_edge_features_that_nothing_would_read_are_refused(tmp_path):
    links, edges = write_link_job(tmp_path / "links", edge_features=True), write_edge_job(tmp_path / "edges")
    for job, overrides, what in [
        (links, {"model.type": "lightgcn"}, "lightgcn"),
        (links, {"model.type": "gat", "model.layers": 0}, "a model without layers"),
        (edges, with_pairs_apart(edges), "gcn"),
    ]:
        with pytest.raises(InputError, match=f"data.edges.features is set, but {what} would ignore it. Use layers of"):
            card_of(job, overrides)


def test_weights_that_nothing_would_read_get_advice_that_works(tmp_path):
    job = write_link_job(tmp_path, edge_features=True)
    change_edges(job, visits=[2.0] * len(edges_of(job)))
    weighted = {"data.edges.weight": "visits", "model.type": "transformer"}
    with pytest.raises(InputError, match=r"Name that column in data\.edges\.features instead"):
        card_of(job, weighted)
    assert card_of(job, {"model.type": "transformer", "data.edges.features": ["amount", "visits"]}).inputs.edge_width
    [warning] = input_warnings(card_of(job, weighted | {"data.edges.features": [], "model.layers": 0}))
    assert "a model without layers passes none" in warning


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.type": "lightgcn"}, "for predicting links"),
        ({"train.negatives": 5}, "edge_classification has no use for it"),
        ({"train.class_weights": {"scam": 2}}, "the classes are fraud, ok"),
        ({"data.edges.label": None}, "No edge has a label. Set data.edges"),
        ({"data.edges.label": "channel", "data.edges.features": [], "predict.threshold": "f1"}, "the labels have 3"),
    ],
)
def test_what_a_job_on_edges_cannot_use_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        card_of(write_edge_job(tmp_path), overrides)


def test_a_job_without_validation_edges_is_warned(tmp_path):
    job = write_edge_job(tmp_path)
    change_edges(job, split=pa.array(edges_of(job).split.replace("val", "train")))
    [warning] = validation_warnings(*ingested(job))
    assert "no validation edges" in warning and "data.edges.split_shares" in warning and "stratify" not in warning


def test_a_warm_start_must_score_edges_alike(tmp_path):
    job = write_edge_job(tmp_path)
    warm = card_of(job)
    assert card_of(job, warm=warm).target == warm.target
    for overrides in ({"data.edges.undirected": True}, {"data.edges.features": []}):
        with pytest.raises(InputError, match="scores directed edges with features of their own"):
            card_of(job, overrides, warm)


def test_a_model_that_takes_an_edges_features_refuses_edges_without_them(tmp_path):
    job = write_edge_job(tmp_path)
    card = card_of(job)
    with pytest.raises(InputError, match="trained with the edges' columns 'amount', 'channel'"):
        check_scorable(card, ingested(job, {"data.edges.features": []})[1])
    with pytest.raises(InputError, match=r"the rows of target\.path lack"):
        check_scorable(card, ingested(job, with_pairs_apart(job))[1])


def test_a_jobs_rule_for_gaps_reaches_the_edges_of_a_model_that_had_none(tmp_path):
    job = write_edge_job(tmp_path)
    (card := card_of(job)).save(model := tmp_path / "model")
    change_edges(job, amount=[None, *edges_of(job).amount[1:]])
    with pytest.raises(InputError, match="1 in 'amount'"):
        ready_to_score(model, ingested(job)[1], "error")
    ready_to_score(model, ingested(job)[1], "mean")
    assert card_of(job, {"data.fill": "mean"}, warm=card).edge_transform.fill == "mean"

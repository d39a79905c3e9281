"""No link is read off its own message, and no held-out link reaches training by any path."""

import numpy as np
import pandas as pd
import pytest
import torch

from halograph.storage.graph import TRAIN
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.links import negatives
from halograph.trainer.work import prepare
from support.jobs import account_here, assign, losses
from support.pair_jobs import write_link_job

MODES = ("full", "sampled")
EXACT = {"precision": "float64", "epochs": 2, "steps_per_epoch": 3, "batch_size": 200}


def rewrite_edges(job, change):
    path = job.with_name("edges.parquet")
    change(pd.read_parquet(path)).to_parquet(path, index=False)


def pair_of(edges):
    return pd.Series([frozenset(ends) for ends in zip(edges.src, edges.dst, strict=True)], index=edges.index)


def prepared(assignment):
    part = Part(assignment, Transport(torch.device("cpu"), Events()))
    return part, *prepare(assignment, assignment.train, part)


def test_links_of_a_random_graph_score_at_chance_and_only_masked_training_knows_it(tmp_path):
    """Random features mark each node, so a model can find a link's own message among its inputs."""
    model, train = {"hidden": 32, "dropout": 0.0}, {"epochs": 12, "negatives": 1000, "weight_decay": 0.0}
    job = write_link_job(tmp_path, nodes=400, random=True, model=model, train=train)
    marks = list(np.random.default_rng(0).normal(size=(400, 16)))
    pd.read_parquet(tmp_path / "nodes.parquet").assign(features=marks).to_parquet(tmp_path / "nodes.parquet")
    masked, unmasked = (account_here(assign(job, 1, {"train.mask_batch": mask})) for mask in (True, False))

    chance_mrr, chance_loss = (1 / np.arange(1, 391)).mean(), np.log(390)
    assert masked.test["mrr"] < 1.7 * chance_mrr and unmasked.test["mrr"] < 1.7 * chance_mrr
    assert losses(masked)[-1] > chance_loss - 0.1
    assert losses(unmasked)[-1] < chance_loss - 0.5


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("model", "options"), [("gcn", {}), ("lightgcn", {}), ("sage", {"relations": 3}), ("gat", {"edge_features": True})]
)
def test_a_masked_step_sees_the_graph_without_its_links(tmp_path, mode, model, options):
    """It lacks their messages, those of their reverses and repeats, and their part in a degree."""
    sections = {"model": {"type": model, "dropout": 0.0}, "train": EXACT | {"mode": mode, "fanouts": [-1, -1]}}
    job = write_link_job(tmp_path, **options, **sections)
    part, trained, steps = prepared(assign(job, 1))
    step = next(steps.steps(0))
    steps.finish()
    ids = np.array(part.stored.ids().to_pylist())[part.nodes]
    links = part.pairs[step.batch.examples]
    taken = {frozenset(ends) for ends in zip(ids[links.src], ids[links.dst], strict=True)}

    rewrite_edges(job, lambda edges: edges[~pair_of(edges).isin(taken)])
    thinned = assign(job, 1)
    part.card.save(thinned.model)  # whose transforms were fitted on all training links
    other, again, without = prepared(thinned)
    again.module.load_state_dict(trained.module.state_dict())
    np.testing.assert_array_equal(other.keys, part.keys)
    expected = torch.cat(list(without.embed(step.batch.seeds)))
    torch.testing.assert_close(step.embeddings.detach(), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{"features": False}, {"edge_features": True}, {"two_sided": True}], ids=str)
def test_training_is_the_same_with_and_without_the_held_out_pairs(tmp_path, mode, options):
    """They leak neither through reverses and repeats, nor through degrees, transforms or the choice of negatives."""
    sections = {"model": {"type": "gat"}, "train": EXACT | {"mode": mode, "negatives": 9, "negatives_by": "popularity"}}
    job = write_link_job(tmp_path, data={"degrees": True, "normalize": "standard"}, **options, **sections)

    def with_twins(edges):
        held = edges[edges.split != "train"].assign(split="train")
        turned = held if options.get("two_sided") else held.rename(columns={"src": "dst", "dst": "src"})
        return pd.concat([edges, held, turned])

    rewrite_edges(job, with_twins)
    with_them = losses(account_here(assign(job, 1)))
    rewrite_edges(job, lambda edges: edges[~pair_of(edges).isin(set(pair_of(edges[edges.split != "train"])))])
    np.testing.assert_allclose(with_them, losses(account_here(assign(job, 1))), rtol=1e-9)


@pytest.mark.parametrize(("by", "from_queries"), [("uniform", False), ("popularity", False), ("popularity", True)])
@pytest.mark.parametrize("options", [{}, {"undirected": False}, {"relations": 3, "undirected": False}], ids=str)
def test_exactly_the_training_links_among_the_draws_are_left_out(tmp_path, monkeypatch, by, from_queries, options):
    monkeypatch.setattr(negatives, "LINKS_AT_ONCE", 200)
    monkeypatch.setattr(negatives, "MOST_LINKS_PER_QUERY", 0 if from_queries else np.inf)
    # With more draws than queries in a chunk, the queries have the fewer links.
    train = {"negatives": 60, "steps_per_epoch": 40} if from_queries else {"negatives": 12}
    job = write_link_job(tmp_path, train=train | {"negatives_by": by}, **options)
    part, _, mode = prepared(assign(job, 1))
    links, relations = part.pairs[part.stored.splits() == TRAIN], len(part.stored.relations)
    true = set(zip(links.src, links.relation, links.dst, strict=True))
    if relations or part.stored.undirected:
        true |= set(zip(links.dst, links.relation + relations, links.src, strict=True))
    if not relations:
        true |= {(node, 0, node) for node in part.owned}

    batch = next(mode.steps(0)).batch
    asked = batch.wanted[batch.sources][..., None], batch.relations[..., None], batch.wanted[batch.negatives][:, None]
    triples = zip(*(column.ravel() for column in np.broadcast_arrays(*asked)), strict=True)
    expected = [place for place, triple in enumerate(triples) if triple in true]
    assert len(expected) > 20 and batch.left_out.tolist() == expected


def test_only_destinations_are_drawn_where_the_graph_has_two_sides(tmp_path):
    part, _, mode = prepared(assign(write_link_job(tmp_path, two_sided=True, train={"negatives": 12}), 1))
    drawn = {node for step in mode.steps(0) for node in step.batch.wanted[step.batch.negatives].ravel()}
    assert len(drawn) > 40 and drawn <= set(part.pairs.dst[part.stored.splits() == TRAIN])


def test_nodes_that_first_appear_in_the_held_out_period_are_never_drawn(tmp_path):
    job = write_link_job(tmp_path, data={"edges": {"split_time": "day", "split": None}}, train={"negatives": 12})
    rewrite_edges(
        job, lambda edges: edges.assign(day=np.maximum(*(edges[x].str[1:].astype(int) for x in ("src", "dst"))))
    )
    part, _, mode = prepared(assign(job, 1))
    drawn = {node for step in mode.steps(0) for node in step.batch.wanted[step.batch.negatives].ravel()}
    assert len(drawn) > 80 and drawn <= set(part.seeds[TRAIN]) and len(part.seeds[TRAIN]) < 110

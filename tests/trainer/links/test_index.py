"""The approximate search for new links, and the recall that it reports."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from halograph.trainer.examples import link_scoring
from halograph.trainer.links import index
from support.jobs import assign
from support.link_oracle import predictions_of, scoring_of
from support.pair_jobs import write_link_job
from support.ranks import on_ranks

NODES, CROWD, WIDTH = 900, 3000, 15


def searches(transport, assignments):
    """The accounts and warnings of four searches: exact, with one list, with many, and careless."""
    rows, warnings, accounts = np.random.default_rng(0).normal(size=(NODES, WIDTH)).astype(np.float32), [], []
    transport.events.send = lambda kind, **fields: warnings.append(fields["message"]) if kind == "warning" else None
    link_scoring.MOST_EXACT_SCORES = NODES * NODES - 1
    for number, assignment in enumerate(assignments):
        index.LIST_SIZE = NODES if number == 1 else 16
        if number == 3:
            index.EFFORTS, index.LEAST_PROBES = ((1 / 8, 1),), 1
        scoring, source = scoring_of(transport, assignment, rows)
        accounts.append(scoring.score(assignment, source))
    return accounts, warnings


def test_the_index_offers_only_new_links_and_reports_the_share_of_the_best_that_it_found(tmp_path):
    job = write_link_job(tmp_path, nodes=NODES, model={"layers": 0, "hidden": WIDTH}, predict={"top_k": 5})
    base, ways = assign(job, 2), ("exact", "auto", "approximate", "approximate")
    assignments = [replace(base, search=how, scores=tmp_path / str(number)) for number, how in enumerate(ways)]
    accounts, warnings = on_ranks(2, searches, assignments)[0]
    assert [account.search["method"] for account in accounts] == ["exact", *["approximate"] * 3]
    assert accounts[0].test == accounts[3].test

    edges, (exact, *approximate) = pd.read_parquet(tmp_path / "edges.parquet"), map(predictions_of, assignments)
    known = {*zip(edges.src, edges.dst, strict=True), *zip(edges.dst, edges.src, strict=True)}
    for account, found in zip(accounts[1:], approximate, strict=True):
        offered, shared = set(zip(found.src, found.dst, strict=True)), found.merge(exact, on=["src", "dst"])
        assert len(offered) == len(found) == 5 * NODES
        assert not offered & known
        assert (found.src != found.dst).all()
        np.testing.assert_allclose(shared.score_x, shared.score_y, rtol=1e-5, atol=1e-5)
        assert account.search["recall"] == pytest.approx(len(shared) / len(exact), abs=1e-3)
    assert min(account.search["recall"] for account in accounts[1:3]) > 0.93 > 0.9 > accounts[3].search["recall"]
    assert len(warnings) == 1
    assert f"finds {accounts[3].search['recall']:.0%}" in warnings[0]


def recall_of_crowded_rows(transport, assignment):
    """Unit rows on a small patch of a sphere, as a cosine head gives after little training."""
    rows = np.zeros((CROWD, WIDTH), np.float32)
    rows[:, 0], rows[:, 1:4] = 1, np.random.default_rng(0).normal(scale=0.05, size=(CROWD, 3))
    index.LIST_SIZE, index.EFFORTS = 64, index.EFFORTS[:4]
    scoring, source = scoring_of(transport, assignment, rows / np.linalg.norm(rows, axis=1, keepdims=True))
    return scoring.score(assignment, source).search["recall"]


def test_the_index_tells_apart_embeddings_that_lie_close_together(tmp_path):
    predict = {"top_k": 5, "search": "approximate"}
    job = write_link_job(tmp_path, nodes=CROWD, model={"layers": 0, "hidden": WIDTH}, predict=predict)
    assert on_ranks(1, recall_of_crowded_rows, assign(job, 1))[0] > 0.95

"""Compact features train to the dense ones' result, on any number of ranks, and far fewer bytes cross."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from halograph.kernels.compact import BitRows, SparseRows
from halograph.kernels.cpu import block_gat
from halograph.storage.routes import Routes
from halograph.trainer.features import formats
from support.clusters import two_sites
from support.compact_jobs import NODES, words, write_compact_job, write_wordy_shop
from support.jobs import AS_AUTO, account_here, assign, change_nodes, losses
from support.pair_jobs import write_link_job
from support.ranks import on_ranks
from support.rehearsing import MODES, in_turn, scores_of
from support.typed_jobs import with_owners

TRAIN = {"epochs": 2, "precision": "float64", "batch_size": 64, "fanouts": [3, 2]}
# The table, the model, and whether its first product takes the rows compact.
CASES = {
    "gcn": ("words", {"type": "gcn"}, True),
    "sage": ("bits", {"type": "sage", "residual": True}, True),
    "gat": ("counts", {"type": "gat", "heads": 2}, True),
    "gatv2": ("bits", {"type": "gatv2"}, True),
    "transformer": ("words", {"type": "transformer"}, True),
    "as-auto": ("mixed", {"type": "gat", **AS_AUTO}, True),
    "gin": ("words", {"type": "gin"}, False),
    "levels": ("levels", {"type": "sage"}, False),
}


@contextmanager
def dense_rows():
    with patch.object(formats, "layouts_of", lambda graph, card, advance: (None,) * len(card.node_transforms)):
        yield


@contextmanager
def products():
    """Yields a list that gets the rows of each compact product."""
    seen = []

    def watching(kind):
        linear = kind.linear
        return patch.object(kind, "linear", lambda rows, *more: seen.append(len(rows)) or linear(rows, *more))

    with watching(SparseRows), watching(BitRows):
        yield seen


def assert_same(account, expected):
    np.testing.assert_allclose(losses(account), losses(expected), rtol=1e-9)
    assert account.test == pytest.approx(expected.test, rel=1e-9)


def job_of(folder, name, **train):
    kind, model, _ = CASES[name]
    return write_compact_job(folder, kind, model={"dropout": 0.3, **model}, train=TRAIN | train)


@pytest.mark.parametrize("name", CASES)
def test_every_model_learns_what_it_does_from_dense_rows(tmp_path, name):
    job = job_of(tmp_path, name)
    for mode, normalize in zip(MODES, ("row", "none"), strict=True):
        assignment = assign(job, 1, {"train.mode": mode, "data.normalize": normalize, "data.fill": "zero"})
        with products() as seen:
            account = account_here(assignment)
        with dense_rows():
            assert_same(account, account_here(assignment))
        assert bool(seen) == CASES[name][2]


@pytest.mark.parametrize("first", ["aggregates", "projects"])
def test_sampled_attention_trains_in_one_kernel_to_the_same_result(tmp_path, monkeypatch, first):
    assignment = assign(job_of(tmp_path, "gat", mode="sampled"), 1)
    monkeypatch.setattr(block_gat, "is_cheaper", lambda *_: first == "aggregates")
    monkeypatch.setattr(block_gat, "suits_projected", lambda *_: first == "projects")
    with patch.object(block_gat, "layer", wraps=block_gat.layer) as kernel:
        account = account_here(assignment)
    assert {call.args[2] is None for call in kernel.call_args_list} == {first == "projects"}
    monkeypatch.setattr(block_gat, "is_cheaper", lambda *_: False)
    monkeypatch.setattr(block_gat, "suits_projected", lambda *_: False)
    assert_same(account, account_here(assignment))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_sixteen_bits_follow_the_dense_rows(tmp_path, name, precision):
    assignment = assign(job_of(tmp_path, name, precision=precision, mode="sampled"), 1)
    account = account_here(assignment)
    with dense_rows():
        np.testing.assert_allclose(losses(account), losses(account_here(assignment)), rtol=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_the_embeddings_of_one_layer_are_its_features_unpacked(tmp_path, mode):
    job = write_compact_job(tmp_path, "words", model={"layers": 1}, train={"epochs": 1, "mode": mode})
    assignment = assign(job, 1, {"predict.embeddings": True})
    account_here(assignment)
    assert sorted(scores_of(assignment, "embedding").tolist()) == sorted(words(NODES).tolist())


@pytest.mark.parametrize(("model", "vectors"), [("lightgcn", 0), ("sage", 4)])
def test_links_take_compact_rows_alone_and_beside_vectors(tmp_path, model, vectors):
    job = write_link_job(tmp_path, nodes=120, features=True, model={"type": model})
    change_nodes(job, features=list(words(120)))
    assignment = assign(job, 1, {"data.nodes.embedding": vectors, "train.precision": "float64", "train.epochs": 2})
    with products() as seen:
        account = account_here(assignment)
    with dense_rows():
        assert_same(account, account_here(assignment))
    assert bool(seen) == (not vectors)


def test_a_champion_with_another_transform_gets_its_own_layout(tmp_path):
    job = job_of(tmp_path, "gcn", mode="sampled")
    champion = assign(job, 1, {"data.normalize": "standard"})
    expected = account_here(champion).val
    assert account_here(assign(job, 1), champion=champion.model).champion_val == pytest.approx(expected, rel=1e-9)


def test_ranks_send_the_compact_rows_and_agree_with_one_on_dense_rows(tmp_path):
    plain, attending = job_of(tmp_path / "gcn", "gcn"), job_of(tmp_path / "gat", "gat")
    typed = write_wordy_shop(tmp_path / "typed", train=TRAIN)
    timed = write_wordy_shop(tmp_path / "timed", timed=True, train=TRAIN)
    full, sampled = ({"train.mode": mode} for mode in MODES)
    runs = [(plain, sampled), (plain, full), (attending, full), (typed, full), (typed, sampled), (timed, sampled)]
    with dense_rows():
        alone = [account_here(assign(job, 1, changes)) for job, changes in runs]

    # Compact rows are never rounded, however slow the link.
    lossy = assign(plain, 4, sampled | {"cache.lossy_below": "500Mbit"}, cluster=two_sites())
    every_step = replace(Routes.direct(4, 2), project=frozenset({(0, 1), (2, 0)}))
    shared = [lossy, *(assign(job, 4, changes, routes=every_step) for job, changes in runs[1:3])]
    shared += [with_owners(job, 4, changes, {"item": 0}) for job, changes in runs[3:]]

    def compact_and_dense(transport):
        accounts = in_turn(transport, shared)
        with dense_rows():
            return accounts, in_turn(transport, [exact])[0]

    exact = assign(plain, 4, sampled, cluster=two_sites())
    accounts, dense = on_ranks(4, compact_and_dense)[0]
    for account, expected in zip(accounts, alone, strict=True):
        assert_same(account, expected)
    assert 0 < np.sum(accounts[0].history[0]["row_bytes"]) < np.sum(dense.history[0]["row_bytes"]) / 20

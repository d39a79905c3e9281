"""Learned vectors: their sparse updates, the fallback, and their life beyond one partition of one graph."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.vectors import VECTORS
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.model.model import Model
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.jobs import account_here, account_of, assign, losses, write_job
from support.pair_jobs import write_link_job
from support.ranks import on_ranks

SHALLOW = {"features": False, "model": {"layers": 0}}
TRAIN = {"epochs": 4, "precision": "float64", "negatives": 9, "lr": 0.05}


def stored(assignment):
    return pd.read_parquet(assignment.model / VECTORS).set_index("id").vector.sort_index()


def here():
    return Transport(torch.device("cpu"), Events())


def ids_of(part):
    return part.stored.ids().take(part.stored_indices()).to_pylist()


def test_a_step_moves_the_vectors_that_it_read_and_no_others(tmp_path):
    assignment = assign(write_link_job(tmp_path, **SHALLOW, train=TRAIN | {"batch_size": 8}), 1)
    part = Part(assignment, here())
    model, mode = prepare(assignment, assignment.train, part)
    optimiser = Optimiser(model, part, assignment.train)
    for _, step in zip(range(3), mode.steps(0), strict=False):
        before = model.vectors.values.clone()
        optimiser.backward(step)
        optimiser.update()
        moved = set((model.vectors.values != before).any(1).nonzero()[:, 0].tolist())
        assert moved <= set(step.batch.seeds) and len(step.batch.seeds) - 3 <= len(moved) < 40
    mode.finish()
    assert sum(parameter.numel() for parameter in model.module.parameters()) == 2 * 8  # the fallback alone is summed


@pytest.mark.parametrize("mode", [pytest.param("full", marks=pytest.mark.slow), "sampled"])
def test_a_run_resumes_on_other_workers_as_if_never_stopped(tmp_path, mode):
    job = write_link_job(tmp_path, features=False, model={"type": "lightgcn"}, train=TRAIN | {"mode": mode})
    whole = assign(job, 1)
    expected = account_here(whole)
    account_of(assign(job, 3, {"train.epochs": 2}, checkpoints=tmp_path / "checkpoints"), 3)
    checkpoint = latest_checkpoint(tmp_path / "checkpoints", pytest.fail)
    rest = assign(job, 2, {"mapping.strategy": "random"}, resume=checkpoint)
    found = account_of(rest, 2)
    np.testing.assert_allclose(losses(found), losses(expected), rtol=1e-8)
    assert found.best_epoch == expected.best_epoch
    np.testing.assert_allclose(np.stack(stored(rest)), np.stack(stored(whole)), atol=1e-8)


@pytest.fixture(scope="module")
def two_days(tmp_path_factory):
    """A model trained today, and tomorrow's job, in which `n7` has gone and `fresh` has its links."""
    folder = tmp_path_factory.mktemp("days")
    today = assign(write_link_job(folder / "today", **SHALLOW, train=TRAIN), 1)
    account_here(today)
    tomorrow = write_link_job(folder / "tomorrow", **SHALLOW, train=TRAIN)
    for name in ("edges.parquet", "nodes.parquet"):
        path = tomorrow.with_name(name)
        pd.read_parquet(path).replace("n7", "fresh").iloc[::-1].to_parquet(path, index=False)
    return today, tomorrow


def test_a_warm_start_finds_each_nodes_vector_on_tomorrows_graph_and_other_workers(two_days):

    def first_vectors(transport, assignment):
        part = Part(assignment, transport)
        return dict(zip(ids_of(part), prepare(assignment, assignment.train, part)[0].vectors.values, strict=True))

    today, tomorrow = two_days
    by_rank = on_ranks(3, first_vectors, assign(tomorrow, 3, warm_start=today.model))
    assert all(len(vectors) < 60 for vectors in by_rank)  # each holds its own share alone
    found, kept = by_rank[0] | by_rank[1] | by_rank[2], stored(today).drop("n7")
    np.testing.assert_array_equal([found[id] for id in kept.index], np.stack(kept))
    assert "n7" not in found and not np.allclose(found["fresh"], stored(today)["n7"])


def test_new_nodes_are_scored_with_a_fallback_that_was_trained(two_days):
    """`n119` has never had a link."""
    today, tomorrow = two_days
    part = Part(replace(assign(tomorrow, 1), model=today.model, train=None), here())
    model = Model.load(today.model, part.device)
    model.place(part)
    vectors, fallback = dict(zip(ids_of(part), model.vectors.settled(), strict=True)), model.fallback.vectors[0]
    assert [id for id in sorted(vectors) if torch.equal(vectors[id], fallback)] == ["fresh", "n119"]
    assert not torch.allclose(fallback, Model(today.card(), part.device).fallback.vectors[0], atol=0.01)


def test_a_task_on_nodes_learns_vectors_too_and_the_same_on_any_cluster(tmp_path):
    job = write_job(tmp_path, train={"epochs": 3, "precision": "float64"})
    alone, spread = (assign(job, workers, {"data.nodes.embedding": 4}) for workers in (1, 3))
    np.testing.assert_allclose(losses(account_of(spread, 3)), losses(account_here(alone)), rtol=1e-9)
    np.testing.assert_allclose(np.stack(stored(spread)), np.stack(stored(alone)), atol=1e-9)
    assert len(stored(alone)) > 100

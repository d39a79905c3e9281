"""A link model, with its learned vectors, comes out the same on one, two and three workers."""

import numpy as np
import pandas as pd
import pytest

from halograph.storage.vectors import VECTORS
from halograph.trainer.work import carry_out
from support.jobs import account_here, assign, losses
from support.pair_jobs import write_link_job
from support.ranks import on_ranks

JOBS = {
    "recommender": {
        "features": False,
        "two_sided": True,
        "model": {"type": "lightgcn", "link_head": "cosine"},
        "train": {"mask_batch": False, "negatives_by": "popularity"},
    },
    "features and vectors": {
        "data": {"nodes": {"embedding": 4}},
        "model": {"type": "gcn", "link_head": "mlp"},
        "train": {"loss": "binary"},
    },
    "edge features": {
        "edge_features": True,
        "model": {"type": "gatv2", "heads": 2},
        "train": {"loss": "bpr", "edge_share": 0.5},
    },
    "knowledge graph": {
        "features": False,
        "relations": 3,
        "undirected": False,
        "model": {"layers": 0},
        "train": {"embedding_penalty": 0.01},
    },
    "listwise": {"model": {"layers": 0}, "train": {"loss": "listwise", "negatives_by": "popularity"}},
}
CLUSTERS = {2: {"mapping.strategy": "random", "reorder": "rcm"}, 3: {"reorder": "degree", "cache.size": "10%"}}


def vectors_of(assignment):
    if not (assignment.model / VECTORS).exists():
        return {}
    table = pd.read_parquet(assignment.model / VECTORS)
    return dict(zip(table.id, table.vector, strict=True))


@pytest.mark.parametrize("mode", ["full", pytest.param("sampled", marks=pytest.mark.slow)])
def test_losses_metrics_and_vectors_agree(tmp_path, mode):
    train = {"mode": mode, "precision": "float64", "epochs": 2, "steps_per_epoch": 3, "batch_size": 200, "negatives": 9}
    jobs = [write_link_job(tmp_path / name, **job | {"train": train | job["train"]}) for name, job in JOBS.items()]
    alone = [assign(job, 1) for job in jobs]
    expected = [account_here(assignment) for assignment in alone]
    assert [len(vectors_of(assignment)) > 100 for assignment in alone] == [True, True, False, True, False]

    for workers, overrides in CLUSTERS.items():
        spread = [assign(job, workers, overrides) for job in jobs]
        found = on_ranks(workers, lambda transport, all: [carry_out(each, transport) for each in all], spread)[0]
        for name, ours, theirs, *assignments in zip(JOBS, found, expected, spread, alone, strict=True):
            np.testing.assert_allclose(losses(ours), losses(theirs), rtol=1e-8, err_msg=name)
            assert ours.test == pytest.approx(theirs.test, rel=1e-6), name
            vectors, wanted = map(vectors_of, assignments)
            assert vectors.keys() == wanted.keys()
            np.testing.assert_allclose([vectors[id] for id in wanted], list(wanted.values()), atol=1e-8, err_msg=name)

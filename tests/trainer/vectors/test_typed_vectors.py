"""In a typed graph only some types have vectors. The others take no memory and send no bytes."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.vectors import VECTORS
from halograph.trainer.distributed.part import Part
from halograph.trainer.work import prepare
from support.jobs import account_here, account_of, assign, losses
from support.ranks import on_ranks
from support.tables import write_shop
from support.typed_jobs import with_owners

ITEM, TAG = 0, 3
SETTINGS = {"data": {"node_types": {"item": {"embedding": 8}}}, "train": {"epochs": 4, "precision": "float64"}}
LACKING = {"item": 1, "tag": 1}


def stored_vectors(assignment):
    rows = pq.read_table(assignment.model / VECTORS).to_pylist()
    return {(row["type"], row["id"]): row["vector"] for row in rows}


def test_other_types_get_zeros_for_no_bytes_and_a_new_node_gets_its_own_types_fallback(tmp_path):
    assignment = with_owners(write_shop(tmp_path, **SETTINGS), 2, {}, LACKING)

    def check(transport):
        part = Part(assignment, transport)
        model = prepare(assignment, assignment.train, part)[0]
        table, nodes = model.vectors, np.random.default_rng(0).permutation(len(part.nodes)).astype(np.int32)
        by_type = model.fallback.vectors.detach() * torch.tensor([[kind in (ITEM, TAG)] for kind in range(5)])
        expected = by_type[part.node_types.astype(np.int64)]
        transport.bytes_to[:] = 0
        assert torch.equal(table.take(table.look_up(nodes), None), expected[nodes])
        for span in (slice(None), slice(30, 170)):
            assert torch.equal(table.settled(span), expected[part.owned[span]])
        return len(table.values), int(transport.bytes_to.sum())

    count = 30 + 6
    assert on_ranks(2, check) == [(count, 8 + count * 8 * 8), (0, 8 + count * 4)]


@pytest.mark.parametrize("mode", ["full", pytest.param("sampled", marks=pytest.mark.slow)])
def test_vectors_are_stored_by_type_and_resume_on_other_workers(tmp_path, mode):
    job, settings = write_shop(tmp_path, **SETTINGS), {"train.mode": mode}
    whole, resumed = assign(job, 1, settings), assign(job, 1, settings)
    expected = account_here(whole)
    begun = replace(with_owners(job, 2, settings | {"train.epochs": 2}, LACKING), checkpoints=tmp_path / "checkpoints")
    account_of(begun, 2)
    found = account_here(resumed, resume=latest_checkpoint(begun.checkpoints))
    np.testing.assert_allclose(losses(found), losses(expected), rtol=1e-9)

    wanted, vectors = stored_vectors(whole), stored_vectors(resumed)
    assert vectors.keys() == wanted.keys() == stored_vectors(begun).keys()
    assert {kind for kind, _ in wanted} == {"item", "tag"} and {("item", "7"), ("tag", "t1")} < wanted.keys()
    np.testing.assert_allclose([vectors[name] for name in wanted], list(wanted.values()), atol=1e-9)

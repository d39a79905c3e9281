"""What the rehearsal's ranks do, and how their results are compared with a CPU's."""

import gc
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch

from halograph.storage.assignment import Account
from halograph.trainer import loop
from halograph.trainer.device import runtime
from halograph.trainer.work import carry_out
from support.gpus import CARDS, counting
from support.jobs import AS_AUTO

MODES = ("full", "sampled")
MODELS = {
    "gcn": {"type": "gcn"},
    "sage": {"type": "sage"},
    "sage-max": {"type": "sage", "aggr": "max", "layer_norm": True, "residual": True},
    "gin": {"type": "gin", "aggr": "mean"},
    "gat": {"type": "gat", "heads": 2},
    "as-auto": {"type": "gat", **AS_AUTO},
    "gatv2": {"type": "gatv2", "heads": 2},
    "transformer": {"type": "transformer", "heads": 2},
}
# In the first two epochs, graphs derive their arrays and kernels check themselves. The last writes a checkpoint.
STEADY_EPOCH, EPOCHS = 2, 4


def in_turn(transport, assignments):
    accounts = []
    for assignment in assignments:
        transport.barrier()  # it may read what rank 0 wrote for the one before
        accounts.append(carry_out(assignment, transport))
    return accounts


@dataclass(frozen=True)
class Watched:
    account: Account
    peak_bytes: int
    steps: int  # of an epoch
    counts: Counter  # of a steady epoch: its steps, and in full mode its validation too


def watched(transport, assignment):
    gpu, device, train_epoch, seen = runtime(transport.device), transport.device, loop.train_epoch, {}
    if CARDS:  # cuBLAS takes its workspaces, which are part of the headroom and not of the plan
        weights = torch.ones(64, 64, device=device, requires_grad=True)
        torch.nn.functional.linear(weights, weights, weights[0]).sum().backward()
    gc.collect()
    gpu.reset_peak_memory_stats(device)
    before = gpu.memory_allocated(device)

    def counted_epoch(part, mode, optimiser, epoch):
        window.close()
        if epoch == STEADY_EPOCH:
            seen.update(counts=window.enter_context(counting()), steps=mode.steps_per_epoch)
        record = train_epoch(part, mode, optimiser, epoch)
        if assignment.train.mode == "sampled":
            window.close()
        return record

    with ExitStack() as window, patch.object(loop, "train_epoch", counted_epoch):
        account = carry_out(assignment, transport)
    return Watched(account, gpu.max_memory_allocated(device) - before, seen.get("steps"), seen.get("counts"))


def assert_within_budget(run, mode, keeps_embeddings=False):
    """The counts that docs/guides/gpu-training.md gives."""
    counts = run.counts
    assert counts["launches"] > 0
    assert counts["blocking_uploads"] == 0, counts
    if mode == "full":
        assert counts["syncs"] <= 1 and counts["waits"] <= 1 and counts["uploads"] == 0, counts
    else:
        assert counts["syncs"] == 0 and counts["waits"] <= run.steps, counts
        assert counts["uploads"] <= run.steps * (9 + 4 * keeps_embeddings), counts


def assert_alike(account, expected, tolerance=1e-3):
    losses, expected_losses = ([record["loss"] for record in each.history] for each in (account, expected))
    np.testing.assert_allclose(losses, expected_losses, rtol=tolerance)
    assert account.test["loss"] == pytest.approx(expected.test["loss"], rel=tolerance)


def scores_of(assignment, name="scores"):
    return np.concatenate([np.load(path) for path in sorted(assignment.scores.glob(f"{name}-*.npy"))])

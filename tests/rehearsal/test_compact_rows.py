"""GPU ranks hold and send compact rows, and unpack them without waiting for the device."""

import pytest

from support.compact_jobs import NODES, columns_of
from support.gpus import on_gpus
from support.jobs import change_nodes
from support.planned import job_on, plan, write_tables
from support.ranks import on_ranks
from support.rehearsing import EPOCHS, MODES, assert_alike, assert_within_budget, in_turn, watched

pytestmark = pytest.mark.rehearsal


def test_compact_rows_give_a_cpus_results_within_the_budget_of_waits(tmp_path):
    plans = []
    for kind, mode in zip(("bits", "counts"), MODES, strict=True):
        data = write_tables(tmp_path / kind, NODES, 6, 1)
        change_nodes(tmp_path / kind / "job.yaml", **columns_of(kind))
        train = {"mode": mode, "epochs": EPOCHS, "batch_size": 64, "fanouts": (4, 3)}
        plans.append(plan(job_on(data, {"type": "sage", "hidden": 16}, train), tmp_path, 2))
    assert len(list(tmp_path.glob("stages/ingest/*/layouts/*"))) == 2
    expected = on_ranks(2, in_turn, [each.assignment for each in plans])[0]
    again = [each.again() for each in plans]
    runs = on_gpus(2, lambda transport: [watched(transport, each) for each in again])[0]
    for mode, run, on_cpu in zip(MODES, runs, expected, strict=True):
        assert_alike(run.account, on_cpu)
        assert run.account.history[0]["row_bytes"] == on_cpu.history[0]["row_bytes"]
        assert_within_budget(run, mode)

"""Rows of unlike widths on two GPU ranks: in either tier, and where a GPU has no room for its own."""

import numpy as np
import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.cache_plan import CachePlan
from halograph.tasks.cache import Room
from support.gpus import CARDS, on_gpus
from support.jobs import assign
from support.planned import plan
from support.ranks import on_ranks
from support.rehearsing import EPOCHS, assert_alike, in_turn, watched
from support.wide_shop import write_wide_shop

pytestmark = pytest.mark.rehearsal

RANDOM = {"strategy": "random"}
SCALE = 100 if CARDS else 1  # CUDA's allocator rounds by up to a megabyte, which would swamp a small job


def test_the_tiers_and_a_spill_give_a_cpus_result(tmp_path):
    job = write_wide_shop(tmp_path, train={"mode": "sampled", "epochs": 2, "batch_size": 16}, mapping=RANDOM)
    expected = on_ranks(2, in_turn, [assign(job, 2)])[0][0]
    tiers, spilled = (assign(job, 2, room=Room(6000, 1 << 20, spills)) for spills in (False, True))
    for rank in CachePlan.open(spilled.cache).ranks:
        assert 0 < rank.device_elements(201, 8) * 4 <= 3000 and rank.hot_rows == sum(x.hot_rows for x in rank.types) > 0
    for account in on_gpus(2, in_turn, [tiers, spilled])[0]:
        assert_alike(account, expected)
        last = account.history[-1]["ranks"]
        assert 0 < sum(last["cache_host_hits"]) <= sum(last["cache_hits"])


@pytest.mark.parametrize(("timed", "mode"), [(False, "full"), (True, "sampled")])
def test_a_typed_job_keeps_to_its_plan(tmp_path, timed, mode):
    train = {"mode": mode, "epochs": EPOCHS, "batch_size": 200 * SCALE}
    job = write_wide_shop(tmp_path, timed=timed, users=60 * SCALE, orders=400 * SCALE, train=train, mapping=RANDOM)
    planned = plan(load_job(job), tmp_path, 2)
    expected = on_ranks(2, in_turn, [planned.assignment])[0][0]
    runs = on_gpus(2, watched, planned.again())
    assert_alike(runs[0].account, expected)
    shares = np.divide([run.peak_bytes for run in runs], planned.memory_bytes)
    print(f"shares of the plan {shares.round(2).tolist()}; in {runs[0].steps} steps {runs[0].counts}")
    assert (shares <= 1).all(), shares

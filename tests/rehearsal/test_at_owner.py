"""Hidden rows cross between GPUs without making the host wait."""

import pytest

from halograph.storage.routes import LayerRoutes, Routes
from support.gpus import on_gpus
from support.planned import job_on, plan, write_tables
from support.ranks import on_ranks
from support.rehearsing import EPOCHS, assert_alike, in_turn, watched

pytestmark = pytest.mark.rehearsal


def test_a_layer_at_its_owners_gives_a_cpus_results_for_one_more_upload_a_step(tmp_path):
    train = {"mode": "sampled", "precision": "float64", "epochs": EPOCHS, "batch_size": 64, "fanouts": (4, 3)}
    planned = plan(job_on(write_tables(tmp_path, 200, 6, 16), {"type": "sage", "hidden": 8}, train), tmp_path, 2)
    one_way = Routes((0, 1), (LayerRoutes(at_owner=frozenset([(0, 1)])), LayerRoutes()))
    [expected] = on_ranks(2, in_turn, [planned.again(routes=Routes.direct(2, 2))])[0]
    for run in on_gpus(2, watched, planned.again(routes=one_way)):
        assert_alike(run.account, expected, 1e-8)
        assert run.account.history[0]["row_bytes"] != expected.history[0]["row_bytes"]
        assert run.counts["syncs"] == run.counts["blocking_uploads"] == 0, run.counts
        assert run.counts["waits"] <= run.steps and run.counts["uploads"] <= run.steps * (9 + 1), run.counts

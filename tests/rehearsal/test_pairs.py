"""Links and edges on two GPU ranks give a CPU's results, within the plan's memory."""

from dataclasses import replace

import numpy as np
import pytest

from halograph.storage.checkpoints import latest_checkpoint
from support.gpus import CARDS, on_gpus
from support.pair_jobs import write_edge_job, write_link_job
from support.planned import pair_job, plan
from support.ranks import on_ranks
from support.rehearsing import EPOCHS, MODES, assert_alike, in_turn, watched

pytestmark = pytest.mark.rehearsal

LINKS, EDGES = {"write": write_link_job}, {"write": write_edge_job}
JOBS = {
    "lightgcn": {**LINKS, "model": {"type": "lightgcn", "link_head": "cosine"}, "features": False, "two_sided": True},
    "masked gcn": {**LINKS, "model": {"link_head": "mlp"}, "vectors": 4, "train": {"loss": "bpr"}},
    "complex": {
        **LINKS,
        "model": {"layers": 0},
        "train": {"embedding_penalty": 0.01, "negatives": 32, "negatives_by": "popularity"},
        "features": False,
        "relations": 3,
        "undirected": False,
    },
    "listwise": {**LINKS, "model": {"layers": 0}, "train": {"loss": "listwise", "negatives": 32}},
    "edge classes": {**EDGES, "model": {"type": "gatv2", "head": True, "label_inputs": True}, "edge_features": True},
    "edge numbers": {**EDGES, "model": {"type": "sage"}, "labels": "number", "vectors": 4},
}
NODES = 20_000 if CARDS else 200  # CUDA's allocator rounds by up to a megabyte, which would swamp a small job


@pytest.mark.parametrize("name", JOBS)
def test_pairs_train_resume_and_predict_as_on_a_cpu(tmp_path, name):
    settings = JOBS[name] | {"model": JOBS[name]["model"] | {"hidden": 8}}
    train = {"epochs": EPOCHS, "steps_per_epoch": 2, "batch_size": 3 * NODES, **settings.pop("train", {})}
    modes = MODES if settings["model"].get("layers") != 0 else ["sampled"]
    jobs = [pair_job(folder=tmp_path, nodes=NODES, train=train | {"mode": mode}, **settings) for mode in modes]
    plans = [plan(job, tmp_path, 2) for job in jobs]
    expected = on_ranks(2, in_turn, [each.assignment for each in plans])[0]

    def interrupted(transport, first, second, scoring):
        in_turn(transport, [first])
        transport.barrier()
        resumed = watched(transport, replace(second, resume=latest_checkpoint(first.checkpoints)))
        return resumed, in_turn(transport, [scoring])[0]

    runs = []
    for mode, planned in zip(modes, plans, strict=True):
        first = planned.again(train=replace(planned.assignment.train, epochs=1), checkpoints=tmp_path / mode)
        second = planned.again(champion=planned.assignment.model)
        runs.append((first, second, planned.again(train=None, model=second.model)))
    by_rank = on_gpus(2, lambda transport: [interrupted(transport, *each) for each in runs])

    for mode, on_cpu, (run, scored) in zip(modes, expected, by_rank[0], strict=True):
        print(f"{name}, {mode}: in {run.steps} steps {run.counts}")
        assert_alike(run.account, on_cpu)
        assert run.account.champion_val["loss"] == pytest.approx(on_cpu.val["loss"], rel=1e-3)
        assert run.account.baselines.keys() == on_cpu.baselines.keys()
        assert scored.test["loss"] == pytest.approx(on_cpu.test["loss"], rel=1e-3)
        assert run.counts["launches"] > 0
        if mode == "sampled":  # in full mode the counts take in validation, which waits for each block of scores
            assert run.counts["blocking_uploads"] == 0 and run.counts["syncs"] <= 1, run.counts
            assert run.counts["waits"] <= run.steps, run.counts
    peaks = np.transpose([[run.peak_bytes for run, _ in found] for found in by_rank])
    shares = peaks / [planned.memory_bytes for planned in plans]
    print(f"{name}: shares of the plan {shares.round(2).tolist()}")
    assert (shares <= 1).all(), shares

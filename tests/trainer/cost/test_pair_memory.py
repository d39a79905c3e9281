"""The plan's memory covers a whole run on links or edges: training, ranking, baselines and predictions."""

import numpy as np
import pytest

from halograph.storage.settings.job import CacheSettings
from halograph.trainer.work import carry_out
from support.pair_jobs import write_edge_job, write_link_job
from support.planned import pair_job, plan
from support.ranks import on_ranks

LINKS, EDGES = {"write": write_link_job}, {"write": write_edge_job}
JOBS = {
    "lightgcn": {**LINKS, "model": {"type": "lightgcn", "layers": 3}, "features": False, "two_sided": True},
    "complex": {**LINKS, "model": {"layers": 0}, "features": False, "relations": 4, "undirected": False},
    "gcn with vectors": {**LINKS, "model": {"link_head": "mlp"}, "vectors": 32},
    "gatv2 with edge features": {**LINKS, "model": {"type": "gatv2"}, "edge_features": True},
    "edges": {**EDGES, "model": {"type": "sage", "head": True, "label_inputs": True}, "edge_features": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_predicted_memory_covers_the_measured_peak(tmp_path, name):
    from benchmarks.clusters.ranks import peak_during

    trains = [{"mode": mode, "epochs": 2, "steps_per_epoch": 2, "batch_size": 4096} for mode in ("full", "sampled")]
    no_cache = CacheSettings(policy="none")
    jobs = [pair_job(folder=tmp_path, nodes=3000, train=train, cache=no_cache, **JOBS[name]) for train in trains]
    plans = [plan(job, tmp_path, 2, "200MB", gpu=False) for job in jobs]

    def peaks(transport, assignments):
        return [peak_during(lambda each=each: carry_out(each, transport)) for each in assignments]

    measured = np.transpose(on_ranks(2, peaks, [each.assignment for each in plans]))
    ratios = measured / [each.memory_bytes for each in plans]
    assert (ratios > 0.33).all() and (ratios <= 1).all(), ratios

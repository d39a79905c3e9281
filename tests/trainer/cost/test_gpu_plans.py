"""What the plan does differently for GPUs. tests/rehearsal compares it with what they then take."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest

from halograph.storage.cache_plan import CachePlan
from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.cache import Room, plan_cache
from halograph.tasks.map.estimator import Estimator
from halograph.tasks.map.loads import Sampling
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import HOST
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.sampled.batches import Batches
from support import planned
from support.clusters import declared
from support.planned import job_on, plan, write_tables

SAMPLED = {"mode": "sampled", "batch_size": 16, "fanouts": (2, 2)}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return folder, write_tables(folder, 8000, 4, 256, training=0.05)


def test_fetches_are_priced_on_the_hosts_links_and_full_mode_on_nccls(tables):
    folder, data = tables
    job = job_on(data, {"hidden": 8}, SAMPLED)
    assignment = plan(job, folder, 2).assignment
    graph, workload = StoredGraph.open(assignment.graph), Workload.of(job, 256, 3)
    fast, slow = (declared({"w": {"count": 3, "gpu": True}}, {"default": {"rate": r}}) for r in ("400Gbit", "10Mbit"))
    both = replace(fast, host_links=slow.links, host_shared=slow.shared)
    assert ClusterProfile.from_json(json.loads(json.dumps(asdict(both)))) == both

    def estimate(cluster, sampling):
        owner = (np.arange(graph.num_nodes) % 2).astype(np.int32)
        return Estimator(graph.topology(), graph.keys(), workload, cluster, sampling).direct(owner, (0, 1)).estimate

    sampling = Sampling(graph.splits() == TRAIN, (2, 2), 16, 0)
    assert estimate(both, sampling).row_seconds == estimate(slow, sampling).row_seconds
    assert estimate(both, sampling).gradient_seconds == pytest.approx(estimate(fast, sampling).gradient_seconds)
    assert estimate(both, sampling).seconds > 2 * estimate(fast, sampling).seconds
    assert estimate(both, None).seconds == estimate(fast, None).seconds

    parts = Stage("partition", assignment.partition.name, assignment.partition, {}, True)
    with StageStore(folder) as store, ThreadPoolExecutor(1) as pool:
        cache = plan_cache(job, graph, workload, parts, both.subset([0, 2]), [Room(1 << 30)] * 2, store, pool)
    assert CachePlan.open(cache.folder).ranks[0].byte_seconds[1] == slow.byte_seconds[0, 1]


def test_a_small_gpu_keeps_the_likeliest_rows_where_a_small_cpu_maps_them_from_a_file(tables, monkeypatch):
    folder, data = tables
    job = job_on(data, {"hidden": 8}, SAMPLED)
    assert not CachePlan.open(plan(job, folder, 1).assignment.cache).spills(0)
    assignment = plan(job, folder, 1, "4MB").assignment
    hottest = CachePlan.open(assignment.cache).hottest(0)
    batches = Batches(Part(assignment, Transport(HOST, Events())), job.train, 2)
    needed = np.concatenate([batches.sample(step).blocks[0].nodes for step in range(50)])
    assert np.isin(needed, hottest).mean() > 3 * len(hottest) / 8000 > 0  # far more than any rows would serve
    assert not CachePlan.open(assignment.cache).maps(0)

    on_cpu = plan(job, folder, 1, "4MB", gpu=False)
    assert CachePlan.open(on_cpu.assignment.cache).maps(0) and not CachePlan.open(on_cpu.assignment.cache).spills(0)
    assert on_cpu.memory_bytes[0] <= 4e6
    with pytest.raises(InputError, match="The graph does not fit"):  # not even a step's rows
        plan(job, folder, 1, "500kB", gpu=False)
    monkeypatch.setattr(planned, "HOST_BYTES", 5_000_000)
    small_host = CachePlan.open(plan(job, folder, 1, "4MB").assignment.cache)
    assert small_host.maps(0) and small_host.spills(0)

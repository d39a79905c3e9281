"""What GPU ranks measure and report: their profile, their time, and whether they are waiting for a peer."""

import io
import time

import pytest
import torch

from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.job import ModelSettings
from halograph.trainer.cost import probes
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import free_memory, now
from halograph.trainer.events import Events
from halograph.trainer.measure import link_probe
from halograph.trainer.measure.meter import Meter
from halograph.trainer.requests import ProfileCluster, SelfCheck
from halograph.trainer.work import carry_out
from support.gpus import CARDS, counting, on_gpus
from support.planned import job_on, plan, write_tables

pytestmark = pytest.mark.rehearsal


def test_a_profile_has_free_memory_less_headroom_and_the_links_of_both_transports():
    def profile(transport):
        if not CARDS:
            probes.GPU_SCALE, probes.MOST_NODES, link_probe.MOST_NCCL_BYTES = 1, 256, 1 << 20
        assert SelfCheck().carry_out(transport) == {"kernel": None, "collective": None}
        request = ProfileCluster(Workload(ModelSettings(hidden=16), 16, 4, "float32", "native"), ["here", "there"])
        return request.carry_out(transport), free_memory(transport.device)

    results, free = zip(*on_gpus(2, profile), strict=True)
    workers = [{"name": "w", **result["speed"], "memory_bytes": result["gpu_bytes"]} for result in results]
    cluster = ClusterProfile.from_json({**results[0], "workers": workers})
    print(cluster)
    assert all(worker.is_gpu for worker in cluster.workers)
    assert 0.7 * free[0] < cluster.workers[0].memory_bytes < 0.95 * free[0]
    assert len(cluster.host_links) == len(cluster.links) == 1 and cluster.host_links != cluster.links


def test_a_rank_warns_if_its_gpu_has_less_free_memory_than_the_plan_counts_on(tmp_path):
    planned = plan(
        job_on(write_tables(tmp_path, 60, 2, 16), {"type": "sage", "hidden": 16}, {"epochs": 1}), tmp_path, 1
    )

    def events_of(transport, assignment):
        transport.events = Events(sink := io.StringIO())
        carry_out(assignment, transport)
        return sink.getvalue()

    assignments = [planned.again(memory_bytes=(size,)) for size in (10**8, 10**13)]
    [(roomy, crowded)] = on_gpus(1, lambda transport: [events_of(transport, each) for each in assignments])
    assert "the plan counts on 10,000.0 GB" in crowded and "warning" not in roomy


def test_the_meter_books_the_devices_time_and_waits_once():
    def timed(transport):
        with counting() as counts:
            meter = Meter(transport.device)
            for _ in range(5):
                with meter.phase("sample"):
                    time.sleep(0.02)
                torch.ones(8, device=transport.device).exp()
            seconds = meter.seconds()
        return seconds, counts

    [(seconds, counts)] = on_gpus(1, timed)
    assert (counts["syncs"], counts["waits"]) == (0, 1)
    assert seconds["sample"] > 0.05 and seconds["fetch"] == seconds["wait"] == 0


def test_a_rank_counts_as_waiting_while_its_gpu_is_in_a_collective_that_the_host_has_left():
    def late_peer(transport):
        values = torch.ones(8, device=transport.device)
        now(transport.device)
        transport.barrier()
        time.sleep(1.0 * transport.rank)
        before = transport.events.is_waiting()
        transport.sum(values)
        if not CARDS:  # the stand-in's device comes as far as the collective
            transport._queued[-1][0].synchronize()
        time.sleep(0.3)
        during = transport.events.is_waiting()
        now(transport.device)
        return before, during, transport.events.is_waiting()

    punctual, late = on_gpus(2, late_peer)
    assert punctual == (False, True, False) and not late[0]

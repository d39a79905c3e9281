"""What jobs on links and edges ask of the planner: their weights, steps, seeds, timings, routes and refusals."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import MappingSettings
from halograph.storage.settings.site import Site
from halograph.storage.stages import StageStore
from halograph.tasks.feasibility import check_memory
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.stage import check_fit, place
from halograph.tasks.workload import workload_of
from halograph.trainer.cost.probes import for_timing_orderings, for_timing_speeds
from halograph.trainer.cost.workload import Workload
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.examples import examples_in
from halograph.trainer.measure.compute_probe import Timer, measure_orderings, random_blocks
from halograph.trainer.model.model import Model
from support.clusters import declared
from support.pair_jobs import write_edge_job, write_link_job
from support.planned import pair_job, plan

CPU = torch.device("cpu")
LINKS, EDGES = {"write": write_link_job}, {"write": write_edge_job}
FEW = {"negatives": 4, "edge_share": 0.5}
JOBS = {
    "lightgcn": {**LINKS, "model": {"type": "lightgcn"}, "train": FEW, "features": False, "two_sided": True},
    "no layers": {**LINKS, "model": {"layers": 0}, "train": {"batch_size": 40}, "features": False, "relations": 2},
    "no layers but features": {
        **LINKS,
        "model": {"layers": 0, "projection": True, "link_head": "mlp"},
        "train": {"batch_size": 40, "negatives_by": "popularity"},
        "vectors": 4,
    },
    "edges": {**EDGES, "model": {"type": "gatv2", "head": True, "label_inputs": True}, "edge_features": True},
}


def prepared(folder, name):
    job = pair_job(folder=folder, **JOBS[name])
    assignment = plan(job, folder, 1, gpu=False).assignment
    graph = StoredGraph.open(assignment.graph)
    return job, assignment, graph, workload_of(job, assignment.card(), graph)


@pytest.mark.parametrize("name", JOBS)
def test_the_workload_has_the_models_weights_and_the_schedules_steps_and_seeds(tmp_path, name):
    job, assignment, graph, workload = prepared(tmp_path, name)
    assert workload.parameters == sum(x.numel() for x in Model(assignment.card(), CPU).module.parameters())
    assert Workload.from_json(asdict(workload)) == workload

    part = Part(assignment, Transport(CPU, Events()))
    schedule = examples_in(graph).schedule(part, job.train, whole=job.mode == "full")
    batches = [schedule.batch(step) for step in range(24)]
    assert workload.pairs.steps == schedule.steps_per_epoch > 1
    assert workload.pairs.examples == max(len(batch.examples) for batch in batches)
    expected = PairDraws.of(graph, type(part.objective), workload.pairs).chance().sum()
    assert expected == pytest.approx(np.mean([len(batch.seeds) for batch in batches]), rel=0.05)

    speeds, orderings = for_timing_speeds(workload, 1 << 30, False), for_timing_orderings(workload, 1 << 30, 100)
    assert any(layer.parameters for layer in speeds.layers)  # or there would be no dense speed to measure
    for timed in (speeds, replace(speeds, on_blocks=True)):
        Timer(timed, CPU).step(random_blocks(timed, 20, 2))()
    if job.mode == "full":
        as_stored = {"none": np.arange(graph.num_nodes, dtype=np.int32)}
        assert measure_orderings(Timer(orderings, CPU), graph.folder, as_stored)["none"] > 0


def test_vectors_are_refused_only_where_all_workers_together_lack_the_room(tmp_path):
    job, _, _, workload = prepared(tmp_path, "no layers")

    def check(workers):
        site = Site(profile=DeclaredProfile(workers={"w": {"count": workers, "memory": "4GB"}}))
        check_memory(job, workload, 10**7, site, [])

    with pytest.raises(InputError, match=r"10,000,000 nodes take 10.2 GB .* data.nodes.embedding below 64"):
        check(2)
    check(3)


def test_vectors_are_summed_on_a_slow_link_and_a_refusal_names_their_keys(tmp_path):
    job = pair_job(write_link_job, tmp_path, {"type": "lightgcn"}, features=False, two_sided=True, nodes=600)
    job = replace(job, mapping=MappingSettings(strategy="equal"))
    assignment = plan(job, tmp_path, 1, gpu=False).assignment
    graph = StoredGraph.open(assignment.graph)
    workload = workload_of(job, assignment.card(), graph)
    cluster = declared({"w": {"count": 2, "memory": "1MB"}}, {"default": {"rate": "1Mbit"}})
    roomy = replace(cluster, workers=tuple(replace(worker, memory_bytes=1 << 30) for worker in cluster.workers))
    with StageStore(tmp_path) as store, ThreadPoolExecutor(1) as pool:
        fast, tight = (place(job, graph, workload, x, store, pool, keep_all=True) for x in (roomy, cluster))
    assert fast.forecast.routes.project and fast.forecast.routes.layers[0].sums
    assert np.sum(fast.forecast.gradient_bytes) < 600 * workload.vector_bytes  # they are not in the dense sum
    with pytest.raises(InputError, match=r"train\.steps_per_epoch.* data\.nodes\.embedding"):
        check_fit(job, tight, cluster)

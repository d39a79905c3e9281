"""On every route, steps on links give one worker's gradients and vectors, and send about the planned bytes."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.routes import EVERY_DEGREE, LayerRoutes, Routes
from halograph.tasks.map.stage import Problem
from halograph.tasks.workload import workload_of
from halograph.trainer.distributed.part import Part
from halograph.trainer.objectives import objective_of
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.clusters import declared
from support.jobs import assign
from support.pair_jobs import write_link_job
from support.ranks import on_ranks

VECTORS = {"data": {"nodes": {"embedding": 4}}}
slow = pytest.mark.slow
JOBS = [
    pytest.param({"model": {"type": "lightgcn"}, "features": False, "two_sided": True}, id="lightgcn"),
    pytest.param({"model": {"type": "gcn"}, "relations": 3, "undirected": False, **VECTORS}, id="parallel edges"),
    pytest.param({"model": {"type": "lightgcn"}, **VECTORS}, id="lightgcn with features", marks=slow),
    pytest.param({"model": {"type": "sage", "link_head": "mlp", "head": True}}, id="mean", marks=slow),
    pytest.param({"model": {"type": "gin", "projection": True}, "features": False}, id="gin", marks=slow),
    pytest.param({"model": {"type": "gat", "heads": 2}, "edge_features": True, **VECTORS}, id="gat", marks=slow),
    pytest.param({"model": {"type": "transformer"}, "edge_features": True}, id="transformer", marks=slow),
]
SITES, NONE = (0, 1, 1), frozenset()
BETWEEN, EVERY = frozenset([(0, 1), (1, 0)]), frozenset(product((0, 1), repeat=2))


def forced_routes(workload):
    first_rows_cross = workload.layers[0].narrows or workload.inputs.vector_width

    def routes(relay=NONE, sums=NONE, overlap=False, project=NONE, **more):
        layer = LayerRoutes(relay, sums if workload.linear else NONE, overlap)
        return Routes(SITES, (layer,) * 3, project=project if first_rows_cross else NONE, **more)

    return [
        routes(),
        routes(relay=BETWEEN, sums=EVERY, project=EVERY, reduction=SITES),
        routes(recompute=frozenset((link, EVERY_DEGREE) for link in EVERY)),
        routes(BETWEEN, EVERY, overlap=True, project=BETWEEN, recompute=frozenset([((1, 0), 9)])),
    ]


def an_epoch_each(transport, assignment, choices):
    """The last step's gradients, the vectors by key, and the bytes of rows that were sent."""
    part, found = Part(assignment, transport), []
    for routes in choices:
        model, mode = prepare(replace(assignment, routes=routes), assignment.train, part)
        optimiser = Optimiser(model, part, assignment.train)
        transport.bytes_to[:] = 0
        for step in mode.steps(epoch=0):
            assert len(step.batch.hidden.places) > 0
            optimiser.backward(step)
            optimiser.update()
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.module.parameters()]).numpy()
        vectors = dict(zip(model.vectors.keys, model.vectors.values.numpy(), strict=True)) if model.vectors else {}
        found.append((gradients, vectors, transport.bytes_to.copy()))
    return found


def planned_bytes(assignment, workload, routes):
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    owner = np.empty(graph.num_nodes, np.int32)
    owner[parts.nodes()] = np.repeat(np.arange(3), np.diff(parts.bounds))
    objective = type(objective_of(assignment.card().target))
    estimator = Problem(graph, objective, workload, declared({"w": {"count": 3}}), None, ()).estimator()
    return estimator(owner, (0, 1, 2), routes).estimate.row_bytes


@pytest.mark.parametrize("settings", JOBS)
def test_masked_steps_agree_on_every_route_and_send_the_planned_bytes(tmp_path, settings):
    train = {"precision": "float64", "steps_per_epoch": 3, "negatives": 16, "edge_share": 0.3}
    model = settings["model"] | {"layers": 3}
    job = write_link_job(tmp_path, **{**settings, "model": model}, train=train, mapping={"strategy": "random"})
    alone, spread = assign(job, 1), assign(job, 3)
    workload = workload_of(load_job(job), alone.card(), StoredGraph.open(alone.graph))
    [[(expected, expected_vectors, _)]] = on_ranks(1, an_epoch_each, alone, [None])
    assert len(expected) == workload.parameters and np.abs(expected).max() > 0

    choices = forced_routes(workload)
    by_rank = on_ranks(3, an_epoch_each, spread, choices)
    for routes, found in zip(choices, zip(*by_rank, strict=True), strict=True):
        gradients, shards, sent = zip(*found, strict=True)
        np.testing.assert_allclose(gradients[0], expected, rtol=1e-6, atol=1e-10, err_msg=str(routes))
        vectors = {key: vector for shard in shards for key, vector in shard.items()}
        assert vectors.keys() == expected_vectors.keys()
        np.testing.assert_allclose([vectors[key] for key in expected_vectors], [*expected_vectors.values()], atol=1e-8)
        np.testing.assert_allclose(sent, planned_bytes(spread, workload, routes), rtol=0.1, err_msg=str(routes))

"""Every route gives the gradients of one worker, and sends exactly the bytes that the plan counts."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.routes import EVERY_DEGREE, LayerRoutes, Routes
from halograph.tasks.map.estimator import Estimator
from halograph.trainer.cost.workload import Workload
from halograph.trainer.distributed.part import Part
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.clusters import declared
from support.jobs import account_of, assign, losses, write_job
from support.ranks import on_ranks

# 12 features and 3 classes: a width of 8 narrows in the first layer and the last, and 16 in the last only.
MODELS = {
    "gcn": {"type": "gcn"},
    "gcn-wide": {"type": "gcn", "hidden": 16, "residual": True},
    "sage": {"type": "sage", "layer_norm": True},
    "sage-sum": {"type": "sage", "aggr": "sum", "hidden": 16, "dropout": 0},
    "sage-max": {"type": "sage", "aggr": "max"},
    "sage-headed": {"type": "sage", "projection": True, "head": True, "label_inputs": True},
    "gat-headed": {"type": "gat", "projection": True, "head": True, "residual": True},
    "gin": {"type": "gin"},
    "gat": {"type": "gat", "heads": 2},
    "gatv2": {"type": "gatv2"},
    "transformer": {"type": "transformer"},
}
SITES = (0, 0, 1, 1)
BETWEEN, EVERY = frozenset([(0, 1), (1, 0)]), frozenset(itertools.product((0, 1), repeat=2))
ONE_WAY, NONE = frozenset([(0, 1)]), frozenset()


def all_routes(workload):
    """Each technique alone, and mixed, as far as the model allows it."""
    linear, narrows = workload.linear, workload.layers[0].narrows

    def routes(relay=NONE, sums=NONE, overlap=False, project=NONE, groups=SITES, **more):
        layer = LayerRoutes(relay, sums if linear else NONE, overlap)
        return Routes(groups, (layer,) * 3, project=project if narrows else NONE, **more)

    return list(
        dict.fromkeys(
            [
                routes(),
                routes(relay=BETWEEN, reduction=SITES),
                routes(sums=EVERY, reduction=(0, 0, 0, 0)),
                routes(relay=BETWEEN, sums=BETWEEN, overlap=True, project=EVERY, reduction=(0, 1, 1, 2)),
                routes(recompute=frozenset((link, EVERY_DEGREE) for link in EVERY)),
                routes(ONE_WAY, EVERY, project=BETWEEN, groups=(0, 1, 1, 1), recompute=frozenset([((1, 0), 6)])),
            ]
        )
    )


def one_step_each(transport, assignment, choices):
    part, found = Part(assignment, transport), []
    for routes in choices:
        model, mode = prepare(replace(assignment, routes=routes), assignment.train, part)
        transport.bytes_to[:] = transport.bytes_reduced = 0
        Optimiser(model, part, assignment.train).backward(next(mode.steps(epoch=1)))
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.module.parameters()]).numpy()
        found.append((gradients, transport.bytes_to.copy(), transport.bytes_reduced))
    return found


def estimates(assignment, workload, choices):
    """As the planner makes them: on the stored numbering, which is not the ranks'."""
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    owner = np.empty(graph.num_nodes, np.int32)
    owner[parts.nodes()] = np.repeat(np.arange(4), np.diff(parts.bounds))
    estimator = Estimator(graph.topology(), graph.keys(), workload, declared({"w": {"count": 4}}))
    return [estimator(owner, (0, 1, 2, 3), routes).estimate for routes in choices]


@pytest.mark.parametrize("model", MODELS)
def test_every_route_gives_the_same_gradients_and_the_planned_bytes(tmp_path, model):
    settings = {"model": {**MODELS[model], "layers": 3}, "train": {"precision": "float64"}, "reorder": "rcm"}
    job = write_job(tmp_path, weighted=model == "gcn", clustered_seeds=True, **settings)
    workload = Workload.of(load_job(job), 12, 3)
    [[(expected, _, _)]] = on_ranks(1, one_step_each, assign(job, 1), [None])
    assert len(expected) == workload.parameters

    choices = all_routes(workload)
    assignment = assign(job, 4, {"mapping.strategy": "equal" if model in ("gcn-wide", "gatv2") else "random"})
    by_rank = on_ranks(4, one_step_each, assignment, choices)
    planned = estimates(assignment, workload, choices)
    assert len({estimate.row_bytes.tobytes() for estimate in planned}) >= 4
    for routes, estimate, found in zip(choices, planned, zip(*by_rank, strict=True), strict=True):
        gradients, rows, reduced = zip(*found, strict=True)
        np.testing.assert_allclose(gradients[0], expected, rtol=1e-8, atol=1e-11, err_msg=str(routes))
        assert all(np.array_equal(gradients[0], other) for other in gradients)  # or the ranks' weights drift apart
        np.testing.assert_array_equal(rows, estimate.row_bytes)
        np.testing.assert_array_equal(reduced, estimate.gradient_bytes.sum(axis=1) // 1)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05), ("float16", 0.05)])
def test_whole_runs_agree_on_mixed_routes(tmp_path, precision, tolerance):
    job = write_job(tmp_path, model={"type": "sage", "layers": 3}, train={"precision": precision, "epochs": 5})
    alone = account_of(assign(job, 1), 1)
    routes = replace(all_routes(Workload.of(load_job(job), 12, 3))[3], recompute=frozenset([((1, 0), 6)]))
    spread = account_of(assign(job, 4, routes=routes), 4)
    np.testing.assert_allclose(losses(spread), losses(alone), rtol=tolerance)
    assert spread.test["loss"] == pytest.approx(alone.test["loss"], rel=tolerance)


def test_sums_in_groups_are_right_for_any_length():
    def sums(transport):
        cases = itertools.product([(0, 0, 0, 0), (0, 1, 0, 1), (0, 1, 1, 1), (0, 1, 2, 2), (0, 1, 2, 3)], (1, 3, 50))
        values = [transport.sum(torch.arange(n) * 10**transport.rank, groups) for groups, n in cases]
        return all(torch.equal(total, torch.arange(len(total)) * 1111) for total in values)

    assert all(on_ranks(4, sums))


def test_routes_survive_json(tmp_path):
    import json

    for routes in all_routes(Workload.of(load_job(write_job(tmp_path, model={"layers": 3})), 12, 3)):
        assert Routes.from_json(json.loads(json.dumps(routes.to_json()))) == routes

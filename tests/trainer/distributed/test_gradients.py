"""The part of the gradient sum that runs beside the backward pass changes neither the result nor the bytes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halograph.storage.routes import LayerRoutes, Routes
from halograph.trainer.distributed.gradients import GradientSum
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.reduction import reduction_rounds
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.measure.meter import Meter
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.jobs import assign, write_job
from support.ranks import on_ranks

GROUPS = (0, 1, 1)


def by_hand(transport):
    """Rank 0 uses an early weight twice, rank 1 once, and rank 2 never. The first layer's backward pass exchanges."""
    late, early = (torch.nn.Parameter(torch.ones(size, dtype=torch.float64)) for size in (2, 5001))
    total, log, start_sum = GradientSum([early], [late], transport, Meter(transport.device)), [], transport.start_sum
    transport.start_sum = lambda *arguments: log.append("sum") or start_sum(*arguments)
    for _ in range(2):
        late.grad = early.grad = None
        loss = late.sum()
        loss.register_hook(lambda _: log.append("exchange") or transport.barrier())
        for _ in range(2 - transport.rank):
            loss = loss * early.mean()
        summed = total.backward(2 * loss, loss, GROUPS, lambda: log.append("wait"))
    del transport.start_sum
    return log, summed.item(), late.grad.numpy(), early.grad.numpy()


def one_step(transport, assignment):
    part = Part(assignment, transport)
    model, mode = prepare(assignment, assignment.train, part)
    transport.bytes_reduced, started, start_sum = 0, [], transport.start_sum
    first = list(model.layers[0].parameters())
    transport.start_sum = lambda *arguments: started.append(first[0].grad is None) or start_sum(*arguments)
    Optimiser(model, part, assignment.train).backward(next(mode.steps(epoch=0)))
    mode.finish()
    del transport.start_sum
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.module.parameters()]).numpy()
    return gradients, transport.bytes_reduced, started


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    model = {"type": "sage", "layers": 3, "hidden": 47, "head": True}
    job = write_job(tmp_path_factory.mktemp("job"), clustered_seeds=True, model=model, train={"precision": "float64"})
    modes = [{"train.mode": mode} for mode in ("full", "sampled")]
    routes = Routes(GROUPS, (LayerRoutes(),) * 3, reduction=GROUPS)
    spread = [replace(assign(job, 3, mode), routes=routes) for mode in modes]
    by_rank = on_ranks(3, lambda transport: [by_hand(transport), *(one_step(transport, each) for each in spread)])
    alone = [one_step(Transport(torch.device("cpu"), Events()), assign(job, 1, mode))[0] for mode in modes]
    return list(zip(*by_rank, strict=True)), alone


def test_ranks_need_not_agree_on_when_the_early_part_leaves(runs):
    (by_rank, *_), _ = runs
    for rank, (log, loss, late, early) in enumerate(by_rank):
        assert log == (["exchange", "sum", "wait"] if rank == 2 else ["sum", "exchange", "wait"]) * 2
        assert loss == pytest.approx(6)
        np.testing.assert_allclose(late, 6)
        np.testing.assert_allclose(early, 2 * 2 * (2 + 1) / 5001)


@pytest.mark.parametrize("mode", range(2), ids=["full", "sampled"])
def test_a_model_gets_one_workers_gradients_for_the_planned_bytes(runs, mode):
    (_, *spread), alone = runs
    gradients, sent, started = zip(*spread[mode], strict=True)
    np.testing.assert_allclose(gradients[0], alone[mode], rtol=1e-9, atol=1e-12)
    assert len({each.tobytes() for each in gradients}) == 1
    assert started == ([True],) * 3  # before the first layer had its gradient
    pieces = [piece for each in reduction_rounds(GROUPS, len(alone[mode]) + 1) for piece in each.pieces]
    assert list(sent) == [sum(8 * (p.stop - p.start) for p in pieces if p.sender == rank) for rank in range(3)]

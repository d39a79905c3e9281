"""Our Adam is torch's, and continues from what torch's has stored."""

import pytest
import torch
from torch import nn

from halograph.trainer.adam import Adam
from support.jobs import account_here, assign, losses, write_job


def parameters():
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in [(5, 7), (3,), ()]]
    return [nn.Parameter(weight) for weight in (*weights, weights[0].clone().T)]


def take_steps(adam, weights, count, scaler=None, factor=1.0):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(count):
        for weight in weights:
            weight.grad = None
        scaler.scale(factor * sum(weight.cumsum(0).sin().sum() for weight in weights)).backward()
        scaler.step(adam)
        scaler.update()


@pytest.mark.parametrize("earlier", [0, 3])
def test_it_continues_as_torchs_own_would(earlier):
    theirs, ours = parameters(), parameters()
    reference, before = (torch.optim.Adam(weights, 0.1, weight_decay=0.01) for weights in (theirs, ours))
    take_steps(reference, theirs, earlier + 4)
    take_steps(before, ours, earlier)
    adam = Adam(ours, 0.1, 0.01)
    adam.load_state_dict(before.state_dict())
    take_steps(adam, ours, 4)
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(adam.state_dict()["state"], reference.state_dict()["state"], rtol=1e-12, atol=1e-12)


def test_a_scaled_loss_changes_nothing_and_a_step_that_overflows_is_skipped():
    plain, scaled, scaler = parameters(), parameters(), torch.amp.GradScaler("cpu", 1024.0)
    take_steps(Adam(plain, 0.1, 0.5), plain, 2)
    adam = Adam(scaled, 0.1, 0.5)
    for factor in (1.0, float("inf"), 1.0):
        take_steps(adam, scaled, 1, scaler, factor)
    torch.testing.assert_close(scaled, plain, rtol=1e-12, atol=1e-12)
    assert scaler.get_scale() == 512


LAZY_MODEL = """
from torch import nn
from halograph.kernels.nn import SAGEConv

class Model(nn.Module):
    def __init__(self, features, classes, settings):
        super().__init__()
        self.layers = nn.ModuleList([SAGEConv(-1, settings.hidden), SAGEConv(-1, classes)])
"""


def test_one_worker_trains_a_users_class_whose_layers_are_lazy(tmp_path, monkeypatch):
    (tmp_path / "lazy_layers.py").write_text(LAZY_MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    job = write_job(tmp_path, model={"type": "lazy_layers:Model"}, train={"mode": "full"})
    first, *_, last = losses(account_here(assign(job, 1)))
    assert last < 0.9 * first

"""A user's model class, as in examples/own_model."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from halograph.storage.errors import InputError
from halograph.storage.settings.job import ModelSettings
from halograph.tasks.train.model_card import check_code
from halograph.trainer.work import carry_out
from support.cli import halograph
from support.jobs import assign, losses, write_job
from support.ranks import on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model"


class Careless(nn.Module):
    def __init__(self, in_features, classes, settings):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.BatchNorm1d(3), nn.LayerNorm(3)), nn.Dropout()])


@pytest.mark.parametrize("mode", ["full", "sampled"])
def test_the_example_gives_the_same_losses_on_any_cluster(tmp_path, mode):
    def train(transport, assignment, folder):
        sys.path.append(folder)
        return carry_out(assignment, transport)

    job = write_job(tmp_path, model={"type": "gated:GatedSage"}, train={"mode": mode, "epochs": 4})
    alone, spread = (losses(on_ranks(n, train, assign(job, n), str(EXAMPLE))[0]) for n in (1, 3))
    np.testing.assert_allclose(spread, alone, rtol=1e-3)


def test_modules_that_depend_on_the_partition_are_named_and_a_wrong_class_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    card = assign(write_job(tmp_path), 1).card()

    def check(name, **settings):
        return check_code(replace(card, settings=ModelSettings(type=name, **settings)), "native", [])

    batch_norm, dropout = check("mine:Careless")
    assert "`layers.0.0` (BatchNorm1d)" in batch_norm and "`layers.1` (Dropout)" in dropout
    with pytest.raises(InputError, match=r"has 2 layers, but model\.layers is 3"):
        check("mine:Careless", layers=3)
    with pytest.raises(InputError, match="cannot load mine:Absent"):
        check("mine:Absent")


@pytest.mark.slow
def test_the_class_travels_with_the_registered_model(tmp_path, prefect):
    job = write_job(tmp_path, model={"type": "gated:GatedSage"})
    shutil.copy(EXAMPLE / "gated.py", tmp_path)
    trained = halograph("run", job, "--json", cwd=tmp_path).json()
    (tmp_path / "gated.py").unlink()
    scored = halograph("predict", job, "--model", "tiny/1", "--workers", 2, "--json", cwd=tmp_path).json()
    assert scored["metrics"]["test_loss"] == pytest.approx(trained["metrics"]["test_loss"], rel=1e-5)

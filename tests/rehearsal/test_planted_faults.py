"""The rehearsal notices each kind of mistake that it is there to find."""

import pytest
import torch

from halograph.kernels.cpu import backend as cpu_backend
from halograph.kernels.hashing import feature_mask
from halograph.trainer import device
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.optimiser import Optimiser
from support.gpus import CARDS, on_gpus
from support.planned import job_on, plan, write_tables
from support.rehearsing import EPOCHS, MODES, assert_within_budget, watched

pytestmark = pytest.mark.rehearsal
only_the_stand_in = pytest.mark.skipif(CARDS > 0, reason="on a GPU this is a race or a crash, and not an error")


@pytest.fixture(scope="module")
def assignments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    data, train = write_tables(folder, 120, 4, 16), {"epochs": EPOCHS, "batch_size": 32, "fanouts": (2, 2)}
    jobs = {mode: job_on(data, {"type": "sage", "hidden": 16}, {**train, "mode": mode}) for mode in MODES}
    return {mode: plan(job, folder, 2).assignment for mode, job in jobs.items()}


def with_fault(plant, *assignments):
    def run(transport):
        plant()
        return [watched(transport, assignment) for assignment in assignments]

    return on_gpus(2, run)[0]


def test_an_index_left_on_the_host(assignments):
    def plant():
        Part.tensor = lambda part, array: torch.from_numpy(array)

    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        with_fault(plant, assignments["sampled"])


def test_a_host_tensor_in_a_device_collective(assignments):
    def plant():
        Transport.gather = lambda transport, rows: torch.distributed.all_reduce(rows.cpu())

    with pytest.raises(AssertionError, match="No backend type associated with device type cpu"):
        with_fault(plant, assignments["full"])


@pytest.mark.parametrize(
    ("added", "kind"),
    [(lambda weights: weights.sum().item(), "syncs"), (lambda weights: torch.ones(3).to(weights.device), "uploads")],
    ids=["sync", "upload"],
)
def test_an_added_wait(assignments, added, kind):
    def plant():
        update = Optimiser.update
        Optimiser.update = lambda optimiser: (added(optimiser._parameters[0]), update(optimiser))

    for mode, run in zip(MODES, with_fault(plant, *assignments.values()), strict=True):
        assert run.counts[kind] >= run.steps
        with pytest.raises(AssertionError):
            assert_within_budget(run, mode)


@only_the_stand_in
def test_what_cuda_refuses_and_what_would_be_a_race():
    def attempt(transport):
        from support.stand_in import card

        gpu, side = transport.device, card.Stream()
        x = torch.ones(4, 4, device=gpu)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
        with pytest.raises(ValueError, match="a CPU kernel needs"):
            cpu_backend.dropout(x, feature_mask(torch.arange(4), 0.5, 0))

        with card.stream(side):
            uploaded = device.staging(gpu, (4, 4), torch.float32).fill_(1).to(gpu, non_blocking=True)
        with pytest.raises(RuntimeError, match="has not waited"):
            x + uploaded
        card.current_stream().wait_stream(side)
        with pytest.raises(RuntimeError, match="record_stream"):
            x + uploaded

        download = device.Download(x)
        assert download._copy.isnan().all() and download.result().sum() == 16

        card.capacity = 1 << 20
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 20, device=gpu)

    on_gpus(1, attempt)

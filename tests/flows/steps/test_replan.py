"""A run on a team's own scheduler, whose stored profile has one of two like workers at six times its speed."""

import json
import socket

import numpy as np
import pytest

import halograph.flows
from halograph.flows.steps import replan
from halograph.storage.checksums import read_sealed, write_sealed
from support.cli import halograph as command
from support.dask_site import dask_scheduler, dask_worker
from support.jobs import account_of, assign, losses, write_job

EPOCHS = 40


def overestimate_first_worker(workspace):
    [path] = (path for path in workspace.glob("stages/profile/*/manifest.json") if "check_seconds" in path.read_text())
    manifest = read_sealed(path)
    first, second = manifest["workers"]
    first |= {name: 6 * second[name] for name in ("dense_speed", "sparse_speed", "sample_speed")}
    write_sealed(path, manifest)


@pytest.mark.slow
def test_a_misread_worker_has_the_run_planned_again_with_the_same_result(tmp_path, prefect, monkeypatch):
    monkeypatch.setattr(replan, "MARGIN", 0)  # in so short a run, starting again would not pay
    job = write_job(
        tmp_path,
        nodes=9000,
        model={"type": "sage", "layers": 3, "hidden": 128},
        train={"epochs": EPOCHS, "precision": "float64", "checkpoint_seconds": 0},
        mapping={"strategy": "proportional"},
        baselines={"trees": False},
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, workspace = f"tcp://127.0.0.1:{port}", tmp_path / ".halograph"
    with dask_scheduler(port), dask_worker(port, "a"), dask_worker(port, "b"):
        command("plan", job, "--scheduler", address, "--workers", 2, cwd=tmp_path)
        overestimate_first_worker(workspace)
        result = halograph.flows.run(job, workspace=workspace, scheduler=address, workers=2)
        next_plan = command("plan", job, "--scheduler", address, "--workers", 2, "--json", cwd=tmp_path).json()

    timelines = [path.read_text().splitlines() for path in workspace.glob("runs/*/stages.jsonl")]
    started = [event["stage"] for event in map(json.loads, max(timelines, key=len)) if event["event"] == "start"]
    assert [started.count(name) for name in ("profile", "map", "train")] == [1, 2, 2]
    assert result["workers"][0]["share"] < 0.75  # it was 6 of 7
    assert next_plan["workers"][0]["share"] == result["workers"][0]["share"]
    np.testing.assert_allclose(result["loss"], losses(account_of(assign(job, 1), 1)), rtol=1e-7)

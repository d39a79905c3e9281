"""Unequal clusters from the command line: a declared one, and an emulated one across network namespaces."""

import subprocess
from contextlib import ExitStack
from xml.etree import ElementTree

import numpy as np
import pytest
from mlflow import MlflowClient

from support.cli import halograph
from support.jobs import account_of, assign, losses, write_job

SITE = """
profile:
  workers:
    office: {count: 2, site: office, dense: 0.05, sparse: 0.005}
    cloud: {site: cloud, dense: 0.07, sparse: 0.007}
  links:
    office/cloud: {rate: 100kbit, latency: 50ms}
"""


@pytest.mark.slow
def test_a_declared_cluster_is_planned_for_and_a_cap_refuses_the_job(tmp_path, prefect):
    job = write_job(tmp_path, nodes=1200, model={"hidden": 32})
    (tmp_path / "site.yaml").write_text(SITE)
    done = halograph("plan", job, "--site", "site.yaml", cwd=tmp_path)
    assert "The plan leaves out cloud" in done.stderr
    for expected in (
        "linked at 0.1 Mbit/s",
        "cloud: left out",
        "office1: ",
        "Bottleneck",
        "proportional",
        "of 16.0 GB",
    ):
        assert expected in done.stdout
    [picture] = tmp_path.glob(".halograph/runs/*/plan.svg")
    assert "cloud: left out" in "".join(ElementTree.parse(picture).getroot().itertext())

    (tmp_path / "site.yaml").write_text(SITE + "memory: 100kB")
    refused = halograph("run", job, "--site", "site.yaml", cwd=tmp_path, status=2)
    assert "The graph does not fit" in refused.stderr and "has 100.0 kB" in refused.stderr

    (tmp_path / "site.yaml").write_text("{workspace: small, memory: 1GB}")
    huge = "--set", "model.hidden=20000", "--set", "model.layers=3"
    refused = halograph("run", job, "--site", "site.yaml", *huge, cwd=tmp_path, status=2)
    assert "The model does not fit" in refused.stderr and "lower model.hidden from 20,000" in refused.stderr
    [timeline] = tmp_path.glob("small/runs/*/stages.jsonl")
    assert "ingest" in timeline.read_text() and "profile" not in timeline.read_text()


@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_before_anything_is_timed(tmp_path, prefect):
    job = write_job(tmp_path, model={"hidden": 20000, "layers": 3})
    (tmp_path / "site.yaml").write_text("{memory: 1GB, workers: 1}")
    stderr = halograph("run", job, "--site", "site.yaml", cwd=tmp_path, status=2).stderr
    assert "lower model.hidden from 20,000" in stderr and "model.type" not in stderr
    assert [stage.name for stage in tmp_path.glob(".halograph/stages/*")] == ["ingest"]


@pytest.mark.slow
def test_a_run_across_namespaces_finds_the_slow_link_and_sends_what_it_planned(tmp_path):
    from benchmarks.clusters.emulation import Shape, Unavailable, emulate

    def namespaces():
        return set(subprocess.run(["ip", "netns"], capture_output=True, text=True).stdout.split())

    train = {"epochs": 4, "precision": "float64"}  # gradients in float32 are packed, to a size that no plan can know
    job = write_job(tmp_path, nodes=3000, model={"type": "sage", "layers": 3, "hidden": 64}, train=train)
    with ExitStack() as stack:
        try:
            emulation = stack.enter_context(emulate(4))
        except Unavailable as error:
            pytest.skip(str(error))
        ours = {name for name in namespaces() if name.startswith(emulation.name)}
        emulation.wire(Shape((1, 1, 1, 1), far=(2, 3), trunk_mbit=10))
        options = "--scheduler", emulation.start_dask(tmp_path), "--workers", 4, "--set", "mapping.strategy=equal"
        result = halograph("run", job, *options, "--json", cwd=tmp_path).json()
    assert len(ours) == 5 and not ours & namespaces()

    plan = result["plan"]
    assert [[leaf["name"] for leaf in site["children"]] for site in plan["tree"]["children"]] == [
        ["w0", "w1"],
        ["w2", "w3"],
    ]
    assert "grouped gradient sums" in plan["migration"]
    assert plan["predicted_epoch_bytes"] == result["metrics"]["epoch_bytes"] > 0
    np.testing.assert_allclose(result["loss"], losses(account_of(assign(job, 1), 1)), rtol=1e-4)
    uri, run = result["mlflow"]["tracking_uri"], result["mlflow"]["run_id"]
    client = MlflowClient(uri, uri)
    assert {"plan.svg", "plan.md", "plan.json"} <= {artifact.path for artifact in client.list_artifacts(run)}
    assert client.get_run(run).data.metrics["plan/epoch_seconds_error"] == pytest.approx(plan["epoch_seconds_error"])

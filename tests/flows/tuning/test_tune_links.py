"""`halograph tune` on links, from end to end."""

import pytest

from halograph.flows.config.job_file import load_job
from support.cli import halograph
from support.jobs import account_here, assign
from support.pair_jobs import write_link_job

pytestmark = pytest.mark.slow


def test_the_tuned_job_reproduces_the_best_trial_with_learned_vectors_and_its_own_k(tmp_path, prefect_server):
    sections = {"model": {"type": "lightgcn", "link_head": "cosine"}, "train": {"epochs": 3}, "predict": {"top_k": 4}}
    job = write_link_job(tmp_path, features=False, two_sided=True, undirected=False, **sections)
    where = {"cwd": tmp_path, "env": {"PREFECT_API_URL": prefect_server.url}}
    result = halograph("tune", job, "--trials", 2, "--json", **where).json()
    assert [trial["state"] for trial in result["trials"]] == ["finished"] * 2
    scores = [trial["metrics"]["val_recall_at_4"] for trial in result["trials"]]
    assert result["metric"] == "val_recall_at_4" and result["trials"][0]["metrics"] != result["trials"][1]["metrics"]
    assert {"popularity", "adamic_adar"} <= set(result["baselines"])

    tuned = job.with_name("job.tuned.yaml")
    assert load_job(tuned).train.lr == result["best"]["settings"]["train.lr"]
    assignment = assign(tuned, 1)
    assert assignment.card().inputs.vector_width == load_job(tuned).model.hidden
    assert account_here(assignment).val["recall_at_4"] == pytest.approx(max(scores))

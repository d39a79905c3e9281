"""What MLflow and Prefect say after the last night, held against what really happened."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import httpx
import mlflow
import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from benchmarks.soak import exports
from benchmarks.soak.machines import JOB, Site
from benchmarks.soak.night import STATUS_IN_MLFLOW, Night

NAME = str(JOB["name"])
FINAL_IN_PREFECT = {"FINISHED": {"COMPLETED"}, "FAILED": {"FAILED"}, "KILLED": {"CRASHED", "CANCELLED"}}
# On 2,000 unseen nodes, the accuracies of two equally good models differ by about 0.01.
UNSEEN_MARGIN = 0.03


def _client(site: Site) -> mlflow.MlflowClient:
    return mlflow.MlflowClient(site.urls["mlflow"], site.urls["mlflow"])


def champion(site: Site) -> ModelVersion:
    return _client(site).get_model_version_by_alias(NAME, "champion")


def status_problems(site: Site, nights: Sequence[Night]) -> Iterator[str]:
    """Each run has the status that its exit calls for, in both systems, and nothing else is there."""
    client = _client(site)
    runs = client.search_runs([client.get_experiment_by_name(NAME).experiment_id], order_by=["start_time"])
    with httpx.Client(base_url=f"{site.urls['prefect']}/api", timeout=60, trust_env=False) as prefect:
        flows = {flow["id"]: flow["state_type"] for flow in prefect.post("/flow_runs/filter").json()}
        unfinished = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
        tasks = prefect.post("/task_runs/filter", json={"task_runs": unfinished}).raise_for_status().json()
    started = [(night.number, status) for night in nights for status in night.exits]
    if not len(runs) == len(flows) == len(started):
        yield f"{len(started)} runs were started, but MLflow has {len(runs)} and Prefect {len(flows)}"
    for (number, status), run in zip(started, runs, strict=False):
        expected = STATUS_IN_MLFLOW.get(status, "FAILED")
        found = run.info.status, flows.get(run.data.tags["prefect.flow_run_id"])
        if found[0] != expected or found[1] not in FINAL_IN_PREFECT[expected]:
            yield f"night {number} exited with {status}, but is {found[0]} in MLflow and {found[1]} in Prefect"
    yield from (f"the task {task['name']} is still {task['state_type']} in Prefect" for task in tasks)
    finished, versions = sum(status == 0 for _, status in started), client.search_model_versions(f"name = '{NAME}'")
    if len(versions) != finished:
        yield f"{finished} runs finished, but {len(versions)} versions are registered"


def succession(site: Site) -> dict[int, int]:
    """Each version that says it became champion, in order, with the night that trained it."""
    client = _client(site)
    versions = sorted(client.search_model_versions(f"name = '{NAME}'"), key=lambda version: int(version.version))
    return {
        int(version.version): int(client.get_run(version.run_id).data.params["train.seed"])
        for version in versions
        if (version.description or "").startswith("Became champion")
    }


def judge_champions(site: Site, nights: Sequence[Night], held: Sequence[int]) -> tuple[dict[int, float], list[str]]:
    """Each champion's accuracy on an unseen graph, and the problems. `held` is the alias on each morning.

    The models are loaded from the registry and scored here, so this takes no run's word for anything.
    """
    mlflow.set_tracking_uri(site.urls["mlflow"])
    trained_on = succession(site)
    models = {version: mlflow.pyfunc.load_model(f"models:/{NAME}/{version}") for version in trained_on}

    def accuracy(version: int, export: dict[str, pd.DataFrame], splits: Sequence[str]) -> float:
        scored = export["nodes"].merge(models[version].predict(export), on="id")
        return float((scored.prediction == scored.label)[scored.split.isin(splits)].mean())

    problems = []
    if not set(held) <= set(trained_on) or list(held) != sorted(held) or held[-1] != max(trained_on):
        problems.append(f"the alias was on {list(held)}, but versions {list(trained_on)} say they became champion")
    graph = exports.tables(exports.UNSEEN_DAY)
    unseen = {version: accuracy(version, graph, ["train", "val", "test"]) for version in trained_on}
    for old, new in pairwise(trained_on):
        before, after = (accuracy(version, nights[trained_on[new] - 1].export, ["val"]) for version in (old, new))
        if after < before:
            problems.append(f"version {new} replaced {old} with {after:.4f} against {before:.4f} in validation")
        if unseen[new] < max(unseen[version] for version in unseen if version < new) - UNSEEN_MARGIN:
            problems.append(f"version {new} is worse on unseen data than an earlier champion: {unseen}")
    return unseen, problems

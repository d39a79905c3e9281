"""Checks a site before a job depends on it: every worker, and the servers that it names."""

from dataclasses import asdict
from typing import Any

from halograph.flows.reports.terminal import print_table
from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import client_environment, prefect_problem
from halograph.storage.errors import RunError
from halograph.storage.settings.site import Site
from halograph.tasks.cluster.connection import Cluster, Member, open_cluster
from halograph.tasks.cluster.launcher import Launcher
from halograph.trainer.requests import SelfCheck

SUBJECTS = ("versions", "device", "interface", "workspace", "kernel", "collective")
STUCK_SECONDS = 60


def examine(site: Site) -> dict[str, Any]:
    """Each worker with its `checks` (`ok`, `failed` or `skipped`, by subject), and the `problems` in words."""
    workspace = Workspace.create(site)
    problems = _server_problems(site, workspace)
    try:
        with open_cluster(site, workspace.logs) as cluster:
            workers = _examine_workers(cluster, workspace, problems)
    except RunError as error:  # what is wrong with the servers must be said too
        raise RunError("\n".join([*problems, str(error)])) from error
    return {"workers": workers, "problems": problems}


def _examine_workers(cluster: Cluster, workspace: Workspace, problems: list[str]) -> list[dict[str, Any]]:
    """Adds to `problems`."""
    found = {member.name: cluster.problems(member) for member in cluster.members}
    fit = [member for member in cluster.members if not any(found[member.name].values())]
    try:
        for member, outcome in zip(fit, _self_checks(cluster, workspace, fit), strict=True):
            found[member.name] |= {name: text and f"failed a check: {text}" for name, text in outcome.items()}
    except RunError as error:  # it names the rank at fault, if one is
        problems.append(f"The kernel and the collective could not be tried. {error}")
    workers = []
    for member in cluster.members:
        checks = found[member.name]
        checks["device"] = checks["device"] or cluster.waste(member)
        problems += [f"Worker {member.name} {text}." for text in checks.values() if text]
        verdicts = {name: "skipped" if name not in checks else "failed" if checks[name] else "ok" for name in SUBJECTS}
        workers.append({**asdict(member.worker), "host": member.host, "checks": verdicts})
    return workers


def print_report(report: dict[str, Any]) -> None:
    rows = [
        [worker["name"], worker["host"], f"{worker['device']}, {worker['threads']} threads", *worker["checks"].values()]
        for worker in report["workers"]
    ]
    print_table(["worker", "address", "runs on", *SUBJECTS], rows)
    if not report["problems"]:
        versions = ", ".join(f"{name} {version}" for name, version in report["workers"][0]["versions"].items())
        print(f"\nNo problem found. Every worker has {versions}.")


def _self_checks(cluster: Cluster, workspace: Workspace, members: list[Member]) -> list[dict[str, str | None]]:
    launcher = Launcher(cluster, workspace.logs / "doctor", STUCK_SECONDS)
    return launcher.run("doctor", SelfCheck(), members) if members else []


def _server_problems(site: Site, workspace: Workspace) -> list[str]:
    with client_environment(workspace):
        found = [prefect_problem(site.prefect_url) if site.prefect_url else None]

        from halograph.flows.tracking.probe import mlflow_problem  # now: MLflow reads its settings as it is imported

        found.append(mlflow_problem(workspace, site.tracking_uri or workspace.tracking_uri))
    return [problem for problem in found if problem]

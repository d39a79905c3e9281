"""The commands that run a flow."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption

if TYPE_CHECKING:
    from halograph.flows.run.launch import Command


def demo(
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on a generated graph, with two workers."""
    from halograph.flows.config.demo import write_demo
    from halograph.flows.config.job_file import load_site
    from halograph.flows.run.workspace import Workspace
    from halograph.tasks.cluster.hardware import gpu_names

    place = load_site(site, workspace, workers, scheduler)
    if not place.workers and not place.scheduler:
        workers = 1 if len(gpu_names()) == 1 else 2
    job = write_demo(Workspace.create(place).root / "demo")
    run(job, workspace, workers, scheduler, site, overrides, None, as_json)


def plan(
    job: JobFile,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Go through every stage before training, and print the plan."""
    _carry_out("plan", as_json, job, overrides, date, workspace, workers, scheduler, site)


def run(
    job: JobFile,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline, or continue an interrupted run of the same job and data."""
    _carry_out("run", as_json, job, overrides, date, workspace, workers, scheduler, site)


def predict(
    job: JobFile,
    model: Annotated[str, Option(metavar="NAME@ALIAS", help="A registered model; NAME/VERSION also works.")],
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Score the job's data with a registered model."""
    _carry_out("predict", as_json, job, overrides, date, workspace, workers, scheduler, site, model=model)


def _carry_out(command: "Command", as_json: bool, *options: Any, **parameters: Any) -> None:
    from halograph.flows.reports.plan_report import print_plan
    from halograph.flows.reports.terminal import Terminal, print_summary
    from halograph.flows.run.launch import launch
    from halograph.flows.run.request import Caller, Request
    from halograph.flows.run.workspace import Workspace

    request = Request.of(*options)
    with redirect_stdout(sys.stderr), Terminal() as terminal:  # whatever a library prints is not the result
        result = launch(command, request, Caller(terminal), **parameters)
    if as_json:
        print(json.dumps(result))
    elif command == "plan":
        print_plan(result)
    else:
        workspace = Workspace(Path(request.load_site().workspace))
        print_summary(result, workspace.root, workspace.running_servers())

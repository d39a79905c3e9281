"""`halograph plan`."""

from halograph.flows.cli.flow_command import carry_out
from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption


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
    carry_out("plan", as_json, job, overrides, date, workspace, workers, scheduler, site)
